"""The safetensors container: a length, a JSON header, and the bytes of named arrays.

The `safetensors` package (0.8) does not serve. It takes only paths and `bytes`, so with a file
object, 400 MB of tensors cost 800 MB more to save, and twice their size to load. It needs every
array on the host and contiguous before it writes one, and its NumPy reader has no bfloat16.
"""

import json
import math
import zlib
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import IO, Any

import numpy as np

from minigrad._tensor.interop import Array

# A dtype's code, a shape, and a function for the elements, so that one array is copied at a time.
Entries = dict[str, tuple[str, list[int], Callable[[], Array]]]
_NUMBERS = ("U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "F32", "F64", "C64")
DTYPES = {code: np.dtype(f"<{code[0].lower()}{int(code[1:]) // 8}") for code in _NUMBERS}
DTYPES |= {"BOOL": np.dtype(bool), "BF16": np.dtype("<u2")}  # NumPy has only bfloat16's bits
_MAX_HEADER, _MAX_NESTING, MAX_RANK = 100_000_000, 128, 64


def _ordered(entries: Entries) -> Entries:
    """Wide elements come first, which aligns every array without gaps."""
    return dict(sorted(entries.items(), key=lambda item: (-DTYPES[item[1][0]].itemsize, item[0])))


def header(entries: Entries, metadata: dict[str, str]) -> bytes:
    table, end = dict[str, Any](__metadata__=metadata), 0
    for name, (code, shape, _) in _ordered(entries).items():
        offsets = [end, end := end + math.prod(shape) * DTYPES[code].itemsize]
        table[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(table, separators=(",", ":")).encode()
    if (length := len(text) + -len(text) % 8) > _MAX_HEADER:
        raise ValueError("save: the plain values take over 100 MB; put long lists in tensors")
    return length.to_bytes(8, "little") + text.ljust(length)


def stream(entries: Entries, structure: str, take: Callable[[str, Array], object]) -> str:
    """Hand each array to `take`, in the order of the file, and return the checksum."""
    crc = zlib.crc32(structure.encode())
    for name, (code, shape, fetch) in _ordered(entries).items():
        crc = zlib.crc32(",".join([name, code, *map(str, shape)]).encode(), crc)
        take(name, array := fetch())
        crc = zlib.crc32(array.ravel().data, crc)
    return f"{crc:08x}"


def parse_json(text: str) -> Any:
    """Parse it, unless it is deep enough to endanger the parser's stack."""
    unquoted = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    brackets = unquoted.encode().translate(None, bytes({*range(256)} - {*b"[]{}"}))
    if any(depth > _MAX_NESTING for depth in accumulate(1 if b in b"[{" else -1 for b in brackets)):
        raise ValueError(f"its header nests more than {_MAX_NESTING} deep")
    return json.loads(text)


def read(file: IO[bytes]) -> tuple[Entries, dict[str, str]]:
    """The entries and the metadata, once the header is known to cover the file exactly."""
    origin, start, size = file.tell(), file.read(9), file.seek(0, 2)
    if start == b"version h":
        raise ValueError("it is only a pointer of Git LFS; fetch the file with `git lfs pull`")
    if start[8:] != b"{" and not (start[8:].isspace() and start[4:8] == bytes(4)):  # or padding
        raise ValueError(f"it is not a safetensors file or torch.save's: it starts with {start!r}")
    length, end, entries = int.from_bytes(start[:8], "little"), 0, Entries()
    if length > min(size - origin - 8, _MAX_HEADER):
        raise ValueError(f"it is truncated or corrupt: its header claims {length} bytes")
    table = parse_json(read_array(file, origin + 8, "U8", [length]).tobytes().decode())
    metadata, origin = table.pop("__metadata__", None) or {}, origin + 8 + length
    if (version := metadata.get("minigrad.version", "1")) != "1":
        raise ValueError(f"it has format version {version!r:.20}, which needs a newer minigrad")
    for name, item in sorted(table.items(), key=lambda pair: pair[1]["data_offsets"]):
        code, shape = item["dtype"], item["shape"]
        if code not in DTYPES:
            raise ValueError(f"{name!r:.80} has the dtype {code!r:.20}, which is not supported")
        if len(shape) > MAX_RANK or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
            raise ValueError(f"{name!r:.80} has a corrupt shape")
        entries[name] = code, shape, partial(read_array, file, origin + end, code, shape)
        if item["data_offsets"] != [end, end := end + math.prod(shape) * DTYPES[code].itemsize]:
            raise ValueError(f"it is corrupt: the offsets of {name!r:.80} do not fit the shapes")
    if origin + end != size:
        raise ValueError(f"it is truncated or corrupt: it has {size} bytes, not {origin + end}")
    return entries, metadata


def read_array(file: Any, position: int, code: str, shape: list[int]) -> Array:
    file.seek(position)
    fill(file, (array := np.empty(shape, DTYPES[code])).ravel().view(np.uint8).data)
    if code == "BOOL" and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("its data is truncated or corrupt")
    return array


def fill(file: Any, rest: memoryview) -> None:
    while rest and (count := file.readinto(rest)):
        rest = rest[count:]
    if rest:
        raise ValueError("its data is truncated or corrupt")
