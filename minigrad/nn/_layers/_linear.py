"""The layers that are linear in a weight: products, lookups and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import DeviceLike
from minigrad._ops.creation import empty
from minigrad._recording import acts_at_once
from minigrad.nn import functional as F
from minigrad.nn import init
from minigrad.nn._layers._base import Call, Layer
from minigrad.nn.functional._arguments import Sizes, repeated
from minigrad.nn.functional._linear import padding_row, refuse_embedding_options
from minigrad.nn.parameter import Parameter

__all__ = ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d", "Embedding", "Linear"]


class _Affine(Layer):
    weight: Parameter
    bias: Parameter | None

    def __init__(self, shape: Sequence[int], outputs: int, bias: bool, **options: Any) -> None:
        super().__init__()
        self.weight = Parameter(empty(shape, **options))
        self.register_parameter("bias", Parameter(empty(outputs, **options)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly within ±1/√fan_in."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(_Affine):
    """`input @ weight.T + bias`, over the last dimension."""

    _shown = "in_features={in_features}, out_features={out_features}, bias={has_bias}"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        shape = out_features, in_features
        super().__init__(shape, out_features, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return _C.linear(input, self.weight, self.bias)


class _Convolution(_Affine, Call):
    _rank: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        name = type(self).__name__
        self.kernel_size, self.stride, self.dilation, self.output_padding = (
            repeated(setting, self._rank) for setting in (kernel_size, stride, dilation, 0)
        )
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"{name}: expected a padding_mode in {modes}, got {padding_mode!r}")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups={groups} must divide {in_channels} and {out_channels} channels"
            )
        named = ("valid", "same") if set(self.stride) == {1} else ("valid",)
        if isinstance(padding, str) and padding not in named:
            raise ValueError(
                f"{name}: expected padding 'valid', or 'same' with stride 1, got {padding!r}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.padding: Any = padding if isinstance(padding, str) else repeated(padding, self._rank)
        self.padding_mode = padding_mode
        rows, columns = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        shape = rows, columns // groups, *self.kernel_size
        super().__init__(shape, out_channels, bias, device=device, dtype=dtype)

    def _spans(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True)]

    def forward(self, input: Tensor) -> Any:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        """It has PyTorch's name, since subclasses call and override it."""
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            same = [((span - 1) // 2, span // 2) for span in self._spans()]
            sides = same if padding == "same" else [(amount, amount) for amount in padding]
            input, padding = F.pad(input, sum(reversed(sides), ()), self.padding_mode), 0
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        usual = dict(kernel_size=None, stride=None, padding=zeros, dilation=ones)
        options = usual | dict(output_padding=zeros, groups=1, bias=True, padding_mode="zeros")
        own = vars(self) | {"bias": self.bias is not None}
        shown = (f"{name}={own[name]}" for name, value in options.items() if own[name] != value)
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *shown])


class Conv1d(_Convolution, function=F.conv1d):
    """A convolution over (N, C, L) signals. See `functional.conv1d`."""

    _rank = 1


class Conv2d(_Convolution, function=F.conv2d):
    """A convolution over (N, C, H, W) images. See `functional.conv2d`."""

    _rank = 2


class _Transposed(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = repeated(output_padding, self._rank)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Any:
        """`output_size`, the result's shape or its spatial part, overrides `output_padding`."""
        extra = self.output_padding if output_size is None else self._extra(input, output_size)
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return self._function(input, self.weight, self.bias, *settings)

    def _extra(self, input: Tensor, wanted: Sequence[int]) -> list[int]:
        dims, spans = range(-self._rank, 0), self._spans()
        least = [
            (input.shape[d] - 1) * self.stride[d] + spans[d] - 2 * self.padding[d] for d in dims
        ]
        if len(wanted) in (self._rank, input.ndim):
            extra = [wanted[d] - least[d] for d in dims]
            if all(0 <= extra[d] < self.stride[d] for d in dims):
                return extra
        raise ValueError(
            f"{type(self).__name__}: expected an output_size of {least}, or less than a stride "
            f"more, got {list(wanted)}"
        )


class ConvTranspose1d(_Transposed, function=F.conv_transpose1d):
    """A transposed convolution over (N, C, L) signals. See `functional.conv_transpose1d`."""

    _rank = 1


class ConvTranspose2d(_Transposed, function=F.conv_transpose2d):
    """A transposed convolution over (N, C, H, W) images. See `functional.conv_transpose2d`."""

    _rank = 2


class Embedding(Layer):
    """A table with a learned vector for each index. That of `padding_idx` is not learned."""

    _shown = "{num_embeddings}, {embedding_dim}"
    _usual: ClassVar[dict[str, Any]] = {"padding_idx": None}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__()
        refuse_embedding_options(max_norm, scale_grad_by_freq, sparse)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        shape = self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        values = empty(shape, device=device, dtype=dtype) if _weight is None else _weight
        if values.shape != shape:
            raise AssertionError(
                f"Embedding: expected weights of shape {shape}, got {values.shape}"
            )
        self.weight = Parameter(values, requires_grad=not _freeze)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    @acts_at_once
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Embedding:
        """A table that shares the memory of this matrix, and with `freeze` does not learn."""
        if embeddings.ndim != 2:
            raise AssertionError(f"Embedding: expected a matrix, got {tuple(embeddings.shape)}")
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return cls(embeddings.shape[0], embeddings.shape[1], *options, embeddings, freeze)

    def reset_parameters(self) -> None:
        """Draw the vectors from the standard normal distribution, and zero that of the padding."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)
