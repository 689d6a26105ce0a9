"""The methods of Tensor that are written in Python. Importing this module attaches them."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minigrad import _C, _data, _formats, _recording
from minigrad._C import Size, Tensor, result_type
from minigrad._formats import channels_last, contiguous_format, memory_format, preserve_format
from minigrad._ops.definition import attribute, method, operation
from minigrad._tensor import overrides as overrides
from minigrad._tensor import sharing as sharing
from minigrad._tensor.interop import Array, as_array, on_host
from minigrad._tensor.typed import constructed

__all__ = ["is_complex", "is_floating_point", "is_tensor", "result_type"]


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
    return _C._contiguous(self, memory_format._name)


@method
def storage_offset(self: Tensor) -> int:
    """The position of the first element in the memory that the tensor shares with its views."""
    return _C._storage_offset(self)


@method
def data_ptr(self: Tensor) -> int:
    """The address of the first element."""
    return _C._describe_memory(self, "data_ptr()", True)[0]


@method
def nelement(self: Tensor) -> int:
    """The number of elements."""
    return self.numel()


@method
def element_size(self: Tensor) -> int:
    """The bytes in one element."""
    return self.dtype.itemsize


@attribute
def nbytes(self: Tensor) -> int:
    """The bytes in all elements."""
    return self.numel() * self.dtype.itemsize


@attribute
def layout(self: Tensor) -> _formats.layout:
    """`strided`, since every tensor is dense."""
    return _formats.strided


def _never(self: Tensor) -> bool:
    """False, since every tensor is dense, holds its numbers, and is on the CPU or a CUDA GPU."""
    return False


_KINDS = "ipu maia meta mkldnn mps mtia nested quantized sparse sparse_csr vulkan xla xpu"
for _name in _KINDS.split():
    setattr(Tensor, f"is_{_name}", property(_never))


@attribute
def is_cpu(self: Tensor) -> bool:
    """Whether it is on the host."""
    return self.device.type == "cpu"


@attribute
def is_cuda(self: Tensor) -> bool:
    """Whether it is on a GPU."""
    return self.device.type == "cuda"


# Scripts that train a shared model assign to `_grad`, which would otherwise do nothing.
for _name, _member in dict(
    ndimension=dim, itemsize=property(element_size), _grad=vars(Tensor)["grad"]
).items():
    setattr(Tensor, _name, _member)


@method
def __reversed__(self: Tensor) -> Tensor:
    return self.flip(0) if self.ndim else self


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    return (self[i] for i in range(len(self)))


@method
def __contains__(self: Tensor, value: Tensor | float) -> bool:
    return bool(_C.eq(self, value).any())


@method
def __pos__(self: Tensor) -> Tensor:
    return self


# ---- Kinds and conversions ----


def is_tensor(obj: object, /) -> bool:
    """Whether the object is a tensor."""
    return isinstance(obj, Tensor)


@operation()
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a floating-point one."""
    return input.dtype.is_floating_point


@operation()
def is_complex(input: Tensor) -> bool:
    """False, since no dtype is complex."""
    return False


def parse_to(
    args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[_C.dtype | None, _C.device | None, memory_format]:
    """The dtype, device and format that the arguments of `to` ask for."""
    if unknown := options.keys() - {"dtype", "device", "non_blocking", "memory_format"}:
        raise TypeError(f"to: unexpected arguments {sorted(unknown)}")
    dtype, device = options.get("dtype"), options.get("device")
    for arg in args:
        if isinstance(arg, Tensor):
            dtype, device = arg.dtype, arg.device
        elif isinstance(arg, _C.dtype | type):
            dtype = arg
        elif arg is not None and not isinstance(arg, bool):
            device = arg
    device = None if device is None else _data.checked_device(device)
    return _data.checked_dtype(dtype), device, options.get("memory_format") or preserve_format


@method
def to(self: Tensor, *args: Any, copy: bool = False, **options: Any) -> Tensor:
    """The tensor with another dtype, device or memory format; itself if nothing changes."""
    dtype, device, layout = parse_to(args, options)
    copy |= [arg for arg in args if isinstance(arg, bool)][1:] == [True]  # after non_blocking
    result = self if device is None else _C._transfer(self, device)
    result = result if dtype is None else _C._cast(result, dtype)
    if copy and result is self:
        return self.clone(memory_format=layout)
    return result if layout is preserve_format else result.contiguous(layout)


@method
def cpu(self: Tensor, memory_format: memory_format = preserve_format) -> Tensor:
    """The tensor on the host."""
    return self.to(_data.CPU, memory_format=memory_format)


@method
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    """The tensor on that GPU, or on the current one."""
    return self.to(_data.named_gpu(device), **options)


@method
def get_device(self: Tensor) -> int:
    """The index of the tensor's GPU, or -1 on the host."""
    return (self.device.index or 0) if self.is_cuda else -1


@method
def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself. Copies to a GPU take any memory of the host."""
    return self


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


@method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """The tensor with the dtype and device of `other`; itself if it has them already."""
    return self.to(other)


# ---- Construction and copies ----


def construct(cls: type[Tensor], *args: Any, **options: Any) -> Tensor:
    """What `Tensor(...)` calls. A tensor keeps its dtype, and all else gets the default one."""
    given = args and isinstance(args[0], Tensor)
    data = constructed(args[0].dtype if given else _C.get_default_dtype(), *args, **options)
    return data if cls is Tensor else _C._subclass(cls, data)


_C._callbacks["construct"] = construct


# Pickles name this function, so it keeps its place and its arguments.
def _restore(
    cls: type[Tensor],
    array: Array,
    requires_grad: bool,
    dtype: _C.dtype,
    order: list[int],
    device: _data.DeviceLike = None,
) -> Tensor:
    array = np.require(array, array.dtype.newbyteorder("="), "A").transpose(order)
    data = _C._share_array(array, dtype)
    return _data.finished(_C._subclass(cls, data.to(device, copy=True)), requires_grad)


@method
def __reduce_ex__(self: Tensor, protocol: int) -> tuple[Any, ...]:
    # NumPy keeps only row-major and column-major order, so it gets the dimensions as they lie.
    with _recording.using(None) if _recording.is_building() else contextlib.nullcontext():
        array = as_array(on_host(self, "pickling"), "pickling")
    order = sorted(range(array.ndim), key=lambda d: -array.strides[d] if all(array.strides) else d)
    lying, inverse = np.asarray(array.transpose(order), order="C"), np.argsort(order).tolist()
    place = [str(self.device)] if self.is_cuda else []
    return (
        _restore,
        (type(self), lying, self.requires_grad, self.dtype, inverse, *place),
        vars(self) or None,
    )


def _twin(self: Tensor, data: Tensor) -> Tensor:
    twin = _data.finished(_C._subclass(type(self), data), self.requires_grad)
    _recording.note_created(twin)
    return twin


@method
@_recording.acts_at_once
def __copy__(self: Tensor) -> Tensor:
    twin = _twin(self, self.detach())
    vars(twin).update({k: v for k, v in vars(self).items() if k != "_name"})
    return twin


@method
def _copy_elements(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """The elements for a deep copy, in which tensors that share memory go on sharing it."""
    if _recording.state.recording is None:
        return _C._copy_with_storage(self, memo)
    first: Tensor = memo.setdefault(("recorded storage", _C._storage_id(self)), self)
    if first is not self:
        _recording.refuse("deepcopy: a program cannot keep the copies sharing memory; use clone()")
    return self.detach().clone()


@method
@_recording.acts_at_once
def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy: only a tensor without a history can be copied; use clone()")
    twin = memo[id(self)] = _twin(self, self._copy_elements(memo))
    if type(self) is Tensor and self.grad is not None:
        twin.grad = copy.deepcopy(self.grad, memo)
    vars(twin).update({k: copy.deepcopy(v, memo) for k, v in vars(self).items() if k != "_name"})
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


def _stops_gradient(self: Tensor) -> bool:
    """PaddlePaddle's name for `not requires_grad`."""
    return not self.requires_grad


Tensor.name = property(_get_name, _set_name)  # type: ignore[assignment]
Tensor.stop_gradient = property(  # type: ignore[assignment]
    _stops_gradient, lambda self, stop: self.requires_grad_(not stop)
)

# ---- Size ----


def _new_size(cls: type[Size], sizes: Iterable[Any] = ()) -> Size:
    return tuple.__new__(
        cls, [n if isinstance(n, _C._FreeDim) else operator.index(n) for n in sizes]
    )


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple.__new__(Size, (*first, *second))
    return NotImplemented


_size: Any = Size
_size.__new__ = staticmethod(_new_size)
_size.__add__, _size.__radd__ = _joined, lambda self, other: _joined(other, self)
_size.__mul__ = _size.__rmul__ = lambda self, count: Size(tuple(self) * count)
# From Python 3.14 on a tuple caches its hash, in a field that native code leaves as zero.
_size.__hash__ = lambda self: hash(tuple(self))
_size.__repr__ = lambda self: f"minigrad.Size({list(self)})"
_size.numel = lambda self: math.prod(self)
_size.numel.__doc__ = "The product of the sizes."
