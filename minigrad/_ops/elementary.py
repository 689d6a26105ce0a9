"""Roots, exponentials, and trigonometric and special functions."""

from __future__ import annotations

import math

from minigrad import _C

from minigrad._C import (  # isort: skip
    Tensor, acos, acosh, asin, asinh, atan, atanh, cos, cosh, erf, erfc, erfinv, exp, exp2, expm1,
    lgamma, log, log1p, log2, log10, relu, rsqrt, sigmoid, sin, sinh, sqrt, tan, tanh,
)  # fmt: skip
from minigrad._ops.arithmetic import _alias, _as_float, _number_like, _with_tensors, clamp
from minigrad._ops.definition import Operand, operation

__all__ = [
    "acos", "acosh", "arccos", "arcsin", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "cos", "cosh", "deg2rad", "digamma", "erf", "erfc", "erfinv", "exp", "exp2",
    "expm1", "lgamma", "log", "log1p", "log2", "log10", "logaddexp", "logit", "rad2deg", "relu",
    "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh", "xlogy",
]  # fmt: skip

atan2 = _with_tensors(_C.atan2, both=True)


@operation(widen=True)
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    dtype = _C.result_type(input, other)
    return _C._apply("logaddexp", [_as_float(x.to(dtype)) for x in (input, other)])[0]


@operation(in_place=True, widen=True)
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, but 0 where `input` is 0 and `other` is not NaN."""
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        raise TypeError("xlogy: an operand must be of type Tensor")
    one = _number_like(_as_float(_C.mul(input, other)), 1)  # of the result's dtype
    y = other.to(one.dtype) if isinstance(other, Tensor) else one * other
    spoils = _C.eq(input, 0) & ((y <= 0) | (y == math.inf))
    return input * log(_C.where(spoils, one, y))


@operation(in_place=True, widen=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    p = _as_float(input) if eps is None else clamp(_as_float(input), eps, 1 - eps)
    return log(p / (1 - p))


@operation(in_place=True)
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    x = _as_float(input)
    return _C._apply("polygamma", [_number_like(x, 0), x])[0]


@operation(widen=True)
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return input * (math.pi / 180)


@operation(widen=True)
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return input * (180 / math.pi)


arccos = _alias("arccos", acos)
arcsin = _alias("arcsin", asin)
arctan = _alias("arctan", atan)
arctan2 = _alias("arctan2", atan2)
arctanh = _alias("arctanh", atanh)
