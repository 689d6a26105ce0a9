"""Arithmetic and rounding, element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minigrad import _C
from minigrad._C import Tensor, abs, add, ceil, floor, floor_divide, mul, neg, sign, sub, trunc
from minigrad._data.limits import finfo
from minigrad._ops.definition import Operand, operation

__all__ = [
    "abs", "absolute", "add", "addcdiv", "addcmul", "ceil", "clamp", "clamp_max", "clamp_min",
    "clip", "conj",
    "div", "divide", "floor", "floor_divide", "fmod", "frac", "lerp", "maximum", "minimum",
    "mul", "multiply", "nan_to_num", "neg", "negative", "pow", "reciprocal", "remainder", "round",
    "rsub", "sgn", "sign", "square", "sub", "subtract", "true_divide", "trunc",
]  # fmt: skip

_F = TypeVar("_F", bound=Callable[..., Any])


def _alias(name: str, function: _F) -> _F:
    """Give a method, and its in-place form, a second name."""
    for suffix in ("", "_"):
        setattr(Tensor, name + suffix, getattr(Tensor, function.__name__ + suffix))
    return function


def _with_tensors(native: _F, *, first: bool = False, both: bool = False) -> _F:
    """The core takes a number for either operand. As in PyTorch, this needs a tensor among them."""

    @functools.wraps(native)
    def function(*args: Any, **kwargs: Any) -> Any:
        given = [isinstance(x, Tensor) for x in (*args, *kwargs.values())]
        if not (all(given) if both else any(given[:1] if first else given)):
            which = "both operands" if both else "the first operand" if first else "an operand"
            raise TypeError(f"{native.__name__}: {which} must be of type Tensor")
        return native(*args, **kwargs)

    function.__module__ = "minigrad"
    return cast(_F, _C._Operation(function, native, (), 0b11 if both else 0b01, False))


def _require_floats(name: str, *tensors: Tensor) -> None:
    if not any(tensor.dtype.is_floating_point for tensor in tensors):
        raise RuntimeError(f"{name}: expected a floating-point tensor, got {tensors[0].dtype}")


def _require_one_dtype(name: str, a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype:
        raise RuntimeError(f"{name}: expected one dtype, got {a.dtype} and {b.dtype}")


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype.is_floating_point else _C._cast(x, _C.get_default_dtype())


def _number_like(x: Tensor, number: float) -> Tensor:
    return _C._full((), number, x.dtype, x.device)


pow = _with_tensors(_C.pow)
remainder = _with_tensors(_C.remainder)
fmod = _with_tensors(_C.fmod, first=True)
maximum = _with_tensors(_C.maximum, both=True)
minimum = _with_tensors(_C.minimum, both=True)


@operation(native=_C.div, unless=("rounding_mode",))
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """The quotient: exact, or rounded down ("floor") or towards zero ("trunc")."""
    if rounding_mode is None:
        return _C.div(input, other)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(f"div: rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
    rest = _C.fmod(input, other)
    if rest.dtype.is_floating_point:
        return trunc(_C.div(input, other))
    return floor_divide(input - rest, other)


@operation(native=Tensor.div_, unless=("rounding_mode",))
def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """The same operation in place. Returns the tensor."""
    if rounding_mode is None:
        return input.div_(other)
    quotient = div(input.clone(), other, rounding_mode=rounding_mode)
    if quotient.ndim > input.ndim or not _C.can_cast(quotient.dtype, input.dtype):
        raise RuntimeError(
            f"div_: cannot store {quotient.dtype} {tuple(quotient.shape)} in "
            f"{input.dtype} {tuple(input.shape)}"
        )
    return input.copy_(quotient)


@operation(as_method=False)
def rsub(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@operation(in_place=True)
def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    return input**2


@operation(in_place=True)
def reciprocal(input: Tensor) -> Tensor:
    """One over each element."""
    return 1 / input


@operation(in_place=True)
def frac(input: Tensor) -> Tensor:
    """What `trunc` cuts off."""
    return _C._apply("frac", [input])[0] if input.dtype.is_floating_point else input - input


@operation(in_place=True, widen=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Each element, rounded to so many decimal places. A half goes to the even neighbour."""
    if decimals:
        _require_floats("round", input)
        scale: float = 10.0 ** math.fabs(decimals)
        return round(input * scale) / scale if decimals > 0 else round(input / scale) * scale
    return _C._apply("round", [input])[0]


@operation(in_place=True)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element, moved into the range from `min` to `max`."""
    if min is None and max is None:
        raise RuntimeError("clamp: expected at least one of min and max")
    if input.dtype.is_floating_point and not (isinstance(min, Tensor) or isinstance(max, Tensor)):
        low = _number_like(input, -math.inf if min is None else min)
        high = _number_like(input, math.inf if max is None else max)
        return _C._apply("clamp", [input, low, high])[0]
    if min is not None:
        input = _C.where((input < min) | _C.ne(min, min), min, input)
    if max is not None:
        input = _C.where((input > max) | _C.ne(max, max), max, input)
    return input


@operation(in_place=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Each element, raised to at least `min`."""
    return clamp(input, min)


@operation(in_place=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Each element, lowered to at most `max`."""
    return clamp(input, None, max)


@operation(in_place=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities: by default with zero and the extremes of the dtype."""
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = finfo(input.dtype).max
    result = _C.where(input != input, nan or 0.0, input)
    result = _C.where(input == math.inf, largest if posinf is None else posinf, result)
    return _C.where(input == -math.inf, -largest if neginf is None else neginf, result)


@operation()
def conj(input: Tensor) -> Tensor:
    """The tensor itself, since all tensors are real."""
    return input


@operation(in_place=True, widen=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return input + tensor1 * tensor2 * value


@operation(in_place=True, widen=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    _require_floats("addcdiv", tensor1, tensor2)
    return input + tensor1 / tensor2 * value


@operation(in_place=True, widen=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, which is exact at the weights 0 and 1."""
    _require_floats("lerp", input)
    _require_one_dtype("lerp", input, end)
    if not isinstance(weight, Tensor):
        weight = _number_like(input, weight)
    operands = input, end, weight
    dtype = _C.promote_types(input.dtype, weight.dtype) if weight.ndim else input.dtype
    return _C._apply("lerp", [x.to(dtype) for x in operands])[0]


absolute = _alias("absolute", abs)
clip = _alias("clip", clamp)
divide = _alias("divide", div)
multiply = _alias("multiply", mul)
negative = _alias("negative", neg)
sgn = _alias("sgn", sign)
subtract = _alias("subtract", sub)
true_divide = _alias("true_divide", _C.div)
Tensor.__rdiv__ = Tensor.__rtruediv__  # type: ignore[attr-defined]
