"""Which of the tensors that a compiled function names it has changed, in any of its calls."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import TYPE_CHECKING, Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._observing import places
from minigrad._recording import tree
from minigrad.static._naming import Named, Place, named_by

if TYPE_CHECKING:
    from minigrad._tracing.trace import Args, Keywords, Trace


def tensors_at(place: Place) -> list[Tensor]:
    return tree.tensors_in(places.fetch(*place))


class Changes:
    """Labels of tensors that are `written` in place, and of places that are `assigned` others."""

    def __init__(self) -> None:
        self.written: set[str] = set()
        self.assigned: set[str] = set()
        self._stamps: dict[int, tuple[object, _C._Stamp]] = {}  # by the id of a living tensor
        self._ids: dict[str, list[int]] | None = None  # of the tensors in each place

    def precede_eager_call(self, function: Any, args: Args, kwargs: Keywords) -> None:
        """Nothing shows what such a call does, so any change from the first one on counts."""
        if self._ids is None:
            self._ids = {}
            with contextlib.suppress(RecursionError):  # a list that holds itself stops no call
                self._note(function, args, kwargs)

    def _note(self, function: Any, args: Args, kwargs: Keywords) -> None:
        named, stamps = named_by(function, tree.flatten_call(args, kwargs)[0]), self._stamps
        for x in [x for _, x in named.values if isinstance(x, Tensor)]:
            alive = weakref.ref(x, functools.partial(stamps.pop, id(x)))
            stamps[id(x)] = alive, _C._Stamp([x])
        self._ids = {label: [*map(id, tensors_at(place))] for label, place in named.homes.items()}

    def update(self, named: Named, traces: list[Trace]) -> None:
        written = {x for each in traces for x, is_written in each.sources() if is_written}
        for label, x in [pair for pair in named.values if isinstance(pair[1], Tensor)]:
            if x in written or (id(x) in self._stamps and not self._stamps[id(x)][1].holds([x])):
                self.written.add(label)
        carried = {(id(holder), key) for each in traces for holder, _, key in each.carried()}
        for label, place in named.homes.items():
            before, now = (self._ids or {}).get(label), [*map(id, tensors_at(place))]
            is_new = before is not None and (now != before or not all(map(self._stamps.get, now)))
            if now and (is_new or (id(place[0]), place[2]) in carried):
                self.assigned.add(label)
