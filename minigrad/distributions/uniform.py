"""The uniform distribution."""

from __future__ import annotations

import math

from minigrad._C import Tensor
from minigrad._ops.creation import Shape
from minigrad._ops.definition import Operand
from minigrad._ops.random import rand
from minigrad.distributions.distribution import Distribution, _broadcast

__all__ = ["Uniform"]


class Uniform(Distribution):
    """Equal density from `low` up to but without `high`."""

    has_rsample = True
    _parameters = ("low", "high")

    def __init__(self, low: Operand, high: Operand, validate_args: bool | None = None) -> None:
        low, self.high = _broadcast(low, high)
        super().__init__(low.shape, validate_args=validate_args)
        self.low = self._valid(low, lambda x: x < self.high, "low < high")

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return self.stddev**2

    @property
    def stddev(self) -> Tensor:
        return (self.high - self.low) / math.sqrt(12)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        fractions = rand(
            self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device
        )
        return self.low + fractions * (self.high - self.low)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._bounded(value)
        inside = (self.low <= value) & (value < self.high)
        return inside.to(self.low.dtype).log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._bounded(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()

    def _bounded(self, value: Tensor) -> Tensor:
        return self._supported(
            value, lambda x: (self.low <= x) & (x <= self.high), "between low and high"
        )
