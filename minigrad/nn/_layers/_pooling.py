"""Pooling layers."""

from __future__ import annotations

from minigrad.nn import functional as F
from minigrad.nn._layers._base import Unary
from minigrad.nn.functional._arguments import Sizes, repeated
from minigrad.nn.functional._pooling import OutputSize

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AvgPool1d", "AvgPool2d", "MaxPool1d", "MaxPool2d",
]  # fmt: skip


class _Windows(Unary):
    _shown = "kernel_size={kernel_size}, stride={stride}, padding={padding}"

    def __init__(self, size: Sizes, stride: Sizes | None, padding: Sizes, **others: object) -> None:
        stride = size if stride is None else stride
        super().__init__(kernel_size=size, stride=stride, padding=padding, **others)


class _MaxPool(_Windows):
    _shown = _Windows._shown + ", dilation={dilation}, ceil_mode={ceil_mode}"

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        others = dict(dilation=dilation, return_indices=return_indices, ceil_mode=ceil_mode)
        super().__init__(kernel_size, stride, padding, **others)


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """The largest element of each window along the last dimension."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The largest element of each window. See `functional.max_pool2d`."""


class AvgPool1d(_Windows, function=F.avg_pool1d):
    """The mean of each window along the last dimension."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        window = kernel_size, kernel_size if stride is None else stride, padding
        others = dict(ceil_mode=ceil_mode, count_include_pad=count_include_pad)
        super().__init__(*(repeated(setting, 1) for setting in window), **others)


class AvgPool2d(_Windows, function=F.avg_pool2d):
    """The mean of each window. See `functional.avg_pool2d`."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        others = dict(count_include_pad=count_include_pad, divisor_override=divisor_override)
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode, **others)


class _AdaptiveAvgPool(Unary):
    _shown = "output_size={output_size}"

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool, function=F.adaptive_avg_pool1d):
    """The means of `output_size` windows that cover the last dimension."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, function=F.adaptive_avg_pool2d):
    """The means of a grid of windows that covers each plane."""


class _AdaptiveMaxPool(Unary):
    _shown = "output_size={output_size}"

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool, function=F.adaptive_max_pool1d):
    """The maxima of `output_size` windows that cover the last dimension."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, function=F.adaptive_max_pool2d):
    """The maxima of a grid of windows that covers each plane."""
