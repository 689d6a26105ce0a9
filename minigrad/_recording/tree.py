"""Tensors in nested tuples, lists and dicts: taking them out, and putting others in."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._recording.live import LiveNumber, reader_of

# The structure of a tree: None for a tensor, a Leaf, or (type, keys or None, children).
Structure = Any


class Leaf:
    """Anything but a tensor or a container. Leaves are equal if one can stand for the other."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Leaf):
            return False
        a, b = self.value, other.value
        if _C._same_value(a, b):
            return True
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return False
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())

    def __repr__(self) -> str:
        return repr(self.value)


class LiveLeaf(Leaf):
    """A `LiveNumber` or a free size, which is a plain number again when a replay delivers it."""

    __slots__ = ("_read",)

    def __init__(self, number: LiveNumber) -> None:
        self._read = reader_of(number)

    @property
    def value(self) -> Any:
        return self._read()


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_make")


def flatten(
    tree: Any, tensors: list[Tensor], share: Callable[[Any], Tensor | None] | None = None
) -> Structure:
    """Append the tree's tensors and return its structure. `share` may turn arrays into tensors."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return None
    kind = type(tree)
    if kind in (tuple, list, _C.Size) or _is_named_tuple(tree):
        children: list[Structure] = []
        for item in tree:
            if type(item) is Tensor:  # this spares most calls
                tensors.append(item)
                children.append(None)
            else:
                children.append(flatten(item, tensors, share))
        return kind, None, children
    if kind in (dict, OrderedDict):
        return kind, list(tree), [flatten(item, tensors, share) for item in tree.values()]
    if share and isinstance(tree, np.ndarray) and (shared := share(tree)) is not None:
        tensors.append(shared)
        return None
    is_live = kind is LiveNumber or (kind is _C._FreeDim and _recording.is_tracing())
    return LiveLeaf(tree) if is_live else Leaf(tree)


def unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    """The tree with this structure, and these tensors in order."""
    if structure is None:
        return next(tensors)
    if isinstance(structure, Leaf):
        return structure.value
    kind, keys, children = structure
    items = [unflatten(child, tensors) for child in children]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind)(items)


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, list[Tensor]]:
    """For export, which makes a feed of each tensor and each array."""
    tensors: list[Tensor] = []
    return flatten((args, kwargs), tensors, _stand_in), tensors


def _stand_in(array: np.ndarray[Any, Any]) -> Tensor | None:
    """A tensor of that shape and dtype."""
    dtype = getattr(_C, array.dtype.name, None)
    if not isinstance(dtype, _C.dtype):
        return None
    return _C._full((), 0, dtype, _C.device("cpu")).expand(array.shape)


def tensors_in(tree: Any) -> list[Tensor]:
    flatten(tree, tensors := list[Tensor]())
    return tensors


def is_live(structure: Structure) -> bool:
    """Whether the tree holds a number that differs from run to run."""
    return any(type(leaf) is LiveLeaf for leaf in leaves(structure))


def leaves(structure: Structure) -> Iterator[Leaf]:
    """All that is neither a tensor nor a container."""
    if isinstance(structure, Leaf):
        yield structure
    elif structure is not None:
        for child in structure[2]:
            yield from leaves(child)


def as_list(values: Any) -> list[Any]:
    """The items of a list or a tuple, or else the one value."""
    return list(values) if isinstance(values, list | tuple) else [values]
