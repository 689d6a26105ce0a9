"""Lending a tensor's memory to NumPy, and sharing memory both ways through DLPack."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import method

__all__ = ["from_dlpack"]

Array = np.ndarray[Any, Any]

_HOST = (1, 0)  # in DLPack's numbers for a kind of device and its index
_NOWHERE = 64  # an aligned address for arrays without elements, since NumPy takes no null

Tensor.__array_priority__ = 1000  # type: ignore[attr-defined]  # array + tensor is a tensor


def _array_over(
    dtype: _C.dtype, shape: Any, address: int, read_only: bool, strides: Any, owner: object
) -> Array:
    if not address and all(shape):
        raise BufferError(f"expected memory for the elements of shape {shape}, got none")
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": "u2" if dtype is _C.bfloat16 else _data.NUMPY_DTYPES[dtype].str,
        "data": (address or _NOWHERE, read_only),
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def as_array(self: Tensor, reader: str) -> Array:
    """An array over the same memory. NumPy has no bfloat16, so it gets the bits as uint16."""
    return _array_over(self.dtype, tuple(self.shape), *_C._describe_memory(self, reader))


def as_numbers(array: Array) -> Array:
    """What `as_array` gave, or a part of it, with bfloat16 as float32."""
    if array.dtype != np.uint16:
        return array
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)


@method
def tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    return as_numbers(as_array(self, "tolist()")).tolist()


@method
def numpy(self: Tensor, *, force: bool = False) -> Array:
    """An array that shares the tensor's memory."""
    array = as_array(self, "numpy()")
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
    return _data.as_tensor(array)


@method
def __array_function__(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    # NumPy would call the methods of these names, and take the values and indices for its result.
    if function in (np.max, np.min, np.amax, np.amin):
        raise TypeError(f"numpy.{function.__name__}: expected an array; use the tensor's numpy()")
    return np.empty(0).__array_function__(function, (), args, kwargs)


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return _HOST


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
    if stream not in (None, -1):
        raise ValueError(f"__dlpack__: the CPU has no streams, got stream={stream}")
    if dl_device is not None and tuple(dl_device) != _HOST:
        raise BufferError(f"__dlpack__: only the CPU is available, got dl_device={dl_device}")
    versioned = max_version is not None and max_version[0] >= 1
    return _C._to_capsule(self.clone() if copy else self, versioned, bool(copy))


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule that shares the tensor's memory, and can be used once."""
    return tensor.detach().__dlpack__()


def from_dlpack(
    ext_tensor: Any, *, device: _data.DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares the memory of another library's array, or of a DLPack capsule.

    Memory with a negative stride, or that is not aligned, is copied unless `copy` is False.
    """
    _data.checked_device(device)
    if isinstance(ext_tensor, Tensor) and _recording.is_tracing():
        return ext_tensor.clone() if copy else ext_tensor  # an argument of a compiled function
    capsule = ext_tensor
    if hasattr(ext_tensor, "__dlpack__"):
        move = {} if device is None else {"dl_device": _HOST, "copy": copy}
        try:
            capsule = ext_tensor.__dlpack__(max_version=(1, 0), **move)
        except TypeError:  # a producer from before DLPack 1
            capsule = ext_tensor.__dlpack__()
    dtype, *memory = _C._accept_capsule(capsule)
    array = _array_over(dtype, *memory)
    if copy is False and not _data.is_regular(array):
        raise BufferError("from_dlpack: a negative stride, or unaligned memory, needs a copy")
    if copy or not _data.is_regular(array):
        return _C._share_array(array.copy("K"), dtype).clone()
    return _C._share_array(array, dtype)
