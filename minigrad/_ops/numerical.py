"""What numerical methods need: neighbouring floats, integration and histograms."""

from __future__ import annotations

import math

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data.limits import finfo
from minigrad._ops.definition import operation, widened
from minigrad._ops.shapes import differ, wrap_dim

__all__ = ["histc", "nextafter", "trapezoid", "trapz"]


@operation(in_place=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The float next to each element, on the side of `other`."""
    dtype = _C.result_type(input, other)
    if not dtype.is_floating_point:
        raise RuntimeError(f"nextafter: expected floats, got {dtype}")
    limits = finfo(dtype)
    x, goal = widened(input.to(dtype)), widened(other.detach().to(dtype))
    start = x.clamp(limits.min, limits.max)
    size = start.detach().abs()
    # A step of 0.625 to 1.25 gaps rounds to one. Scaling keeps it from underflowing.
    scale = _C.where(size < 1, size.new_full((), 4 / limits.eps), 1)
    step = (size * scale * (0.625 * limits.eps)).maximum(scale * limits.tiny * limits.eps)
    moved = widened(((start * scale + _C.where(goal > x, step, -step)) / scale).to(dtype))
    moved = _C.where(moved == 0, start * 0, moved)  # a zero keeps the sign
    moved = _C.where(x.isinf(), start, moved)
    return _C.where((x == goal) | goal.isnan(), goal, moved).to(dtype)


@operation(as_method=False, widen=True)
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """The integral along `dim` by the trapezoidal rule, over the points `x` or in steps of `dx`."""
    if x is not None and dx is not None:
        raise TypeError("trapezoid: expected x or dx, got both")
    if y.dtype is _C.bool or (x is not None and x.dtype is _C.bool):
        raise RuntimeError("trapezoid: expected numbers, got bool")
    dim = wrap_dim("trapezoid", dim, y.ndim)
    before = (slice(None),) * dim
    heights = y[(*before, slice(1, None))] + y[(*before, slice(None, -1))]
    if x is None:
        return heights.sum(dim) * ((1 if dx is None else dx) / 2)
    if x.ndim == 1:
        if differ(x.shape, [y.shape[dim]]):
            raise RuntimeError(f"trapezoid: expected {y.shape[dim]} points, got {x.shape[0]}")
        x = x.reshape(*(size if d == dim else 1 for d, size in enumerate(y.shape)))
    x = x[(None,) * (y.ndim - x.ndim)]
    return (heights * x.diff(dim=dim)).sum(dim) / 2


trapz = trapezoid


@operation(widen=True)
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements lie in each of equal bins, which by default span all of them."""
    x = input.detach().flatten()
    if min == max and x.shape[0] != 0:
        min, max = x.min().item(), x.max().item()
    if min == max:
        min, max = min - 1, max + 1
    if bins < 1 or not (min < max and math.isfinite(max - min)):
        raise RuntimeError(f"histc: expected bins and a finite range, got {bins}, {min} and {max}")
    inside = (x >= min) & (x <= max)
    places = _C.where(inside, (x - min) * bins / (max - min), 0).long().clamp(max=bins - 1)
    return places.new_zeros(bins).scatter_add(0, places, inside.long()).to(x.dtype)
