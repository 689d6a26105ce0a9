"""Comparisons, and logical and bitwise operations."""

from __future__ import annotations

import math

from minigrad import _C
from minigrad._C import Tensor, bitwise_and, bitwise_or, bitwise_xor, eq, le, lt, ne, where
from minigrad._ops.definition import Operand, method, operation

__all__ = [
    "allclose", "bitwise_and", "bitwise_or", "bitwise_xor", "eq", "equal", "ge", "gt", "isfinite",
    "isnan", "le", "logical_not", "lt", "ne", "where",
]  # fmt: skip


@operation()
def gt(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is greater than `other`."""
    return _C.lt(other, input)


@operation()
def ge(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is at least `other`."""
    return _C.le(other, input)


@operation()
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return _C.eq(input, False)


@operation()
def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return _C.ne(input, input)


@operation()
def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return input.abs() < math.inf if input.dtype.is_floating_point else _C.eq(input, input)


@operation()
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return input.shape == other.shape and bool(_C.eq(input, other).all())


@operation()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `|input - other| <= atol + rtol * |other|` everywhere."""
    a, b = (_C._cast(x.detach(), _C.float64) for x in (input, other))
    close = _C.eq(a, b) | (isfinite(b) & ((a - b).abs() <= atol + rtol * b.abs()))
    return bool((close | (isnan(a) & isnan(b) & equal_nan)).all())


@method
def __invert__(self: Tensor) -> Tensor:
    return self ^ (True if self.dtype is _C.bool else -1)
