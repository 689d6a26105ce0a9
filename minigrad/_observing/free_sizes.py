"""What Python may do with a free size, besides arithmetic that gives another.

In a trace it is an integer in every way, and a result that is no size follows it as a LiveNumber.
In an explicit program, such a use raises.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _recording, _tensor
from minigrad._observing import trust
from minigrad._recording.live import LiveNumber, derived, live, reader_of


def _followed(size: Any) -> Any:
    return live(reader_of(size)) if _recording.is_tracing() else operator.index(size)


def _of_size(name: str) -> Callable[..., Any]:
    on_sizes: Any = vars(_C._FreeDim).get(name)
    function = getattr(operator, name, None) or getattr(operator, f"__{name[3:]}")

    def method(self: Any, other: Any) -> Any:
        divisor = other if hasattr(operator, name) else self
        if (
            name.endswith(("floordiv__", "mod__"))
            and _recording.is_tracing()
            and isinstance(divisor, int)
            and divisor == 0
        ):
            raise ZeroDivisionError("integer division or modulo by zero")
        is_size = on_sizes is not None and type(other) is not LiveNumber
        if is_size and (result := on_sizes(self, other)) is not NotImplemented:
            return result
        if not isinstance(other, int | float | _C._FreeDim):
            return NotImplemented
        operands = _followed(self), other
        return function(*operands if hasattr(operator, name) else operands[::-1])

    return method


def _in_traces(function: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any) -> Any:
        # Our own code makes text of a size only for a message, which it may never need.
        is_text = function in (int.__repr__, int.__format__)
        caller = sys._getframe(1)
        while caller.f_globals is vars(_tensor) and caller.f_back:  # Size
            caller = caller.f_back
        is_ours = trust.is_ours(caller.f_globals.get("__name__"))
        if _recording.is_tracing() and not (is_text and is_ours):
            return function(operator.index(self), *args)
        return otherwise(self, *args)

    return method


def _attribute(size: Any, name: str) -> Any:
    if not hasattr(0, name):
        raise AttributeError(f"a free size has no attribute '{name}'")
    return getattr(operator.index(size), name)


def _complete_free_sizes(cls: Any) -> None:
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
        for method in f"__{name}__", f"__r{name}__":
            setattr(cls, method, _of_size(method))
    for method in "__eq__", "__lt__", "__le__", "__gt__", "__ge__":
        setattr(cls, method, _of_size(method))
    for name in "hash", "repr", "format", "reduce_ex":
        setattr(
            cls, f"__{name}__", _in_traces(getattr(int, f"__{name}__"), getattr(cls, f"__{name}__"))
        )
    cls.__getattr__ = _attribute
    cls.__pos__ = cls.__floor__ = cls.__ceil__ = cls.__trunc__ = lambda self: self
    cls.__round__ = lambda self, *digits: round(operator.index(self), *digits)
    cls.__abs__ = lambda self: _C._max_size(self, -self)
    cls.__invert__ = lambda self: -self - 1
    cls.__divmod__ = lambda self, other: (self // other, self % other)
    cls.__rdivmod__ = lambda self, other: (other // self, other % self)
    cls.__array__ = lambda self, dtype=None, copy=None: np.array(operator.index(self), dtype)


def stand_in_for(function: Any, argument: Any) -> Callable[[Any], Any] | None:
    """What to call in place of a built-in whose result Python would turn into a plain number."""
    if function is len and type(argument) is _C.Tensor and argument.ndim:
        return (lambda x: x.shape[0]) if isinstance(argument.shape[0], _C._FreeDim) else None
    if type(argument) is not _C._FreeDim:
        return None
    if function is int:
        return operator.pos
    return (
        functools.partial(derived, function) if function is float or function is math.sqrt else None
    )


_complete_free_sizes(_C._FreeDim)
