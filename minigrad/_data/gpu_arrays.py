"""Tensors over the GPU memory of other libraries, such as CuPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor

_INTERFACE = "__cuda_array_interface__"


def refuse_in_program() -> None:
    if _recording.state.recording is not None:
        _recording.refuse(
            "a program cannot share a GPU array, since a replay would not wait for its stream. "
            "Make it a tensor first"
        )


def is_regular(shape: Sequence[int], strides: Sequence[int] | None) -> bool:
    """Whether `tensor_over` can do without a copy."""
    return not strides or all(step >= 0 or n <= 1 for step, n in zip(strides, shape, strict=True))


def tensor_over(
    device: _C.device,
    dtype: _C.dtype,
    shape: Sequence[int],
    address: int,
    read_only: bool,
    strides: Sequence[int] | None,
    owner: object,
    stream: int = 0,
) -> Tensor:
    """Share memory, after the work that `stream` holds. Strides are in bytes.

    An array with a negative stride is copied.
    """
    size = dtype.itemsize
    if min(shape, default=0) < 0 or (not address and all(shape)):
        raise BufferError(f"expected memory for the elements of shape {shape}, got none")
    if not all(shape):
        return _C._full(shape, 0, dtype, device)
    strides = strides or [size * math.prod(shape[d + 1 :]) for d in range(len(shape))]
    steps = [step if n > 1 else size for step, n in zip(strides, shape, strict=True)]
    if any(number % size for number in (address, *steps)):
        raise BufferError(f"a tensor cannot share {dtype} elements that are not aligned; copy them")
    backward = [d for d, step in enumerate(steps) if step < 0]
    lowest = address + sum(steps[d] * (shape[d] - 1) for d in backward)
    steps = [abs(step) // size for step in steps]
    shared = _C._share_gpu_memory(lowest, dtype, shape, steps, device, read_only, stream, owner)
    return shared.flip(backward) if backward else shared


def adopted(data: Any) -> Any:
    """A tensor for an object with `__cuda_array_interface__`; any other as it is."""
    interface = None if isinstance(data, Tensor) else getattr(data, _INTERFACE, None)
    if interface is None:
        return data
    refuse_in_program()
    element = np.dtype(interface["typestr"])
    dtype = getattr(_C, element.name, None)
    if not isinstance(dtype, _C.dtype) or not element.isnative:
        raise TypeError(f"no dtype matches a GPU array of {element}; use astype()")
    if interface.get("mask") is not None:
        raise ValueError("a tensor cannot share a GPU array that has a mask")
    if (stream := interface.get("stream")) is not None and stream <= 0:
        raise ValueError(f"{_INTERFACE}: expected None or a positive stream, got {stream}")
    address, read_only = interface["data"]
    index = _C._gpu_holding(address) if address else None
    if index == -1:
        raise BufferError(f"{_INTERFACE}: the address {address:#x} is not in a GPU's memory")
    device = _C._resolved(_C.device("cuda" if index is None else f"cuda:{index}"))
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return tensor_over(device, dtype, shape, address, read_only, strides, data, stream or 0)
