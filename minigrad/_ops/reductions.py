"""Sums, extremes, statistics and norms."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

from minigrad import _C
from minigrad._C import Tensor, amax, amin, argmax, argmin
from minigrad._data import checked_dtype
from minigrad._ops.arithmetic import _as_float, _number_like, _require_floats
from minigrad._ops.definition import Dims, operation, widened
from minigrad._ops.logic import isinf, isnan, logical_not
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


def _off_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function that is 0 at 0, with the gradient 0 there in place of an infinite one."""
    if not _C.is_grad_enabled():
        return function(x)
    is_zero = _C.eq(x, 0)
    return _C.where(is_zero, 0, function(_C.where(is_zero, 1, x)))


# ---- Sums ----


@operation(native=_C.sum, unless=("dtype",))
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The sum over these dimensions, or all. Without a `dtype`, integers sum as int64."""
    return _converted(_C.sum(_converted(input, dtype), dim, keepdim), dtype)


@operation(native=_C.mean, unless=("dtype",), widen=True)
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The mean over these dimensions, or all."""
    x = _converted(input, dtype)
    _require_floats("mean", x)
    return _converted(_C.mean(widened(x), dim, keepdim), dtype)


@operation()
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The sum of the elements that are not NaN."""
    return sum(_C.where(isnan(input), False, input), dim, keepdim, dtype=dtype)


@operation(widen=True)
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _C.dtype | None = None
) -> Tensor:
    """The mean of the elements that are not NaN."""
    _require_floats("nanmean", input)
    return nansum(input, dim, keepdim, dtype=dtype) / _C.sum(input == input, dim, keepdim)


@operation()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero, over these dimensions or all."""
    return _C.sum(input.bool(), dim)


def _count_is_zero(flags: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    over_nothing = isinstance(dim, Sequence) and not dim  # which sum() takes to mean everything
    return _C.eq(flags if over_nothing else flags.sum(dim, keepdim), 0)


def _as_verdict(flags: Tensor, input: Tensor) -> Tensor:
    return flags.byte() if input.dtype is _C.uint8 else flags


@operation()
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, over these dimensions or all."""
    return _as_verdict(~_count_is_zero(_C.ne(input, False), dim, keepdim), input)


@operation()
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, over these dimensions or all."""
    return _as_verdict(_count_is_zero(logical_not(input), dim, keepdim), input)


# ---- Exponentials ----


@operation(widen=True)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over these dimensions, without overflow."""
    x = _as_float(input)
    if _is_zero(_count("logsumexp", x, dim)):
        return x.sum(dim, keepdim).log()
    peak = amax(x.detach(), dim, True)
    peak = _C.where(isinf(peak), 0, peak)
    rest = (x - peak).exp().sum(dim, keepdim).log()
    return rest + peak.reshape(rest.shape)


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


@operation(as_method=False, widen=True)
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
    _require_floats("var", input)
    if isinstance(dim, bool):  # var(x, False)
        dim, unbiased = None, dim
    if correction is None:
        correction = unbiased is None or bool(unbiased)
    elif unbiased is not None:
        raise TypeError("var: expected either unbiased or correction, got both")
    # The first mean is rounded, which matters where the spread is small beside it.
    rough = _C.mean(input.detach(), dim, True)
    offsets = input - rough
    rest = _C.mean(offsets, dim, True)
    deviations = offsets - rest
    squares = _C.sum(deviations**2, dim, keepdim)
    freedom = _C.relu(_number_like(input, _count("var", input, dim)) - float(correction))
    center = _C.where(isinf(rough), rough, rough + rest)
    return squares / freedom, center if keepdim else _C._as_new(center.reshape(squares.shape))


@operation(as_method=False, widen=True)
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean. The options are those of `var_mean`."""
    variance, center = var_mean(input, dim, unbiased, keepdim, correction=correction)
    return _off_zero(_C.sqrt, variance), center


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
    return var_mean(input, dim, unbiased, keepdim, correction=correction)[0]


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
    return std_mean(input, dim, unbiased, keepdim, correction=correction)[0]


# ---- Norms ----


def _norm(x: Tensor, order: float, dim: Dims, keepdim: bool) -> Tensor:
    if order == 2:
        return _off_zero(_C.sqrt, (x**2).sum(dim, keepdim))
    if order == 0:
        return _C.where(isnan(x), 1, x).sign().abs().sum(dim, keepdim)
    sizes = x.abs()
    if order == 1:
        return sizes.sum(dim, keepdim)
    if (order < 0 or order == math.inf) and _is_zero(_count("norm", x, dim)):
        raise RuntimeError(f"norm: the order {order} needs elements, got shape {tuple(x.shape)}")
    if math.isinf(order):
        return sizes.amax(dim, keepdim) if order > 0 else sizes.amin(dim, keepdim)
    if order < 0:
        is_zero = sizes == 0  # one zero makes the norm zero
        total = (_C.where(is_zero, 1, sizes) ** order).sum(dim, keepdim)
        return _C.where(is_zero.sum(dim, keepdim) > 0, 0, total ** (1 / order))
    total = _off_zero(lambda x: x**order, sizes).sum(dim, keepdim)
    return _off_zero(lambda x: x ** (1 / order), total)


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
    x = _converted(input, dtype)
    if _C.promote_types(input.dtype, x.dtype) is not x.dtype:
        raise RuntimeError(f"norm: {dtype} cannot hold every {input.dtype}")
    order = 2 if p is None or p == "fro" else p
    if isinstance(order, str):
        raise NotImplementedError(f"norm: p={p!r} is not supported")
    return _C._cast(_norm(widened(x), order, dim, keepdim), x.dtype)


@operation(widen=True)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of the difference."""
    return norm(input - other, p)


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
    product, which is faster and less exact.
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
    squares = (x1 * x1).sum(-1, True) + (x2 * x2).sum(-1).unsqueeze(-2)
    return _off_zero(_C.sqrt, (squares - 2 * (x1 @ x2.transpose(-1, -2))).relu())
