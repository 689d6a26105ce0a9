"""Several distributions of a batch, taken as one."""

from __future__ import annotations

import operator

from minigrad._C import Tensor
from minigrad._ops.creation import Shape
from minigrad.distributions.distribution import Distribution

__all__ = ["Independent"]


class Independent(Distribution):
    """Counts the last dimensions of a batch as part of the event, so that `log_prob` sums them."""

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(batch):
            raise ValueError(f"Independent: cannot take {count} dimensions of {tuple(batch)}")
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample = base_distribution.has_rsample
        shape, kept = base_distribution._extended_shape(), len(batch) - count
        super().__init__(shape[:kept], shape[kept:], validate_args)

    mean = property(operator.attrgetter("base_dist.mean"))
    mode = property(operator.attrgetter("base_dist.mode"))
    variance = property(operator.attrgetter("base_dist.variance"))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._joined(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._joined(self.base_dist.entropy())

    def expand(self, batch_shape: Shape) -> Independent:
        count = self.reinterpreted_batch_ndims
        return Independent(self.base_dist.expand((*batch_shape, *self.event_shape[:count])), count)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"

    def _joined(self, terms: Tensor) -> Tensor:
        count = self.reinterpreted_batch_ndims
        return terms.sum(tuple(range(-count, 0))) if count else terms
