"""Sums, extremes, statistics and norms."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from minigrad import _C
from minigrad._C import Tensor, amax, amin, argmax, argmin
from minigrad._data import checked_dtype
from minigrad._ops.arithmetic import _as_float, _require_floats, _require_one_dtype
from minigrad._ops.definition import Dims, operation, widened
from minigrad._ops.pieces import by_pieces
from minigrad._ops.shapes import wrap_dim

__all__ = [
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "cdist", "count_nonzero", "dist",
    "log_softmax", "logsumexp", "max", "mean", "min", "nanmean", "nansum", "norm", "softmax", "std",
    "std_mean", "sum", "var", "var_mean",
]  # fmt: skip


class Selection(NamedTuple):
    """Elements that were picked along a dimension, and where they were."""

    values: Tensor
    indices: Tensor


class Range(NamedTuple):
    """What `aminmax` gives."""

    min: Tensor
    max: Tensor


def _count(name: str, input: Tensor, dim: Dims) -> int:
    """How many elements a reduction makes into one. In a Program, this may be a free size."""
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    shape = input.shape or (1,)
    return math.prod([shape[wrap_dim(name, d, input.ndim)] for d in dims] or shape)


def _is_zero(size: int) -> bool:
    """Whether a size is zero in every run, which a free one is not."""
    return isinstance(size, int) and size == 0


def _converted(input: Tensor, dtype: _C.dtype | None) -> Tensor:
    return input if dtype is None else _C._cast(input, checked_dtype(dtype) or dtype)


def _measured(
    name: str,
    kind: str,
    x: Tensor,
    dim: Dims,
    keepdim: bool,
    dtype: _C.dtype | None = None,
    parameter: float = 0,
) -> Tensor:
    """A statistic of floats, which is computed in float64 without a copy of them."""
    dtype = dtype or x.dtype
    return _C._cast(_C._statistic(name, kind, x, dim, keepdim, parameter, dtype)[0], dtype)


def _holds(dtype: _C.dtype | None, x: Tensor) -> bool:
    """Whether `x` would lose nothing by a conversion, which can then be spared."""
    return dtype is None or _C.promote_types(x.dtype, dtype) is dtype


# ---- Sums ----


@operation(native=_C.sum, unless=("dtype",))
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The sum over these dimensions, or all. Without a `dtype`, integers sum as int64."""
    dtype = checked_dtype(dtype)
    x = input if _holds(dtype, input) and input.dtype is not _C.int64 else _converted(input, dtype)
    if x.dtype.is_floating_point and dtype not in (None, x.dtype):
        return _measured("sum", "sum", x, dim, keepdim, dtype)
    return _converted(_C.sum(x, dim, keepdim), dtype)


@operation(native=_C.mean, unless=("dtype",))
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The mean over these dimensions, or all."""
    dtype = checked_dtype(dtype)
    if dtype in (_C.float32, _C.float64) and dtype is not input.dtype and _holds(dtype, input):
        if input.dtype.is_floating_point:
            return _measured("mean", "mean", input, dim, keepdim, dtype)
        return sum(input, dim, keepdim, dtype=dtype) / _count("mean", input, dim)
    return _C.mean(_converted(input, dtype), dim, keepdim)


@operation()
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The sum of the elements that are not NaN."""
    dtype = checked_dtype(dtype)
    if input.dtype.is_floating_point and _holds(dtype, input):
        return _measured("nansum", "nansum", input, dim, keepdim, dtype)
    numbers = _C.where(input == input, input, 0) if input.dtype.is_floating_point else input
    return sum(numbers, dim, keepdim, dtype=dtype)


@operation()
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The mean of the elements that are not NaN."""
    _require_floats("nanmean", input)
    dtype = checked_dtype(dtype)
    x = input if _holds(dtype, input) else _converted(input, dtype)
    return _measured("nanmean", "nanmean", x, dim, keepdim, dtype)


@operation()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero, over these dimensions or all."""
    return _C._reduce("count_nonzero", input, dim, False)


def _is_nothing(dim: Dims) -> bool:
    """An empty list, which other reductions take to mean all dimensions."""
    return isinstance(dim, Sequence) and not dim


def _as_verdict(flags: Tensor, input: Tensor) -> Tensor:
    return flags.byte() if input.dtype is _C.uint8 else flags


@operation()
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, over these dimensions or all."""
    count = input if _is_nothing(dim) else _C._reduce("count_nonzero", input, dim, keepdim)
    return _as_verdict(_C.ne(count, False), input)


@operation()
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, over these dimensions or all."""
    if _is_nothing(dim):
        return any(input, dim)
    count = _C._reduce("count_nonzero", input, dim, keepdim)
    return _as_verdict(_C.eq(count, _count("all", input, dim)), input)


# ---- Exponentials ----


@operation()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over these dimensions, without overflow. Equal infinities tie."""
    x = _as_float(input)
    if _is_zero(_count("logsumexp", x, dim)):
        return x.sum(dim, keepdim).log()
    peak = amax(x.detach(), dim, True)

    def total(part: Tensor) -> Tensor:
        shifted = _C._excess(widened(part), widened(peak))
        return (shifted.exp() if shifted.requires_grad else shifted.exp_()).sum(dim, keepdim)

    is_whole = type(results := peak.numel()) is int and results == 1
    rest = (by_pieces(total, lambda totals: totals.sum(0), x) if is_whole else total(x)).log()
    return _C._cast(rest + peak.reshape(rest.shape), x.dtype)


@operation()
def softmax(input: Tensor, dim: int, dtype: _C.dtype | None = None) -> Tensor:
    """Exponentiate, and scale to a sum of 1 along a dimension."""
    return _C.softmax(_converted(input, dtype), dim)


@operation()
def log_softmax(input: Tensor, dim: int, dtype: _C.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, computed stably."""
    return _C.log_softmax(_converted(input, dtype), dim)


# ---- Extremes ----


def _along(input: Tensor, positions: Tensor, dim: int, keepdim: bool) -> Selection:
    values = input.gather(dim, positions)
    if keepdim:
        return Selection(values, positions)
    return Selection(_C._as_new(values.squeeze(dim)), positions.squeeze(dim))


def _is_along(dim: int | Tensor | None, keepdim: bool, name: str) -> TypeGuard[int]:
    along = dim is not None and not isinstance(dim, Tensor)
    if keepdim and not along:
        raise TypeError(f"{name}: keepdim needs a dimension")
    return along


def _either(dim: int | Tensor | None, other: Tensor | None, name: str) -> int | Tensor | None:
    if other is not None and (dim is not None or not isinstance(other, Tensor)):
        raise TypeError(f"{name}: expected either a dimension or another tensor")
    return dim if other is None else other


@operation()
def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """The largest element; or along `dim` values and indices; or with a tensor, `maximum`."""
    dim = _either(dim, other, "max")
    if _is_along(dim, keepdim, "max"):
        return _along(input, input.argmax(dim, True), dim, keepdim)
    return input.amax() if dim is None else _C.maximum(input, dim)


@operation()
def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """The smallest element; or along `dim` values and indices; or with a tensor, `minimum`."""
    dim = _either(dim, other, "min")
    if _is_along(dim, keepdim, "min"):
        return _along(input, input.argmin(dim, True), dim, keepdim)
    return input.amin() if dim is None else _C.minimum(input, dim)


@operation()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """The smallest and the largest value along a dimension, or of all."""
    return Range(amin(input, dim, keepdim), amax(input, dim, keepdim))


# ---- Statistics ----


def _spread(
    name: str,
    kind: str,
    x: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> Tensor:
    if isinstance(dim, bool):  # var(x, False)
        dim, unbiased = None, dim
    if correction is None:
        correction = unbiased is None or bool(unbiased)
    elif unbiased is not None:
        raise TypeError(f"{name}: expected either unbiased or correction, got both")
    return _measured(name, kind, x, dim, keepdim, parameter=float(correction))


@operation(as_method=False)
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, over these dimensions or all.

    The sum of squares is divided by the count less `correction`: 1, or 0 with `unbiased=False`.
    """
    options = input, dim, unbiased, keepdim, correction
    return _spread("var_mean", "var", *options), _spread("var_mean", "mean", *options)


@operation(as_method=False)
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean. The options are those of `var_mean`."""
    options = input, dim, unbiased, keepdim, correction
    return _spread("std_mean", "std", *options), _spread("std_mean", "mean", *options)


@operation()
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance. The options are those of `var_mean`."""
    return _spread("var", "var", input, dim, unbiased, keepdim, correction)


@operation()
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation. The options are those of `var_mean`."""
    return _spread("std", "std", input, dim, unbiased, keepdim, correction)


# ---- Norms ----


def shrunk_norm(
    x: Tensor, p: float | str | None, dim: Dims, keepdim: bool, dtype: _C.dtype = _C.float32
) -> list[Tensor]:
    """The norm times a factor, and that factor, which is 1 unless the norm would overflow.

    They are float64 if `x` or `dtype` is, and otherwise float32.
    """
    order = 2 if p is None or p == "fro" else p
    if isinstance(order, str):
        raise NotImplementedError(f"norm: p={p!r} is not supported")
    if (order < 0 or order == math.inf) and _is_zero(_count("norm", x, dim)):
        raise RuntimeError(f"norm: the order {order} needs elements, got shape {tuple(x.shape)}")
    return _C._statistic("norm", "norm", x, dim, keepdim, float(order), dtype)


@operation()
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """The `p`-norm of the elements, over these dimensions or all. Its gradient at zero is zero."""
    _require_floats("norm", input)
    dtype = checked_dtype(dtype) or input.dtype
    if not _holds(dtype, input):
        raise RuntimeError(f"norm: {dtype} cannot hold every {input.dtype}")
    size, factor = shrunk_norm(input, p, dim, keepdim, dtype)
    return _C._cast(size / factor, dtype)


@operation()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of the difference."""

    def measure(a: Tensor, b: Tensor) -> Tensor:
        return norm(widened(a) - widened(b), p)

    # Extremes that tie share the gradient, so they have to be seen together.
    if p in (math.inf, -math.inf) and (input.requires_grad or other.requires_grad):
        size = measure(input, other)
    else:
        size = by_pieces(measure, lambda sizes: norm(sizes, 1 if p == 0 else p), input, other)
    return _C._cast(size, _C.result_type(input, other))


_PRODUCT_FROM = {
    "use_mm_for_euclid_dist": 0,
    "use_mm_for_euclid_dist_if_necessary": 26,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@operation(as_method=False, widen=True)
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The distance of each row of `x1` from each row of `x2`.

    With more than 25 rows, or a free number of them, Euclidean distances come from a matrix
    product in float64, which is exact to about 1e-8 of the rows' own lengths. The mode
    "use_mm_for_euclid_dist" multiplies in the rows' dtype: in float32 that is faster, and
    exact to about 1e-3 of their lengths.
    """
    if compute_mode not in _PRODUCT_FROM:
        raise ValueError(f"cdist: compute_mode is one of {list(_PRODUCT_FROM)}")
    if x1.ndim < 2 or x2.ndim < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise RuntimeError(
            f"cdist: expected p >= 0 and rows of one length, got p={p} and the shapes "
            f"{tuple(x1.shape)} and {tuple(x2.shape)}"
        )
    _require_floats("cdist", x1)
    rows = builtins.max(n if isinstance(n, int) else 26 for n in (x1.shape[-2], x2.shape[-2]))
    if p != 2 or rows < _PRODUCT_FROM[compute_mode]:
        return norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    _require_one_dtype("cdist", x1, x2)
    if x1.dtype is _C.float32 and compute_mode != "use_mm_for_euclid_dist":
        return _by_product(x1.double(), x2.double()).float()
    # A power of two for each batch keeps the squares in range.
    first, second = (norm(x.detach().nan_to_num(0, 0, 0), 1, (-2, -1), True) for x in (x1, x2))
    most = 1000 if x1.dtype is _C.float64 else 120
    unit = (first + second).log2().floor().clamp(-most, most).exp2()
    return _by_product(x1 / unit, x2 / unit) * unit


def _by_product(a: Tensor, b: Tensor) -> Tensor:
    first, second = (_measured("cdist", "norm", x, -1, True, parameter=2) ** 2 for x in (a, b))
    products = a @ (b * -2).mT
    if products.requires_grad:  # at zero, relu() also stops the infinite gradient
        return (products + first + second.mT).relu().sqrt()
    return products.add_(first).add_(second.mT).relu_().sqrt_()
