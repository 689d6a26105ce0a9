"""The loader, which turns a data set and an order into batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar, cast

from minigrad._ops.random import Generator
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

__all__ = ["DataLoader", "default_collate", "default_convert"]

_T_co = TypeVar("_T_co", covariant=True)

# The samplers are built from these, so a later assignment would be ignored.
_FIXED = frozenset({"dataset", "batch_size", "drop_last", "sampler", "batch_sampler"})


class DataLoader(Generic[_T_co]):
    """Iterate over `dataset` in batches, once per `for` loop.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or an `IterableDataset`.
        batch_size: Items per batch. With None, items come one by one, with no new dimension.
        shuffle: Whether each pass takes a new random order.
        sampler: The indices to visit, in place of `shuffle`.
        batch_sampler: Each batch's indices, in place of the three above and `drop_last`.
        collate_fn: Makes a batch of a list of items. The default is `default_collate`.
        drop_last: Whether to omit a last batch that is short.
        generator: The source of the shuffle. The default follows `minigrad.manual_seed`.

    Batches are made in the calling thread. PyTorch's options that only tune its worker processes
    are accepted and change nothing; `timeout`, and `worker_init_fn` with workers, are refused.
    """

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
        _check_worker_options(num_workers, timeout, worker_init_fn)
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
        self._constructed = True

    def __iter__(self) -> Iterator[Any]:
        if self.batch_sampler is not None:
            return map(self._load_batch, self.batch_sampler)
        if self.sampler is not None:
            return map(self.collate_fn, map(self.dataset.__getitem__, self.sampler))
        if self.batch_size is not None:
            return map(self.collate_fn, _batches(self.dataset, self.batch_size, self.drop_last))
        return map(self.collate_fn, self.dataset)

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

    def _load_batch(self, indices: Sequence[Any]) -> Any:
        if self.collate_fn is default_collate and isinstance(self.dataset, Dataset):
            indices = list(indices)
            if (batch := self.dataset._gather(indices)) is not None:
                return batch
        return self.collate_fn(_read_items(self.dataset, indices))


def _check_worker_options(num_workers: int, timeout: float, worker_init_fn: object) -> None:
    if num_workers < 0 or timeout < 0:
        raise ValueError(
            f"DataLoader: num_workers and timeout cannot be negative, got {num_workers} and "
            f"{timeout}"
        )
    if timeout:
        raise NotImplementedError("DataLoader: timeout is not supported, as there are no workers")
    if worker_init_fn is not None and num_workers:
        raise NotImplementedError(
            "DataLoader: worker_init_fn is not supported, as there are no workers to run it; "
            "do its work before the loop"
        )
