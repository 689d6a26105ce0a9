"""The stretches of memory that saved tensors lie in, so that views go on sharing theirs."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._serialization.structure import TENSOR_DTYPES, elements
from minigrad._tensor.interop import address_of

PIECE_BYTES = 4 << 20  # what is copied at a time: little, yet enough for a GPU's transfers
CODES = {"Bool": "BOOL", "Byte": "U8", "Char": "I8", "Short": "I16", "Int": "I32", "Long": "I64"}
CODES |= {"Half": "F16", "BFloat16": "BF16", "Float": "F32", "Double": "F64"}
_CLASSES = {TENSOR_DTYPES[code]: f"{name}Storage" for name, code in CODES.items()}


def unchecked_view(
    x: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """The offset counts from the first element of `x`."""
    return _C._as_strided(x.detach(), shape, strides, x.storage_offset() + offset, 0).detach()


@dataclasses.dataclass
class Stretch:
    """From the first element that its tensors use to the last. Addresses count in elements."""

    first: Tensor
    start: int
    end: int
    members: list[int]

    @property
    def kind(self) -> str:
        return f"{self.first.device} {self.first.dtype}"

    @property
    def home(self) -> tuple[int, _C.dtype]:
        return _C._storage_id(self.first), self.first.dtype

    @property
    def is_sparse(self) -> bool:
        """One tensor, such as a column, that would take much less room without its gaps."""
        spare = (self.end - self.start - 2 * self.first.numel()) * self.first.element_size()
        return len(self.members) == 1 and spare > PIECE_BYTES

    @property
    def count(self) -> int:
        return self.first.numel() if self.is_sparse else self.end - self.start

    def pieces(self) -> Iterator[memoryview]:
        x, step = self.first.detach(), PIECE_BYTES // self.first.element_size()
        x = x.contiguous() if self.is_sparse else x
        for at in range(0, self.count, step):
            array = elements(unchecked_view(x, at, (min(step, self.count - at),), (1,))).view("u1")
            # In memory any byte but 0 is true. A file holds only 1.
            yield (np.minimum(array, 1) if x.dtype is _C.bool else array).data


class Storages:
    """Add all tensors first, and then ask where they lie."""

    def __init__(self) -> None:
        self._tensors: list[tuple[Tensor, int]] = []

    def add(self, x: Tensor) -> int:
        self._tensors.append((x, address_of(x) // x.element_size()))
        return len(self._tensors) - 1

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        """Tensors of one dtype share one if they have one storage, or overlap, as NumPy's may."""
        found = []
        for number, (x, start) in enumerate(self._tensors):
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            found.append(Stretch(x, start, start + (last + 1 if x.numel() else 0), [number]))
        # An empty tensor lies nowhere. The others reach as far as any of their storage does.
        merged, found = [s for s in found if not s.count], [s for s in found if s.count]
        ends = {s.home: s.end for s in sorted(found, key=lambda s: s.end)}
        kind, reach = "", 0
        for s in sorted(found, key=lambda s: (s.kind, s.start)):
            if s.kind == kind and s.start < reach:
                merged[-1].end = max(merged[-1].end, s.end)
                merged[-1].members += s.members
            else:
                merged.append(s)
                kind, reach = s.kind, 0
            reach = max(reach, ends[s.home])
        return sorted(merged, key=lambda s: min(s.members))

    @functools.cached_property
    def _keys(self) -> dict[int, int]:
        return {number: key for key, s in enumerate(self.stretches) for number in s.members}

    def view(self, number: int) -> tuple[Tensor, tuple[str, str, int, int, tuple[int, ...]]]:
        """The tensor; its storage's class, key and length; and its offset and strides there."""
        (x, start), stretch = self._tensors[number], self.stretches[key := self._keys[number]]
        strides = x.stride()
        if stretch.is_sparse:
            strides = tuple(math.prod(x.shape[d + 1 :]) for d in range(x.ndim))
        return x, (_CLASSES[x.dtype], str(key), stretch.count, start - stretch.start, strides)
