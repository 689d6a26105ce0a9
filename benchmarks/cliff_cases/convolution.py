"""Convolution, pooling and batch normalization, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

Case = Callable[[ModuleType], Callable[[], object]]


def layer(name: str, shape: tuple[int, ...], *args: Any, form: str = "", **options: Any) -> Case:
    """`nn.<name>(*args, **options)` on an input of `shape`, which `form` may say more about."""

    def case(fw: ModuleType) -> Callable[[], object]:
        module, x = getattr(fw.nn, name)(*args, **options), fw.randn(shape)
        if form == "float64":
            module, x = module.double(), x.double()
        elif form == "channels-last":
            module, x = (t.to(memory_format=fw.channels_last) for t in (module, x))
        elif form == "sliced":
            x = x[..., 1:-1, 1:-1]
        leaves = [*module.parameters(), *([] if form == "data" else [x.requires_grad_()])]
        grad = fw.randn_like(module(x))
        return lambda: fw.autograd.grad(module(x), leaves, grad)

    return case


def conv(
    batch: int, inputs: int, outputs: int, side: int, kernel: int, stride: int = 1, **options: Any
) -> Case:
    """A square convolution, padded to keep its size unless the options say otherwise."""
    options.setdefault("padding", kernel // 2 * options.get("dilation", 1))
    return layer("Conv2d", (batch, inputs, side, side), inputs, outputs, kernel, stride, **options)


LAST = "channels-last"
CASES = {
    "conv batch 1": conv(1, 64, 64, 28, 3),
    "conv batch 7, 50 channels, odd image": conv(7, 50, 50, 27, 3),
    "conv batch 100": conv(100, 16, 32, 14, 3),
    "conv large image": conv(1, 16, 16, 255, 3),
    "conv 300 channels": conv(7, 300, 300, 7, 3),
    "conv 256 channels, 14x14 image": conv(8, 256, 256, 14, 3),
    "conv 512 channels, 4x4 image": conv(16, 512, 512, 4, 3),
    "conv 256 channels, 2x2 image": conv(32, 256, 256, 2, 3),
    "conv 512 channels, batch 1": conv(1, 512, 512, 7, 3),
    "conv 1x1": conv(16, 256, 64, 28, 1),
    "conv 1x1, small image": conv(16, 512, 1024, 7, 1),
    "conv 1x1, stride 2": conv(16, 128, 256, 28, 1, 2),
    "conv 1x1, one pixel": conv(32, 480, 120, 1, 1),
    "conv stride 2": conv(16, 64, 128, 28, 3, 2),
    "conv stride 3": conv(16, 32, 32, 50, 5, 3),
    "conv dilation 4": conv(4, 50, 50, 33, 3, dilation=4),
    "conv 4 groups": conv(16, 64, 64, 28, 3, groups=4),
    "conv 32 groups": conv(16, 128, 128, 28, 3, groups=32),
    "conv one filter": conv(16, 32, 1, 64, 3),
    "conv 7x7 stem": conv(4, 3, 64, 224, 7, 2, form="data"),
    "conv 16x16 patches": conv(4, 3, 192, 224, 16, 16, padding=0, form="data"),
    "conv 4x4 patches": conv(64, 3, 96, 32, 4, 4, padding=0),
    "conv channels-last": conv(16, 64, 64, 28, 3, form=LAST),
    "conv 1x1, channels-last": conv(16, 256, 64, 28, 1, form=LAST),
    "conv 14x14, channels-last": conv(16, 128, 128, 14, 3, form=LAST),
    "conv stride 2, channels-last": conv(16, 64, 128, 28, 3, 2, form=LAST),
    "conv 1x1, small image, channels-last": conv(16, 512, 1024, 7, 1, form=LAST),
    "conv sliced": conv(16, 32, 32, 30, 3, form="sliced"),
    "conv float64": conv(16, 32, 32, 28, 3, form="float64"),
    "depthwise": conv(16, 96, 96, 56, 3, groups=96),
    "depthwise 14x14": conv(16, 384, 384, 14, 3, groups=384),
    "depthwise 4x4": conv(32, 576, 576, 4, 3, groups=576),
    "depthwise stride 2": conv(16, 144, 144, 28, 3, 2, groups=144),
    "depthwise 7x7": conv(8, 192, 192, 28, 7, groups=192),
    "depthwise batch 1": conv(1, 300, 300, 27, 5, groups=300),
    "depthwise channels-last": conv(16, 192, 192, 28, 3, groups=192, form=LAST),
    "depthwise, two filters each": conv(16, 50, 100, 28, 3, groups=50),
    "depthwise conv1d": layer("Conv1d", (8, 256, 500), 256, 256, 31, padding=15, groups=256),
    "conv1d long": layer("Conv1d", (4, 32, 16000), 32, 32, 5, padding=2),
    "conv1d waveform": layer("Conv1d", (8, 1, 16000), 1, 32, 80, 16, form="data"),
    "conv1d short": layer("Conv1d", (100, 300, 20), 300, 100, 3),
    "transposed conv": layer("ConvTranspose2d", (32, 128, 8, 8), 128, 64, 4, 2, 1),
    "transposed conv from a pixel": layer("ConvTranspose2d", (64, 100, 1, 1), 100, 256, 4),
    "transposed conv to an image": layer("ConvTranspose2d", (32, 64, 32, 32), 64, 3, 4, 2, 1),
    "max pool 2x2": layer("MaxPool2d", (100, 50, 14, 14), 2),
    "max pool 3x3, stride 2": layer("MaxPool2d", (7, 64, 112, 112), 3, 2, 1),
    "max pool channels-last": layer("MaxPool2d", (16, 64, 56, 56), 3, 2, 1, form=LAST),
    "max pool 1d": layer("MaxPool1d", (32, 64, 1000), 4),
    "average pool 2x2": layer("AvgPool2d", (32, 64, 28, 28), 2),
    "average pool 3x3": layer("AvgPool2d", (16, 50, 27, 27), 3, 1, 1),
    "average pool channels-last": layer("AvgPool2d", (32, 64, 28, 28), 2, form=LAST),
    "global average pool": layer("AdaptiveAvgPool2d", (32, 512, 7, 7), 1),
    "global max pool": layer("AdaptiveMaxPool2d", (32, 300, 7, 7), 1),
    "batch norm": layer("BatchNorm2d", (7, 50, 55, 55), 50),
    "batch norm 2x2 image": layer("BatchNorm2d", (100, 512, 2, 2), 512),
    "batch norm 7x7 image": layer("BatchNorm2d", (32, 300, 7, 7), 300),
    "batch norm channels-last": layer("BatchNorm2d", (32, 50, 28, 28), 50, form=LAST),
    "batch norm of a matrix": layer("BatchNorm1d", (100, 300), 300),
    "batch norm of a tall matrix": layer("BatchNorm1d", (20000, 50), 50),
}
