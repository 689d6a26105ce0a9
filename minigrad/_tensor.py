"""The methods of Tensor that are written in Python. Importing this module attaches them."""

from __future__ import annotations

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._formats import channels_last, contiguous_format, memory_format, preserve_format
from minigrad._ops.creation import empty
from minigrad._ops.definition import attribute, method

Tensor.__array_priority__ = 1000  # type: ignore[attr-defined]  # array + tensor is a tensor


# ---- Shape and layout ----


@method
def size(self: Tensor, dim: int | None = None) -> Any:
    """The shape, or the size of one dimension."""
    shape = self.shape
    if dim is not None and not -len(shape) <= dim < len(shape):
        raise IndexError(f"size: dimension {dim} is out of range for shape {tuple(shape)}")
    return shape if dim is None else shape[dim]


@method
def dim(self: Tensor) -> int:
    """The number of dimensions."""
    return self.ndim


@method
def stride(self: Tensor, dim: int | None = None) -> Any:
    """The distance in elements between neighbours along each dimension, or along one."""
    strides = _C._placement(self)[0]
    return strides if dim is None else strides[dim]


@method
def is_contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> bool:
    """Whether the elements lie in memory in that order, without gaps."""
    _, row_major, last = _C._placement(self)
    return last if memory_format is channels_last else row_major


@method
def contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    """The tensor itself if it is contiguous, and otherwise a copy that is."""
    return _C._contiguous(self, memory_format._code)


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    return (self[i] for i in range(len(self)))


@method
def __contains__(self: Tensor, value: Any) -> bool:
    return bool(_C.eq(self, value).any())


@method
def __pos__(self: Tensor) -> Tensor:
    return self


# ---- Conversions ----


def parse_to(
    args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[_C.dtype | None, memory_format]:
    """The dtype and format that the arguments of `to` ask for. It checks the device."""
    if unknown := options.keys() - {"dtype", "device", "non_blocking", "memory_format"}:
        raise TypeError(f"to: unexpected arguments {sorted(unknown)}")
    dtype, device = options.get("dtype"), options.get("device")
    for arg in args:
        if isinstance(arg, Tensor):
            dtype, device = arg.dtype, arg.device
        elif isinstance(arg, _C.dtype):
            dtype = arg
        elif arg is not None and not isinstance(arg, bool):
            device = arg
    _data.checked_device(device)
    dtype = _data.checked_dtype(dtype)
    return dtype, options.get("memory_format") or preserve_format


@method
def to(self: Tensor, *args: Any, copy: bool = False, **options: Any) -> Tensor:
    """The tensor with another dtype, device or memory format; itself if nothing changes."""
    dtype, layout = parse_to(args, options)
    copy |= [arg for arg in args if isinstance(arg, bool)][1:] == [True]  # after non_blocking
    result = self if dtype is None else _C._cast(self, dtype)
    if copy and result is self:
        return self.clone(memory_format=layout)
    return result if layout is preserve_format else result.contiguous(layout)


@method
def cpu(self: Tensor) -> Tensor:
    """The tensor on the host."""
    return self.to("cpu")


@method
def is_floating_point(self: Tensor) -> bool:
    """Whether the dtype is a floating-point one."""
    return self.dtype.is_floating_point


def _converter(dtype: _C.dtype) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor) -> Tensor:
        return _C._cast(self, dtype)

    convert.__doc__ = f"The tensor as {dtype}; itself if it is already."
    return convert


for _name, _dtype in dict(
    bool=_C.bool, byte=_C.uint8, char=_C.int8, short=_C.int16, int=_C.int32, long=_C.int64,
    half=_C.float16, bfloat16=_C.bfloat16, float=_C.float32, double=_C.float64,
).items():  # fmt: skip
    setattr(Tensor, _name, _converter(_dtype))


def as_array(self: Tensor, reader: str) -> np.ndarray[Any, Any]:
    """An array over the same memory. NumPy has no bfloat16, so it gets the bits as uint16."""
    address, read_only, strides, owner = _C._describe_memory(self, reader)
    interface = {
        "version": 3,
        "shape": tuple(self.shape),
        "typestr": _data.NUMPY_DTYPES.get(self.dtype, np.dtype(np.uint16)).str,
        "data": (address, read_only),
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def values_of(self: Tensor, reader: str) -> np.ndarray[Any, Any]:
    """An array to read the elements from, with bfloat16 as float32."""
    array = as_array(self, reader)
    if self.dtype is not _C.bfloat16:
        return array
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray[Any, Any]:
    """An array that shares the tensor's memory."""
    array = as_array(self, "numpy()")
    if self.dtype is _C.bfloat16:
        raise TypeError("numpy: NumPy has no bfloat16; use float().numpy()")
    if self.requires_grad and _C.is_grad_enabled() and not force:
        raise RuntimeError("numpy: this tensor requires a gradient; use detach().numpy()")
    return array


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    array = self.numpy()
    if copy is False and dtype is not None and array.dtype != dtype:
        raise ValueError(f"a {self.dtype} tensor cannot become {np.dtype(dtype)} without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


@method
def tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    return values_of(self, "tolist()").tolist()


@method
def __format__(self: Tensor, spec: str) -> str:
    has_values = not _C._recorder_of(self)
    return (
        format(self.item(), spec)
        if self.ndim == 0 and (spec or has_values)
        else format(str(self), spec)
    )


@method
def __repr__(self: Tensor) -> str:
    if _C._recorder_of(self) or _recording.is_tracing():
        return f"tensor(<no values>, shape={tuple(self.shape)}, dtype={self.dtype})"
    with _recording.using(None):
        array = values_of(self, "repr()")
    parts = [
        np.array2string(
            array, precision=4, separator=", ", prefix="tensor(", floatmode="maxprec_equal"
        )
    ]
    if array.size == 0 and array.ndim != 1:
        parts.append(f"size={array.shape}")
    if self.dtype not in (_C.float32, _C.int64, _C.bool):
        parts.append(f"dtype={self.dtype}")
    if self.requires_grad:
        parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
    return f"tensor({', '.join(parts)})"


@method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """The tensor with the dtype of `other`; itself if it has that already."""
    return self.to(other)


@attribute
def is_sparse(self: Tensor) -> bool:
    """False, since every tensor is dense."""
    return False


# ---- Construction and copies ----


def construct(cls: type[Tensor], *args: Any) -> Tensor:
    """`Tensor(2, 3)` has that shape, and `Tensor([1, 2])` those values, in the default dtype."""
    if len(args) == 1 and not isinstance(args[0], int | float | np.number | _C.Size):
        data = _data.tensor(args[0], _C.get_default_dtype())
    else:
        data = empty(*(args or (0,)))
    return _C._subclass(cls, data)


def _restore(cls: type[Tensor], array: np.ndarray[Any, Any], requires_grad: bool) -> Tensor:
    return _data.finished(_C._subclass(cls, _data.tensor(array)), requires_grad)


@method
def __reduce_ex__(self: Tensor, protocol: int) -> tuple[Any, ...]:
    return (
        _restore,
        (type(self), as_array(self, "pickling"), self.requires_grad),
        vars(self) or None,
    )


@method
@_recording.acts_at_once
def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy: only a tensor without a history can be copied; use clone()")
    twin = memo[id(self)] = _C._subclass(type(self), self.detach().clone())
    twin.requires_grad = self.requires_grad
    if type(self) is Tensor and self.grad is not None:
        twin.grad = copy.deepcopy(self.grad, memo)
    vars(twin).update({k: copy.deepcopy(v, memo) for k, v in vars(self).items() if k != "_name"})
    _recording.note_created(twin)
    return twin


# ---- Names in programs ----

builders: weakref.WeakValueDictionary[int, _C._ExplicitBuilder] = weakref.WeakValueDictionary()
named: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _get_name(self: Tensor) -> str | None:
    """The name by which `Executor.run` can fetch the tensor."""
    if recorder := _C._recorder_of(self):
        return builders[recorder].name_of(self) if recorder in builders else None
    if "_name" not in vars(self):
        _set_name(self, f"tensor_{next(_numbers)}")
    return str(vars(self)["_name"])


def _set_name(self: Tensor, name: str) -> None:
    if (recorder := _C._recorder_of(self)) in builders:
        builders[recorder].set_name(self, name)
    else:
        vars(self)["_name"] = name
        named[name] = self


Tensor.name = property(_get_name, _set_name)  # type: ignore[assignment]
Tensor.stop_gradient = property(  # type: ignore[assignment]
    lambda self: not self.requires_grad,
    lambda self, stop: self.requires_grad_(not stop),
    doc="PaddlePaddle's name for `not requires_grad`.",
)

# ---- Size ----

_size: Any = _C.Size
_size.__repr__ = lambda self: f"minigrad.Size({list(self)})"
_size.numel = lambda self: math.prod(self)
_size.numel.__doc__ = "The product of the sizes."
