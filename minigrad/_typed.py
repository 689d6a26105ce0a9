"""`FloatTensor` and its kin: the older way to name a dtype, and to construct tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import _C, _data
from minigrad._C import Tensor
from minigrad._ops.creation import empty
from minigrad._ops.definition import method

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip


def constructed(
    dtype: _C.dtype, /, *args: Any, size: Any = None, device: _data.DeviceLike = None
) -> Tensor:
    """`Tensor(2, 3)` has that shape, and `Tensor([1, 2])` those values."""
    if len(args) != 1 or isinstance(args[0], int | float | np.number | _C.Size | _C._FreeDim):
        return empty(*(args or (0,)), size=size, dtype=dtype, device=device)
    if not isinstance(args[0], Tensor):
        return _data.as_tensor(args[0], dtype, device)
    if args[0].dtype is not dtype:
        raise TypeError(f"expected a {dtype} tensor, got {args[0].dtype}; convert it with to()")
    return args[0].to(device).view(args[0].shape)


class _TensorType(type):
    dtype: _C.dtype

    def __call__(cls, *args: Any, **options: Any) -> Tensor:
        return constructed(cls.dtype, *args, **options)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype is cls.dtype


_TYPES: dict[_C.dtype, Any] = {}


def _define(name: str, dtype: _C.dtype) -> Any:
    doc = f"Makes a {dtype} tensor from values or sizes. Every such tensor is an instance."
    members = {"dtype": dtype, "is_cuda": False, "__module__": "minigrad", "__doc__": doc}
    return _TYPES.setdefault(dtype, _TensorType(name, (), members))


BoolTensor = _define("BoolTensor", _C.bool)
ByteTensor = _define("ByteTensor", _C.uint8)
CharTensor = _define("CharTensor", _C.int8)
ShortTensor = _define("ShortTensor", _C.int16)
IntTensor = _define("IntTensor", _C.int32)
LongTensor = _define("LongTensor", _C.int64)
HalfTensor = _define("HalfTensor", _C.float16)
BFloat16Tensor = _define("BFloat16Tensor", _C.bfloat16)
FloatTensor = _define("FloatTensor", _C.float32)
DoubleTensor = _define("DoubleTensor", _C.float64)


def dtype_named(name: Any) -> _C.dtype:
    """The dtype for a dtype, a type such as `FloatTensor`, or its name here or in PyTorch."""
    if name is Tensor:
        return _C.get_default_dtype()
    for dtype, kind in _TYPES.items():
        if name in (dtype, kind, f"minigrad.{kind.__name__}", f"torch.{kind.__name__}"):
            return dtype
    if isinstance(name, str):
        raise ValueError(f"type: expected a name such as 'minigrad.FloatTensor', got {name!r}")
    return _data.checked_dtype(name) or _C.get_default_dtype()


@method
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The tensor with this dtype or type. With no argument, the name of its type."""
    if dtype is None:
        return f"minigrad.{_TYPES[self.dtype].__name__}"
    return self.to(dtype_named(dtype))


@method
def new(self: Tensor, *args: Any, **options: Any) -> Tensor:
    """As `Tensor(...)`, with this tensor's dtype."""
    return constructed(self.dtype, *args, **options)
