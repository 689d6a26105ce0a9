"""A pass over the training data that can be taken up again in the middle.

A loader may be any iterable, so its place cannot be saved. Instead the pass keeps the state in
which it began, and a resumed one fetches the same batches again and drops them.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

from minigrad._ops.random import default_generator
from minigrad.train._attributes import Attributes
from minigrad.train._loaders import Source, has_exact_length
from minigrad.train._random import Streams
from minigrad.utils.data import DataLoader

_PARTS = ("sampler", "batch_sampler", "dataset", "datasets", "loaders")


def parts_of(path: str, loader: object) -> Iterator[tuple[str, Any]]:
    """A loader, and the samplers and data sets behind it."""
    yield path, loader
    for name in _PARTS:
        part = getattr(loader, "__dict__", {}).get(name)
        if name.endswith("s") and isinstance(part, list):
            for index, item in enumerate(part):
                yield from parts_of(f"{path}.{name}.{index}", item)
        elif part is not None and part is not loader:
            yield from parts_of(f"{path}.{name}", part)


def set_epoch(loader: object, epoch: int) -> None:
    for path, part in parts_of("", loader):
        if path.endswith("sampler") and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def _stateful(loader: object) -> dict[str, Any]:
    return {
        path: part
        for path, part in parts_of("train", loader)
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
    }


def loader_state(loader: object) -> dict[str, Any]:
    """What the parts that have a `state_dict` say of themselves."""
    return {path: copy.deepcopy(part.state_dict()) for path, part in _stateful(loader).items()}


def load_loader_state(loader: object, states: dict[str, Any]) -> None:
    for path, part in _stateful(loader).items():
        if path in states:
            part.load_state_dict(copy.deepcopy(states[path]))


def datasets_of(loader: object) -> list[Any]:
    return [part for path, part in parts_of("", loader) if ".dataset" in path]


class Pass:
    """The batches of one epoch. It looks one ahead, unless it can trust the loader's length."""

    def __init__(
        self, source: Source, attributes: Attributes, saved: dict[str, Any] | None
    ) -> None:
        loader = source.loader
        self._first_fetch = attributes.noting_caches(datasets_of(loader))
        self._limit = min(len(loader), source.limit) if has_exact_length(loader) else source.limit
        self._looks_ahead = not has_exact_length(loader)
        self._random = default_generator._state.numpy().data  # the seed and the count of draws
        self._waiting: collections.deque[Any] = collections.deque()
        self._fetched = 0
        # The steps draw between the fetches. So this has the state before a fetch that drew, and
        # the draws between two fetches, wherever that does not follow from the entry before.
        self._draws: dict[int, tuple[int, ...]] = {}
        self._after = -1, 0, -1  # the latest fetch that drew, and the state that it left
        self._between = 0
        streams = Streams(parts_of("train", loader))
        for _, part in parts_of("train", loader):
            if isinstance(part, DataLoader):
                part._seeds_each_pass = part.persistent_workers
        self._attributes, self._first = attributes, attributes.walk("train")
        now = attributes.state_dict("train", self._first)
        if saved is None:
            self._start = {"random": streams.state_dict(), "loader": loader_state(loader)}
            self._start["changes"], self._batches = now, iter(loader)
            return
        self._start, self._draws = saved["start"], dict(saved["draws"])
        with streams.untouched():
            attributes.load(self._start.setdefault("changes", now), only="train")
            if "way_back" in saved:
                attributes.load(saved["way_back"], attributes.walk("train"), "train")
            self._first = attributes.walk("train")
            streams.load_state_dict(self._start["random"])
            load_loader_state(loader, self._start["loader"])
            self._batches = iter(loader)
            self._catch_up(saved["fetched"], saved["waiting"])
            attributes.load(now, only="train")

    def _catch_up(self, fetched: int, waiting: int) -> None:
        while self._fetched < fetched:
            if entry := self._draws.get(self._fetched):
                self._random[0], self._random[1], self._between = (*entry, 0)[:3]
            elif self._after[0] >= 0:
                self._random[0], self._random[1] = self._expected()
            if not self._fetch():
                raise ValueError(
                    f"the checkpoint is from batch {fetched} of an epoch, but the training data "
                    f"ends after {self._fetched}"
                )
            if len(self._waiting) > waiting:
                self._waiting.popleft()

    def _expected(self) -> tuple[int, int]:
        fetch, seed, count = self._after
        return seed, count + (self._fetched - fetch) * self._between

    def _fetch(self) -> bool:
        if self._fetched >= self._limit:
            return False
        random = self._random
        before = random[0], random[1]
        try:
            if self._fetched:
                self._waiting.append(next(self._batches))
            else:
                with self._first_fetch:
                    self._waiting.append(next(self._batches))
        except StopIteration:
            self._limit = self._fetched
            return False
        if random[1] != before[1]:
            if before != self._expected() and self._fetched not in self._draws:
                fetch, _, count = self._after
                self._between = max(before[1] - count, 0) // max(self._fetched - fetch, 1)
                self._draws[self._fetched] = *before, self._between
            self._after = self._fetched, random[0], random[1]
        self._fetched += 1
        return True

    def peek(self) -> tuple[Any, bool] | None:
        """The next batch, and whether it is the last. It stays the next until `advance`."""
        waiting = self._waiting
        if not waiting and not self._fetch():
            return None
        if self._looks_ahead and len(waiting) == 1:
            self._fetch()
        return waiting[0], len(waiting) == 1 and self._fetched >= self._limit

    def advance(self) -> None:
        if self._waiting:  # or else the batch was another rank's
            self._waiting.popleft()

    def state_dict(self) -> dict[str, Any]:
        counts = {"fetched": self._fetched, "waiting": len(self._waiting)}
        way_back = self._attributes.way_back(self._first, "train")
        return {"start": self._start, "way_back": way_back, "draws": dict(self._draws), **counts}
