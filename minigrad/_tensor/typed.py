"""`FloatTensor` and its kin: the older way to name a dtype, and to construct tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import _C, _data
from minigrad._C import Tensor
from minigrad._ops.creation import empty
from minigrad._ops.definition import method
from minigrad._system import settings

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor", "set_default_tensor_type",
]  # fmt: skip


def constructed(
    dtype: _C.dtype, /, *args: Any, size: Any = None, device: _data.DeviceLike = None
) -> Tensor:
    """`Tensor(2, 3)` has that shape, and `Tensor([1, 2])` those values."""
    if device is None:  # as in PyTorch, these ignore the default device
        device = args[0].device if args and isinstance(args[0], Tensor) else _data.CPU
    if len(args) != 1 or isinstance(args[0], int | float | np.number | _C.Size | _C._FreeDim):
        return empty(*(args or (0,)), size=size, dtype=dtype, device=device)
    if not isinstance(args[0], Tensor):
        return _data.as_tensor(args[0], dtype, device)
    if args[0].dtype is not dtype:
        raise TypeError(f"expected a {dtype} tensor, got {args[0].dtype}; convert it with to()")
    return args[0].to(device).view(args[0].shape)


class _TensorType(type):
    dtype: _C.dtype
    is_cuda: bool

    def __call__(cls, *args: Any, **options: Any) -> Tensor:
        return constructed(
            cls.dtype, *args, **{"device": "cuda" if cls.is_cuda else None} | options
        )

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and TYPES[value.dtype, value.is_cuda] is cls


TYPES: dict[tuple[_C.dtype, bool], Any] = {}  # by dtype and `is_cuda`


def _define(name: str, dtype: _C.dtype) -> Any:
    doc = f"Makes a {dtype} tensor from values or sizes. Every such tensor is an instance."
    for is_cuda, home in (False, "minigrad"), (True, "minigrad.cuda"):
        members = {"dtype": dtype, "is_cuda": is_cuda, "__module__": home, "__doc__": doc}
        TYPES[dtype, is_cuda] = _TensorType(name, (), members)
    return TYPES[dtype, False]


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


def _name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _type_named(name: Any, is_cuda: bool) -> Any:
    """The type for a type, for its name here or in PyTorch, or for a dtype with `is_cuda`."""
    if name is Tensor:
        return TYPES[_C.get_default_dtype(), False]
    for kind in TYPES.values():
        if name in (kind, _name_of(kind), _name_of(kind).replace("minigrad", "torch")):
            return kind
    if isinstance(name, str):
        raise ValueError(f"type: expected a name such as 'minigrad.FloatTensor', got {name!r}")
    return TYPES[_data.checked_dtype(name) or _C.get_default_dtype(), is_cuda]


def set_default_tensor_type(t: Any) -> None:
    """The older way to `set_default_dtype` and `set_default_device`, by a type or its name."""
    kind = _type_named(t, False)
    device = _data.checked_device("cuda" if kind.is_cuda else "cpu")
    _C.set_default_dtype(kind.dtype)
    settings.set_default_device(device)


@method
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The tensor with this dtype or type. With no argument, the name of its type."""
    if dtype is None:
        return _name_of(TYPES[self.dtype, self.is_cuda]).replace("minigrad", _data.package())
    kind = _type_named(dtype, self.is_cuda)
    device = None if kind.is_cuda == self.is_cuda else "cuda" if kind.is_cuda else "cpu"
    return self.to(device, kind.dtype)


@method
def new(self: Tensor, *args: Any, **options: Any) -> Tensor:
    """As `Tensor(...)`, with this tensor's dtype and device."""
    return constructed(self.dtype, *args, **{"device": self.device} | options)
