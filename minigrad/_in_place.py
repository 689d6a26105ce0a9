"""The operations in which update rules are written: as functions, as methods, and in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._composed import Dims, Operand, clamp, square
from minigrad._tensor import _in_place, _method, _property

__all__ = [
    "addcdiv", "addcmul", "clamp_max", "clamp_min", "dot", "lerp", "norm", "reciprocal", "rsqrt",
]  # fmt: skip


def _require_floats(name: str, *tensors: Tensor) -> None:
    if not any(tensor.dtype.is_floating_point for tensor in tensors):
        raise RuntimeError(f"{name}: expected a floating-point tensor, got {tensors[0].dtype}")


def _require_one_dtype(name: str, a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype:
        raise RuntimeError(f"{name}: expected one dtype, got {a.dtype} and {b.dtype}")


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return input + tensor1 * tensor2 * value


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    _require_floats("addcdiv", tensor1, tensor2)
    return input + tensor1 / tensor2 * value


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, which is exact at the weights 0 and 1."""
    _require_floats("lerp", input)
    _require_one_dtype("lerp", input, end)
    gap = end - input
    if isinstance(weight, Tensor):
        return _C.where(weight < 0.5, input + gap * weight, end - gap * (1 - weight))
    return input + gap * weight if weight < 0.5 else end - gap * (1 - weight)


def reciprocal(input: Tensor) -> Tensor:
    """One over each element."""
    return 1 / input


def rsqrt(input: Tensor) -> Tensor:
    """One over the square root of each element."""
    return 1 / input.sqrt()


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Each element, raised to at least `min`."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Each element, lowered to at most `max`."""
    return clamp(input, max=max)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    if input.ndim != 1 or tensor.ndim != 1:
        raise RuntimeError(
            f"dot: expected vectors, got {tuple(input.shape)} and {tuple(tensor.shape)}"
        )
    _require_one_dtype("dot", input, tensor)
    return input @ tensor


def _off_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function that is 0 at 0, with the gradient 0 there in place of an infinite one."""
    if not _C.is_grad_enabled():
        return function(x)
    is_zero = _C.eq(x, 0)
    return _C.where(is_zero, 0, function(_C.where(is_zero, 1, x)))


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


@_method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """The tensor with the dtype of `other`; itself if it has that already."""
    return self.to(other)


@_property
def is_sparse(self: Tensor) -> bool:
    """False, since every tensor is dense."""
    return False


def _on_a_copy(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a change in place: the backward pass may need the elements that it overwrites."""

    @functools.wraps(function)
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(input.clone() if _C.is_grad_enabled() else input, *args, **kwargs)

    return call


for _name in __all__:
    _method(globals()[_name])
for _function in addcdiv, addcmul, clamp_max, clamp_min, lerp:
    _in_place(_function)
for _unary in reciprocal, rsqrt, square:
    _in_place(_on_a_copy(_unary))
