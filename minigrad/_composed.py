"""Operations that are made of the native ones. Each is a function and a method of Tensor."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from minigrad import _C
from minigrad._C import Tensor

__all__ = [
    "all", "allclose", "any", "chunk", "clamp", "clone", "equal", "ge", "gt", "isfinite", "isnan",
    "logical_not", "masked_fill", "max", "min", "mm", "numel", "scatter", "scatter_add", "split",
    "square", "t", "unbind",
]  # fmt: skip

Operand = Tensor | float
Dims = int | Sequence[int] | None


class Extremes(NamedTuple):
    """What `max` and `min` give along a dimension."""

    values: Tensor
    indices: Tensor


class memory_format:
    """The order in which the dimensions of a new tensor lie in memory."""

    def __init__(self, name: str, code: int) -> None:
        self._name, self._code = name, code

    def __repr__(self) -> str:
        return f"minigrad.{self._name}"

    def __reduce__(self) -> str:
        return self._name


preserve_format = memory_format("preserve_format", 0)
contiguous_format = memory_format("contiguous_format", 1)
channels_last = memory_format("channels_last", 2)


def clone(input: Tensor, *, memory_format: memory_format = preserve_format) -> Tensor:
    """A copy with memory of its own, through which gradients flow."""
    return _C._clone(input, memory_format._code)


def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input.shape)


def gt(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is greater than `other`."""
    return _C.lt(other, input)


def ge(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is at least `other`."""
    return _C.le(other, input)


def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return _C.eq(input, False)


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return _C.ne(input, input)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return input.abs() < math.inf if input.dtype.is_floating_point else _C.eq(input, input)


def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    return input**2


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element, moved into the range from `min` to `max`."""
    if min is None and max is None:
        raise RuntimeError("clamp: expected at least one of min and max")
    if min is not None:
        input = _C.where((input < min) | _C.ne(min, min), min, input)
    if max is not None:
        input = _C.where((input > max) | _C.ne(max, max), max, input)
    return input


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever the mask holds."""
    if not isinstance(value, Tensor):
        value = _C._full((), value, input.dtype, input.device)
    elif value.ndim:
        raise RuntimeError(f"masked_fill: expected a 0-d value, got shape {tuple(value.shape)}")
    return _C.where(mask, _C._cast(value, input.dtype), input).contiguous()


def _count_is_zero(flags: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    over_nothing = isinstance(dim, Sequence) and not dim  # which sum() takes to mean everything
    return _C.eq(flags if over_nothing else flags.sum(dim, keepdim), 0)


def _as_verdict(flags: Tensor, input: Tensor) -> Tensor:
    return flags.byte() if input.dtype is _C.uint8 else flags


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, over these dimensions or all."""
    return _as_verdict(~_count_is_zero(_C.ne(input, False), dim, keepdim), input)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, over these dimensions or all."""
    return _as_verdict(_count_is_zero(logical_not(input), dim, keepdim), input)


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return input.shape == other.shape and bool(all(_C.eq(input, other)))


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `|input - other| <= atol + rtol * |other|` everywhere."""
    a, b = (_C._cast(x.detach(), _C.float64) for x in (input, other))
    close = _C.eq(a, b) | (isfinite(b) & ((a - b).abs() <= atol + rtol * b.abs()))
    return bool(all(close | (isnan(a) & isnan(b) & equal_nan)))


def _along(input: Tensor, positions: Tensor, dim: int, keepdim: bool) -> Extremes:
    values = input.gather(dim, positions)
    if keepdim:
        return Extremes(values, positions)
    return Extremes(_C._as_new(values.squeeze(dim)), positions.squeeze(dim))


def _is_along(dim: int | Tensor | None, keepdim: bool, name: str) -> TypeGuard[int]:
    along = dim is not None and not isinstance(dim, Tensor)
    if keepdim and not along:
        raise TypeError(f"{name}: keepdim needs a dimension")
    return along


def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; or along `dim` values and indices; or with a tensor, `maximum`."""
    if _is_along(dim, keepdim, "max"):
        return _along(input, input.argmax(dim, True), dim, keepdim)
    return input.amax() if dim is None else _C.maximum(input, dim)


def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; or along `dim` values and indices; or with a tensor, `minimum`."""
    if _is_along(dim, keepdim, "min"):
        return _along(input, input.argmin(dim, True), dim, keepdim)
    return input.amin() if dim is None else _C.minimum(input, dim)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    if input.ndim != 2 or mat2.ndim != 2:
        raise RuntimeError(
            f"mm: expected matrices, got {tuple(input.shape)} and {tuple(mat2.shape)}"
        )
    return input @ mat2


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view."""
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, got shape {tuple(input.shape)}")
    return input.transpose(0, -1)


def _size_to_split(name: str, input: Tensor, dim: int) -> int:
    if input.ndim == 0:
        raise RuntimeError(f"{name}: a 0-d tensor has no dimension to split")
    return input.size(dim)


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


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` equal parts along `dim`; the last may be smaller."""
    if chunks < 1:
        raise RuntimeError(f"chunk: expected at least 1 chunk, got {chunks}")
    total = _size_to_split("chunk", input, dim)
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position along `dim`."""
    return tuple(input.select(dim, i) for i in range(input.size(dim)))


def scatter(input: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """A copy with `src` written at `index` along `dim`."""
    if not isinstance(src, Tensor):
        src = _C._full(index.shape, src, input.dtype, input.device)
    return _C._scatter(input, dim, index, src, False)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added at `index` along `dim`."""
    return _C._scatter(input, dim, index, src, True)
