"""Reading and writing by indices and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad import _C
from minigrad._C import Tensor, gather, index_select
from minigrad._formats import contiguous_format
from minigrad._ops.creation import arange
from minigrad._ops.definition import Operand, operation
from minigrad._ops.shapes import broadcast_shapes, broadcast_tensors, differ, tensors_in, wrap_dim

__all__ = [
    "argwhere", "gather", "index_add", "index_copy", "index_fill", "index_put", "index_select",
    "masked_fill", "masked_scatter", "masked_select", "nonzero", "scatter", "scatter_add",
    "scatter_reduce", "take", "take_along_dim",
]  # fmt: skip


def _check_source(name: str, input: Tensor, source: Tensor) -> None:
    if source.dtype is not input.dtype:
        raise RuntimeError(f"{name}: cannot put {source.dtype} values into {input.dtype}")


def _one_value(name: str, input: Tensor, value: Operand) -> Tensor:
    if not isinstance(value, Tensor):
        return _C._full((), value, input.dtype, input.device)
    if value.ndim:
        raise RuntimeError(f"{name}: expected a 0-d value, got shape {tuple(value.shape)}")
    return _C._cast(value, input.dtype)


# ---- Masks ----


def _check_mask(name: str, mask: Tensor) -> None:
    if mask.dtype is not _C.bool:
        raise RuntimeError(f"{name}: expected a bool mask, got {mask.dtype}")


@operation()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """A row of coordinates for each element that is not zero, or the columns. Eager only."""
    if as_tuple:
        return _C.nonzero(input if input.ndim else input[None]).unbind(1)
    return _C.nonzero(input)


@operation()
def argwhere(input: Tensor) -> Tensor:
    """NumPy's name for `nonzero`."""
    return _C.nonzero(input)


@operation()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where the mask holds. The two broadcast. Eager only."""
    _check_mask("masked_select", mask)
    input, mask = broadcast_tensors(input, mask)
    return input[mask]


@operation(in_place=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever the mask holds."""
    return _C.where(mask, _one_value("masked_fill", input, value), input).contiguous()


@operation(in_place=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy with the elements of `source`, one after another, wherever the mask holds."""
    _check_mask("masked_scatter", mask)
    _check_source("masked_scatter", input, source)
    input, mask = broadcast_tensors(input, mask)
    from_one = _C.cat([source.new_zeros(1), source.flatten()])
    spread = from_one.gather(0, mask.flatten().cumsum(0)).view(mask.shape)
    return _C.where(mask, spread, input).contiguous()


# ---- An index for each element ----


@operation()
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these positions of the flattened tensor."""
    return _C._as_new(input.flatten()[_positions("take", index).flatten()].view(index.shape))


@operation()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """As `gather`, but the other dimensions broadcast. Without `dim`, both are flattened."""
    if dim is None:
        return take(input, indices.flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(
            f"take_along_dim: the ranks of {tuple(input.shape)} and {tuple(indices.shape)} differ"
        )
    size, dim = input.size(dim), dim % input.ndim
    indices = _positions("take_along_dim", indices)
    (indices,) = _C._apply("wrap_index", [indices], size=size, dim=dim, allow_negative=True)
    shape = broadcast_shapes(*((*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices)))
    shape_but_dim = (*shape[:dim], -1, *shape[dim + 1 :])
    return gather(input.expand(shape_but_dim), dim, indices.expand(shape_but_dim))


@operation(in_place=True)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy with `src`, or one `value`, written at `index` along `dim`."""
    if reduce == "multiply":
        raise NotImplementedError("scatter: reduce='multiply' is not supported")
    if reduce not in (None, "add"):
        raise RuntimeError(f"scatter: expected reduce='add' or 'multiply', got {reduce!r}")
    if not isinstance(src, Tensor):
        number = value if src is None else src
        if number is None:
            raise TypeError("scatter: expected `src` or `value`")
        src = _C._full((), number, input.dtype, input.device).expand(index.shape)
    return _C._scatter(input, dim, index, src, reduce == "add")


@operation(in_place=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added at `index` along `dim`."""
    return _C._scatter(input, dim, index, src, True)


def _scatter_max(input: Tensor, dim: int, index: Tensor, src: Tensor, counted: Tensor) -> Tensor:
    """The elements of `input` take part where they are `counted`. Ties share the gradient."""
    # The last write to an element stays, so the largest goes last.
    rising, order = src.detach().sort(dim)
    best = scatter(input.detach(), dim, index.gather(dim, order), rising)
    best = _C.where(counted, best.maximum(input.detach()), best)
    if not best.dtype.is_floating_point:
        return best
    kept, won = counted & (input == best), src == best.gather(dim, index)
    total = scatter_add(_C.where(kept, input, 0), dim, index, _C.where(won, src, 0))
    mean = total / scatter_add(kept.long(), dim, index, won.long())
    return _C.where(mean.isfinite(), best + (mean - mean.detach()), best)


@operation(in_place=True, widen=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """As `scatter`, but what meets at an element gives its "sum", "mean", "amax" or "amin"."""
    if reduce == "prod":
        raise NotImplementedError("scatter_reduce: reduce='prod' is not supported")
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise RuntimeError(f"scatter_reduce: there is no reduction {reduce!r}")
    arrivals = scatter(input.new_zeros(input.shape, dtype=_C.int64), dim, index, 1, reduce="add")
    counted = (arrivals == 0) | include_self
    if reduce in ("amax", "amin"):
        src = src[tuple(map(slice, index.shape))].view(index.shape)
        if reduce == "amax":
            return _scatter_max(input, dim, index, src, counted)
        mirror = Tensor.__neg__ if input.dtype.is_floating_point else Tensor.__invert__
        return mirror(_scatter_max(mirror(input), dim, index, mirror(src), counted))
    total = scatter_add(masked_fill(input, ~counted, 0), dim, index, src)
    if reduce == "sum":
        return total
    count = arrivals + counted
    return total / count if total.dtype.is_floating_point else (total // count).to(total.dtype)


# ---- An index for each slice ----


def _positions(name: str, index: Tensor) -> Tensor:
    if index.dtype not in (_C.int32, _C.int64):
        raise RuntimeError(f"{name}: expected an int64 or int32 index, got {index.dtype}")
    return _C._cast(index, _C.int64)


def _slices(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    """The tensor with a dimension at least, that dimension, and the index as a vector."""
    if index.ndim > 1:
        raise IndexError(f"{name}: expected a vector of indices, got shape {tuple(index.shape)}")
    dim = wrap_dim(name, dim, input.ndim)
    return input if input.ndim else input[None], dim, _positions(name, index).flatten()


def _checked(
    name: str, input: Tensor, dim: int, index: Tensor, source: Tensor
) -> tuple[Tensor, Tensor]:
    """The index, which may not count from the end, and a source with a slice for each entry."""
    _check_source(name, input, source)
    source = source if source.ndim else source[None]
    shape = (*input.shape[:dim], *index.shape, *input.shape[dim + 1 :])
    if differ(source.shape, shape):
        raise RuntimeError(f"{name}: expected a source of shape {shape}, got {tuple(source.shape)}")
    return _C._apply("wrap_index", [index], size=input.shape[dim], dim=dim)[0], source


@operation(in_place=True, widen=True)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """A copy with each slice of `source`, times `alpha`, added at its index along `dim`."""
    target, dim, index = _slices("index_add", input, dim, index)
    index, source = _checked("index_add", target, dim, index, source)
    index = index[(..., *[None] * (target.ndim - 1 - dim))].expand(source.shape)
    scaled = source if alpha == 1 else source * source.new_full((), alpha)
    return _C._scatter(input, dim, index, scaled, True)


@operation()
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Write each slice of `source` at its index along `dim`."""
    target, dim, index = _slices("index_copy", self, dim, index)
    index, source = _checked("index_copy", target, dim, index, source)
    target[(*[slice(None)] * dim, index)] = source
    return self


@operation()
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """As `Tensor.index_copy_`, on a copy."""
    return index_copy_(input.clone(memory_format=contiguous_format), dim, index, source)


@operation()
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Set the slices at these indices along `dim` to one value."""
    target, dim, index = _slices("index_fill", self, dim, index)
    if isinstance(value, Tensor) and value.requires_grad:  # an index that repeats counts once
        index = index_fill_(target.new_zeros(target.shape[dim], dtype=_C.bool), 0, index, True)
    target[(*[slice(None)] * dim, index)] = _one_value("index_fill", self, value)
    return self


@operation()
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """As `Tensor.index_fill_`, on a copy."""
    return index_fill_(input.clone(), dim, index, value)


@operation()
def index_put_(
    self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`self[indices] = values`. With `accumulate` they are added, as often as an index occurs."""
    _check_source("index_put", self, values)
    if not isinstance(indices, tuple | list):
        raise TypeError(f"index_put: expected a tuple of tensors, got {type(indices).__name__}")
    key = tuple(tensors_in("index_put", [indices]))
    if not accumulate:
        self[key] = values
        return self
    if all(index.dtype is _C.bool for index in key):  # no element occurs twice
        return self.add_(index_put_(self.new_zeros(self.shape), key, values))
    positions = arange(self.numel(), device=self.device).view(self.shape)[key]
    flat = values.expand(positions.shape).flatten()
    return self.copy_(scatter_add(self.flatten(), 0, positions.flatten(), flat).view(self.shape))


@operation()
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """As `Tensor.index_put_`, on a copy."""
    return index_put_(input.clone(), indices, values, accumulate)
