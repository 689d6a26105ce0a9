"""Padding, interpolation, and rearranging pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._formats import contiguous_format
from minigrad._ops.creation import arange
from minigrad._ops.shapes import differ
from minigrad.nn.functional._arguments import (
    Sizes,
    are_known,
    composed,
    function,
    per_dimension,
    repeated,
    spatial_dims,
)

__all__ = ["interpolate", "pad", "pixel_shuffle", "pixel_unshuffle", "unfold"]

_CACHED_PIXELS = 1 << 16  # tuned on RGB images, for an L2 cache of about 1 MB

# For each mode, the method of the `resize` primitive, and the spatial dimensions that it needs.
_MODES = {
    "area": ("area", None),
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def _cropped(x: Tensor, dim: int, before: int, after: int) -> tuple[Tensor, int, int]:
    """Cuts off what negative amounts say, and gives the amounts that are left to add."""
    first, last = (max(-amount, 0) if are_known(amount) else 0 for amount in (before, after))
    if not first and not last:
        return x, before, after
    return x.narrow(dim, first, x.shape[dim] - first - last), before + first, after + last


def _padded_with(value: float, x: Tensor, dim: int, before: int, after: int) -> Tensor:
    x, before, after = _cropped(x, dim, before, after)
    filler = _C._full((), value, x.dtype, x.device)
    first, last = (filler.expand(*x.shape[:dim], n, *x.shape[dim + 1 :]) for n in (before, after))
    return _C.cat([first, x, last], dim)


def _padded_from_itself(mode: str, x: Tensor, dim: int, before: int, after: int) -> Tensor:
    if mode == "circular":
        x, before, after = _cropped(x, dim, before, after)
    size = x.shape[dim]
    if are_known(size, before, after):
        most = {"reflect": size - 1, "circular": size}.get(mode, math.inf)
        if max(before, after) > most or min(size, before + size + after) < 1:
            raise RuntimeError(f"pad: cannot {mode}-pad a size of {size} by {before} and {after}")
    places, last = arange(-before, size + after, device=x.device), size - 1
    if mode == "reflect":
        return x.index_select(dim, last - (last - places.abs()).abs())
    return x.index_select(dim, places % size if mode == "circular" else places.clamp(0, last))


@function
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Add (before, after) elements to each of the last dimensions, starting with the very last.

    A negative amount crops. The other modes are "reflect", "replicate" and "circular".
    """
    count = len(pad) // 2
    if len(pad) % 2 or count > input.ndim:
        raise RuntimeError(f"pad: expected two amounts each for at most {input.ndim} dimensions")
    if mode != "constant":
        if value:
            raise RuntimeError(f"pad: mode {mode!r} takes no value")
        if mode not in ("reflect", "replicate", "circular") or input.ndim - count not in (1, 2):
            raise NotImplementedError(
                f"pad: mode {mode!r} is not supported for {count} of {input.ndim} dimensions"
            )
    x = input
    for back in range(count):
        side = x.ndim - 1 - back, pad[2 * back], pad[2 * back + 1]
        if mode != "constant":
            x = _padded_from_itself(mode, x, *side)
        elif not are_known(*side) or any(side[1:]):
            x = _padded_with(value or 0, x, *side)
    return x.clone() if x is input else x


def _resized_along(x: Tensor, dim: int, size: int, scale: float, **settings: Any) -> Tensor:
    return _C._apply("resize", [x], dim=x.ndim + dim, size=size, scale_factor=scale, **settings)[0]


def resized(
    x: Tensor,
    sizes: Sequence[int],
    method: str,
    scales: Sequence[float] = (),
    aligned: bool = False,
) -> Tensor:
    """Gives the last dimensions these sizes, one at a time."""
    order = range(-len(sizes), 0)
    # The last dimension is the dearest per element, so it goes when there are fewest of them.
    grows = not are_known(sizes[-1], x.shape[-1]) or sizes[-1] > x.shape[-1]
    for d in reversed(order) if grows else order:
        scale = scales[d] if scales else 0.0
        x = _resized_along(x, d, sizes[d], scale, method=method, align_corners=aligned)
    return x


def _resized_bytes(
    images: Tensor, sizes: Sequence[int], method: str, scales: Sequence[float], aligned: bool
) -> Tensor:
    """As in PyTorch and Pillow, the width goes first, and each pass rounds and clips."""
    x = images.float()
    for d in -1, -2:  # each in the place of the height, where the kernel is vectorized
        scale = scales[d] if scales else 0.0
        x = _resized_along(x.mT, -2, sizes[d], scale, method=method, align_corners=aligned)
        x = x.add_(0.5).floor_().clamp_(0, 255)
    return x.to(_C.uint8)


def by_images(function: Callable[..., Tensor], pixels: int, *batches: Tensor) -> Tensor:
    """`function(*batches)`, for a few images at a time, so that its steps stay in the cache."""
    if _recording.state.recording is not None or len(batches[0]) * pixels <= _CACHED_PIXELS:
        return function(*batches)
    count = max(_CACHED_PIXELS // pixels, 1)
    parts = list(map(function, *(batch.split(count) for batch in batches)))
    return _C.cat(parts) if len(parts) > 1 else parts[0]


@composed
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the spatial dimensions of an (N, C, ...) input, to a size or by a factor.

    The modes are "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic".
    With `antialias`, "bilinear" and "bicubic" average over all that they shrink, as Pillow does.
    """
    count = input.ndim - 2
    if mode not in _MODES or not 1 <= count <= 3 or _MODES[mode][1] not in (None, count):
        raise NotImplementedError(f"interpolate: no mode {mode!r} for shape {tuple(input.shape)}")
    if antialias and _MODES[mode][1] != 2:
        raise ValueError(f"interpolate: antialias needs bilinear or bicubic, got {mode!r}")
    if align_corners is not None and _MODES[mode][1] is None:
        raise ValueError(f"interpolate: mode {mode!r} takes no align_corners")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate: expected either a size, or a scale_factor and its options")
    sizes = given = repeated(scale_factor if size is None else size, count)
    if len(given) != count:
        raise ValueError(f"interpolate: expected {count} sizes or factors, got {given}")
    if size is None:  # a free size can be multiplied only by an integer
        pairs = zip(input.shape[2:], given, strict=True)
        sizes = tuple(n * int(k) if k == int(k) else math.floor(n * k) for n, k in pairs)
    if are_known(*sizes) and min(sizes) < 1:
        raise RuntimeError(f"interpolate: cannot resize {tuple(input.shape)} to {sizes}")
    scales = given if size is None and not recompute_scale_factor else ()
    method = ("smooth-" if antialias else "") + _MODES[mode][0]
    settings = sizes, method, scales, bool(align_corners)
    if input.dtype is not _C.uint8:
        return resized(input, *settings)
    if _MODES[mode][1] != 2:
        return (resized(input.float(), *settings) + 0.5).clamp(0, 255).to(_C.uint8)
    pixels = input.shape[2] * input.shape[3]
    return _C._arranged_like(
        by_images(lambda x: _resized_bytes(x, *settings), pixels, input), input
    )


def _regrouped(
    x: Tensor, parts: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """A copy in which the last three dimensions are split, reordered and merged again."""
    batch = x.shape[:-3]
    moved = x.reshape(*batch, *parts).permute(*range(len(batch)), *(len(batch) + d for d in order))
    return _C._as_new(moved.clone(memory_format=contiguous_format).view(*batch, *shape))


@function
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turn (..., C * r * r, H, W) into (..., C, H * r, W * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or differ([input.shape[-3] % r**2], [0]):
        raise RuntimeError(f"pixel_shuffle: cannot enlarge shape {tuple(input.shape)} by {r}")
    c, h, w = input.shape[-3] // r**2, *input.shape[-2:]
    return _regrouped(input, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r))


@function
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or differ([n % r for n in input.shape[-2:]], [0, 0]):
        raise RuntimeError(f"pixel_unshuffle: cannot shrink shape {tuple(input.shape)} by {r}")
    c, h, w = input.shape[-3], input.shape[-2] // r, input.shape[-1] // r
    return _regrouped(input, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r * r, h, w))


@function
def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The windows of (N, C, H, W) images, as the columns of (N, C * kernel elements, windows)."""
    kernel, dilation, padding, stride = (
        per_dimension("unfold", x, 2) for x in (kernel_size, dilation, padding, stride)
    )
    if min(*kernel, *dilation, *stride) < 1 or min(padding) < 0:
        raise RuntimeError("unfold: expected positive settings, and no negative padding")
    x = pad(input, (padding[1], padding[1], padding[0], padding[0]))
    for side, dim in enumerate(spatial_dims("unfold", input, 2)):
        span = dilation[side] * (kernel[side] - 1) + 1
        x = x.unfold(dim, span, stride[side])[..., :: dilation[side]]
    x = x.movedim((-2, -1), (-4, -3)).clone(memory_format=contiguous_format)
    return _C._as_new(x.flatten(-2).flatten(-4, -2))
