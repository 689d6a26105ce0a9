"""Data sets, and the two ways to read several of their items at once."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from minigrad._C import Tensor, index_select
from minigrad._data import CPU, from_numpy
from minigrad._ops.random import Generator, randperm

__all__ = ["ConcatDataset", "Dataset", "IterableDataset", "Subset", "TensorDataset", "random_split"]

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


class Dataset(Generic[_T_co]):
    """A collection of items. A subclass defines `__getitem__`, and `__len__` to be sampled from.

    It may also define `__getitems__(indices)`, which returns the list of a whole batch's items.
    """

    _holds_users_data = True  # static.save looks for state in its attributes

    def __getitem__(self, index: Any) -> _T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Dataset[_T_co]) -> ConcatDataset[_T_co]:
        return ConcatDataset([self, other])

    def _gather(self, indices: Sequence[Any]) -> list[Tensor] | None:
        """What `default_collate` would make of these items, if there is a shortcut to it."""
        return None


class IterableDataset(Dataset[_T_co], Iterable[_T_co]):
    """A stream of items, in an order of its own. A subclass defines `__iter__`."""


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Tensors of one length. Item `i` is the tuple of their rows `i`."""

    def __init__(self, *tensors: Tensor) -> None:
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"TensorDataset: argument {position} is a {type(tensor).__name__}, "
                    "not a tensor; convert it with minigrad.as_tensor"
                )
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            # The exception type is PyTorch's.
            raise AssertionError(
                f"TensorDataset: expected tensors with the same first size, got shapes {shapes}"
            )
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].shape[0]

    def _gather(self, indices: Sequence[Any]) -> list[Tensor] | None:
        return _select_rows(self.tensors, indices) if _reads_like(self, TensorDataset) else None


class Subset(Dataset[_T_co]):
    """The items of `dataset` at `indices`, in that order."""

    def __init__(self, dataset: Dataset[_T_co], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> _T_co:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[i] for i in indices]
        return _read_items(self.dataset, [self.indices[i] for i in indices])

    def __len__(self) -> int:
        return len(self.indices)

    def _gather(self, indices: Sequence[Any]) -> list[Tensor] | None:
        if isinstance(self.dataset, Dataset) and _reads_like(self, Subset):
            return self.dataset._gather([self.indices[i] for i in indices])
        return None


class ConcatDataset(Dataset[_T_co]):
    """The items of several data sets, one after another."""

    def __init__(self, datasets: Iterable[Dataset[_T_co]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets or any(isinstance(d, IterableDataset) for d in self.datasets):
            # The exception type is PyTorch's.
            raise AssertionError("ConcatDataset: expected one or more data sets with indices")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            kind = ValueError if index < 0 else IndexError  # as in PyTorch
            raise kind(f"ConcatDataset: index {index} is out of range for {len(self)} items")
        index = index % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(
    dataset: Dataset[_T], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[_T]]:
    """Deal the items of `dataset` at random into subsets that do not overlap.

    `lengths` are counts that add up to `len(dataset)`, or fractions that add up to 1. Fractions
    are rounded down, and the items left over go to the first subsets, one each.
    """
    total = len(dataset)  # type: ignore[arg-type]
    if any(length < 0 for length in lengths):
        raise ValueError(f"random_split: lengths cannot be negative, got {list(lengths)}")
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for i in range(total - sum(counts)):
            counts[i % len(counts)] += 1
        if 0 in counts:
            warnings.warn(f"random_split: a subset is empty; the sizes are {counts}", stacklevel=2)
    else:
        counts = [int(length) for length in lengths]
        if counts != list(lengths) or sum(counts) != total:
            raise ValueError(
                f"random_split: expected counts that add up to {total}, the size of the data set, "
                f"or fractions that add up to 1, got {list(lengths)}"
            )
    order = iter(randperm(total, generator=generator, device=CPU).tolist())
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]


def _read_items(dataset: Any, indices: Sequence[Any]) -> Any:
    """The items at `indices`, through the data set's own methods."""
    if read_many := getattr(dataset, "__getitems__", None):
        return read_many(indices)
    return [dataset[i] for i in indices]


def _reads_like(dataset: Dataset[Any], base: type[Dataset[Any]]) -> bool:
    """Whether `dataset` reads items as `base` does. If not, a shortcut would skip a user's code."""
    return all(
        getattr(type(dataset), method, None) is getattr(base, method, None)
        for method in ("__getitem__", "__getitems__")
    )


def _select_rows(tensors: Sequence[Tensor], indices: Sequence[Any]) -> list[Tensor] | None:
    """These rows of each tensor, or None unless every index is a row's number.

    Negative indices, slices and mistakes are left to `__getitem__`, which defines their meaning.
    """
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return None
    try:
        rows = np.fromiter(map(operator.index, indices), np.int64)
    except (TypeError, OverflowError):
        return None
    if rows.size == 0 or rows.min() < 0 or rows.max() >= tensors[0].shape[0]:
        return None
    index = from_numpy(rows)
    return [index_select(tensor, 0, index.to(tensor.device)) for tensor in tensors]
