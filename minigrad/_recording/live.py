"""Numbers that change between calls, such as a batch's index or a size, as a trace sees them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor

_N = TypeVar("_N", int, float)
_NEVER_FAIL = {
    getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
}


def live(read: Callable[[], _N]) -> _N:
    """What `read` returns, or in a trace a stand-in that follows it from call to call."""
    if _recording.active and _recording.is_tracing():
        return cast(_N, LiveNumber(read))
    return read()


class LiveNumber:
    """A number on which a trace depends no more than its code does.

    Arithmetic with numbers gives another of these, and with tensors it is data. A comparison is a
    condition for replaying the trace, so a branch costs one trace per path. Any other use makes the
    value itself a condition. After its trace, it is a constant.
    """

    __slots__ = ("_read", "_trace", "_value")

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read, self._trace = read, _recording.state.recording
        with _recording.using(None):  # so that what it reads is not guarded
            self._value = read()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # for isinstance(); native code still knows better

    def _reader(self) -> Callable[[], Any]:
        return self._read if self._trace is _recording.state.recording else _constant(self._value)

    def _decided(self, function: Callable[[Any], Any]) -> Any:
        """`function` of the value, which every replay has to find the same."""
        result, read = function(self._value), self._reader()
        if self._trace is not None:
            self._trace.require(lambda: function(read()), result)
        return result

    def _pinned(self) -> Any:
        return self._decided(lambda value: value)

    def _variable(self) -> Tensor | None:
        """For the binding: a 0-d tensor that holds the value in each run, if there can be one."""
        if self._trace is None or self._trace is not _recording.state.recording:
            return None
        kind = self._decided(type)
        variable = self._trace.variable(self._read, self._read)
        return variable if issubclass(kind, float) else variable.to(_C.int64)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pinned(), name)

    def __bool__(self) -> bool:
        return bool(self._decided(bool))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._pinned(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self._value), (self._pinned(),)


def pinned(value: Any) -> Any:
    """The plain number for a stand-in, on which the trace then depends. Anything else as it is."""
    if type(value) is _C._FreeDim:
        return operator.index(value)
    return value._pinned() if type(value) is LiveNumber else value


def reader_of(number: Any) -> Callable[[], Any]:
    """What gives a stand-in's value in each run."""
    if type(number) is _C._FreeDim:
        builder: Any = cast(_recording.Recording, _recording.state.recording).builder
        return lambda: builder.size_now(number)
    return number._reader() if type(number) is LiveNumber else _constant(number)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def derived(function: Callable[..., Any], *operands: Any) -> Any:
    readers = list(map(reader_of, operands))

    def read() -> Any:
        return function(*[each() for each in readers])

    def failure() -> type | None:
        try:
            read()
        except (ArithmeticError, ValueError) as error:
            return type(error)
        return None

    if function not in _NEVER_FAIL and (recording := _recording.state.recording):
        with _recording.using(None):
            expected = failure()
        recording.require(failure, expected)  # the code may catch it
    return live(read)


def _binary(function: Callable[[Any, Any], Any], decides: bool) -> Callable[[Any, Any], Any]:
    def method(self: LiveNumber, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        if not isinstance(other, int | float):
            return function(self._pinned(), other)
        result = derived(function, self, other)
        return result._pinned() if decides and type(result) is LiveNumber else result

    return method


def _define(name: str, method: Callable[..., Any]) -> None:
    setattr(LiveNumber, f"__{name.rstrip('_')}__", method)


for _name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split():  # noqa: SIM905
    _function = getattr(operator, _name)
    _define(_name, _binary(_function, False))
    _define(f"r{_name}", _binary(lambda a, b, f=_function: f(b, a), False))  # type: ignore[misc]
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _define(_name, _binary(getattr(operator, _name), True))
for _function in operator.neg, operator.pos, operator.invert, abs, round, math.floor, math.ceil:
    _define(_function.__name__, lambda *args, f=_function: derived(f, *args))
for _function in operator.index, int, float, hash, repr, str, format, math.trunc:
    _define(_function.__name__, lambda self, *args, f=_function: f(self._pinned(), *args))
_define("divmod", lambda a, b: (a // b, a % b))
_define("rdivmod", lambda a, b: (b // a, b % a))

_C._set_live_number_type(LiveNumber)
