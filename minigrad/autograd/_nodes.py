"""`grad_fn`: a view of the tape that can only be read."""

from __future__ import annotations

import functools

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.definition import attribute


class Node:
    """The operation that made a tensor. As in PyTorch, each name has a class of its own."""

    def __init__(self, edge: _C._Edge, identity: int, leaf: Tensor | None) -> None:
        self._edge, self._identity = edge, identity
        if leaf is not None:
            self.variable = leaf

    def name(self) -> str:
        """Such as "AddBackward0"."""
        return type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """For each input, its node and which output of that it is."""
        return tuple((None, 0) if edge is None else _follow(edge) for edge in self._edge.next())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and other._identity == self._identity

    def __hash__(self) -> int:
        return self._identity

    def __repr__(self) -> str:
        return f"<{self.name()}>"


@functools.cache
def _node_class(operation: str, is_custom: bool) -> type[Node]:
    name = f"{operation}Backward" if is_custom else f"{operation.title()}Backward0"
    name = name if is_custom else name.replace("_", "").replace(" ", "")
    return type(name if operation else "AccumulateGrad", (Node,), {})


def _follow(edge: _C._Edge) -> tuple[Node, int]:
    identity, operation, is_custom, leaf, output = edge.describe()
    return _node_class(operation, is_custom)(edge, identity, leaf), output


@attribute
def grad_fn(self: Tensor) -> Node | None:
    """The operation that made the tensor, or None for a leaf."""
    return None if self.is_leaf else _follow(_C._Edge(self))[0]
