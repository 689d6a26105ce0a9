"""The switches of the tape. Each belongs to one thread."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minigrad import _C, _recording
from minigrad._system.interrupts import Switch

__all__ = [
    "detect_anomaly",
    "enable_grad",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

_F = TypeVar("_F", bound=Callable[..., Any])


class _GradMode(Switch):
    """A context manager, and a decorator with or without parentheses."""

    _setters: tuple[Callable[[Any], Any], ...] = (_C._set_grad_enabled,)

    def __new__(cls, function: Any = None, /, *_: Any, **__: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)

    def __init__(self) -> None:
        self._previous = []

    def _in_mode(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Switch(self._setters, self._values):  # a new one, as threads may share a decorator
            return action(*args, **kwargs)

    def __call__(self, function: _F) -> _F:
        in_mode = self._in_mode

        def call(*args: Any, **kwargs: Any) -> Any:
            return in_mode(function, *args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            generator, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield in_mode(generator.send, sent)
            except StopIteration as end:
                return end.value
            finally:
                in_mode(generator.close)

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(_F, functools.wraps(function)(wrapper))


class no_grad(_GradMode):
    """Within it, results have no history, and leaves may be changed in place."""

    _values = (False,)

    def _in_mode(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As safe as a block, in a quarter of the time. Training steps have this decorator."""
        previous = _C.is_grad_enabled()
        try:
            _C._set_grad_enabled(False)
            return action(*args, **kwargs)
        finally:
            _C._set_grad_enabled(previous)


class enable_grad(_GradMode):
    """Within it, operations extend the tape, also inside `no_grad`."""

    _values = (True,)


class set_grad_enabled(_GradMode):
    """Turn the tape on or off: at once, or for a `with` block or a decorated function."""

    def __init__(self, mode: bool) -> None:
        self._values, self._previous = (bool(mode),), []
        super().__enter__()

    def __enter__(self) -> None:
        if not self._previous:
            super().__enter__()

    def __call__(self, function: _F) -> _F:
        self.__exit__()
        return super().__call__(function)


class inference_mode(_GradMode):
    """Like `no_grad`, but `enable_grad` has no effect within it."""

    _setters = _C._set_inference, _C._set_grad_enabled

    def __init__(self, mode: bool = True) -> None:
        self._values, self._previous = (bool(mode), not mode), []


def _set_anomaly(enabled: bool) -> bool:
    if _recording.state.recording is not None and enabled != _C.is_anomaly_enabled():
        _recording.refuse(
            "a program cannot turn anomaly detection on or off. Put detect_anomaly() around "
            "the call of the compiled function, or around Executor.run()"
        )
    return _C._set_anomaly(enabled)


class detect_anomaly(_GradMode):
    """Within it, a backward pass that meets a NaN raises, and names the line that made the first.

    A compiled function then runs eagerly, and a program one operation at a time.
    """

    _setters = (_set_anomaly,)

    def __init__(self, check_nan: bool = True) -> None:
        self._values, self._previous = (bool(check_nan),), []


class set_detect_anomaly(set_grad_enabled, detect_anomaly):
    """Turn `detect_anomaly` on or off: at once, or for a `with` block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        super().__init__(mode and check_nan)
