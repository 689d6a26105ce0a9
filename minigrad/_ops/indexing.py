"""Reading and writing by indices and masks."""

from __future__ import annotations

from minigrad import _C
from minigrad._C import Tensor, gather, index_select, nonzero
from minigrad._ops.definition import Operand, operation

__all__ = ["gather", "index_select", "masked_fill", "nonzero", "scatter", "scatter_add"]


@operation(in_place=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever the mask holds."""
    if not isinstance(value, Tensor):
        value = _C._full((), value, input.dtype, input.device)
    elif value.ndim:
        raise RuntimeError(f"masked_fill: expected a 0-d value, got shape {tuple(value.shape)}")
    return _C.where(mask, _C._cast(value, input.dtype), input).contiguous()


@operation(in_place=True)
def scatter(input: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """A copy with `src` written at `index` along `dim`."""
    if not isinstance(src, Tensor):
        src = _C._full(index.shape, src, input.dtype, input.device)
    return _C._scatter(input, dim, index, src, False)


@operation(in_place=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added at `index` along `dim`."""
    return _C._scatter(input, dim, index, src, True)
