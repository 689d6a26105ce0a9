"""The loader, which turns a data set and an order into batches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, NamedTuple, TypeVar, cast

from minigrad import _recording
from minigrad._C import Tensor
from minigrad._data import CPU
from minigrad._ops.random import Generator, default_generator, randint
from minigrad.utils.data._collate import default_collate, default_convert
from minigrad.utils.data.dataset import Dataset, IterableDataset, _read_items
from minigrad.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    _batches,
    _check_count,
    _count_batches,
)

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_T_co = TypeVar("_T_co", covariant=True)

# The samplers are built from these, so a later assignment would be ignored.
_FIXED = frozenset({"dataset", "batch_size", "drop_last", "sampler", "batch_sampler"})
_STOPPED = (
    "DataLoader: a data set, a transform, collate_fn or worker_init_fn raised StopIteration, as "
    "next() does on an iterator that is used up"
)


class WorkerInfo(NamedTuple):
    """A worker's number among `num_workers`, its seed, and its own copy of the data set."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker process, its `id`, `num_workers`, `seed` and `dataset`; else None."""
    return _worker_info


def _never_ending(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call the user's code. A loop over the batches would take its StopIteration for their end."""
    try:
        return function(argument)
    except StopIteration as error:
        raise RuntimeError(_STOPPED) from error


class _Reader(NamedTuple):
    """The part of a loader that a worker needs. Samplers stay behind."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    batched: bool
    batch_size: int | None
    drop_last: bool

    def load(self, key: Any) -> Any:
        try:
            if not self.batched:
                return self.collate_fn(self.dataset[key])
            if self.collate_fn is default_collate and isinstance(self.dataset, Dataset):
                key = list(key)
                if (batch := self.dataset._gather(key)) is not None:
                    return batch
            return self.collate_fn(_read_items(self.dataset, key))
        except StopIteration as error:
            raise RuntimeError(_STOPPED) from error

    def stream(self) -> Iterator[Any]:
        collate = functools.partial(_never_ending, self.collate_fn)
        if self.batch_size is None:
            return map(collate, _never_ending(iter, self.dataset))
        return map(collate, _batches(self.dataset, self.batch_size, self.drop_last))


class _Pass(Iterator[Any]):
    """One pass over a loader, whose length it has from start to end."""

    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any], start: Tensor) -> None:
        self._loader, self._batches = loader, batches
        # For the Trainer's checkpoints: the generator's state at the start and at the first batch.
        self._count, self._draws = 0, (start, start)

    def __next__(self) -> Any:
        try:
            if not self._count:
                self._draws = self._draws[0], self._loader._random_state()
            self._count += 1
            return next(self._batches)
        finally:
            del self  # or a kept traceback would keep the workers

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # also when the length is unknown


class DataLoader(Generic[_T_co]):
    """Iterate over `dataset` in batches, once per `for` loop.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or an `IterableDataset`.
        batch_size: Items per batch. With None, items come one by one, with no new dimension.
        shuffle: Whether each pass takes a new random order.
        sampler: The indices to visit, in place of `shuffle`.
        batch_sampler: Each batch's indices, in place of the three above and `drop_last`.
        num_workers: How many processes make the batches, which arrive in order. With 0, the
            calling thread does. Each reads all of an `IterableDataset`; see `get_worker_info`.
        collate_fn: Makes a batch of a list of items. The default is `default_collate`.
        drop_last: Whether to omit a last batch that is short.
        timeout: How many seconds to wait for a worker's batch; 0 for no limit.
        worker_init_fn: Called in each worker with its number, after minigrad, `random` and NumPy
            have been seeded there.
        multiprocessing_context: How workers start: a context, or a name such as "spawn".
        generator: The source of the shuffle and the workers' seeds. The default follows
            `minigrad.manual_seed`.
        prefetch_factor: How many batches each worker makes ahead. The default is 2.
        persistent_workers: Whether the workers serve the next pass too.
    """

    _holds_users_data = True  # static.save looks for state in its attributes

    # For the Trainer: a resumed run has new workers, which must draw as the old ones would have.
    _seeds_each_pass = False

    def __init__(
        self,
        dataset: Dataset[_T_co] | Sequence[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if num_workers < 0 or timeout < 0:
            raise ValueError(
                f"DataLoader: num_workers and timeout cannot be negative, got {num_workers} and "
                f"{timeout}"
            )
        if not num_workers and (prefetch_factor or persistent_workers or multiprocessing_context):
            raise ValueError(
                "DataLoader: prefetch_factor, persistent_workers and multiprocessing_context "
                "need num_workers > 0"
            )
        if prefetch_factor is not None:
            _check_count("DataLoader: prefetch_factor", prefetch_factor)
        if isinstance(multiprocessing_context, str):
            import multiprocessing

            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        if sampler is not None and shuffle:
            raise ValueError("DataLoader: pass either sampler or shuffle=True, not both")
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or sampler is not None or drop_last:
                raise ValueError(
                    "DataLoader: batch_sampler decides the batches, "
                    "so it excludes batch_size, shuffle, sampler and drop_last"
                )
            batch_size = None
        elif batch_size is not None:
            _check_count("DataLoader: batch_size", batch_size)
        elif drop_last:
            raise ValueError("DataLoader: drop_last needs batches, but batch_size is None")

        self.dataset: Any = dataset
        if isinstance(dataset, IterableDataset):
            if shuffle or sampler is not None or batch_sampler is not None:
                raise ValueError(
                    "DataLoader: an IterableDataset has its own order, "
                    "so it excludes shuffle, sampler and batch_sampler"
                )
        else:
            source = cast(Sized, dataset)
            if shuffle:
                sampler = RandomSampler(source, generator=generator)
            elif sampler is None:
                sampler = SequentialSampler(source)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)

        if collate_fn is None:
            batched = batch_size is not None or batch_sampler is not None
            collate_fn = default_collate if batched else default_convert
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn: Callable[[Any], Any] = collate_fn
        self.generator = generator
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.persistent_workers = persistent_workers
        self._idle_pools: list[Any] = []
        self._constructed = True

    def __iter__(self) -> Iterator[Any]:
        start = self._random_state()
        # Every pass draws it, so that later draws do not depend on the number of workers.
        with _recording.using(None):
            seed = int(randint(2**62, (), generator=self.generator, device=CPU))
        keys = self.sampler if self.batch_sampler is None else self.batch_sampler
        if not self.num_workers:
            if self.timeout:  # the exception type is PyTorch's
                raise AssertionError("DataLoader: timeout needs num_workers > 0")
            reader = self._reader()
            return _Pass(self, reader.stream() if keys is None else map(reader.load, keys), start)

        from minigrad.utils.data._workers import unwrap

        if self.batch_sampler is not None:  # a sampler's batch may be a generator
            keys = (list(key) if isinstance(key, Iterator) else key for key in keys)
        answers = self._answers(itertools.repeat(None) if keys is None else iter(keys), seed)
        with _recording.using(None):
            next(answers)  # starts the workers
        return _Pass(self, map(unwrap, answers), start)

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        if self.sampler is not None:
            return len(self.sampler)
        return _count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and vars(self).get("_constructed"):
            raise ValueError(f"DataLoader: {name} cannot be changed; make a new DataLoader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_pools": []}

    def _random_state(self) -> Tensor:
        with _recording.using(None):
            return (self.generator or default_generator)._state.clone()

    def _reader(self) -> _Reader:
        is_stream, batched = self.sampler is None, self.batch_sampler is not None
        return _Reader(
            self.dataset, self.collate_fn, is_stream, batched, self.batch_size, self.drop_last
        )

    def _answers(self, keys: Iterator[Any], seed: int) -> Iterator[Any]:
        from minigrad.utils.data._workers import Pool

        pool = self._idle_pools.pop() if self._idle_pools else Pool(self, seed)
        try:
            yield from pool.run(
                keys, self.prefetch_factor or 2, seed if self._seeds_each_pass else None
            )
        finally:
            if self.persistent_workers and pool.close.still_active() and not self._idle_pools:
                self._idle_pools.append(pool)
            else:
                pool.close()
