"""Reading images at arbitrary positions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.creation import arange
from minigrad._ops.shapes import differ
from minigrad.nn.functional._arguments import composed
from minigrad.nn.functional._resizing import by_images, pad

__all__ = ["affine_grid", "grid_sample"]


def _inside(position: Tensor, size: int, padding_mode: str, aligned: bool) -> Tensor:
    """The position in pixels that the padding takes its value from."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        edge = 0 if aligned else -0.5
        span = position.new_full((), size - 1 if aligned else size).clamp(min=1)
        turn = (position - edge).abs() % (2 * span)
        position = _C.where(turn < span, turn, 2 * span - turn) + edge
    # Unlike with clamp(), a position on the border has no gradient.
    return _C.where(position <= 0, 0, _C.where(position >= size - 1, size - 1, position))


def _cubic_weights(t: Tensor) -> list[Tensor]:
    """Keys' cubic, with PyTorch's parameter."""
    a, s = -0.75, 1 - t
    before, after = (((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, s))
    both = a * t * s
    return [both * s, before, after, both * t]


def _taps(
    coordinate: Tensor, size: int, mode: str, padding_mode: str, aligned: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Along one dimension: the neighbours' indices in a frame of zeros, and their weights."""
    position = (coordinate + 1) * (size - 1) / 2 if aligned else ((coordinate + 1) * size - 1) / 2
    if mode != "bicubic":
        position = _inside(position, size, padding_mode, aligned)
    first = position.round() if mode == "nearest" else position.detach().floor()
    known = _C.where(first == first, first.detach(), -2)  # NaN must not become an index
    if mode == "nearest":
        places, weights = [known], [first]
    elif mode == "bilinear":
        t = position - first
        places, weights = [known, known + 1], [1 - t, t]
    else:
        known = known.clamp(-(2.0**62), 2.0**62)  # nor may the NaN that infinity is reflected to
        places = [_inside(known + k, size, padding_mode, aligned) for k in range(-1, 3)]
        weights = _cubic_weights(position - first)
    return [(place + 1).clamp(0, size + 1).long() for place in places], weights


def _weighted(values: Iterable[Tensor], weights: Sequence[Tensor]) -> Tensor:
    return functools.reduce(Tensor.add_, map(Tensor.mul, values, weights))


def _sampled(input: Tensor, grid: Tensor, mode: str, padding_mode: str, aligned: bool) -> Tensor:
    n, c, h, w = input.shape
    count = grid.shape[1] * grid.shape[2]
    (columns, across), (rows, down) = (
        _taps(grid[..., d].reshape(n, 1, count), size, mode, padding_mode, aligned)
        for d, size in enumerate((w, h))
    )
    pixels = pad(input, (1, 1, 1, 1)).flatten(2)

    def line(row: Tensor) -> Iterator[Tensor]:
        start = row * (w + 2)
        return (pixels.gather(2, (start + column).expand(n, c, count)) for column in columns)

    if mode == "nearest":
        (result,) = line(rows[0])
        if grid.requires_grad:  # it gets zeros
            result = _C.where(result.new_ones((), dtype=_C.bool), result, across[0])
    else:
        result = _weighted((_weighted(line(row), across) for row in rows), down)
    return _C._as_new(result.reshape(n, c, *grid.shape[1:3]))


@composed
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read (N, C, H, W) images at the (x, y) of an (N, H', W', 2) grid, where -1 and 1 are edges.

    The modes are "bilinear", "nearest" and "bicubic", and the paddings "zeros", "border" and
    "reflection". With `align_corners`, the edges are the centres of the outermost pixels.
    """
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"grid_sample: expected bilinear, nearest or bicubic, got {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"grid_sample: expected zeros, border or reflection, got {padding_mode!r}")
    if input.ndim == grid.ndim == 5:
        raise NotImplementedError("grid_sample: volumes are not supported")
    if input.ndim != 4 or differ(grid.shape, (input.shape[0], *grid.shape[1:3], 2)):
        raise RuntimeError(
            f"grid_sample: expected (N, C, H, W) images and an (N, H', W', 2) grid, got shapes "
            f"{tuple(input.shape)} and {tuple(grid.shape)}"
        )
    if input.dtype is not grid.dtype or not input.is_floating_point():
        raise RuntimeError(
            f"grid_sample: expected one float dtype, got {input.dtype}, {grid.dtype}"
        )
    if any(isinstance(size, int) and not size for size in input.shape[2:]):
        raise RuntimeError(f"grid_sample: the images of shape {tuple(input.shape)} have no pixels")
    settings = mode, padding_mode, bool(align_corners)
    pixels = grid.shape[1] * grid.shape[2]
    return by_images(lambda x, g: _sampled(x, g, *settings), pixels, input, grid)


@composed
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that (N, 2, 3) matrices make of images of (N, C, H, W) `size`."""
    if not theta.is_floating_point():
        raise ValueError(f"affine_grid: expected floats, got {theta.dtype}")
    if len(size) != 4:
        raise NotImplementedError(f"affine_grid: only a size (N, C, H, W) is supported, got {size}")
    if differ(theta.shape, (size[0], 2, 3)) or any(isinstance(n, int) and n < 1 for n in size):
        raise ValueError(
            f"affine_grid: expected (N, 2, 3) matrices and a positive size (N, C, H, W), got "
            f"shape {tuple(theta.shape)} and {tuple(size)}"
        )

    def centres(count: int) -> Tensor:
        doubled = 2 * arange(count, dtype=theta.dtype, device=theta.device) - (count - 1)
        return doubled / doubled.new_full((), count - 1 if align_corners else count).clamp(min=1)

    x, y = centres(size[3]), centres(size[2])
    across, down, shift = theta[:, :, None, None].unbind(-1)
    return _C.stack((across * x + (down * y[:, None] + shift)).unbind(1), -1)
