"""New tensors that are filled with a pattern."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import DeviceLike, checked_device, checked_dtype, finished, tensor
from minigrad._formats import preserve_format, strided
from minigrad._ops.definition import _into, method, whole

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "logspace", "ones",
    "ones_like", "scalar_tensor", "zeros", "zeros_like",
]  # fmt: skip

Shape = Sequence[int]


def shape_of(sizes: tuple[Any, ...], size: Shape | None) -> Shape:
    """The shape in `zeros(2, 3)`, `zeros((2, 3))` or `zeros(size=(2, 3))`."""
    if size is not None:
        return size
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _dtype_of(*numbers: Any) -> _C.dtype:
    if any(isinstance(n, float | np.floating) for n in numbers):
        return _C.get_default_dtype()
    if any(isinstance(n, Tensor) and n.dtype.is_floating_point for n in numbers):
        return _C.get_default_dtype()
    truths = (isinstance(n, bool | np.bool_) or getattr(n, "dtype", 0) is _C.bool for n in numbers)
    return _C.bool if all(truths) else _C.int64


def _made(
    name: str,
    make: Callable[[_C.dtype, _C.device], Tensor],
    natural: _C.dtype,
    *,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    layout: object = None,
    out: Tensor | None = None,
) -> Tensor:
    """What `make` gives, under the options that all of these functions take."""
    if layout not in (None, strided):
        raise NotImplementedError(f"{name}: the layout {layout} is not supported")
    if isinstance(out, Tensor):
        natural, device = out.dtype, out.device if device is None else device
    result = make(checked_dtype(dtype) or natural, checked_device(device))
    return finished(result if out is None else _into(name, result, out), requires_grad)


def full(size: Shape, fill_value: Any, **options: Any) -> Tensor:
    """A tensor of this shape with one value everywhere.

    The options are `dtype`, `device`, `requires_grad` and `out`, and without any effect
    `layout=strided` and `pin_memory`.
    """

    def make(dtype: _C.dtype, device: _C.device) -> Tensor:
        if isinstance(fill_value, Tensor) and not fill_value.ndim:  # a program cannot read it
            return _C._full(size, 0, dtype, device).copy_(fill_value.detach())
        return _C._full(size, fill_value, dtype, device)

    return _made("full", make, _dtype_of(fill_value), **options)


def scalar_tensor(s: Any, **options: Any) -> Tensor:
    """A 0-d tensor that holds this number. Unlike with `full`, its dtype is by default a float."""
    return full((), s, **options | {"dtype": options.get("dtype") or _C.get_default_dtype()})


def zeros(*sizes: Any, size: Shape | None = None, **options: Any) -> Tensor:
    """A tensor of zeros. The options are those of `full`."""
    return full(shape_of(sizes, size), 0.0, **options)


def ones(*sizes: Any, size: Shape | None = None, **options: Any) -> Tensor:
    """A tensor of ones. The options are those of `full`."""
    return full(shape_of(sizes, size), 1.0, **options)


def empty(*sizes: Any, memory_format: Any = None, **options: Any) -> Tensor:
    """A tensor that is to be overwritten. It holds zeros, so that both modes agree on it."""
    if memory_format is None:
        return zeros(*sizes, **options)
    return zeros_like(zeros(*sizes, **options), memory_format=memory_format, **options)


def options_like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    dtype, device = options.get("dtype") or input.dtype, options.get("device")
    return {**options, "dtype": dtype, "device": input.device if device is None else device}


def made_like(make: Callable[..., Tensor], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """What `make` gives for the shape of `input`, laid out in memory like it."""
    given: object = input
    if not isinstance(given, Tensor):
        raise TypeError(f"expected a tensor to take the shape of, got {type(given).__name__}")
    requires_grad = options.pop("requires_grad", False)
    layout = options.pop("memory_format", None) or preserve_format
    result = make(input.shape, *args, **options_like(input, options))
    if layout is preserve_format:
        return finished(_C._arranged_like(result, input), requires_grad)
    return finished(result.contiguous(layout), requires_grad)


@whole
def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    """As `full`, with the shape of `input` and by default its dtype and device."""
    return made_like(full, input, fill_value, **options)


@whole
def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Zeros with the shape of `input` and by default its dtype and device."""
    return full_like(input, 0, **options)


@whole
def ones_like(input: Tensor, **options: Any) -> Tensor:
    """Ones with the shape of `input` and by default its dtype and device."""
    return full_like(input, 1, **options)


@whole
def empty_like(input: Tensor, **options: Any) -> Tensor:
    """As `empty`, with the shape of `input` and by default its dtype and device."""
    return full_like(input, 0, **options)


def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """The numbers from `start` up to but without `end`, or with one argument from 0."""
    if end is None:
        start, end = 0, start
    make = functools.partial(_C._arange, start, end, step)
    return _made("arange", make, _dtype_of(start, end, step), **options)


def _spaced(
    name: str, start: Any, end: Any, steps: Any, base: float | None, options: dict[str, Any]
) -> Tensor:
    if not hasattr(steps, "__index__"):
        raise TypeError(f"{name}: expected a whole number of steps, got {steps!r:.60}")
    if isinstance(steps, int) and steps < 0:
        raise RuntimeError(f"{name}: expected at least 0 steps, got {steps}")

    def make(dtype: _C.dtype, device: _C.device) -> Tensor:
        first, last, gaps = (tensor(x, _C.float64, device) for x in (start, end, steps - 1))
        if first.ndim or last.ndim:
            raise RuntimeError(f"{name}: expected numbers or 0-d tensors as start and end")
        if not dtype.is_floating_point:
            first, last = first.trunc(), last.trunc()
        # Each half counts from its own end, so that both ends are exact.
        i, step = arange(steps, dtype=_C.float64, device=device), (last - first) / gaps.clamp(1)
        values = _C.where(i < (gaps / 2).clamp(1), first + i * step, last - (gaps - i) * step)
        return _C._cast(values if base is None else base**values, dtype)

    return _made(name, make, _C.get_default_dtype(), **options)


def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """So many evenly spaced numbers from `start` to `end`. The options are those of `full`."""
    return _spaced("linspace", start, end, steps, None, options)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    """`base` to the power of each number that `linspace` gives."""
    return _spaced("logspace", start, end, steps, base, options)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """A matrix with ones on the diagonal and zeros elsewhere. The options are those of `full`."""

    def make(dtype: _C.dtype, device: _C.device) -> Tensor:
        result = _C._full((n, n if m is None else m), 0, dtype, device)
        result.diagonal().fill_(1)
        return result

    return _made("eye", make, _C.get_default_dtype(), **options)


@method
def new_tensor(self: Tensor, data: Any, **options: Any) -> Tensor:
    """A copy of `data`, by default with the tensor's dtype and device."""
    return _made(
        "new_tensor", functools.partial(tensor, data), self.dtype, **options_like(self, options)
    )


@method
def new_full(self: Tensor, size: Shape, fill_value: Any, **options: Any) -> Tensor:
    """One value in this shape, by default with the tensor's dtype and device."""
    return full(size, fill_value, **options_like(self, options))


@method
def new_empty(self: Tensor, *sizes: Any, **options: Any) -> Tensor:
    """As `empty`, by default with the tensor's dtype and device."""
    return empty(*sizes, **options_like(self, options))


@method
def new_zeros(self: Tensor, *sizes: Any, **options: Any) -> Tensor:
    """Zeros of this shape, by default with the tensor's dtype and device."""
    return zeros(*sizes, **options_like(self, options))


@method
def new_ones(self: Tensor, *sizes: Any, **options: Any) -> Tensor:
    """Ones of this shape, by default with the tensor's dtype and device."""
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
