"""Comparisons, and logical and bitwise operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.arithmetic import _alias, _as_float, _require_one_dtype, _with_tensors
from minigrad._ops.definition import Operand, method, operation
from minigrad._ops.pieces import by_pieces
from minigrad._ops.shapes import broadcast_tensors

__all__ = [
    "allclose", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "eq", "equal", "ge",
    "greater", "greater_equal", "gt", "isclose", "isfinite", "isinf", "isnan", "isneginf",
    "isposinf", "le", "less", "less_equal", "logical_and", "logical_not", "logical_or",
    "logical_xor", "lt", "ne", "not_equal", "where",
]  # fmt: skip

eq = _with_tensors(_C.eq, first=True)
ne = _with_tensors(_C.ne, first=True)
lt = _with_tensors(_C.lt, first=True)
le = _with_tensors(_C.le, first=True)
bitwise_and = _with_tensors(_C.bitwise_and)
bitwise_or = _with_tensors(_C.bitwise_or)
bitwise_xor = _with_tensors(_C.bitwise_xor)


@operation(in_place=True)
def gt(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is greater than `other`."""
    return _C.lt(other, input)


@operation(in_place=True)
def ge(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is at least `other`."""
    return _C.le(other, input)


@operation(as_method=False)
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds, and `other` elsewhere.

    With the condition alone: where it holds, as a tensor of indices per dimension. Eager only.
    """
    if input is None and other is None:
        return (condition if condition.ndim else condition[None]).nonzero().unbind(1)
    if input is None or other is None:
        raise TypeError("where: expected both input and other, or neither")
    return _C.where(condition, input, other)


def _where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where the condition holds, and `other` elsewhere."""
    return _C.where(condition, self, other)


_where.__name__ = "where"
method(_where)


@operation(in_place=True)
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return _C.eq(input, False)


@operation(in_place=True)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether neither element is zero."""
    return input.bool() & other.bool()


@operation(in_place=True)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether at least one of the elements is not zero."""
    return input.bool() | other.bool()


@operation(in_place=True)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one of the elements is not zero."""
    return input.bool() ^ other.bool()


@operation(in_place=True)
def bitwise_not(input: Tensor) -> Tensor:
    """Each element with its bits inverted."""
    return ~input


@method
def __invert__(self: Tensor) -> Tensor:
    return self ^ (True if self.dtype is _C.bool else -1)


@operation()
def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return _C.ne(input, input)


@operation()
def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return input.abs() == math.inf if input.dtype.is_floating_point else _C.ne(input, input)


@operation()
def isposinf(input: Tensor) -> Tensor:
    """Whether each element is plus infinity."""
    return isinf(input) & (input > 0)


@operation()
def isneginf(input: Tensor) -> Tensor:
    """Whether each element is minus infinity."""
    return isinf(input) & (input < 0)


@operation()
def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return input.abs() < math.inf if input.dtype.is_floating_point else _C.eq(input, input)


def _check_tolerances(name: str, rtol: float, atol: float) -> None:
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"{name}: a tolerance cannot be negative; got {rtol=} and {atol=}")


@operation(widen=True)
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`. An infinity is close only to itself."""
    _require_one_dtype("isclose", input, other)
    _check_tolerances("isclose", rtol, atol)
    a, b = _as_float(input.detach()), _as_float(other.detach())
    gap = (a - b).abs()
    close = (input == other) | ((gap < math.inf) & (gap <= atol + rtol * b.abs()))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def _everywhere(test: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Whether the test holds for two tensors of one shape."""

    def holds(x: Tensor, y: Tensor) -> Tensor:
        return _C.eq(_C._reduce("count_nonzero", test(x, y), None, False), x.numel())

    return by_pieces(holds, Tensor.all, a, b)


@operation()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""

    def test(a: Tensor, b: Tensor) -> Tensor:
        if a.dtype.is_floating_point or b.dtype.is_floating_point:
            return isclose(a.double(), b.double(), rtol, atol, equal_nan)
        # Float64 would round large integers, but not the halves of their bits.
        a, b = a.long(), b.long()
        gap = (a // 2**32 - b // 2**32).double() * 2**32 + (a % 2**32 - b % 2**32)
        return gap.abs() <= atol + rtol * b.double().abs()

    _check_tolerances("allclose", rtol, atol)
    if input.shape != other.shape:
        input, other = broadcast_tensors(input, other)
    return bool(_everywhere(test, input, other))


@operation()
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return input.shape == other.shape and bool(_everywhere(_C.eq, input, other))


greater = _alias("greater", gt)
greater_equal = _alias("greater_equal", ge)
less = _alias("less", lt)
less_equal = _alias("less_equal", le)
not_equal = _alias("not_equal", ne)
