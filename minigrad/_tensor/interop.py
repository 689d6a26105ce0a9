"""Lending a tensor's memory to NumPy and CuPy, and sharing memory both ways through DLPack."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._data import gpu_arrays
from minigrad._ops.definition import attribute, method

__all__ = ["from_dlpack"]

Array = np.ndarray[Any, Any]

_HOST = (1, 0)  # in DLPack's numbers for a kind of device and its index
_CUDA, _MANAGED = 2, 13
_LEGACY_STREAM = 1
_ARRAY_DTYPES = {**_data.NUMPY_DTYPES, _C.bfloat16: np.dtype(np.uint16)}
_NOWHERE = 64  # an aligned address for arrays without elements, since NumPy takes no null

Tensor.__array_priority__ = 1000  # type: ignore[attr-defined]  # above other libraries' arrays

# By these NumPy takes our dtypes for its own, as a masked array does with its operand's.
_C.dtype.dtype = _C.dtype.__numpy_dtype__ = property(_data.NUMPY_DTYPES.get)  # type: ignore[attr-defined]

# The method of the tensor that does `array + tensor` and its kin, so that the result has a history.
_REFLECTED = {
    getattr(np, ufunc): f"__{name}__"
    for ufunc, name in dict(
        add="radd", subtract="rsub", multiply="rmul", divide="rtruediv", floor_divide="rfloordiv",
        remainder="rmod", power="rpow", bitwise_and="rand", bitwise_or="ror", bitwise_xor="rxor",
        equal="eq", not_equal="ne", less="gt", less_equal="ge", greater="lt", greater_equal="le",
    ).items()
}  # fmt: skip


def _array_over(
    dtype: _C.dtype, shape: Any, address: int, read_only: bool, strides: Any, owner: object
) -> Array:
    if not address and all(shape):
        raise BufferError(f"expected memory for the elements of shape {shape}, got none")
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": _ARRAY_DTYPES[dtype].str,
        "data": (address or _NOWHERE, read_only),
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def as_array(self: Tensor, reader: str) -> Array:
    """An array over the same memory. NumPy has no bfloat16, so it gets the bits as uint16."""
    array: Array = _C._as_array(self, reader, _ARRAY_DTYPES[self.dtype])
    return array


def address_of(self: Tensor) -> int:
    """`data_ptr()`, for those who will not write there."""
    return _C._describe_memory(self, "data_ptr()")[0]


def on_host(self: Tensor, reader: str) -> Tensor:
    """The tensor itself, or a copy without history if it is on a GPU."""
    values = _C._describe_memory(self, reader)[-1]
    return _C._transfer(values, _data.CPU) if self.is_cuda else self


def as_numbers(array: Array) -> Array:
    """What `as_array` gave, or a part of it, with bfloat16 as float32."""
    if array.dtype != np.uint16:
        return array
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)


@method
def tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    return as_numbers(as_array(on_host(self, "tolist()"), "tolist()")).tolist()


@method
def numpy(self: Tensor, *, force: bool = False) -> Array:
    """An array that shares the tensor's memory. With `force`, a GPU's tensor is copied."""
    array = as_array(on_host(self, "numpy()") if force else self, "numpy()")
    if self.dtype is _C.bfloat16:
        raise TypeError("numpy: NumPy has no bfloat16; use float().numpy()")
    if self.requires_grad and _C.is_grad_enabled() and not force:
        raise RuntimeError("numpy: this tensor requires a gradient; use detach().numpy()")
    return array


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    array = self.numpy()
    if copy is False and dtype is not None and array.dtype != dtype:
        raise ValueError(f"a {self.dtype} tensor cannot become {np.dtype(dtype)} without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


@method
def __array_wrap__(self: Tensor, array: Array, context: Any = None, scalar: bool = False) -> Tensor:
    return _data.as_tensor(array, device=_data.CPU)


@method
def __array_ufunc__(self: Tensor, ufunc: Any, use: str, *inputs: Any, **options: Any) -> Any:
    """Without this, NumPy would turn `array += tensor` into `array = array + tensor`."""
    is_operator = (
        use == "__call__" and not options and isinstance(inputs[0], np.ndarray | np.generic)
    )
    if is_operator and ufunc in _REFLECTED and not hasattr(inputs[0], "mask"):
        return getattr(self, _REFLECTED[ufunc])(inputs[0])
    if any(isinstance(x, Tensor) for x in options.get("out", ())):
        raise TypeError(f"numpy.{ufunc.__name__}: out must be an array; use the tensor's numpy()")
    arrays = [x.numpy() if isinstance(x, Tensor) else x for x in inputs]
    options = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in options.items()}
    result = getattr(ufunc, use)(*arrays, **options)
    if "out" in options or use in ("at", "outer") or hasattr(result, "mask"):
        return result
    wrap = self.__array_wrap__
    return tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(np.asarray(result))


@method
def __array_function__(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    # NumPy would call the methods of these names, and take the values and indices for its result.
    if function in (np.max, np.min, np.amax, np.amin):
        raise TypeError(f"numpy.{function.__name__}: expected an array; use the tensor's numpy()")
    return np.empty(0).__array_function__(function, (), args, kwargs)


@attribute
def __cuda_array_interface__(self: Tensor) -> dict[str, Any]:
    if not self.is_cuda:
        raise AttributeError("only a tensor on a GPU has __cuda_array_interface__")
    address, read_only, strides, _ = _C._describe_memory(self, "__cuda_array_interface__", True)
    if self.dtype is _C.bfloat16:
        raise TypeError("__cuda_array_interface__ has no bfloat16; use DLPack, or float()")
    if self.requires_grad:
        raise RuntimeError(
            "__cuda_array_interface__: this tensor requires a gradient; use detach()"
        )
    return {
        "version": 3,
        "shape": tuple(self.shape),
        "typestr": _data.NUMPY_DTYPES[self.dtype].str,
        "data": (address if self.numel() else 0, read_only),
        "strides": None if self.is_contiguous() else strides,
        "stream": _C._stream_of(self.device),
    }


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return (_CUDA, self.device.index or 0) if self.is_cuda else _HOST


@method
def __dlpack__(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if self.requires_grad:
        raise BufferError("__dlpack__: this tensor requires a gradient; use detach()")
    kind, index = target = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
    if target == _HOST and stream not in (None, -1):
        raise ValueError(f"__dlpack__: the CPU has no streams, got stream={stream}")
    if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
        raise ValueError(f"__dlpack__: expected None, -1 or a positive stream, got {stream!r}")
    if target != _HOST and not (kind == _CUDA and 0 <= index < _C._gpu_count()):
        raise BufferError(f"__dlpack__: only the CPU and its GPUs can be asked for, got {target}")
    lent = _placed(self, _data.CPU if target == _HOST else _data.checked_device(index), copy)
    versioned = max_version is not None and max_version[0] >= 1
    return _C._to_capsule(lent, versioned, lent is not self, max(stream or _LEGACY_STREAM, 0))


def _placed(x: Tensor, device: _C.device | None, copy: bool | None) -> Tensor:
    if device is None or x.device == device or (x.is_cpu and device.type == "cpu"):
        return x.clone() if copy else x
    if copy is False:
        raise BufferError(f"DLPack: going from {x.device} to {device} needs a copy")
    return _C._transfer(x, device)


def _capsule_of(array: Any, target: _C.device | None, copy: bool | None) -> Any:
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else _HOST
    stream, move = {}, {}
    if target is not None and target.type == "cpu":
        move = {"dl_device": _HOST, "copy": copy}
    elif kind in (_CUDA, _MANAGED):
        gpu_arrays.refuse_in_program()
        stream = {"stream": _C._stream_of(_data.checked_device(int(index)))}
    try:
        return array.__dlpack__(max_version=(1, 0), **stream, **move)
    except TypeError:  # a producer from before DLPack 1, which cannot move its memory
        return _capsule_of(array, None, copy) if move else array.__dlpack__(**stream)


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule that shares the tensor's memory, and can be used once."""
    return tensor.detach().__dlpack__()


def from_dlpack(
    ext_tensor: Any, *, device: _data.DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares the memory of another library's array, or of a DLPack capsule.

    Memory with a negative stride, or that is not aligned, is copied unless `copy` is False.
    On a GPU, later operations wait for the work that the array's library has queued.
    """
    target = None if device is None else _data.checked_device(device)
    if isinstance(ext_tensor, Tensor) and _recording.is_tracing():
        return _placed(ext_tensor, target, copy)
    if isinstance(ext_tensor, np.ndarray) and _recording.is_tracing():
        return _placed(_data.as_tensor(ext_tensor, device="cpu"), target, copy)
    if hasattr(ext_tensor, "__dlpack__"):
        ext_tensor = _capsule_of(ext_tensor, target, copy)
    source, dtype, shape, *memory = _C._accept_capsule(ext_tensor)
    if source.type == "cuda":
        gpu_arrays.refuse_in_program()
        regular = gpu_arrays.is_regular(shape, memory[2])
        result = gpu_arrays.tensor_over(source, dtype, shape, *memory)
    else:
        array = _array_over(dtype, shape, *memory)
        regular = _data.is_regular(array)
        result = _C._share_array(array if regular else array.copy("K"), dtype)
    if copy is False and not regular:
        raise BufferError("from_dlpack: a negative stride, or unaligned memory, needs a copy")
    return _placed(result, target, copy if regular else True)
