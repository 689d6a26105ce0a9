"""Telling quickly whether anything has changed in data that is too large to walk through."""

from __future__ import annotations

import collections
import contextlib
import itertools
import marshal
import operator
import pickle
import types
import zlib
from typing import Any

import numpy as np

from minigrad._C import Tensor, stack
from minigrad.autograd import no_grad
from minigrad.train._parts import ARRAYS, checksum_of, elements, parts_of
from minigrad.train._recipes import is_open

_BATCH = 64  # samples to copy at a time. All at once would double the memory.
_LAYOUT = operator.attrgetter("shape", "dtype", "is_cuda")


def plain_checksum(value: Any) -> int | None:
    """That of a container of numbers, texts and arrays, such as a vocabulary, or else None."""
    items, total = iter(value.items() if isinstance(value, dict) else value), 0
    try:
        while some := list(itertools.islice(items, _BATCH)):
            total = zlib.crc32(marshal.dumps(some, 2), total)  # later versions vary with refcounts
    except ValueError:
        return None
    return total


def checksum(value: Any, packages: frozenset[str], ends: set[int]) -> int:
    """That of an array, or of all that some samples lead to, up to the objects with these ids."""
    if isinstance(value, ARRAYS):
        return _of_array(value)
    if (total := plain_checksum(value)) is not None:
        return total
    reader = _Reader(packages, ends)
    with contextlib.suppress(RecursionError):  # samples that form a long chain
        reader.dump(value)
    groups = collections.defaultdict(list)
    for each in reader.tensors:
        groups[_LAYOUT(each)].append(each)
    with no_grad():
        for alike in groups.values():
            for start in range(0, len(alike), _BATCH):
                reader.sums.append(_of_array(stack(alike[start : start + _BATCH])))
    return hash(tuple(reader.sums))


class _Reader(pickle.Pickler):
    """The fastest walk there is. It keeps only checksums, and nothing is ever unpickled."""

    def __init__(self, packages: frozenset[str], ends: set[int]) -> None:
        self._packages, self._ends = packages, ends
        self.tensors = list[Tensor]()
        self.sums = sums = list[int]()
        super().__init__(types.SimpleNamespace(write=lambda data: sums.append(zlib.crc32(data))))

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        state: Any = None
        if value is int:
            return NotImplemented
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray | np.generic):
            state = _of_array(value)
        elif isinstance(value, dict | list | tuple):
            state = list(value.items() if isinstance(value, dict) else value)
        elif id(value) not in self._ends and is_open(kind, self._packages):
            state = getattr(value, "__dict__", None) or parts_of(value, self._packages).named
        return int, (), state


def _of_array(value: Any) -> int:
    if not isinstance(value, Tensor) and (type(value) is np.memmap or value.dtype.hasobject):
        return 0  # no checkpoint holds these
    return checksum_of(elements(value))
