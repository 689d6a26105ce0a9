"""Changes that Ctrl-C and other signals must not cut in half."""

from __future__ import annotations

import functools
import signal
import sys
import threading

# That of `signal` tries to turn each handler into an enum, which takes longer than a small update.
from _signal import getsignal  # type: ignore[import-not-found]
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from minigrad import _C

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Those by which users, timers and job schedulers stop a script.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES]


class Switch:
    """A `with` block that gives each of `_values` to its setter, and puts back what those return.

    Both ends are native, since a signal can precede the first line of a Python function. With
    native setters, none comes between.
    """

    __enter__, __exit__ = _C._switch_methods

    def __init__(self, setters: tuple[Callable[[Any], Any], ...], values: tuple[Any, ...]) -> None:
        self._setters, self._values = setters, values
        self._previous: list[tuple[Any, ...]] = []  # what each open block has replaced


class _Hold:
    """One flag for all of a call's holders, so that no signal can come between their releases."""

    is_on = True


class _Holder:
    """Stands in for one handler. The same signal a second time goes through at once."""

    def __init__(self, number: int, handler: Callable[..., Any], hold: _Hold) -> None:
        self.number, self.handler, self.hold = number, handler, hold
        self.has_come = False

    def __call__(self, number: int, frame: Any) -> None:
        self.has_come = self.hold.is_on and not self.has_come
        if not self.has_come:
            self.handler(number, frame)


def _release(holders: list[_Holder]) -> None:
    for holder in holders:
        if getsignal(holder.number) is holder:
            _C._set_python_handler(holder.number, holder.handler)
    for holder in holders:
        if holder.has_come:
            holder.handler(holder.number, sys._getframe())


def uninterrupted(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A signal that comes during the function is handled when that has ended."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        holders, hold = [], _Hold()
        try:
            for number in _NUMBERS if threading.current_thread() is threading.main_thread() else ():
                handler = getsignal(number)
                if type(handler) is _Holder and not handler.hold.is_on:
                    handler = handler.handler  # a signal cut its release short
                if callable(handler) and type(handler) is not _Holder:
                    holders.append(_Holder(number, handler, hold))
                    _C._set_python_handler(number, holders[-1])
            return function(*args, **kwargs)
        finally:
            hold.is_on = False
            _release(holders)

    return call
