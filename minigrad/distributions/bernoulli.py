"""The distribution of a coin toss."""

from __future__ import annotations

import math

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.creation import Shape
from minigrad._ops.definition import Operand
from minigrad._ops.elementary import logit
from minigrad._ops.random import bernoulli
from minigrad.distributions.distribution import (
    Distribution,
    _broadcast,
    _Derived,
    _inside,
    _is_number,
    _one_of,
)
from minigrad.nn import functional

__all__ = ["Bernoulli"]


class Bernoulli(Distribution):
    """1 with probability `probs`, or with log-odds `logits`, and otherwise 0."""

    def __init__(
        self,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = _one_of(probs, logits)
        (given,) = _broadcast(given)
        super().__init__(given.shape, validate_args=validate_args)
        self._parameters = (name,)
        if name == "probs":
            self.probs = self._valid(given, lambda x: (x >= 0) & (x <= 1), "probs from 0 to 1")
        else:
            self.logits = self._valid(given, _is_number, "logits without NaN")

    @_Derived
    def probs(self) -> Tensor:
        """The probability of a 1."""
        return _C.sigmoid(self.logits)

    @_Derived
    def logits(self) -> Tensor:
        """The logarithm of the odds of a 1."""
        return logit(_inside(self.probs))

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        probs = self.probs
        return (probs > 0.5).to(probs.dtype).masked_fill(probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._supported(value, lambda x: (x == 0) | (x == 1), "of 0 or 1")
        return -self._cross_entropy(value)

    def entropy(self) -> Tensor:
        return self._cross_entropy(self.probs)

    def _cross_entropy(self, target: Tensor) -> Tensor:
        logits, target = _broadcast(self.logits, target)
        return functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
