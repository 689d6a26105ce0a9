"""New tensors that are filled with a pattern."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import DeviceLike, checked_device, checked_dtype, finished
from minigrad._formats import preserve_format
from minigrad._ops.definition import method

__all__ = [
    "arange", "empty", "empty_like", "full", "full_like", "ones", "ones_like", "zeros",
    "zeros_like",
]  # fmt: skip

Shape = Sequence[int]


def shape_of(sizes: tuple[Any, ...], size: Shape | None) -> Shape:
    """The shape in `zeros(2, 3)`, `zeros((2, 3))` or `zeros(size=(2, 3))`."""
    if size is not None:
        return size
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _dtype_of(*numbers: Any) -> _C.dtype:
    if any(isinstance(n, float | np.floating) for n in numbers):
        return _C.float32
    if any(isinstance(n, Tensor) and n.dtype.is_floating_point for n in numbers):
        return _C.float32
    return _C.bool if all(isinstance(n, bool | np.bool_) for n in numbers) else _C.int64


def full(
    size: Shape,
    fill_value: Any,
    *,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of this shape with one value everywhere."""
    dtype = checked_dtype(dtype) or _dtype_of(fill_value)
    result = _C._full(size, fill_value, dtype, checked_device(device))
    return finished(result, requires_grad)


def zeros(*sizes: Any, size: Shape | None = None, **options: Any) -> Tensor:
    """A tensor of zeros. The options are those of `full`."""
    return full(shape_of(sizes, size), 0.0, **options)


def ones(*sizes: Any, size: Shape | None = None, **options: Any) -> Tensor:
    """A tensor of ones. The options are those of `full`."""
    return full(shape_of(sizes, size), 1.0, **options)


def empty(*sizes: Any, size: Shape | None = None, **options: Any) -> Tensor:
    """A tensor that is to be overwritten. It holds zeros, so that both modes agree on it."""
    return zeros(*sizes, size=size, **options)


def options_like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    dtype, device = options.get("dtype") or input.dtype, options.get("device") or input.device
    return {**options, "dtype": dtype, "device": device}


def made_like(make: Callable[..., Tensor], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """What `make` gives for the shape of `input`, laid out in memory like it."""
    requires_grad = options.pop("requires_grad", False)
    layout = options.pop("memory_format", None) or preserve_format
    result = make(input.shape, *args, **options_like(input, options))
    if layout is preserve_format:
        return finished(_C._arranged_like(result, input), requires_grad)
    return finished(result.contiguous(layout), requires_grad)


def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    """As `full`, with the shape of `input` and by default its dtype."""
    return made_like(full, input, fill_value, **options)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Zeros with the shape of `input` and by default its dtype."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """Ones with the shape of `input` and by default its dtype."""
    return full_like(input, 1, **options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """As `empty`, with the shape of `input` and by default its dtype."""
    return full_like(input, 0, **options)


def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The numbers from `start` up to but without `end`, or with one argument from 0."""
    if end is None:
        start, end = 0, start
    dtype = dtype or _dtype_of(start, end, step)
    return finished(_C._arange(start, end, step, dtype, checked_device(device)), requires_grad)


@method
def new_zeros(self: Tensor, *sizes: Any, **options: Any) -> Tensor:
    """Zeros of this shape, by default with the tensor's dtype."""
    return zeros(*sizes, **options_like(self, options))


@method
def new_ones(self: Tensor, *sizes: Any, **options: Any) -> Tensor:
    """Ones of this shape, by default with the tensor's dtype."""
    return ones(*sizes, **options_like(self, options))


@method
def fill_(self: Tensor, value: Tensor | float) -> Tensor:
    """Set every element to `value`."""
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_: expected a 0-d value, got shape {tuple(value.shape)}")
    return self.copy_(value)


@method
def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return self.copy_(0)
