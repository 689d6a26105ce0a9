"""Arithmetic and rounding, element by element."""

from __future__ import annotations

from minigrad import _C
from minigrad._C import (
    Tensor,
    abs,
    add,
    div,
    floor,
    floor_divide,
    maximum,
    minimum,
    mul,
    neg,
    pow,
    remainder,
    sign,
    sub,
)
from minigrad._ops.definition import Operand, operation

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "div", "floor",
    "floor_divide", "lerp", "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "remainder",
    "sign", "square", "sub",
]  # fmt: skip


def _require_floats(name: str, *tensors: Tensor) -> None:
    if not any(tensor.dtype.is_floating_point for tensor in tensors):
        raise RuntimeError(f"{name}: expected a floating-point tensor, got {tensors[0].dtype}")


def _require_one_dtype(name: str, a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype:
        raise RuntimeError(f"{name}: expected one dtype, got {a.dtype} and {b.dtype}")


@operation(in_place=True)
def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    return input**2


@operation(in_place=True)
def reciprocal(input: Tensor) -> Tensor:
    """One over each element."""
    return 1 / input


@operation(in_place=True)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element, moved into the range from `min` to `max`."""
    if min is None and max is None:
        raise RuntimeError("clamp: expected at least one of min and max")
    if min is not None:
        input = _C.where((input < min) | _C.ne(min, min), min, input)
    if max is not None:
        input = _C.where((input > max) | _C.ne(max, max), max, input)
    return input


@operation(in_place=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Each element, raised to at least `min`."""
    return clamp(input, min=min)


@operation(in_place=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Each element, lowered to at most `max`."""
    return clamp(input, max=max)


@operation(in_place=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return input + tensor1 * tensor2 * value


@operation(in_place=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    _require_floats("addcdiv", tensor1, tensor2)
    return input + tensor1 / tensor2 * value


@operation(in_place=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, which is exact at the weights 0 and 1."""
    _require_floats("lerp", input)
    _require_one_dtype("lerp", input, end)
    gap = end - input
    if isinstance(weight, Tensor):
        return _C.where(weight < 0.5, input + gap * weight, end - gap * (1 - weight))
    return input + gap * weight if weight < 0.5 else end - gap * (1 - weight)
