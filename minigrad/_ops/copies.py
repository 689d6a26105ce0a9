"""Copies that join, repeat or rearrange elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import DeviceLike, tensor
from minigrad._formats import contiguous_format, memory_format, preserve_format
from minigrad._ops.checks import checked
from minigrad._ops.creation import Shape, arange, shape_of
from minigrad._ops.definition import method, operation
from minigrad._ops.ordering import searchsorted
from minigrad._ops.shapes import at_least, diagonal, distinct_dims

__all__ = [
    "cat", "clone", "column_stack", "concat", "concatenate", "diag", "diag_embed", "dstack", "flip",
    "hstack", "repeat_interleave", "roll", "rot90", "stack", "tile", "tril", "tril_indices", "triu",
    "triu_indices", "vstack",
]  # fmt: skip


@operation()
def clone(input: Tensor, *, memory_format: memory_format = preserve_format) -> Tensor:
    """A copy with memory of its own, through which gradients flow."""
    return _C._clone(input, memory_format._name)


# ---- Joins ----


@operation(as_method=False, native=_C.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension that they have."""
    return _C.cat(tensors, dim)


concat = concatenate = cat


@operation(as_method=False, native=_C.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    return _C.stack(tensors, dim)


def _parts(name: str, rank: int, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"{name}: expected a list of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise RuntimeError(f"{name}: expected at least one tensor")
    return at_least(name, rank, [tensors])


@operation(as_method=False)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, and other tensors along their second dimension."""
    parts = _parts("hstack", 1, tensors)
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


@operation(as_method=False)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their first dimension. A vector counts as a row."""
    return cat(_parts("vstack", 2, tensors))


@operation(as_method=False)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their third dimension, which vectors and matrices gain."""
    return cat([x if x.ndim > 2 else x[..., None] for x in _parts("dstack", 2, tensors)], 2)


@operation(as_method=False)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their second dimension. A vector counts as a column."""
    return cat([x if x.ndim > 1 else x[:, None] for x in _parts("column_stack", 1, tensors)], 1)


# ---- Repeats ----


def _check_counts(name: str, counts: Shape) -> None:
    if any(isinstance(count, int) and count < 0 for count in counts):
        raise RuntimeError(f"{name}: cannot repeat {min(counts)} times")


def _written_out(view: Tensor, shape: Shape) -> Tensor:
    return _C._as_new(_C._clone(view, "contiguous_format").view(shape))


@method
def repeat(self: Tensor, *counts: Any, repeats: Shape | None = None) -> Tensor:
    """Copies of the whole tensor side by side, so many along each dimension."""
    repeats = shape_of(counts, repeats)
    if len(repeats) < self.ndim:
        raise RuntimeError(
            f"repeat: expected a count for each dimension of {tuple(self.shape)}, got {repeats}"
        )
    _check_counts("repeat", repeats)
    pairs = list(zip(repeats, [*[1] * (len(repeats) - self.ndim), *self.shape], strict=True))
    spaced = self.view([n for _, size in pairs for n in (1, size)])
    copies = spaced.expand([n for pair in pairs for n in pair])
    return _written_out(copies, [count * size for count, size in pairs])


@operation()
def tile(input: Tensor, *counts: Any, dims: Shape | None = None) -> Tensor:
    """As `Tensor.repeat`, but leading dimensions that have no count stay as they are."""
    dims = shape_of(counts, dims)
    return repeat(input, [*[1] * (input.ndim - len(dims)), *dims])


def _repeated_positions(counts: Tensor, total: int | None) -> Tensor:
    if counts.ndim != 1 or counts.dtype not in (_C.int32, _C.int64):
        raise RuntimeError(
            f"repeat_interleave: expected a vector of integers, got {counts.dtype} "
            f"{tuple(counts.shape)}"
        )
    counts = checked(counts, counts >= 0, RuntimeError, "repeat_interleave: a count is negative")
    total = int(counts.sum()) if total is None else total
    message = f"repeat_interleave: the counts do not add up to the output_size {total}"
    ends = checked(counts.cumsum(0), counts.sum() == total, RuntimeError, message)
    return searchsorted(ends, arange(total, device=counts.device), right=True).to(counts.dtype)


@operation()
def repeat_interleave(
    input: Tensor,
    repeats: int | Tensor | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Each slice along `dim`, or each element, so many times in a row.

    Given only counts, it repeats their positions. In a program a tensor of counts needs the
    `output_size`, which is their sum.
    """
    if repeats is None:
        return _repeated_positions(input, output_size)
    if dim is None:
        input, dim = input.flatten(), 0
    size, dim = input.size(dim), dim % input.ndim
    if isinstance(repeats, Tensor):
        return input.index_select(dim, _repeated_positions(repeats.expand(size), output_size))
    _check_counts("repeat_interleave", [repeats])
    before, after = input.shape[:dim], input.shape[dim + 1 :]
    copies = input.unsqueeze(dim + 1).expand(*before, size, repeats, *after)
    if output_size is not None and output_size != size * repeats:
        raise RuntimeError(f"repeat_interleave: expected the output_size {size * repeats}")
    return _written_out(copies, (*before, size * repeats, *after))


# ---- Other orders ----


@operation()
def flip(input: Tensor, *axes: Any, dims: Shape | None = None) -> Tensor:
    """A copy with the elements in reverse along these dimensions."""
    flipped = distinct_dims("flip", shape_of(axes, dims), input.ndim)
    rising = [dim for dim in range(input.ndim) if dim in flipped]
    return _C._arranged_like(_C._apply("flip", [input], dims=rising)[0], input)


@operation()
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy that is turned `k` times by 90 degrees, from the first of `dims` to the second."""
    if len(dims) != 2 or input.ndim < 2:
        raise RuntimeError(f"rot90: expected two dimensions, got {dims} of {input.ndim}")
    first, second = distinct_dims("rot90", dims, input.ndim)
    if k % 2 == 0:
        return input.flip(first, second) if k % 4 else input.clone(memory_format=contiguous_format)
    return input.flip(second if k % 4 == 1 else first).transpose(first, second)


@operation()
def roll(input: Tensor, shifts: int | Shape, dims: int | Shape | None = None) -> Tensor:
    """A copy with the elements moved on along these dimensions, and round from end to start.

    Without dimensions, it rolls the flattened tensor.
    """
    shifts, dims = shape_of((shifts,), None), shape_of(() if dims is None else (dims,), None)
    if not dims and len(shifts) == 1:
        return _C._as_new(roll(input.flatten(), shifts, 0).view(input.shape))
    if not shifts or len(shifts) != len(dims):
        raise RuntimeError(f"roll: expected a shift for each of the dims {dims}, got {shifts}")
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.size(dim)
        if isinstance(size, int) and isinstance(shift, int) and size > 0:
            kept = size - shift % size
            input = cat([input.narrow(dim, kept, size - kept), input.narrow(dim, 0, kept)], dim)
        else:
            input = input.index_select(dim, (arange(size, device=input.device) - shift) % size)
    return input


# ---- Triangles and diagonals ----


def _diagonal_numbers(name: str, input: Tensor) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError(f"{name}: expected matrices, got shape {tuple(input.shape)}")
    rows, columns = (arange(n, dtype=_C.int32, device=input.device) for n in input.shape[-2:])
    return columns - rows[:, None]


@operation(in_place=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy of each matrix with zeros above this diagonal."""
    return input.masked_fill(_diagonal_numbers("tril", input) > diagonal, 0)


@operation(in_place=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy of each matrix with zeros below this diagonal."""
    return input.masked_fill(_diagonal_numbers("triu", input) < diagonal, 0)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: _C.dtype = _C.int64, device: DeviceLike = None
) -> Tensor:
    """The rows and columns, as a (2, N) tensor, of the elements that `tril` keeps."""
    row, col, offset = map(operator.index, (row, col, offset))
    return tensor(np.array(np.tril_indices(row, offset, col)), dtype=dtype, device=device)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: _C.dtype = _C.int64, device: DeviceLike = None
) -> Tensor:
    """The rows and columns, as a (2, N) tensor, of the elements that `triu` keeps."""
    row, col, offset = map(operator.index, (row, col, offset))
    return tensor(np.array(np.triu_indices(row, offset, col)), dtype=dtype, device=device)


@operation()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices over two new dimensions, with the last dimension of `input` on a diagonal."""
    side, shape = input.size(-1) + abs(offset), list(input.shape[:-1])
    for dim in sorted(distinct_dims("diag_embed", (dim1, dim2), input.ndim + 1)):
        shape.insert(dim, side)
    result = input.new_zeros(shape)
    diagonal(result, offset, dim1, dim2).copy_(input)
    return result


@operation()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix that has this vector on a diagonal, or a copy of a diagonal of this matrix."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, got shape {tuple(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@method
def fill_diagonal_(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Set the elements whose indices are all equal. With `wrap`, a tall matrix starts over."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_: expected a matrix or a cube, got {tuple(self.shape)}")
    for start in range(0, len(self), self.shape[1] + 1) if wrap else [0]:
        line = self[start:]
        while line.ndim > 1:
            line = diagonal(line)
        line.fill_(fill_value)
    return self
