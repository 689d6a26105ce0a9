"""Nested containers as a flat list of leaves and a structure, under PyTorch's path."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

PyTree = Any
IsLeaf = Callable[[Any], bool] | None

# As in PyTorch, an object of a subclass is a leaf, unless it is a named tuple.
_MAPPINGS = dict, OrderedDict, defaultdict
_SEQUENCES = list, tuple, deque


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """The structure of nested containers. That of a leaf has None for its `type`."""

    type: Any = None
    context: Any = None  # the keys, and what else the container's constructor needs
    children_specs: tuple[TreeSpec, ...] = ()

    def is_leaf(self) -> bool:
        """Whether it stands for one leaf, and for no container."""
        return self.type is None

    @property
    def num_leaves(self) -> int:
        """How many leaves it takes."""
        return self.is_leaf() + sum(child.num_leaves for child in self.children_specs)


def _opened(node: Any) -> tuple[Any, Iterable[Any]] | None:
    """The context and the children of a container."""
    kind = type(node)
    if kind in _MAPPINGS:
        return (tuple(node), getattr(node, "default_factory", None)), node.values()
    if kind in _SEQUENCES or (isinstance(node, tuple) and hasattr(kind, "_fields")):
        return getattr(node, "maxlen", None), node
    return None


def _flatten(node: Any, leaves: list[Any], is_leaf: IsLeaf) -> TreeSpec:
    if (is_leaf is not None and is_leaf(node)) or (parts := _opened(node)) is None:
        leaves.append(node)
        return TreeSpec()
    context, children = parts
    return TreeSpec(type(node), context, tuple(_flatten(x, leaves, is_leaf) for x in children))


def _built(spec: TreeSpec, leaves: Iterator[Any]) -> PyTree:
    if spec.is_leaf():
        return next(leaves)
    children = [_built(child, leaves) for child in spec.children_specs]
    if spec.type in _MAPPINGS:
        keys, factory = spec.context
        items = zip(keys, children, strict=True)
        return defaultdict(factory, items) if spec.type is defaultdict else spec.type(items)
    if spec.type is deque:
        return deque(children, spec.context)
    return spec.type(children) if spec.type in _SEQUENCES else spec.type(*children)


def _up_to(spec: TreeSpec, node: Any) -> list[Any]:
    """The parts of another tree that lie where `spec` has its leaves."""
    if spec.is_leaf():
        return [node]
    if spec.type in _MAPPINGS:
        keys = spec.context[0]
        fits = type(node) in _MAPPINGS and node.keys() == set(keys)
    else:
        keys = range(len(spec.children_specs))
        fits = type(node) is spec.type and len(node) == len(keys)
    if not fits:
        raise ValueError(
            f"tree_map: expected a {spec.type.__name__} with the keys {list(keys)}, "
            f"got {node!r:.60}"
        )
    pairs = zip(spec.children_specs, keys, strict=True)
    return [part for child, key in pairs for part in _up_to(child, node[key])]


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """The leaves of nested lists, tuples, dicts and deques, and their structure. None is a leaf."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, is_leaf)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    """The inverse of `tree_flatten`."""
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"tree_unflatten: expected a TreeSpec, got {type(treespec).__name__}")
    if len(leaves := list(leaves)) != treespec.num_leaves:
        raise ValueError(
            f"tree_unflatten: expected {treespec.num_leaves} leaves, got {len(leaves)}"
        )
    return _built(treespec, iter(leaves))


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves that `tree_flatten` gives."""
    return tree_flatten(tree, is_leaf)[0]


def tree_map(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """The tree with `func` applied to each leaf, and to what the other trees have in its place."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return tree_unflatten(map(func, leaves, *(_up_to(spec, rest) for rest in rests)), spec)
