"""Views, and copies that rearrange elements."""

from __future__ import annotations

import builtins
import math

from minigrad import _C
from minigrad._C import (
    Tensor,
    cat,
    detach,
    flatten,
    narrow,
    permute,
    reshape,
    select,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from minigrad._formats import memory_format, preserve_format
from minigrad._ops.definition import attribute, method, operation

__all__ = [
    "cat", "chunk", "clone", "detach", "flatten", "narrow", "numel", "permute", "reshape", "select",
    "split", "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze",
]  # fmt: skip


@operation()
def clone(input: Tensor, *, memory_format: memory_format = preserve_format) -> Tensor:
    """A copy with memory of its own, through which gradients flow."""
    return _C._clone(input, memory_format._code)


@operation()
def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input.shape)


@operation()
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view."""
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, got shape {tuple(input.shape)}")
    return input.transpose(0, -1)


def _size_to_split(name: str, input: Tensor, dim: int) -> int:
    if input.ndim == 0:
        raise RuntimeError(f"{name}: a 0-d tensor has no dimension to split")
    return input.size(dim)


@operation()
def split(
    input: Tensor, split_size_or_sections: int | list[int] | tuple[int, ...], dim: int = 0
) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`: of one size, or of the sizes listed."""
    total, sizes = _size_to_split("split", input, dim), split_size_or_sections
    if not isinstance(sizes, tuple | list):
        if sizes < 0 or (sizes == 0 and total != 0):
            raise RuntimeError(f"split: cannot split a size of {total} into parts of {sizes}")
        sizes = [builtins.min(sizes, total - start) for start in range(0, total or 1, sizes or 1)]
    if sum(sizes) != total:
        raise RuntimeError(f"split: the sizes {list(sizes)} do not add up to {total}")
    parts, start = [], 0
    for size in sizes:
        parts.append(input.narrow(dim, start, size))
        start += size
    return tuple(parts)


@operation()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` equal parts along `dim`; the last may be smaller."""
    if chunks < 1:
        raise RuntimeError(f"chunk: expected at least 1 chunk, got {chunks}")
    total = _size_to_split("chunk", input, dim)
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@operation()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position along `dim`."""
    return tuple(input.select(dim, i) for i in range(input.size(dim)))


@attribute
def T(self: Tensor) -> Tensor:
    """A view with the dimensions in reverse."""
    return self.permute(*reversed(range(self.ndim)))


@method
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """A view with the shape of `other`."""
    return self.view(other.shape)


@method
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """A view that is broadcast to the shape of `other`."""
    return self.expand(other.shape)
