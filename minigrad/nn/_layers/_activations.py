"""Activations and dropouts."""

from __future__ import annotations

from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import DeviceLike
from minigrad._ops.creation import empty
from minigrad.nn import functional as F
from minigrad.nn._layers._base import Layer, Unary
from minigrad.nn.init import constant_
from minigrad.nn.parameter import Parameter

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "AlphaDropout", "Dropout", "Dropout1d", "Dropout2d",
    "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid", "LogSoftmax", "Mish",
    "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softplus", "Softsign", "Tanh",
]  # fmt: skip


class _InPlace(Unary):
    inplace: bool

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class ReLU(_InPlace):
    """Each element, or zero if it is negative."""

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


class SELU(_InPlace, function=F.selu):
    """`ELU`, scaled so that it keeps a mean of 0 and a variance of 1."""


class SiLU(_InPlace, function=F.silu):
    """`x * sigmoid(x)`."""


class Mish(_InPlace, function=F.mish):
    """`x * tanh(softplus(x))`."""


class Hardsigmoid(_InPlace, function=F.hardsigmoid):
    """A straight line from 0 at -3 to 1 at 3, and flat beyond."""


class Hardswish(_InPlace, function=F.hardswish):
    """`x * hardsigmoid(x)`."""


class LogSigmoid(Unary, function=F.logsigmoid):
    """The logarithm of the logistic function."""


class Softsign(Unary, function=F.softsign):
    """`x / (1 + |x|)`."""


class Hardtanh(Unary, function=F.hardtanh):
    """Each element, moved into the range from `min_val` to `max_val`."""

    _shown = "min_val={min_val}, max_val={max_val}"

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class ReLU6(Hardtanh):
    """Each element, moved into the range from 0 to 6."""

    _shown = ""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)


class LeakyReLU(Unary, function=F.leaky_relu):
    """Each element, times `negative_slope` if it is negative."""

    _shown = "negative_slope={negative_slope}"

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class PReLU(Layer):
    """`LeakyReLU` with one learned slope, or one for each channel."""

    _shown = "num_parameters={num_parameters}"

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the slopes to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class _Exponential(Unary):
    _shown = "alpha={alpha}"

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class ELU(_Exponential, function=F.elu):
    """Each element, or `alpha * (exp(x) - 1)` if it is negative."""


class CELU(_Exponential, function=F.celu):
    """As `ELU`, with a slope that is continuous for every `alpha`."""


class GELU(Unary, function=F.gelu):
    """`x` times the normal distribution function at `x`, or its approximation by "tanh"."""

    _shown = "approximate={approximate!r}"

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class Softplus(Unary, function=F.softplus):
    """A smooth `ReLU`. See `functional.softplus`."""

    _shown = "beta={beta}, threshold={threshold}"

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta=beta, threshold=threshold)


class GLU(Unary, function=F.glu):
    """The first half along `dim`, times the sigmoid of the second."""

    _shown = "dim={dim}"

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class _AlongDimension(Unary):
    _shown = "dim={dim}"

    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class Softmax(_AlongDimension, function=F.softmax):
    """Turns scores into probabilities along `dim`."""


class LogSoftmax(_AlongDimension, function=F.log_softmax):
    """Turns scores into log-probabilities along `dim`."""


class _Dropout(Unary):
    _shown, _usual = "p={p}, inplace={inplace}", {}

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__}: expected p between 0 and 1, got {p}")
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Any:
        return self._function(input, self.p, self.training, self.inplace)


class Dropout(_Dropout, function=F.dropout):
    """Zeroes elements at random while training, and scales the rest to make up."""


class Dropout1d(_Dropout, function=F.dropout1d):
    """`Dropout` for whole channels of an (N, C, L) or (C, L) input."""


class Dropout2d(_Dropout, function=F.dropout2d):
    """`Dropout` for whole channels of an (N, C, H, W) input."""


class AlphaDropout(_Dropout, function=F.alpha_dropout):
    """Dropout for `SELU`, which keeps a mean of 0 and a variance of 1."""
