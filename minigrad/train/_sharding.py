"""Splitting the data between ranks, so that together they take one process's batches."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from minigrad._C import Tensor
from minigrad.train._batches import map_tensors, size_of
from minigrad.train._job import Job
from minigrad.train._loaders import Combined
from minigrad.utils.data import BatchSampler, DataLoader, DistributedSampler

# Rank 0 sends its order in parts of about this many samples, so that a sampler may be endless.
_SAMPLES_AT_ONCE = 1 << 22


class _Shard:
    """This rank's part of a sampler. All follow rank 0's order, and no sample counts twice.

    Its length is that of the longest part. Loaders that are combined must start again on all ranks
    at once, so there a rank without a part of its own loads a copy of another's.
    """

    _wraps_sampler = True

    def __init__(self, sampler: Any, job: Job) -> None:
        if not isinstance(sampler, Sized):
            raise TypeError(
                f"Trainer: a {type(sampler).__name__} without a length cannot be split between "
                "ranks. Split it yourself, and pass use_distributed_sampler=False"
            )
        if len(set(lengths := job.gathered(len(sampler)))) > 1:
            raise ValueError(
                f"Trainer: a loader that is to be split has the lengths {lengths} on the ranks. If "
                "each rank has data of its own, pass use_distributed_sampler=False"
            )
        self.sampler: Any = sampler
        self.is_plain = type(sampler) is BatchSampler  # or else each rank takes whole batches
        self.combined: list[_Shard | None] = []  # of all the loaders that this one is among
        self.step = 0  # of the epoch, at which the next pass begins
        self._job = job

    def __len__(self) -> int:
        return len(self._whole()) if self.is_plain else math.ceil(self._count() / self._job.size)

    def __iter__(self) -> Iterator[Any]:
        rank, size = self._job.rank, self._job.size
        if not self.is_plain:
            keys = iter(self.sampler)
            if self.combined:
                again = itertools.chain.from_iterable(itertools.repeat(self.sampler))
                keys = itertools.islice(itertools.chain(keys, again), self._count())
            return itertools.islice(self._of_rank_0(keys, 1024), rank, None, size)
        keys = self._of_rank_0(iter(self._whole()), self.sampler.batch_size * size)
        if not self.combined:
            return filter(None, (key[rank::size] for key in keys))
        first, self.step = self.step, self.step + len(self)
        ranks = map(self._ranks_at, itertools.count(first))
        return (key[rank % count :: count] for key, count in zip(keys, ranks, strict=False))

    def _of_rank_0(self, keys: Iterator[Any], batch_size: int) -> Iterator[Any]:
        """It draws only when it is first asked, as the samplers of one process do."""
        keys = (list(key) if isinstance(key, Iterator) else key for key in keys)
        count = math.ceil(_SAMPLES_AT_ONCE / batch_size / self._job.size) * self._job.size
        ahead = list(itertools.islice(keys, 1))
        while True:
            part = [*ahead, *itertools.islice(keys, count - 1)]
            ahead = list(itertools.islice(keys, 1))
            part, goes_on = self._job.broadcast((part, bool(ahead)))
            yield from part
            if not goes_on:
                return

    # ---- Whole batches ----

    def _count(self) -> int:
        """How many the ranks take together in a pass."""
        count, size = len(self.sampler), self._job.size
        if not (self.combined and count):
            return count
        alike = [len(s.sampler) for s in self.combined if s is not None and not s.is_plain]
        return max(alike) if len(alike) == len(self.combined) else math.ceil(count / size) * size

    # ---- Plain batches ----

    def _whole(self) -> BatchSampler:
        """For the ranks together, they become that much larger."""
        own = self.sampler
        return BatchSampler(own.sampler, own.batch_size * self._job.size, own.drop_last)

    def _size_at(self, step: int) -> int:
        full: int = self.sampler.batch_size * self._job.size
        return min(full, len(self.sampler.sampler) - step % max(len(self), 1) * full)

    def _are_all_plain(self) -> bool:
        return all(each is not None and each.is_plain for each in self.combined)

    def _ranks_at(self, step: int) -> int:
        """How many ranks divide this batch between them.

        A rank's loss has one weight, so it must have the same fraction of each loader's batch.
        """
        if not self._are_all_plain():
            return math.gcd(self._job.size, self._size_at(step))
        sizes = {each._size_at(step) for each in self.combined or [self] if each is not None}
        return min(self._job.size, *sizes) if len(sizes) == 1 else math.gcd(self._job.size, *sizes)

    def samples_at(self, step: int) -> int:
        """How many of this rank count in that batch of the epoch."""
        rank, count = self._job.rank, self._ranks_at(step)
        if rank >= count and self._are_all_plain():
            return 0
        return len(range(rank % count, self._size_at(step), count))


def _shard_of(loader: Any) -> _Shard | None:
    samplers = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return next((each for each in samplers if isinstance(each, _Shard)), None)


def sharded(loader: Any, job: Job) -> Any:
    """A loader of this rank's samples. One that has no sampler, or is split already, stays."""
    if job.size == 1 or not isinstance(loader, DataLoader) or loader.sampler is None:
        return loader
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    if any(isinstance(s, DistributedSampler) for s in (sampler, getattr(sampler, "sampler", None))):
        return loader
    loader = copy.copy(loader)
    vars(loader)[name] = _Shard(sampler, job)
    return loader


class CombinedShards(Combined):
    """Several training loaders, of which those that are split know of each other."""

    def __init__(self, loaders: list[Any], given: Any) -> None:
        super().__init__(loaders, given)
        shards = list(map(_shard_of, loaders))
        self._shards = [each for each in shards if each is not None]
        are_plain = all(shard.is_plain for shard in self._shards)
        for shard in self._shards:
            shard.is_plain = are_plain  # or else all deal whole batches, to end at the same turn
            shard.combined = shards if len(shards) > 1 else []

    def __iter__(self) -> Iterator[Any]:
        for shard in self._shards:
            shard.step = 0
        return super().__iter__()


class Turn(NamedTuple):
    """One rank's part in a training batch."""

    batch: Any
    is_last: bool
    samples: int = 1  # 0 if it has run out
    is_even: bool = True  # whether all ranks have as many
    lender: int | None = None  # if any rank has run out, one that has not


def take_turn(found: tuple[Any, bool] | None, loader: Any, step: int, job: Job) -> Turn | None:
    """Agree on the next batch, of which this rank has `found` its own part, if any.

    A rank that has run out still has to take part, so it borrows another's batch.
    """
    batch, is_last = found or (None, True)
    shard, own = _shard_of(loader.loaders[0] if isinstance(loader, Combined) else loader), 0
    if found is not None:
        own = shard.samples_at(step) if shard is not None and shard.is_plain else size_of(batch)
    sizes, lasts, lacks = zip(*job.gathered((own, is_last, found is None)), strict=True)
    if not any(sizes):
        return None
    lender = None if all(sizes) else sizes.index(max(sizes))
    if lender is not None and any(lacks):
        lent = job.broadcast(map_tensors(batch, Tensor.cpu), lender)
        batch = lent if found is None else batch
    return Turn(batch, all(lasts), own, len(set(sizes)) == 1, lender)
