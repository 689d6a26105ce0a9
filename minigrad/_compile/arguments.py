"""What a function changes in the lists and dicts that it is passed.

A trace sees copies of them, so each replay makes the same changes to the caller's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from minigrad import _tree
from minigrad._C import Tensor
from minigrad._compile.guards import ITEMS, write


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class Changes:
    """Made from the trace's arguments before the function runs, and told when it has."""

    def __init__(self, arguments: object) -> None:
        self._containers = list(_tree.containers(arguments))
        self._before = [_entries(container) for container in self._containers]
        # By container, its entries: the key, and where the item was before or else its structure.
        self._edits: dict[int, list[tuple[Any, tuple[int, int] | None, _tree.Structure]]] = {}

    def __bool__(self) -> bool:
        return bool(self._edits)

    def finish(self) -> list[Tensor]:
        """Note the changes, and give the tensors that `apply` needs."""
        origins = {
            id(item): (index, position)
            for index, entries in enumerate(self._before)
            for position, (_, item) in enumerate(entries)
        }
        tensors: list[Tensor] = []
        for index, before in enumerate(self._before):
            now = _entries(self._containers[index])
            if [(k, id(item)) for k, item in now] != [(k, id(item)) for k, item in before]:
                self._edits[index] = [
                    (key, origins[id(item)], None)
                    if id(item) in origins
                    else (key, None, _tree.flatten(item, tensors))
                    for key, item in now
                ]
        self._containers, self._before = [], []
        return tensors

    def apply(self, arguments: object, tensors: Iterator[Tensor]) -> None:
        """Make the changes to the arguments of a call."""
        containers = list(_tree.containers(arguments))
        before = [_entries(container) for container in containers]
        for index, entries in self._edits.items():
            items = {
                key: before[was[0]][was[1]][1] if was else _tree.unflatten(structure, tensors)
                for key, was, structure in entries
            }
            container = containers[index]
            write(container, ITEMS, items if isinstance(container, dict) else items.values())


def call_eagerly(
    function: Callable[..., Any],
    arguments: object,
    structure: _tree.Structure,
    tensors: list[Tensor],
) -> Any:
    """Call the function as a trace would, with tensors for arrays, but run it."""
    args, kwargs = copies = _tree.unflatten(structure, iter(tensors))
    changes = Changes(copies)
    result = function(*args, **kwargs)
    changes.apply(arguments, iter(changes.finish()))
    return result
