"""Tensors over memory that exists already: another tensor's, an array's or a buffer's."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._data.gpu_arrays import adopted
from minigrad._ops.creation import shape_of
from minigrad._ops.definition import method, operation
from minigrad._tensor.interop import from_dlpack

__all__ = ["UntypedStorage", "as_strided", "asarray", "frombuffer"]


@operation()
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view of the input's storage with this shape and these strides, in elements.

    The offset counts from the start of the storage, and is by default the input's own.
    """
    size, stride = ([operator.index(n) for n in numbers] for numbers in (size, stride))
    offset = 0 if storage_offset is None else operator.index(storage_offset)
    if len(size) != len(stride) or min([offset, *size, *stride]) < 0:
        raise RuntimeError(
            f"as_strided: expected a stride for each size, and nothing negative, got {size}, "
            f"{stride} and the offset {offset}"
        )
    last = sum(max(n - 1, 0) * step for n, step in zip(size, stride, strict=True))
    if max([offset + last, *size, *stride]) >= 2**56:
        raise RuntimeError(f"as_strided: {size}, {stride} and the offset {offset} are too large")
    extent = last + 1 if all(size) else 0
    return _C._as_strided(input, size, stride, -1 if storage_offset is None else offset, extent)


@method
def resize_(self: Tensor, *sizes: Any) -> Tensor:
    """Make it contiguous with this shape, on its storage. Only a tensor with none gets memory."""
    _recording.refuse_in_trace("resize a tensor in place", "Use view(), or make a new tensor")
    if self.requires_grad:
        raise RuntimeError("resize_: cannot resize a tensor that requires a gradient")
    shape, room = shape_of(sizes, None), self.untyped_storage().nbytes() // self.itemsize
    if min(shape, default=0) < 0:
        raise RuntimeError(f"resize_: expected no negative size, got {tuple(shape)}")
    if room == 0:
        self.data = self.new_empty(shape)
    elif self.storage_offset() + math.prod(shape) <= room:
        self.data = self.as_strided((math.prod(shape),), (1,)).view(shape)
    else:
        raise NotImplementedError(f"resize_: a storage of {room} cannot grow to {tuple(shape)}")
    return self


@method
def resize_as_(self: Tensor, other: Tensor) -> Tensor:
    """`resize_` to the shape of another tensor."""
    return resize_(self, other.shape)


def _elements(buffer: Any, dtype: _C.dtype, count: int, offset: int) -> np.ndarray[Any, Any]:
    if _recording.state.recording is not None:
        _recording.refuse("a program cannot follow the changes of a buffer; wrap it beforehand")
    if not isinstance(dtype, _C.dtype):
        raise TypeError(f"frombuffer: expected a dtype such as minigrad.float32, got {dtype!r:.60}")
    return np.frombuffer(buffer, f"i{dtype.itemsize}", count, offset)


def frombuffer(
    buffer: Any, *, dtype: _C.dtype, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A vector that shares the bytes of a buffer from `offset` on: all, or `count` elements.

    Bytes that are not aligned for the dtype cannot be shared. If they are read-only, they are
    copied.
    """
    array = _elements(buffer, dtype, count, offset)
    if not array.flags.aligned:
        if array.flags.writeable:
            raise ValueError(
                f"frombuffer: the bytes at offset {offset} are not aligned for {dtype}; pass a "
                "copy of them, or bytes() of the buffer"
            )
        array = array.copy()
    return _data.finished(_C._share_array(array, dtype), requires_grad)


def _is_buffer(obj: object) -> bool:
    try:
        memoryview(obj)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def asarray(
    obj: Any,
    *,
    dtype: _C.dtype | None = None,
    device: _data.DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """As `as_tensor`, but it also reads a buffer's bytes as `dtype`, and can force or bar a copy.

    By default the result requires a gradient if `obj` does.
    """
    source = adopted(obj)
    if isinstance(obj, UntypedStorage):
        # Those who pass bytes go on to view them as wider elements, which must be aligned.
        source = obj._bytes.clone() if obj.data_ptr() % 8 and copy is None else obj._bytes
        source = source.view(dtype or _C.get_default_dtype())
    elif isinstance(obj, np.ndarray) and _data.can_share(obj):
        source = _data.from_numpy(obj)
    elif not isinstance(source, Tensor | np.ndarray | np.generic | list | tuple):
        if hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule":
            source = from_dlpack(obj)
        elif _is_buffer(obj):
            source = frombuffer(obj, dtype=dtype or _C.get_default_dtype())
    result = _data.as_tensor(source, dtype, device)
    if copy is False and result is not source:
        raise ValueError(
            f"asarray: this {type(obj).__name__} needs a copy to become {result.dtype} on "
            f"{result.device}"
        )
    if copy and result is source:
        result = result.clone()
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


class UntypedStorage:
    """The bytes that tensors lie in, or those of a file. `asarray` makes a tensor over them."""

    def __init__(self, size: int = 0, *, device: _data.DeviceLike = None) -> None:
        self._bytes: Tensor = _C._full(
            (operator.index(size),), 0, _C.uint8, _data.checked_device(device)
        )

    @classmethod
    def _over(cls, data: Tensor) -> UntypedStorage:
        storage = object.__new__(cls)
        storage._bytes = data
        return storage

    @classmethod
    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> UntypedStorage:
        """Map the first `nbytes` of a file. Writes reach the file only if it is `shared`."""
        _recording.refuse_in_trace("map a file", "Load it before the call")
        if not nbytes:
            return cls(device="cpu")
        mapped = np.memmap(filename, np.uint8, "r+" if shared else "c", shape=(nbytes,))
        return cls._over(_data.from_numpy(np.asarray(mapped)))

    @property
    def device(self) -> _C.device:
        """Where the bytes are."""
        return self._bytes.device

    def data_ptr(self) -> int:
        """The address of the first byte."""
        return self._bytes.data_ptr()

    def nbytes(self) -> int:
        """How many bytes there are."""
        return self._bytes.numel()

    size = __len__ = nbytes

    def untyped(self) -> UntypedStorage:
        """The storage itself."""
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._bytes[operator.index(index)].item()
        if index.step not in (None, 1):
            raise RuntimeError(f"a slice of a storage needs a step of 1, got {index.step}")
        # The part is a storage of its own, so that a tensor over all of it counts as whole.
        part = self._bytes[index]
        return self._over(_data.from_numpy(part.numpy()) if part.is_cpu else part)


@method
def untyped_storage(self: Tensor) -> UntypedStorage:
    """All the memory that this tensor and its views lie in."""
    return UntypedStorage._over(_C._whole_storage(self))
