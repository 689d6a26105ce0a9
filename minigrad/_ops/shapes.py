"""Views: the same elements in another shape or order, or some of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad import _C
from minigrad._C import Size, Tensor, detach, flatten, select, squeeze, transpose, unsqueeze
from minigrad._data import CPU
from minigrad._ops.checks import checked
from minigrad._ops.creation import Shape, shape_of, zeros
from minigrad._ops.definition import attribute, method, operation

__all__ = [
    "atleast_1d", "atleast_2d", "broadcast_shapes", "broadcast_tensors", "broadcast_to", "chunk",
    "detach", "diagonal", "flatten", "meshgrid", "moveaxis", "movedim", "narrow", "numel",
    "permute", "ravel", "reshape", "select", "split", "squeeze", "swapaxes", "t", "tensor_split",
    "transpose", "unbind", "unflatten", "unsqueeze",
]  # fmt: skip

_view, _expand = Tensor.view, Tensor.expand


def differ(first: Shape, second: Shape) -> bool:
    """Whether two shapes differ whatever a program is fed."""
    gaps = (a - b for a, b in zip(first, second, strict=True))
    return len(first) != len(second) or any(isinstance(gap, int) and gap for gap in gaps)


def wrap_dim(name: str, dim: int, rank: int) -> int:
    """The dimension counted from the front. A 0-d tensor accepts 0 and -1."""
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"{name}: dimension {dim} is out of range; expected {-rank} to {rank - 1}")
    return range(rank)[dim]


def distinct_dims(name: str, dims: int | Shape, rank: int) -> list[int]:
    wrapped = [wrap_dim(name, dim, rank) for dim in shape_of((dims,), None)]
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"{name}: a dimension appears twice in {dims}")
    return wrapped


def tensors_in(name: str, args: Sequence[Any]) -> Sequence[Tensor]:
    """The tensors in `f(a, b)` or `f([a, b])`."""
    tensors = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected tensors, got {type(tensor).__name__}")
    return tensors


# ---- Other shapes ----


@operation()
def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input.shape)


@operation(native=_view, unless=("size", "dtype"))
def view(
    self: Tensor, *sizes: Any, size: Shape | None = None, dtype: _C.dtype | None = None
) -> Tensor:
    """The same elements in another shape, where one size may be -1, or their bits as a dtype."""
    if dtype is not None and (sizes or size is not None):
        raise TypeError("view: expected sizes or a dtype, got both")
    return _view(self, shape_of(sizes, size) if dtype is None else dtype)


@operation(native=_C.reshape, unless=("shape",))
def reshape(input: Tensor, *sizes: Any, shape: Shape | None = None) -> Tensor:
    """As `view`, but a copy if the strides allow no view."""
    return _C.reshape(input, shape_of(sizes, shape))


@method
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """A view with the shape of `other`."""
    return self.view(other.shape)


@method
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """As `reshape`, to the shape of `other`."""
    return self.reshape(other.shape)


@operation()
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return input.contiguous().flatten()


@operation()
def unflatten(input: Tensor, dim: int, sizes: Shape) -> Tensor:
    """A view with one dimension split into several. One size may be -1."""
    dim, shape = wrap_dim("unflatten", dim, input.ndim), input.shape
    if not sizes or not shape:
        raise RuntimeError(f"unflatten: cannot split a dimension of {tuple(shape)} into {sizes}")
    # Resolved apart, since in an empty tensor the other dimensions would hide this one's size.
    sizes = _view(_expand(zeros((), device=input.device), shape[dim]), sizes).shape
    return _view(input, *shape[:dim], *sizes, *shape[dim + 1 :])


def at_least(name: str, rank: int, args: Sequence[Any]) -> tuple[Tensor, ...]:
    tensors = tensors_in(name, args)
    return tuple(x if x.ndim >= rank else x[(None,) * (rank - x.ndim)] for x in tensors)


def atleast_1d(*tensors: Any) -> Any:
    """Each tensor with a dimension at least: one tensor for one, and otherwise a tuple."""
    views = at_least("atleast_1d", 1, tensors)
    return views[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else views


def atleast_2d(*tensors: Any) -> Any:
    """As `atleast_1d`, with two dimensions. A vector becomes a row."""
    views = at_least("atleast_2d", 2, tensors)
    return views[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else views


# ---- Other orders ----


@operation(native=_C.permute, unless=("dims",))
def permute(input: Tensor, *order: Any, dims: Shape | None = None) -> Tensor:
    """A view with the dimensions in this order."""
    return _C.permute(input, shape_of(order, dims))


@operation()
def movedim(input: Tensor, source: int | Shape, destination: int | Shape) -> Tensor:
    """A view with some dimensions moved to new places, and the others in their old order."""
    moved, places = (distinct_dims("movedim", dims, input.ndim) for dims in (source, destination))
    if len(moved) != len(places):
        raise RuntimeError(f"movedim: cannot move the dimensions {source} to {destination}")
    order = [dim for dim in range(input.ndim) if dim not in moved]
    for place, dim in sorted(zip(places, moved, strict=True)):
        order.insert(place, dim)
    return _C.permute(input, order[: input.ndim])


@operation()
def moveaxis(input: Tensor, source: int | Shape, destination: int | Shape) -> Tensor:
    """NumPy's name for `movedim`."""
    return movedim(input, source, destination)


@operation()
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """NumPy's name for `transpose`."""
    return transpose(input, axis0, axis1)


@operation()
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view."""
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, got shape {tuple(input.shape)}")
    return input.transpose(0, -1)


@attribute
def T(self: Tensor) -> Tensor:
    """A view with the dimensions in reverse."""
    return self.permute(*reversed(range(self.ndim)))


@attribute
def mT(self: Tensor) -> Tensor:
    """A view with the last two dimensions exchanged."""
    if self.ndim == 1:
        raise RuntimeError(f"mT: expected matrices, got shape {tuple(self.shape)}")
    return self.transpose(-2, -1) if self.ndim else self


def _reshaping(name: str) -> Callable[..., Tensor]:
    def change(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.requires_grad or _C._recorder_of(self):
            raise NotImplementedError(
                f"{name}_: not supported with a gradient or in a program; write x = x.{name}(...)"
            )
        self.data = getattr(self, name)(*args, **kwargs)
        return self

    change.__name__, change.__doc__ = name + "_", f"Become the view that `{name}` gives."
    return change


for _name in ("squeeze", "t", "transpose", "unsqueeze"):
    method(_reshaping(_name))


# ---- Broadcasts ----


@operation(native=_expand, unless=("size",))
def expand(self: Tensor, *sizes: Any, size: Shape | None = None) -> Tensor:
    """A view that repeats dimensions of size 1. A size of -1 stays as it is."""
    return _expand(self, shape_of(sizes, size))


@method
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """A view that is broadcast to the shape of `other`."""
    return self.expand(other.shape)


@operation()
def broadcast_to(input: Tensor, size: Shape) -> Tensor:
    """NumPy's name for `expand`."""
    return _expand(input, size)


def broadcast_shapes(*shapes: int | Shape) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    # Empty tensors cost nothing, and bring the core's rule for free sizes with them.
    empties = [zeros(*shape_of((shape,), None), 0, device=CPU) for shape in shapes or [()]]
    return Size(functools.reduce(_C.add, empties).shape[:-1])


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors with the shape that they broadcast to."""
    given = tensors_in("broadcast_tensors", tensors)
    shape = broadcast_shapes(*(x.shape for x in given))
    return tuple(_expand(x, shape) for x in given)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views that repeat each vector along the others. With "xy" the first two change places."""
    vectors = tensors_in("meshgrid", tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: expected the indexing 'ij' or 'xy', got {indexing!r}")
    if len({x.dtype for x in vectors}) != 1 or any(x.ndim > 1 for x in vectors):
        given = [(x.dtype, tuple(x.shape)) for x in vectors]
        raise RuntimeError(f"meshgrid: expected vectors of one dtype, got {given}")
    shape = [numel(x) for x in vectors]
    grids = [x[(..., *[None] * (len(shape) - 1 - i))].expand(shape) for i, x in enumerate(vectors)]
    return tuple(x.transpose(0, 1) if indexing == "xy" and x.ndim > 1 else x for x in grids)


# ---- Parts ----


def _size_to_split(name: str, input: Tensor, dim: int) -> int:
    if input.ndim == 0:
        raise RuntimeError(f"{name}: a 0-d tensor has no dimension to split")
    return input.size(dim)


@operation()
def narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    """A view of a range along one dimension."""
    _size_to_split("narrow", input, dim)
    if isinstance(start, Tensor) and (start.ndim or start.dtype not in (_C.int32, _C.int64)):
        raise RuntimeError(
            f"narrow: expected one integer to start at, got {start.dtype} {tuple(start.shape)}"
        )
    return _C.narrow(input, dim, start, length)


@operation()
def split(
    input: Tensor, split_size: Any = None, dim: int = 0, *, split_size_or_sections: Any = None
) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`: of one size, or of the sizes listed."""
    total = _size_to_split("split", input, dim)
    sizes = split_size_or_sections if split_size is None else split_size
    if not isinstance(sizes, tuple | list):
        if sizes < 0 or (sizes == 0 and total != 0):
            raise RuntimeError(f"split: cannot split a size of {total} into parts of {sizes}")
        sizes = [min(sizes, total - start) for start in range(0, total or 1, sizes or 1)]
    if sum(sizes) != total:
        raise RuntimeError(f"split: the sizes {list(sizes)} do not add up to {total}")
    parts, start = [], 0
    for size in sizes:
        parts.append(_C.narrow(input, dim, start, size))
        start += size
    return tuple(parts)


@operation()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` equal parts along `dim`; the last may be smaller."""
    if chunks < 1:
        raise RuntimeError(f"chunk: expected at least 1 chunk, got {chunks}")
    total = _size_to_split("chunk", input, dim)
    size = -(-total // chunks)
    if type(total) is int and total:
        return split(input, size, dim)
    if isinstance(total, int):  # a trace depends on the number of parts, and not on their size
        chunks = int(-(-total // size)) if total else chunks
    else:
        last = _C._full(
            (), _C._max_size(total - size * (chunks - 1), 1 - total), _C.int64, input.device
        )
        reason = f"chunk: this size gives fewer parts than the {chunks} that the program has"
        input = checked(input, last > 0, ValueError, reason)
    last_size = total - size * (chunks - 1)
    return split(input, [*[size] * (chunks - 1), last_size], dim)


@operation()
def tensor_split(
    input: Tensor,
    indices_or_sections: Any = None,
    dim: int = 0,
    *,
    indices: Any = None,
    sections: Any = None,
) -> tuple[Tensor, ...]:
    """Views of the parts between these positions, or of this many nearly equal parts."""
    given = [x for x in (indices_or_sections, indices, sections) if x is not None]
    if len(given) != 1:
        raise TypeError("tensor_split: expected either positions or a number of sections")
    total, cuts = _size_to_split("tensor_split", input, dim), given[0]
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if not isinstance(cuts, tuple | list):
        if cuts < 1:
            raise RuntimeError(f"tensor_split: expected at least 1 section, got {cuts}")
        # list() refuses an absurd count before it fills the memory.
        sizes = [(total + i) // cuts for i in list(range(cuts - 1, 0, -1))]
        cuts = list(itertools.accumulate(sizes))
    before = [slice(None)] * (dim % input.ndim)
    return tuple(input[(*before, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None]))


@operation()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position along `dim`."""
    return tuple(input.select(dim, i) for i in range(input.size(dim)))


@operation()
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view with a diagonal of two dimensions as its last. A positive offset lies above."""
    dim1, dim2 = distinct_dims("diagonal", (dim1, dim2), input.ndim)
    return _C._apply("diagonal", [input], dim1=dim1, dim2=dim2, offset=offset)[0]


@method
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of windows that start `step` apart, with their elements along a new last dimension."""
    dim = wrap_dim("unfold", dimension, self.ndim)
    if self.ndim == 0:
        return unfold(self[None], 0, size, step)[0]
    return _C._apply("unfold", [self], dim=dim, size=size, step=step)[0]
