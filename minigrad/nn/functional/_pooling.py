"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.creation import arange
from minigrad.nn.functional._arguments import (
    Sizes,
    are_known,
    composed,
    function,
    per_dimension,
    repeated,
    spatial_dims,
)
from minigrad.nn.functional._resizing import resized

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
]  # fmt: skip

OutputSize = int | Sequence[int | None]


def _step(stride: Sizes | None, kernel_size: Sizes) -> Sizes:
    missing = stride is None or (isinstance(stride, tuple | list) and not stride)
    return kernel_size if stride is None or missing else stride


def _covers_a_free_plane(
    input: Tensor, window: Sequence[int], spacing: tuple[Sizes, Sizes]
) -> bool:
    """The primitive would need the value of such a window, and so a trace for each."""
    is_free = _recording.is_tracing() and any(isinstance(n, _C._FreeDim) for n in window)
    is_dense = is_free and [set(repeated(each, 2)) for each in spacing] == [{0}, {1}]
    return is_dense and input.ndim in (3, 4) and tuple(window) == input.shape[-2:]


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window, and on request its position within the plane."""
    stride = _step(stride, kernel_size)
    if _recording.active and _covers_a_free_plane(
        input, repeated(kernel_size, 2), (padding, dilation)
    ):
        values, indices = (x[..., None] for x in input.flatten(-2).max(-1, keepdim=True))
        return (_C._as_new(values), indices) if return_indices else _C._as_new(values)
    values, indices = _C._max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode)
    return (values, indices.long()) if return_indices else values


def _as_row(name: str, input: Tensor) -> Tensor:
    return input.contiguous().unsqueeze(spatial_dims(name, input, 1).start)


def _from_row(pooled: Tensor | tuple[Tensor, ...]) -> Any:
    if isinstance(pooled, tuple):
        return tuple(map(_from_row, pooled))
    return _C._as_new(pooled.squeeze(-2))


@function
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `max_pool2d`, along the last dimension."""
    (kernel,), (step,), (margin,), (spacing,) = (
        per_dimension("max_pool1d", x, 1)
        for x in (kernel_size, _step(stride, kernel_size), padding, dilation)
    )
    window = (1, kernel), (1, step), (0, margin), (1, spacing)
    return _from_row(max_pool2d(_as_row("max_pool1d", input), *window, ceil_mode, return_indices))


def _average(x: Tensor, count: int, window: Sequence[Sizes], ceil: bool, divisor: str) -> Tensor:
    name = f"avg_pool{count}d"
    settings = (per_dimension(name, setting, count) for setting in window)
    for dim, size, stride, padding in zip(spatial_dims(name, x, count), *settings, strict=True):
        along = {"dim": dim, "kernel_size": size, "stride": stride, "padding": padding}
        (x,) = _C._apply("avg_pool", [x], **along, ceil_mode=ceil, divisor=divisor)
    return x


@composed
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window along the last dimension."""
    window = kernel_size, _step(stride, kernel_size), padding
    divisor = "with_padding" if count_include_pad else "without_padding"
    return _average(input, 1, window, ceil_mode, divisor)


@composed
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, or its sum over `divisor_override`."""
    window = kernel_size, _step(stride, kernel_size), padding
    if divisor_override == 0:
        raise RuntimeError("avg_pool2d: divisor_override must not be zero")
    if divisor_override is not None:
        return _average(input, 2, window, ceil_mode, "one") / divisor_override
    divisor = "with_padding" if count_include_pad else "without_padding"
    return _average(input, 2, window, ceil_mode, divisor)


def _output_sizes(name: str, input: Tensor, output_size: OutputSize, count: int) -> list[int]:
    sizes = repeated(output_size, count)
    if len(sizes) != count or any(n is not None and are_known(n) and n < 0 for n in sizes):
        raise RuntimeError(f"{name}: expected {count} sizes of at least 0, got {output_size}")
    if count == 2 and input.ndim < 3:
        raise ValueError(f"{name}: expected at least 3 dimensions, got {tuple(input.shape)}")
    return [input.shape[d] if n is None else n for d, n in enumerate(sizes, -count)]


def _adaptive_average(input: Tensor, output_size: OutputSize, count: int) -> Tensor:
    name = f"adaptive_avg_pool{count}d"
    sizes = _output_sizes(name, input, output_size, count)
    dims = spatial_dims(name, input, count)
    if are_known(*sizes) and set(sizes) == {1}:
        return input.mean(tuple(dims), True)
    return resized(input, sizes, "area")


@composed
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover the last dimension."""
    return _adaptive_average(input, output_size, 1)


@composed
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of a grid of windows that covers each plane. A size of None stays as it is."""
    return _adaptive_average(input, output_size, 2)


@function
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """As `adaptive_avg_pool2d`, with maxima, and on request their positions within the plane."""
    name = "adaptive_max_pool2d"
    sizes = _output_sizes(name, input, output_size, 2)
    x, window, sources = input, [], []
    for dim, count in zip(spatial_dims(name, input, 2), sizes, strict=True):
        size = input.shape[dim]
        if min(size, count) < 1:
            raise RuntimeError(f"{name}: cannot pool shape {tuple(input.shape)} to {sizes}")
        places = arange(size, device=input.device)
        if size % count:  # lay the windows side by side, and repeat the ends of the short ones
            edges = arange(count + 1, device=input.device).unsqueeze(1) * size
            places = edges[:-1] // count + places[: size // count + 2]
            places = places.minimum((edges[1:] - 1) // count).flatten()
            x = x.index_select(dim, places)
        window.append(places.shape[0] // count)
        sources.append(places)
    if not return_indices:
        return max_pool2d(x, window)
    values, found = max_pool2d(x, window, return_indices=True)
    rows, columns = sources[0][found // x.shape[-1]], sources[1][found % x.shape[-1]]
    return values, rows * input.shape[-1] + columns


@function
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """As `adaptive_max_pool2d`, along the last dimension."""
    sizes = 1, *_output_sizes("adaptive_max_pool1d", input, output_size, 1)
    row = _as_row("adaptive_max_pool1d", input)
    return _from_row(adaptive_max_pool2d(row, sizes, return_indices))
