"""The distribution of one choice among several."""

from __future__ import annotations

import math

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data.limits import finfo
from minigrad._ops.creation import Shape
from minigrad._ops.random import multinomial
from minigrad._ops.reductions import softmax
from minigrad.distributions.distribution import (
    Distribution,
    _broadcast,
    _Derived,
    _inside,
    _is_number,
    _one_of,
)

__all__ = ["Categorical"]


class Categorical(Distribution):
    """A position in the last dimension of `probs` or `logits`, which need not be normalized.

    A logit of -inf rules its position out.
    """

    _num_events: int

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = _one_of(probs, logits)
        if given.ndim == 0:
            raise ValueError(f"Categorical: expected {name} with at least one dimension")
        super().__init__(given.shape[:-1], validate_args=validate_args)
        self._parameters, self._num_events = (name,), given.shape[-1]
        if name == "probs":
            expected = "finite probs that are not negative, and not all zero"
            self.probs = self._valid(given / given.sum(-1, True), lambda x: x >= 0, expected)
        else:
            expected = "logits without NaN, and not all -inf"
            given = given if given.is_floating_point() else given.to(_C.get_default_dtype())
            self.logits = self._valid(given.log_softmax(-1), _is_number, expected)

    @_Derived
    def probs(self) -> Tensor:
        """The probability of each position."""
        return softmax(self.logits, -1)

    @_Derived
    def logits(self) -> Tensor:
        """The logarithm of the probability of each position."""
        return _inside(self.probs).log()

    @property
    def mean(self) -> Tensor:
        return self.probs.new_full(self.batch_shape, math.nan)

    variance = mean  # positions are names, not amounts

    @property
    def mode(self) -> Tensor:
        return _C.argmax(self.probs, -1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        rows = self.probs.reshape(math.prod(self.batch_shape), self._num_events)
        draws = multinomial(rows, math.prod(sample_shape), replacement=True)
        return draws.T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        def is_position(x: Tensor) -> Tensor:
            return (x == x.long()) & (x.long() >= 0) & (x.long() < self._num_events)

        value = self._supported(value, is_position, f"that are integers below {self._num_events}")
        logits: Tensor = self.logits
        positions, _ = _broadcast(value.long(), logits[..., 0])
        logits = logits.expand((*positions.shape, -1))
        return logits.gather(-1, positions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        logits: Tensor = self.logits
        ruled_out = logits <= finfo(logits.dtype).min
        return -(logits.masked_fill(ruled_out, 0) * self.probs).sum(-1)
