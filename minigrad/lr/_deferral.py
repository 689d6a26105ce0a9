"""Calls that move a rate. While a program is recorded, they wait for the end of each run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._recording import Recording, tree

_F = TypeVar("_F", bound=Callable[..., Any])

MOVED_RATES = object()  # a recording's note of the rates that its deferred calls change
ANY_RATE = object()  # among those, for a call that does not say which it moves


def deferred(method: _F) -> _F:
    """Decorates a method of an object whose `_moves()` gives the ids of groups or schedules."""

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording = _recording.state.recording if _recording.active else None
        if recording is None:
            return method(self, *args, **kwargs)
        recording.watch(self)
        tensors: list[Tensor] = []
        structure = tree.flatten((args, kwargs), tensors)
        varies = bool(tensors) or tree.is_live(structure)

        def replay(values: list[Tensor]) -> None:
            given, named = tree.unflatten(structure, iter(values)) if varies else (args, kwargs)
            method(self, *given, **named)

        with _recording.updating():
            recording.defer(replay, [tensor.detach().clone() for tensor in tensors])
        recording.notes[MOVED_RATES].update(self._moves())
        return None

    return cast(_F, call)


def require_unmoved(recording: Recording, ids: list[int]) -> None:
    """Refuse to use the rate of these groups or schedules after a deferred call has moved it."""
    if not recording.notes[MOVED_RATES].isdisjoint([ANY_RATE, *ids]):
        _recording.refuse(
            "this line uses a learning rate that has been moved earlier in the same run, but rates "
            "are set before a run. Call scheduler.step(), epoch() or observe() after the update, "
            "or between runs"
        )


def rate_variable(recording: Recording, owner: int, read: Callable[[], float]) -> Tensor:
    """The recording's variable for this rate, unless the recorded code has overwritten it."""
    with _recording.using(None):  # the formula may compute with tensors
        variable = recording.variable(owner, recording.ahead(read))
    if _C._times_written(variable):
        _recording.refuse(
            "this line uses a learning rate whose variable has been changed in place earlier in "
            "the same run. Write `rate = decay() * 2`, not `rate *= 2`"
        )
    return variable
