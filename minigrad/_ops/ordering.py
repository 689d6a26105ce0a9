"""Scans, sorting and searching."""

from __future__ import annotations

import math
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.arithmetic import _number_like, _require_floats, lerp
from minigrad._ops.checks import checked
from minigrad._ops.definition import Operand, operation
from minigrad._ops.logic import isnan
from minigrad._ops.reductions import Selection, _along, _converted, _count, _is_zero
from minigrad._ops.shapes import differ, wrap_dim

__all__ = [
    "argsort", "bincount", "bucketize", "cumprod", "cumsum", "diff", "isin", "kthvalue", "median",
    "prod", "quantile", "searchsorted", "sort", "topk", "unique", "unique_consecutive",
]  # fmt: skip


def _part(x: Tensor, dim: int, start: int | None, stop: int | None) -> Tensor:
    return x[(*[slice(None)] * dim, slice(start, stop))]


def _filled(like: Tensor, size: int, value: float) -> Tensor:
    return _C._full((size, *like.shape[1:]), value, like.dtype, like.device)


# ---- Scans ----


def _scan(name: str, input: Tensor, dim: int, dtype: _C.dtype | None) -> Tensor:
    dim, x = wrap_dim(name, dim, input.ndim), _converted(input, dtype)
    x = x if x.dtype.is_floating_point else x.long()
    if x.ndim == 0:
        return _converted(x.clone(), dtype)
    multiplies = name != "cumsum"
    inputs = [x, None] if multiplies else [None, x]
    return _converted(_C._apply("scan", inputs, dim=dim, start=int(multiplies))[0], dtype)


@operation(in_place=True)
def cumsum(input: Tensor, dim: int, *, dtype: _C.dtype | None = None) -> Tensor:
    """The running sums along a dimension. Without a `dtype`, integers sum as int64."""
    return _scan("cumsum", input, dim, dtype)


@operation(in_place=True)
def cumprod(input: Tensor, dim: int, *, dtype: _C.dtype | None = None) -> Tensor:
    """The running products along a dimension."""
    return _scan("cumprod", input, dim, dtype)


@operation()
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The product along a dimension, or of all elements."""
    axes = range(input.ndim) if dim is None else [wrap_dim("prod", dim, input.ndim)][: input.ndim]
    (kept,) = _C._apply("prod", [_converted(input, dtype)], keepdim=True, dims=axes)
    kept = _converted(kept, dtype)
    return kept if keepdim else _C._as_new(kept.squeeze(tuple(axes)))


@operation()
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over, after joining the two ends on."""
    if input.ndim == 0 or n < 0:
        raise RuntimeError(f"diff: expected a dimension and n >= 0, got {input.ndim} and {n}")
    dim = wrap_dim("diff", dim, input.ndim)
    if n == 0:
        return input.clone()
    parts = [x for x in (prepend, input, append) if x is not None]
    x = _C.cat(parts, dim) if len(parts) > 1 else input
    for _ in range(n):
        later = _part(x, dim, 1, None)
        earlier = x.narrow(dim, 0, later.shape[dim])
        x = later ^ earlier if x.dtype is _C.bool else later - earlier
        if _is_zero(x.shape[dim]):
            break
    return x


# ---- Sorting ----


def _order(
    name: str, input: Tensor, dim: int, descending: bool, k: int | None = None, skip: int = 0
) -> Tensor:
    """The positions of all elements in the stable order, or of the first `k` less `skip`."""
    dim, x = wrap_dim(name, dim, input.ndim), input if input.ndim else input[None]
    size = x.shape[dim]
    if isinstance(k, int) and isinstance(size, int) and not 0 <= k <= size:
        raise RuntimeError(f"{name}: k={k} is out of range for a size of {size}")
    count = size if k is None or input.ndim == 0 else k - skip
    order = _C._apply("argsort", [x], dim=dim, descending=descending, first=skip, count=count)[0]
    return order if input.ndim else order[0]


def _size_to_pick_from(name: str, input: Tensor, dim: int) -> int:
    if _is_zero(size := _count(name, input, dim)):
        raise IndexError(f"{name}: dimension {dim} of shape {tuple(input.shape)} is empty")
    return size


@operation()
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Tensor:
    """The indices that `sort` gives."""
    return _order("argsort", input, dim, descending)


@operation()
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Selection:
    """The values in order along a dimension, and their indices. Always stable; NaN is largest."""
    return _along(input, _order("sort", input, dim, descending), dim, True)


@operation()
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Selection:
    """The `k` largest or smallest values along a dimension, always in order, and their indices."""
    k = k.__index__() if isinstance(k, Tensor) else k
    return _along(input, _order("topk", input, dim, largest, k), dim, True)


@operation()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """The `k`-th smallest value along a dimension, counted from 1, and its index."""
    _size_to_pick_from("kthvalue", input, dim)
    if isinstance(k, int) and k < 1:
        raise RuntimeError(f"kthvalue: k counts from 1, got {k}")
    return _along(input, _order("kthvalue", input, dim, False, k, k - 1), dim, keepdim)


def _middle_of(x: Tensor) -> Tensor:
    """Eager mode can spare the indices, which take up to sixteen times the memory."""
    if _recording.active or not x.is_cpu or x.dtype in (_C.bool, _C.bfloat16):
        return median(x, 0).values  # type: ignore[no-any-return]
    values, rank = x.clone(), (len(x) - 1) // 2
    values.numpy().partition([rank, -1])
    return _C.where(isnan(values[-1]), values[-1], values[rank])


@operation()
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle value, or the lower of two; along `dim`, with its index. NaN prevails."""
    if dim is None:
        x = input.flatten()
        if _is_zero(x.shape[0]):
            if not x.dtype.is_floating_point:
                raise RuntimeError(f"median: an empty {x.dtype} tensor has none, and holds no NaN")
            return x.sum() * math.nan
        middle = _middle_of(x.detach())
        if not x.dtype.is_floating_point:
            return middle
        return _C.where(x > middle, -math.inf, x).amax()  # so that ties share the gradient
    size = _size_to_pick_from("median", input, dim)
    rank = (size - 1) // 2
    middle = _order("median", input, dim, False, rank + 1, rank)
    largest = input.argmax(dim, True)  # or the first NaN
    is_nan = isnan(input.detach().gather(dim, largest))
    return _along(input, _C.where(is_nan, largest, middle), dim, keepdim)


_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


@operation(widen=True)
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The values below which the shares `q` of the elements lie. A 1-d `q` adds a dimension."""
    _require_floats("quantile", input)
    shares = q if isinstance(q, Tensor) else _number_like(input, q)
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise RuntimeError(f"quantile: there is no interpolation {interpolation!r}")
    if shares.ndim > 1 or shares.dtype is not input.dtype:
        raise RuntimeError(f"quantile: q must be a number, or a 0-d or 1-d {input.dtype} tensor")
    is_valid = (shares >= 0) & (shares <= 1)
    shares = checked(shares, is_valid, RuntimeError, "quantile: q must be between 0 and 1")
    if dim is None or input.ndim == 0:
        x = input.reshape(*[1] * (input.ndim if keepdim else 0), math.prod(input.shape))
    else:
        dim = wrap_dim("quantile", dim, input.ndim)
        x = input.unsqueeze(-1).transpose(dim, -1)
        x = x if keepdim else x.squeeze(dim)
    if _is_zero(x.shape[-1]):
        raise RuntimeError(f"quantile: shape {tuple(input.shape)} has no element to pick")
    ordered, last = sort(x).values, x.shape[-1] - 1
    ranks = _C.where(isnan(x).any(-1, True), last, shares.flatten() * last)
    if interpolation in _ROUNDINGS:
        result = ordered.gather(-1, getattr(ranks, _ROUNDINGS[interpolation])().long())
    else:
        below, above = (ordered.gather(-1, r.long()) for r in (ranks, ranks.ceil()))
        result = lerp(below, above, ranks.frac() if interpolation == "linear" else 0.5)
    result = result.movedim(-1, 0)
    return _C._as_new(result if shares.ndim else result[0])


# ---- Searching ----


@operation(as_method=False)
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in its sorted row: before its equals, or with `right` after."""
    if side not in (None, "right", "right" if right else "left"):
        raise RuntimeError(f"searchsorted: side={side!r} does not go with right={right}")
    rows = sorted_sequence
    if sorter is not None:
        if sorter.dtype is not _C.int64 or differ(sorter.shape, rows.shape):
            raise RuntimeError(f"searchsorted: sorter must be int64, of shape {tuple(rows.shape)}")
        rows = rows.gather(-1, sorter)
    if isinstance(input, Tensor):
        values = input
    else:
        exact = _C.float64 if isinstance(input, float) else _C.int64
        dtype = rows.dtype if rows.dtype.is_floating_point else exact
        values = _C._full((), input, dtype, rows.device)
    dtype = _C.promote_types(rows.dtype, values.dtype)
    inputs = [rows.to(dtype), (values.flatten() if rows.ndim == 1 else values).to(dtype)]
    places = _C._apply("searchsorted", inputs, right=right or side == "right")[0]
    return places.view(values.shape).to(_C.int32 if out_int32 else _C.int64)


@operation(as_method=False)
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The bucket of each value, given the sorted boundaries between buckets."""
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize: expected 1-d boundaries, got {tuple(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@operation(as_method=False)
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Whether each element is among `test_elements`."""
    if isinstance(test_elements, Tensor):
        known = sort(test_elements.detach().flatten()).values
        spans = searchsorted(known, elements) < searchsorted(known, elements, right=True)
        found = spans & (elements == elements)
    else:
        found = _C.eq(elements, test_elements)
    return ~found if invert else found


# ---- Counting. The shapes of these results depend on values, so they are eager only. ----


@operation()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 occurs, or the sum of its weights. Eager only."""
    if input.dtype.is_floating_point or input.dtype is _C.bool:
        raise NotImplementedError(f"bincount: not defined for {input.dtype} tensors")
    low, high = (int(input.amin()), int(input.amax())) if input.numel() else (0, -1)
    if input.ndim != 1 or low < 0 or minlength < 0:
        raise RuntimeError("bincount: expected a 1-d tensor, and no negative element or minlength")
    if weights is None or high < 0:
        weights = _C._full((), 1, _C.int64, input.device).expand(input.shape)
    elif weights.shape != input.shape:
        raise RuntimeError(f"bincount: expected weights of shape {tuple(input.shape)}")
    elif weights.dtype is not _C.float32:
        weights = weights.double()
    counts = _filled(weights, max(high + 1, minlength), 0)
    size = max(len(counts), 2**20)  # the indices are widened in pieces
    for indices, part in zip(input.split(size), weights.split(size), strict=True):
        counts = counts.scatter_add(0, indices.long(), part)
    return counts


def _distinct(input: Tensor, dim: int | None, sorts: bool, inverse: bool, counts: bool) -> Any:
    x, axis = (input.flatten(), 0) if dim is None else (input, wrap_dim("unique", dim, input.ndim))
    size = x.size(axis)
    rows = x.detach().movedim(axis, 0).unsqueeze(-1).flatten(1)
    order = _C._arange(0, size, 1, _C.int64, x.device)
    for column in reversed(range(rows.shape[1] if sorts else 0)):
        order = order[argsort(rows[order, column])]
    rows = rows[order]
    is_first = _filled(order, size, 1).bool()
    is_first[1:] = (rows[1:] != rows[:-1]).any(1)
    starts = is_first.nonzero()[:, 0]
    results = [x.index_select(axis, order[starts])]
    if inverse:
        groups = order.scatter(0, order, cumsum(is_first, 0) - 1)
        results.append(groups.view(input.shape) if dim is None else groups)
    if counts:
        results.append(diff(starts, append=_filled(starts, 1, size)))
    return tuple(results) if inverse or counts else results[0]


@operation()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, always in order. Eager only.

    The options add where each element went, and how often each result occurs.
    """
    return _distinct(input, dim, True, return_inverse, return_counts)


@operation()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """As `unique`, but it only merges equal neighbours. Eager only."""
    return _distinct(input, dim, False, return_inverse, return_counts)
