"""The beta distribution."""

from __future__ import annotations

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.creation import Shape
from minigrad._ops.definition import Operand
from minigrad._ops.elementary import xlogy
from minigrad._ops.random import rand_like, randn
from minigrad.distributions.distribution import Distribution, _broadcast, _inside

__all__ = ["Beta"]

_TRIES = 12  # each fails less than 1 time in 20, so all of them less than 1 in 10**15


def _sample_dirichlet(concentration: Tensor) -> Tensor:
    """Draws that sum to 1 along the last dimension: gamma variables, by Marsaglia and Tsang.

    A fixed number of tries needs no loop on values, and logarithms keep tiny draws apart.
    """
    alpha = concentration.detach().double()
    d = alpha + 2 / 3  # for alpha + 1, as the method needs at least 1
    z = randn(_TRIES, *alpha.shape, dtype=alpha.dtype, device=alpha.device)
    v = (1 + z / (9 * d).sqrt()) ** 3
    accepted = rand_like(z).log() < z * z / 2 + d * (1 - v + v.log())
    first = v.gather(0, accepted.int().argmax(0, keepdim=True))[0]
    logs = (d * first).log() + (1 - rand_like(alpha)).log() / alpha
    return logs.softmax(-1).to(concentration.dtype)


class Beta(Distribution):
    """Numbers between 0 and 1, drawn to 1 by the first concentration. It has no `rsample`."""

    _parameters = ("concentration1", "concentration0")

    def __init__(
        self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None
    ) -> None:
        both = _broadcast(concentration1, concentration0)
        super().__init__(both[0].shape, validate_args=validate_args)
        self.concentration1, self.concentration0 = (
            self._valid(x, lambda x: x > 0, "positive concentrations") for x in both
        )

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def variance(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return a * b / ((a + b) ** 2 * (a + b + 1))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        both = _C.stack([self.concentration1, self.concentration0], -1)
        both = both.expand(*self._extended_shape(sample_shape), 2)
        return _inside(_sample_dirichlet(both)[..., 0])

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._supported(value, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
        powers = xlogy(self.concentration1 - 1, value) + xlogy(self.concentration0 - 1, 1 - value)
        return powers - self._log_beta()

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        parts = (a - 1) * a.digamma() + (b - 1) * b.digamma()
        return self._log_beta() - parts + (a + b - 2) * (a + b).digamma()

    def _log_beta(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return a.lgamma() + b.lgamma() - (a + b).lgamma()
