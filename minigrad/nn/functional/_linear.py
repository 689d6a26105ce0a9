"""The functions that are linear in a weight: products, lookups and convolutions."""

from __future__ import annotations

from minigrad import _C
from minigrad._C import Tensor, linear
from minigrad._ops.shapes import differ
from minigrad.nn.functional._arguments import (
    Sizes,
    composed,
    function,
    per_dimension,
    spatial_dims,
)
from minigrad.nn.functional._resizing import pad

__all__ = [
    "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "embedding", "linear", "one_hot",
]  # fmt: skip


def refuse_embedding_options(max_norm: float | None, by_frequency: bool, sparse: bool) -> None:
    given = {"max_norm": max_norm is not None, "scale_grad_by_freq": by_frequency, "sparse": sparse}
    for option in filter(given.get, given):
        raise NotImplementedError(f"embedding: {option} is not supported")


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"embedding: padding_idx={padding_idx} is not one of {rows} rows")
    return padding_idx % rows


@function
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index in `input`. The row `padding_idx` gets no gradient."""
    refuse_embedding_options(max_norm, scale_grad_by_freq, sparse)
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: expected a matrix of weights, got {tuple(weight.shape)}")
    indices = input.flatten()
    rows = weight.index_select(0, indices)
    if padding_idx is not None:
        is_padding = indices == padding_row(padding_idx, weight.shape[0])
        rows = _C.where(is_padding.unsqueeze(1), rows.detach(), rows)
    return _C._as_new(rows.view(*input.shape, weight.shape[1]))


@function
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """For each index, a row with a 1 at that place. Without `num_classes` it is eager only."""
    if tensor.dtype is not _C.int64:
        raise RuntimeError(f"one_hot: expected int64 indices, got {tensor.dtype}")
    if isinstance(num_classes, int) and num_classes == -1:
        if tensor.numel() == 0:
            raise RuntimeError("one_hot: an empty tensor needs num_classes")
        num_classes = int(tensor.max()) + 1
    zeros = _C._full((), 0, _C.int64, tensor.device).expand(*tensor.shape, num_classes)
    return zeros.scatter(-1, tensor.unsqueeze(-1), 1)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide the (out, in / groups, height, width) filters over (N, in, H, W) images.

    `padding` is a number of zeros on each side, or "valid" for none, or "same" to keep the size.
    """
    if isinstance(padding, str):
        input, padding = _named_padding(input, weight, padding, stride, dilation)
    return _C._conv2d(input, weight, bias, stride, padding, dilation, groups)


def _named_padding(
    input: Tensor, weight: Tensor, name: str, stride: Sizes, dilation: Sizes
) -> tuple[Tensor, Sizes]:
    if name == "valid" or weight.ndim != 4:
        return input, 0
    if name != "same" or per_dimension("conv2d", stride, 2) != (1, 1):
        raise RuntimeError(
            f"conv2d: expected padding 'valid', or 'same' with stride 1, got {name!r}"
        )
    spacing = per_dimension("conv2d", dilation, 2)
    rows, columns = (spacing[side] * (weight.shape[2 + side] - 1) for side in (0, 1))
    if rows % 2 or columns % 2:  # the odd zero goes at the end
        input = _C._arranged_like(pad(input, (0, columns % 2, 0, rows % 2)), input)
    return input, (rows // 2, columns // 2)


def _as_rows(name: str, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Signals and their filters as images of one row, none of which passes for channels-last."""
    spatial_dims(name, input, 1)
    if weight.ndim != 3:
        raise RuntimeError(f"{name}: expected a weight of 3 dimensions, got {tuple(weight.shape)}")
    return input.contiguous().unsqueeze(-2), weight.contiguous().unsqueeze(-2)


@function
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, with (out, in / groups, width) filters over (N, in, L) signals."""
    stride, dilation = ((1, *per_dimension("conv1d", x, 1)) for x in (stride, dilation))
    if not isinstance(padding, str):
        padding = (0, *per_dimension("conv1d", padding, 1))
    images = conv2d(*_as_rows("conv1d", input, weight), bias, stride, padding, dilation, groups)
    return _C._as_new(images.squeeze(-2))


@composed
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The gradient of `conv2d` for its input, with (in, out / groups, height, width) filters.

    Several sizes convolve to the input's; `output_padding` chooses among them.
    """
    name = "conv_transpose2d"
    stride, padding, extra, dilation = (
        per_dimension(name, x, 2) for x in (stride, padding, output_padding, dilation)
    )
    x = input if spatial_dims(name, input, 2).start == 2 else input.unsqueeze(0)
    if weight.ndim != 4 or differ(weight.shape[:1], x.shape[1:2]):
        raise RuntimeError(
            f"{name}: expected a weight of shape ({x.shape[1]}, out / groups, height, width), "
            f"got {tuple(weight.shape)}"
        )
    shape = [x.shape[0], weight.shape[1] * groups]
    for d in 0, 1:
        if stride[d] < 1 or not 0 <= extra[d] < max(stride[d], dilation[d]):
            raise RuntimeError(
                f"{name}: expected a positive stride, and output_padding below it or the dilation, "
                f"got {stride} and {extra}"
            )
        span = dilation[d] * (weight.shape[2 + d] - 1) + 1
        shape.append((x.shape[2 + d] - 1) * stride[d] + span - 2 * padding[d] + extra[d])
    if extra[0] >= stride[0] or extra[1] >= stride[1]:  # then further windows fit in the result
        x = _C._arranged_like(pad(x, (0, extra[1] // stride[1], 0, extra[0] // stride[0])), x)
    (y,) = _C._apply(
        "conv2d_input_grad",
        [x, weight],
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        shape=shape,
    )
    if bias is not None:
        if bias.dtype is not y.dtype or differ(bias.shape, shape[1:2]):
            raise RuntimeError(
                f"{name}: expected a {y.dtype} bias of shape ({shape[1]},), "
                f"got {bias.dtype} of shape {tuple(bias.shape)}"
            )
        y = y + bias.view(-1, 1, 1)
    return y if input.ndim == 4 else _C._as_new(y.squeeze(0))


@function
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `conv_transpose2d`, with (in, out / groups, width) filters over (N, in, L) signals."""
    name = "conv_transpose1d"
    stride, dilation = ((1, *per_dimension(name, x, 1)) for x in (stride, dilation))
    padding, extra = ((0, *per_dimension(name, x, 1)) for x in (padding, output_padding))
    operands = _as_rows(name, input, weight)
    images = conv_transpose2d(*operands, bias, stride, padding, extra, groups, dilation)
    return _C._as_new(images.squeeze(-2))
