"""Shifts of integers."""

from __future__ import annotations

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.definition import Operand, method, operation

__all__ = ["bitwise_left_shift", "bitwise_right_shift"]


def _operands(name: str, input: Operand, other: Operand) -> tuple[Tensor, Tensor, _C.dtype]:
    """Both as int64, and the dtype of the result."""
    dtype = _C.result_type(input, other)
    like = input if isinstance(input, Tensor) else other
    if not isinstance(like, Tensor):
        raise TypeError(f"{name}: an operand must be of type Tensor")
    if dtype.is_floating_point or dtype is _C.bool:
        raise NotImplementedError(f"{name}: expected integers, got {dtype}")
    x, count = (
        n.long() if isinstance(n, Tensor) else _C._full((), n, _C.int64, like.device)
        for n in (input, other)
    )
    return x, count, dtype


@operation(in_place=True)
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`. A count that is negative or too large shifts every bit out."""
    x, count, dtype = _operands("bitwise_left_shift", input, other)
    return (x * _C.where((count < 0) | (count > 63), 0, 2 ** count.clamp(0, 63))).to(dtype)


@operation(in_place=True)
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, which keeps the sign. A negative count shifts every other bit out."""
    x, count, dtype = _operands("bitwise_right_shift", input, other)
    shifted = x // 2 ** count.clamp(0, 62)
    return _C.where((count < 0) | (count > 62), -(x < 0).long(), shifted).to(dtype)


@method
def __rlshift__(self: Tensor, other: int) -> Tensor:
    return bitwise_left_shift(other, self)


@method
def __rrshift__(self: Tensor, other: int) -> Tensor:
    return bitwise_right_shift(other, self)


for _operator, _name in ("lshift", "bitwise_left_shift"), ("rshift", "bitwise_right_shift"):
    setattr(Tensor, f"__{_operator}__", getattr(Tensor, _name))
    setattr(Tensor, f"__i{_operator}__", getattr(Tensor, _name + "_"))
