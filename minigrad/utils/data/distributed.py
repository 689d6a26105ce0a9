"""The sampler that deals a data set out to the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized

from minigrad._data import CPU
from minigrad._ops.random import Generator, randperm
from minigrad._system import launch
from minigrad.utils.data.sampler import Sampler, _count_batches

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """This rank's share of the indices of `dataset`. Call `set_epoch` for a new shuffle.

    All shares have one length: some indices come twice, or with `drop_last` not at all.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        count = launch.joined()[1] if num_replicas is None else num_replicas
        rank = launch.joined()[0] if rank is None else rank
        if not 0 <= rank < count:
            raise ValueError(f"DistributedSampler: there is no rank {rank} among {count}")
        self.dataset, self.num_replicas, self.rank = dataset, count, rank
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self.num_samples = _count_batches(len(dataset), count, drop_last)
        self.total_size = self.num_samples * count

    def set_epoch(self, epoch: int) -> None:
        """The shuffle depends on `seed + epoch` alone, so all ranks agree on it."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = list(range(len(self.dataset)))
        if self.shuffle:
            generator = Generator().manual_seed(self.seed + self.epoch)
            order = randperm(len(order), generator=generator, device=CPU).tolist()
        padded = itertools.cycle(order)
        return itertools.islice(padded, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
