"""Roots, exponentials, and trigonometric and special functions."""

from __future__ import annotations

from minigrad._C import Tensor, cos, erf, exp, log, relu, sigmoid, sin, sqrt, tanh
from minigrad._ops.definition import operation

__all__ = ["cos", "erf", "exp", "log", "relu", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"]


@operation(in_place=True)
def rsqrt(input: Tensor) -> Tensor:
    """One over the square root of each element."""
    return 1 / input.sqrt()
