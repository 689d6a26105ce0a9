"""Where a run's batches come from, and how many of them it takes."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from minigrad._data import CPU, tensor
from minigrad._ops.random import default_generator
from minigrad.train._hyperparameters import HasHyperparameters
from minigrad.train._module_hooks import DataHooks
from minigrad.train._random import Streams
from minigrad.utils.data import BatchSampler, DataLoader
from minigrad.utils.data.dataloader import _Pass

if TYPE_CHECKING:
    from minigrad.train import Trainer


class DataModule(HasHyperparameters, DataHooks):
    """The data of a task, apart from any model. A subclass defines the `*_dataloader` methods."""

    trainer: Trainer | None = None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of it: tensors and plain values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""


class Source:
    """A loader, and the most batches to take from it in a pass."""

    def __init__(self, loader: Any, limit: float | None, setting: str) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"expected a loader or an iterable of batches, got {loader!r}")
        self.loader = loader
        length = _length(loader)
        # `limit` ends a pass. `count` is only what the loader claims, and may be infinite.
        self.limit: float = math.inf if limit is None else limit
        if isinstance(limit, float) and limit == 1:
            self.limit = math.inf
        elif isinstance(limit, float) and limit > 0:
            if length == math.inf:
                raise ValueError(f"{setting}={limit} needs a loader with a length; give a count")
            self.limit = int(length * limit)
            if length and not self.limit:
                raise ValueError(f"{setting}={limit} of {length} batches is less than one batch")
        self.count = min(length, self.limit)


class Combined:
    """A batch from each of several loaders. The shorter ones start again until the longest ends."""

    _run_attributes = ("loaders",)

    def __init__(self, loaders: list[Any], given: Any) -> None:
        self.loaders, self._keys = loaders, list(given) if isinstance(given, Mapping) else None

    def __len__(self) -> int:
        return max(map(len, self.loaders))

    def __iter__(self) -> Iterator[Any]:
        passes, ended = list(map(iter, self.loaders)), set[int]()
        while True:
            batches = [next(each, _END) for each in passes]
            short = [index for index, batch in enumerate(batches) if batch is _END]
            ended.update(short)
            if len(ended) == len(passes):
                return
            for index in short:
                passes[index] = iter(self.loaders[index])
                batches[index] = next(passes[index], _END)
                if batches[index] is _END:
                    raise ValueError(f"training loader {index} of {len(passes)} has no batches")
            yield batches if self._keys is None else dict(zip(self._keys, batches, strict=True))


_END = object()


def are_several(loaders: Any) -> bool:
    """Whether this is a collection of loaders, and not of batches."""
    if not isinstance(loaders, list | tuple | Mapping) or not loaders:
        return False
    items = loaders.values() if isinstance(loaders, Mapping) else loaders
    return all(isinstance(item, DataLoader) for item in items)


def has_exact_length(loader: Any) -> bool:
    if type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler:
        return type(loader.sampler).__module__.startswith("minigrad.")
    return type(loader) in (list, tuple)


def place_in_loader(batches: Any) -> tuple[Any, ...] | None:
    """For a pass over a loader that has only one generator, the arguments of `pass_at`."""
    if type(batches) is not _Pass or not has_exact_length(loader := batches._loader):
        return None
    if getattr(loader.sampler, "generator", loader.generator) is not loader.generator:
        return None
    return loader, batches._count, *(n for state in batches._draws for n in state.tolist())


def pass_at(loader: DataLoader[Any], count: int, *draws: int) -> _Pass:
    """A pass in the same order. It drops `count` batches once it is asked for another."""
    if not isinstance(loader, DataLoader):
        raise TypeError(f"expected a DataLoader, got {type(loader).__name__}")
    start, first = tensor(draws, device=CPU).view(2, -1)

    def rest() -> Iterator[Any]:
        state = (loader.generator or default_generator)._state
        with Streams([("loader", loader)]).untouched():
            state.copy_(start)
            batches = iter(loader)
            state.copy_(first)
            collections.deque(itertools.islice(batches, count), maxlen=0)
        yield from batches

    made = _Pass(loader, rest(), start)
    made._count, made._draws = count, (start, first)
    return made


def listed(loaders: Any) -> list[Any]:
    if not are_several(loaders):
        return [] if loaders is None else [loaders]
    return list(loaders.values() if isinstance(loaders, Mapping) else loaders)


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf
