"""Layers with weights, pooling, activations and reshaping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import DeviceLike
from minigrad._ops.creation import empty
from minigrad.nn import functional as F
from minigrad.nn import init
from minigrad.nn._module import Module
from minigrad.nn.parameter import Parameter

_Pair = int | Sequence[int]


class Layer(Module):
    """A module whose repr shows the attributes named in `_shown`."""

    _shown: tuple[str, ...] = ()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)


class _Affine(Layer):
    weight: Parameter
    bias: Parameter | None

    def __init__(self, shape: Sequence[int], bias: bool, **options: Any) -> None:
        super().__init__()
        self.weight = Parameter(empty(shape, **options))
        self.register_parameter("bias", Parameter(empty(shape[0], **options)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly within ±1/√fan_in."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Linear(_Affine):
    """`input @ weight.T + bias`, over the last dimension."""

    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        super().__init__((out_features, in_features), bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return _C.linear(input, self.weight, self.bias)


class Conv2d(_Affine):
    """A convolution over (N, C, H, W) images. See `functional.conv2d`."""

    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Pair,
        stride: _Pair = 1,
        padding: _Pair | str = 0,
        dilation: _Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        if padding_mode != "zeros":
            raise NotImplementedError(f"Conv2d: padding_mode={padding_mode!r} is not supported")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: groups={groups} must divide {in_channels} and {out_channels} channels"
            )
        named = ("valid", "same") if set(F._pair(stride)) == {1} else ("valid",)
        if isinstance(padding, str) and padding not in named:
            raise ValueError(
                f"Conv2d: expected padding 'valid', or 'same' with stride 1, got {padding!r}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = map(F._pair, (kernel_size, stride, dilation))
        self.padding = padding if isinstance(padding, str) else F._pair(padding)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        super().__init__(shape, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )


class Embedding(Layer):
    """A table with a learned vector for each index."""

    _shown = ("num_embeddings", "embedding_dim")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: None = None,
        *,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__()
        if padding_idx is not None:
            raise NotImplementedError("Embedding: padding_idx is not supported")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(empty(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the vectors from the standard normal distribution."""
        init.normal_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight)


class MaxPool2d(Layer):
    """The largest element of each window. See `functional.max_pool2d`."""

    _shown = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def __init__(
        self,
        kernel_size: _Pair,
        stride: _Pair | None = None,
        padding: _Pair = 0,
        dilation: _Pair = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.padding, self.dilation = kernel_size, padding, dilation
        self.stride = kernel_size if stride is None else stride
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return F.max_pool2d(input, *window, self.ceil_mode, self.return_indices)


class Dropout(Layer):
    """Zeroes elements at random while training. See `functional.dropout`."""

    _shown = ("p", "inplace")

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: expected a probability between 0 and 1, got {p}")
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Flatten(Layer):
    """Merges a range of dimensions: by default all but the batch."""

    _shown = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return _C.flatten(input, self.start_dim, self.end_dim)


class Identity(Layer):
    """Returns its input. It accepts any arguments, so that it can replace another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class ReLU(Layer):
    """Each element, or zero if it is negative."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return input.relu_() if self.inplace else _C.relu(input)


class Tanh(Layer):
    """The hyperbolic tangent of each element."""

    def forward(self, input: Tensor) -> Tensor:
        return _C.tanh(input)


class Sigmoid(Layer):
    """The logistic function of each element."""

    def forward(self, input: Tensor) -> Tensor:
        return _C.sigmoid(input)


class _AlongDimension(Layer):
    _shown = ("dim",)

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongDimension):
    """Turns scores into probabilities along `dim`."""

    def forward(self, input: Tensor) -> Tensor:
        return _C.softmax(input, self.dim)


class LogSoftmax(_AlongDimension):
    """Turns scores into log-probabilities along `dim`."""

    def forward(self, input: Tensor) -> Tensor:
        return _C.log_softmax(input, self.dim)
