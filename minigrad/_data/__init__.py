"""Tensors from Python's numbers and lists, and from NumPy's arrays."""

from __future__ import annotations

import sys
import threading
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data.gpu_arrays import adopted

__all__ = ["as_tensor", "from_numpy", "tensor"]

DeviceLike = _C.device | str | int | None

NUMPY_DTYPES: dict[_C.dtype, np.dtype[Any]] = {
    getattr(_C, name): np.dtype(name)
    for name in (
        "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
    )
}  # fmt: skip
_FROM_NUMPY = {numpy: ours for ours, numpy in NUMPY_DTYPES.items()}
_FROM_PYTHON: dict[object, _C.dtype] = {bool: _C.bool, int: _C.int64, float: _C.float64}
CPU = _C.device("cpu")
_MAX_RANK = 64

_C.device.type.__doc__ = 'The kind of device, such as "cpu" or "cuda".'
_C.device.index.__doc__ = "Its number, or None if none was given."


class _Default(threading.local):
    device = CPU
    outer: tuple[_C.device, ...] = ()  # what each open `with device` has replaced


default = _Default()


def named_device(device: _C.device | str | int) -> _C.device:
    """A number stands for that GPU."""
    if type(device) is _C.device:
        return device
    return _C.device("cuda", device) if isinstance(device, int) else _C.device(device)


def checked_device(device: DeviceLike) -> _C.device:
    """The device of that name, or the default one, if it can be used. A GPU gets its index."""
    device = default.device if device is None else named_device(device)
    return device if device is CPU else _C._resolved(device)


def named_gpu(device: DeviceLike) -> _C.device:
    """None stands for the current GPU."""
    device = named_device("cuda" if device is None else device)
    if device.type != "cuda":
        raise ValueError(f"expected a CUDA device, got '{device}'")
    return device


def checked_dtype(dtype: object) -> _C.dtype | None:
    """The dtype, for which Python's `bool`, `int` and `float` may stand."""
    if dtype is None or isinstance(dtype, _C.dtype):
        return dtype
    if isinstance(dtype, type) and dtype in _FROM_PYTHON:
        return _FROM_PYTHON[dtype]
    raise TypeError(f"expected a dtype such as minigrad.float32, got {dtype!r:.60}")


def dtype_name(dtype: _C.dtype) -> str:
    return repr(dtype).removeprefix("minigrad.")


def package() -> str:
    """The name by which the program knows us. Code compares `str(dtype)` with "torch.float32"."""
    return "torch" if getattr(sys.modules.get("torch"), "Tensor", None) is Tensor else "minigrad"


def _dtype_text(dtype: _C.dtype) -> str:
    return f"{package()}.{dtype_name(dtype)}"


_C.dtype.__str__ = _dtype_text  # type: ignore[assignment, method-assign]


def finished(result: Tensor, requires_grad: bool) -> Tensor:
    if requires_grad:
        result.requires_grad = True
    return result


def is_regular(array: np.ndarray[Any, Any]) -> bool:
    """Whether a tensor's strides can describe the array."""
    if array.flags.c_contiguous:
        return array.flags.aligned
    steps = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.flags.aligned and all(step >= 0 and step % array.itemsize == 0 for step in steps)


def can_share(array: np.ndarray[Any, Any]) -> bool:
    return array.dtype in _FROM_NUMPY and is_regular(array)


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    if not array.dtype.isnative:
        raise ValueError(
            f"from_numpy: a tensor cannot share {array.dtype}, whose bytes are in another order "
            "than this machine's; use tensor(), which copies"
        )
    if array.dtype not in _FROM_NUMPY:
        names = ", ".join(str(dtype) for dtype in _FROM_NUMPY)
        raise TypeError(f"from_numpy: expected one of {names}, got {array.dtype}; use astype()")
    if _recording.active and (recording := _recording.state.recording):
        return recording.shared(array, _over)
    return _over(array)


def _over(array: np.ndarray[Any, Any]) -> Tensor:
    return _C._share_array(array, _FROM_NUMPY[array.dtype])


def _first_element(data: Any) -> Any:
    while isinstance(data, tuple | list) and data:
        data = data[0]
    return data


def _holds_tensors(data: Any, depth: int = 0) -> bool:
    """Whether a tensor, or a size that only a run knows, is among these nested lists."""
    if not isinstance(data, tuple | list):
        return isinstance(data, Tensor | _C._FreeDim)
    if depth == _MAX_RANK:
        raise ValueError(f"tensor: the data is nested more than {_MAX_RANK} deep")
    if set(map(type, data)) <= {bool, int, float}:
        return False
    return any(_holds_tensors(item, depth + 1) for item in data)


def _asks_for_float64(data: Any) -> bool:
    """Whether some part has that dtype of its own, which Python's floats do not."""
    if not isinstance(data, tuple | list):
        return getattr(data, "dtype", None) in (_C.float64, np.float64)
    return not set(map(type, data)) <= {bool, int, float} and any(map(_asks_for_float64, data))


def _snapshot(data: Any, dtype: _C.dtype | None) -> Tensor:
    """The data as it is now, over an array of its own."""
    array = np.array(data)
    if array.dtype == object and all(type(item) in (int, float) for item in array.flat):
        if not (dtype.is_floating_point if dtype else float in map(type, array.flat)):
            raise ValueError(f"tensor: expected integers that fit in 64 bits, got {data!r:.60}")
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"tensor: expected numbers, got {data!r:.60}")
    from_python = not isinstance(_first_element(data), np.ndarray | np.generic)
    if dtype is None and array.dtype == np.float64 and not _asks_for_float64(data):
        dtype = _C.get_default_dtype()
    if dtype is None and from_python and array.dtype == np.uint64:
        raise ValueError(f"tensor: expected integers that fit in int64, got {data!r:.60}")
    if dtype is _C.bfloat16:
        return _C._cast(_over(array.astype(np.float64)), dtype)
    wanted = array.dtype.newbyteorder("=") if dtype is None else NUMPY_DTYPES[dtype]
    with np.errstate(all="ignore"):
        converted = array.astype(wanted, copy=False)
        if from_python and wanted.kind in "iu" and (converted != np.trunc(array)).any():
            raise RuntimeError(f"tensor: {data!r:.60} does not fit in {wanted}")
    return _over(converted)


def _element(item: Any, dtype: _C.dtype | None, device: _C.device) -> Tensor:
    """A tensor in a list stands for a number, whatever its rank."""
    if not isinstance(item, Tensor):
        return _copy_of(item, dtype, device)
    if any(size != 1 for size in item.shape):
        raise ValueError(
            f"tensor: a list may hold tensors of one element, got shape {tuple(item.shape)}; "
            "join larger ones with stack()"
        )
    return _copy_of(item.reshape(()), dtype, device)


def _copy_to(x: Tensor, device: _C.device) -> Tensor:
    moved = _C._transfer(x, device)
    # A transfer would keep the zero strides of NumPy's empty arrays.
    return _C._clone(moved, "preserve_format") if moved is x or not x.numel() else moved


def _copy_of(data: Any, dtype: _C.dtype | None, device: _C.device) -> Tensor:
    if isinstance(data, Tensor):
        return _copy_to(_C._cast(data.detach(), dtype or data.dtype), device)
    if isinstance(data, _C._FreeDim):
        return _C._full((), data, dtype or _C.int64, device)
    if _holds_tensors(data):
        return _C.stack([_element(item, dtype, device) for item in data])
    recording = _recording.state.recording if _recording.active else None
    if recording and isinstance(data, np.ndarray) and not recording.may_copy(data):
        return _copy_of(from_numpy(data), dtype, device)
    return _copy_to(_snapshot(data, dtype), device)


def tensor(
    data: Any,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new tensor with a copy of `data`: a number, nested lists, an array or a tensor."""
    data = adopted(data)
    device = data.device if device is None and isinstance(data, Tensor) else checked_device(device)
    return finished(_copy_of(data, checked_dtype(dtype), device), requires_grad)


def as_tensor(data: Any, dtype: _C.dtype | None = None, device: DeviceLike = None) -> Tensor:
    """The data as a tensor, without a copy where that is possible."""
    data = adopted(data)
    dtype = checked_dtype(dtype)
    if device is None and isinstance(data, Tensor):
        return _C._cast(data, dtype or data.dtype)
    device = checked_device(device)
    if isinstance(data, np.ndarray) and can_share(data):
        data = from_numpy(data)
    if not isinstance(data, Tensor):
        return tensor(data, dtype, device)
    return _C._transfer(_C._cast(data, dtype or data.dtype), device)
