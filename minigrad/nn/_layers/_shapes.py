"""Layers that reshape, pad and resize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad.nn import functional as F
from minigrad.nn._layers._base import Layer, Unary
from minigrad.nn.functional._arguments import Sizes, repeated

__all__ = [
    "CircularPad1d", "CircularPad2d", "ConstantPad1d", "ConstantPad2d", "Flatten", "Identity",
    "PixelShuffle", "PixelUnshuffle", "ReflectionPad1d", "ReflectionPad2d", "ReplicationPad1d",
    "ReplicationPad2d", "Unflatten", "Unfold", "Upsample", "UpsamplingBilinear2d",
    "UpsamplingNearest2d", "ZeroPad1d", "ZeroPad2d",
]  # fmt: skip

_Factors = float | Sequence[float]


class Identity(Layer):
    """Returns its input. It accepts any arguments, so that it can replace another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    """Merges a range of dimensions: by default all but the batch."""

    _shown = "start_dim={start_dim}, end_dim={end_dim}"

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return _C.flatten(input, self.start_dim, self.end_dim)


class Unflatten(Layer):
    """Splits one dimension into several."""

    _shown = "dim={dim}, unflattened_size={unflattened_size}"

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class PixelShuffle(Unary, function=F.pixel_shuffle):
    """Turns (..., C * r * r, H, W) into (..., C, H * r, W * r)."""

    _shown = "upscale_factor={upscale_factor}"

    def __init__(self, upscale_factor: int) -> None:
        super().__init__(upscale_factor=upscale_factor)


class PixelUnshuffle(Unary, function=F.pixel_unshuffle):
    """The inverse of `PixelShuffle`."""

    _shown = "downscale_factor={downscale_factor}"

    def __init__(self, downscale_factor: int) -> None:
        super().__init__(downscale_factor=downscale_factor)


class Unfold(Unary, function=F.unfold):
    """Makes a column of each window of an image. See `functional.unfold`."""

    _shown = "kernel_size={kernel_size}, dilation={dilation}, padding={padding}, stride={stride}"

    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)


class Upsample(Unary, function=F.interpolate):
    """Resizes to a size or by a factor. See `functional.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: _Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        factor = float(scale_factor) if isinstance(scale_factor, int) else scale_factor
        options = dict(align_corners=align_corners, recompute_scale_factor=recompute_scale_factor)
        super().__init__(size=size, scale_factor=factor, mode=mode, **options)
        given = "size={size}" if scale_factor is None else "scale_factor={scale_factor}"
        self._shown = given + ", mode={mode!r}"


class UpsamplingNearest2d(Upsample):
    """`Upsample` in the mode "nearest"."""

    def __init__(self, size: Sizes | None = None, scale_factor: _Factors | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in the mode "bilinear", with aligned corners."""

    def __init__(self, size: Sizes | None = None, scale_factor: _Factors | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class _Pad(Layer):
    """`padding` is one amount for all sides, or (left, right), followed in 2d by (top, bottom)."""

    _shown = "{padding}"
    _mode, _rank = "constant", 1
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = repeated(padding, 2 * self._rank)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)


class ZeroPad1d(_Pad):
    """Pads the last dimension with zeros, by one amount or by (left, right)."""


class ZeroPad2d(_Pad):
    """Pads images with zeros, by one amount or by (left, right, top, bottom)."""

    _rank = 2


class _ConstantPad(_Pad):
    _shown = "padding={padding}, value={value}"

    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    """As `ZeroPad1d`, with `value`."""


class ConstantPad2d(_ConstantPad):
    """As `ZeroPad2d`, with `value`."""

    _rank = 2


class ReflectionPad1d(_Pad):
    """As `ZeroPad1d`, with the input mirrored about its ends."""

    _mode = "reflect"


class ReflectionPad2d(_Pad):
    """As `ZeroPad2d`, with the input mirrored about its edges."""

    _mode, _rank = "reflect", 2


class ReplicationPad1d(_Pad):
    """As `ZeroPad1d`, with copies of the input's ends."""

    _mode = "replicate"


class ReplicationPad2d(_Pad):
    """As `ZeroPad2d`, with copies of the input's edges."""

    _mode, _rank = "replicate", 2


class CircularPad1d(_Pad):
    """As `ZeroPad1d`, with the input wrapped around."""

    _mode = "circular"


class CircularPad2d(_Pad):
    """As `ZeroPad2d`, with the input wrapped around."""

    _mode, _rank = "circular", 2
