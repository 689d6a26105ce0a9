"""Checks on values that a program can record, since it makes them when it runs."""

from __future__ import annotations

from minigrad import _C, _recording
from minigrad._C import Tensor

__all__ = ["_assert"]


def checked(value: Tensor, condition: Tensor, kind: type[Exception], message: str) -> Tensor:
    """`value`, if `condition` holds everywhere. Otherwise raises `kind(message)`.

    Go on with the result: an explicit program makes the check only in runs that use it.
    """
    return _C._checked(value, condition, kind.__name__, message)


def _assert(condition: Tensor | bool, message: str) -> None:
    """Raise AssertionError unless `condition` holds. A program checks a tensor at every run."""
    recording = _recording.state.recording
    if recording is None or not isinstance(condition, Tensor):
        if not condition:
            raise AssertionError(message)
        return
    passed = checked(condition, condition.reshape(()), AssertionError, message)
    if _recording.is_building() and not _C._in_body():
        recording.defer(lambda _: None, [passed])  # every run needs what an effect takes
