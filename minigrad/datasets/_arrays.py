"""IDX, MNIST's format, and NumPy's .npy: a header with a type and a shape, then the elements."""

from __future__ import annotations

import io
import math
import struct
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from minigrad.datasets._archives import File, read

MAGICS = {"IDX": b"\0\0\x08", "NumPy": b"\x93NUMPY"}
# What may follow the first size, the usual shape first.
SHAPES = {"images": [(28, 28), (784,), (28, 28, 1), (1, 28, 28)], "labels": [(), (1,)]}
_MAX_HEADER = 4096


class Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool = False


def read_header(head: bytes) -> Header:
    """The header of a file that starts so. `np.load` would allocate all that it claims."""
    if head.startswith(MAGICS["IDX"]):
        if len(head) < 4 or len(head) < (size := 4 + 4 * head[3]):
            raise ValueError("it is cut short")
        return Header(size, np.dtype("u1"), struct.unpack_from(f">{head[3]}I", head, 4))
    stream = io.BytesIO(head[:_MAX_HEADER])
    # NumPy reads the header as a Python literal, so damage can raise anything. It warns of one
    # from Python 2, which it reads all the same.
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        is_short = npy.read_magic(stream) == (1, 0)
        reader = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, is_fortran, dtype = reader(stream)
        if dtype.kind in "uif" and all(type(n) is int and n >= 0 for n in shape):
            return Header(stream.tell(), dtype, shape, is_fortran)
    raise ValueError(
        "it is cut short, or not an array of numbers (pickled objects are never loaded)"
    )


def role_of(shape: tuple[int, ...], named: str | None) -> str:
    """Which of "images" and "labels" has this shape. That must be the `named` one, if any."""
    for role in [named] if named else SHAPES:
        if shape and shape[1:] in SHAPES[role]:
            return role
    raise ValueError(f"its shape is {list(shape)}, not [N{', 28, 28' * (named != 'labels')}]")


def parse(file: File) -> NDArray[np.uint8]:
    """The file's images or labels, or a ValueError that says what is wrong."""
    with file.open() as stream:
        start, dtype, shape, is_fortran = read_header(stream.read(_MAX_HEADER))
        role, promised = role_of(shape, None), math.prod(shape) * dtype.itemsize
        file.check_size(promised)
        stream.seek(start)
        content = read(stream, promised + 1)  # reaching the end verifies the checksum
    if len(content) != promised:
        problem = "cut short" if len(content) < promised else "too long"
        raise ValueError(f"it is {problem}: its header says {promised} bytes of data")
    array = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
    return as_bytes(array.reshape(len(array), *SHAPES[role][0]), role)


def as_bytes(values: NDArray[Any], role: str) -> NDArray[np.uint8]:
    """These "images" or "labels" as bytes, if that changes no value."""
    with np.errstate(invalid="ignore"):
        result = np.ascontiguousarray(values, np.uint8)
        if role == "labels" and (wrong := (result != values) | (result > 9)).any():
            raise ValueError(f"it has the label {values[wrong].max():g}, not one of 0..9")
        if values.dtype != np.uint8 and (wrong := result != values).any():
            raise ValueError(
                f"it has the pixel {values.flat[wrong.argmax()]:g}, not a whole number in 0..255 "
                "(if the pixels were scaled, undo that)"
            )
    return result
