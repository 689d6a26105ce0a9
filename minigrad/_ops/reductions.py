"""Sums, extremes, statistics and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

from minigrad import _C
from minigrad._C import Tensor, amax, amin, argmax, argmin, log_softmax, mean, softmax, sum
from minigrad._ops.arithmetic import _require_floats
from minigrad._ops.definition import Dims, operation
from minigrad._ops.logic import logical_not

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "log_softmax", "max", "mean", "min", "norm",
    "softmax", "sum",
]  # fmt: skip


class Extremes(NamedTuple):
    """What `max` and `min` give along a dimension."""

    values: Tensor
    indices: Tensor


def _count_is_zero(flags: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    over_nothing = isinstance(dim, Sequence) and not dim  # which sum() takes to mean everything
    return _C.eq(flags if over_nothing else flags.sum(dim, keepdim), 0)


def _as_verdict(flags: Tensor, input: Tensor) -> Tensor:
    return flags.byte() if input.dtype is _C.uint8 else flags


@operation()
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, over these dimensions or all."""
    return _as_verdict(~_count_is_zero(_C.ne(input, False), dim, keepdim), input)


@operation()
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, over these dimensions or all."""
    return _as_verdict(_count_is_zero(logical_not(input), dim, keepdim), input)


def _along(input: Tensor, positions: Tensor, dim: int, keepdim: bool) -> Extremes:
    values = input.gather(dim, positions)
    if keepdim:
        return Extremes(values, positions)
    return Extremes(_C._as_new(values.squeeze(dim)), positions.squeeze(dim))


def _is_along(dim: int | Tensor | None, keepdim: bool, name: str) -> TypeGuard[int]:
    along = dim is not None and not isinstance(dim, Tensor)
    if keepdim and not along:
        raise TypeError(f"{name}: keepdim needs a dimension")
    return along


@operation()
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; or along `dim` values and indices; or with a tensor, `maximum`."""
    if _is_along(dim, keepdim, "max"):
        return _along(input, input.argmax(dim, True), dim, keepdim)
    return input.amax() if dim is None else _C.maximum(input, dim)


@operation()
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; or along `dim` values and indices; or with a tensor, `minimum`."""
    if _is_along(dim, keepdim, "min"):
        return _along(input, input.argmin(dim, True), dim, keepdim)
    return input.amin() if dim is None else _C.minimum(input, dim)


def _off_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function that is 0 at 0, with the gradient 0 there in place of an infinite one."""
    if not _C.is_grad_enabled():
        return function(x)
    is_zero = _C.eq(x, 0)
    return _C.where(is_zero, 0, function(_C.where(is_zero, 1, x)))


@operation()
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of the elements, over these dimensions or all. Its gradient at zero is zero."""
    _require_floats("norm", input)
    if p is None or p == "fro" or p == 2:
        return _off_zero(_C.sqrt, (input * input).sum(dim, keepdim))
    if isinstance(p, str):
        raise NotImplementedError(f"norm: p={p!r} is not supported")
    order, sizes = p, input.abs()
    if math.isinf(order):
        return sizes.amax(dim, keepdim) if order > 0 else sizes.amin(dim, keepdim)
    if order in (0, 1):
        return (sizes if order else sizes.sign()).sum(dim, keepdim)
    if order < 0:
        return (sizes**order).sum(dim, keepdim) ** (1 / order)
    total = _off_zero(lambda x: x**order, sizes).sum(dim, keepdim)
    return _off_zero(lambda x: x ** (1 / order), total)
