"""The normal distribution."""

from __future__ import annotations

import math

from minigrad._C import Tensor
from minigrad._ops.creation import Shape
from minigrad._ops.definition import Operand
from minigrad._ops.random import randn
from minigrad.distributions.distribution import Distribution, _broadcast, _is_number

__all__ = ["Normal"]

_LOG_SQRT_TAU = math.log(math.tau) / 2


class Normal(Distribution):
    """The bell curve with mean `loc` and standard deviation `scale`."""

    has_rsample = True
    _parameters = ("loc", "scale")

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        loc, scale = _broadcast(loc, scale)
        super().__init__(loc.shape, validate_args=validate_args)
        self.loc = self._valid(loc, _is_number, "loc without NaN")
        self.scale = self._valid(scale, lambda x: x > 0, "scale > 0")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale**2

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = randn(
            self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device
        )
        return self.loc + noise * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardized(value) ** 2 - self.scale.log() - _LOG_SQRT_TAU

    def cdf(self, value: Tensor) -> Tensor:
        return (1 + (self._standardized(value) / math.sqrt(2)).erf()) / 2

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_SQRT_TAU)

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._supported(value, _is_number, "without NaN") - self.loc) / self.scale
