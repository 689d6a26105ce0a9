"""Python's values as JSON that names arrays, and back. docs/files.md is the specification."""

import re
import struct
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from minigrad import _C, _data, _recording
from minigrad._serialization.container import DTYPES, Entries
from minigrad._tensor.interop import Array, address_of, as_array
from minigrad.nn import Parameter

MAX_DEPTH, _MAX_COLLISIONS = 100, 1000
_SURROGATE = re.compile("[\ud800-\udfff]")
_CODES: dict[Any, str] = {dtype: code for code, dtype in DTYPES.items() if code != "BF16"}
TENSOR_DTYPES = {_CODES[v]: k for k, v in _data.NUMPY_DTYPES.items()} | {"BF16": _C.bfloat16}
_TENSOR_CODES = {dtype: code for code, dtype in TENSOR_DTYPES.items()}
_CODES |= {np.dtype("<c8"): "F32", np.dtype("<c16"): "F64"}  # as pairs: there is no C128
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": _C.Size}
PATHS: dict[str, Any] = {"path": type(Path()), "posix_path": PurePosixPath}
PATHS["windows_path"] = PureWindowsPath
_TENSORS = {"tensor": _C.Tensor, "parameter": Parameter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | PATHS | _TENSORS).items()}
Steps = tuple[object, ...]
# What a file holds: tensors, their saved devices, and what builds the value once they are in place.
Contents = tuple[dict[Any, Any], dict[Any, str], Callable[[], Any]]


class Encoder:
    """Describes one object. It reads no elements: `entries` says how to get them."""

    def __init__(self, root: object) -> None:
        self.entries, self._devices = Entries(), dict[str, str]()
        self._ties: dict[object, tuple[str, list[int]]] = {}
        self._nodes: dict[int, tuple[Any, object]] = {}  # with the object, so its id stays its own
        self.structure = {"devices": self._devices, "value": self._node(root, (), ())}

    def _node(self, value: Any, path: Steps, outer: tuple[int, ...], hashed: bool = False) -> Any:
        kind: Any = tuple if isinstance(value, tuple) and hasattr(value, "_fields") else type(value)
        if kind is int and abs(value) >= 2**53:
            return ["int", f"{value:x}"]
        if kind is float and value - value != 0:
            return ["float", struct.pack(">d", value).hex()]
        if kind is str and _SURROGATE.search(value):
            return ["str", value.encode("utf-8", "surrogatepass").hex()]
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (_C.dtype, _C.device):
            return ["dtype", _TENSOR_CODES[value]] if kind is _C.dtype else ["device", str(value)]
        if kind in PATHS.values():
            return [_TAGS[kind], self._node(value.as_posix(), path, outer)]
        if kind in _TENSORS.values():
            return self._tensor(value, path)
        if kind in (bytes, np.ndarray, np.memmap) or isinstance(value, np.number | np.bool_):
            return (self._nodes.get(id(value)) or self._array(value, path))[0]
        if id(value) in outer or len(outer) == MAX_DEPTH:
            fault = "contains itself" if id(value) in outer else f"nests over {MAX_DEPTH} deep"
            raise ValueError(f"save: {shown(path)} {fault}")
        outer, hashed = (*outer, id(value)), hashed or kind is set
        if kind in _SEQUENCES.values():
            if {*map(type, value)} == {int} and max(map(abs, value)) < 2**53:  # as a random state
                return [_TAGS[kind], *value]
            items = (self._node(x, (*path, i), outer, hashed) for i, x in enumerate(value))
            return [_TAGS[kind], *items]
        if hashed or not (kind is Namespace or isinstance(value, dict)):
            hint = "; save its state_dict()" if hasattr(kind, "state_dict") else ""
            raise TypeError(f"save: a file cannot hold the {kind.__name__} at {shown(path)}{hint}")
        tag = "ordered_dict" if isinstance(value, OrderedDict) else "dict"
        node, value = (["namespace"], vars(value)) if kind is Namespace else ([tag], value)
        for i, (key, item) in enumerate(value.items()):
            node.append(code := self._node(key, (*path, f"<key {i}>"), outer, hashed=True))
            step = f"<item {i}>" if isinstance(code, list) else key
            node.append(self._node(item, (*path, step), outer))
        return node

    def _add(self, path: Steps, code: str, shape: list[int], fetch: Callable[[], Array]) -> str:
        name = ".".join(map(str, path or ["value"]))
        while name in self.entries or name == "__metadata__":
            name += f"~{len(self.entries)}"
        # In memory any byte but 0 is true, as the 255 of Pillow's masks is. A file holds only 1.
        stored = (lambda: fetch().view("u1").astype(bool)) if code == "BOOL" else fetch
        self.entries[name] = code, shape, stored
        return name

    def _array(self, value: Any, path: Steps) -> tuple[Any, object]:
        array = np.frombuffer(value, np.uint8) if type(value) is bytes else np.asarray(value)
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        if dtype not in _CODES:
            raise TypeError(f"save: a file cannot hold the {array.dtype} array at {shown(path)}")
        shape = [*array.shape, 2] if dtype.kind == "c" else [*array.shape]
        name = self._add(path, _CODES[dtype], shape, lambda: array.astype(dtype, order="C"))
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        node = ["bytes", name] if type(value) is bytes else [tag, name, dtype.kind == "c"]
        return self._nodes.setdefault(id(value), (node, value))

    def _tensor(self, value: _C.Tensor, path: Steps) -> Any:
        x = _recording.settled(value)
        steps = list(zip(x.stride(), x.shape, strict=True))
        order = sorted(range(x.ndim), key=steps.__getitem__)
        key = (x.device, x.dtype, address_of(x), *sorted(steps)) if x.numel() else id(x)
        if key not in self._ties or len(path) == 1:  # other tools expect each key of a flat dict
            name = self._add(path, _TENSOR_CODES[x.dtype], [*x.shape], lambda: elements(x))
            self._ties.setdefault(key, (name, order))
        name, first = self._ties[key]
        self._devices[name], dims = str(x.device), [first[order.index(d)] for d in range(x.ndim)]
        node = [_TAGS[type(value)], name, len(self._nodes), value.requires_grad, dims]
        return self._nodes.setdefault(id(value), (node, value))[0]


def shown(path: Steps) -> str:
    return "obj" + "".join(f"[{step!r}]" for step in path)


def elements(x: _C.Tensor) -> Array:
    return as_array(x.detach().to("cpu", copy=True).contiguous(), "save")


def decode(node: Any, arrays: dict[str, Array], made: dict[Any, Any]) -> Any:
    """`made` starts with each tensor entry. An array is taken once, so no file can multiply it."""
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["int", digits]:
            return int(digits, 16)
        case ["float", bits] if len(data := bytes.fromhex(bits)) == 8:
            return struct.unpack(">d", data)[0]
        case ["str", digits]:
            return bytes.fromhex(digits).decode("utf-8", "surrogatepass")
        case ["dtype" | "device" as tag, name]:
            return TENSOR_DTYPES[name] if tag == "dtype" else _C.device(name)
        case ["bytes" | "array" | "scalar" as tag, name, *paired]:
            if (tag, name) not in made:
                array = arrays.pop(name)
                array = array.view(f"c{2 * array.itemsize}").squeeze(-1) if any(paired) else array
                made[tag, name] = array.tobytes() if tag == "bytes" else array
            return made[tag, name].reshape(())[()] if tag == "scalar" else made[tag, name]
        case [tag, str(name), int(number), bool(requires_grad), list(dims)] if tag in _TENSORS:
            x = _C._subclass(_TENSORS[tag], made[name].permute(dims).detach())
            return made.setdefault(number, _data.finished(x, requires_grad))
        case [tag, text] if tag in PATHS:
            return PATHS[tag](decode(text, arrays, made))
        case [tag, *items] if tag in _SEQUENCES:
            items = [decode(item, arrays, made) for item in items]
            return _SEQUENCES[tag](checked_keys(items) if tag == "set" else items)
        case ["dict" | "ordered_dict" | "namespace" as tag, *items]:
            items = [decode(item, arrays, made) for item in items]
            result: Any = {"dict": {}, "ordered_dict": OrderedDict()}.get(tag, Namespace())
            pairs = zip(checked_keys(items[::2]), items[1::2], strict=True)
            (vars(result) if tag == "namespace" else result).update(pairs)
            return result
    raise ValueError(f"its structure has the unknown value {node!r:.60}")


def checked_keys(keys: list[Any]) -> list[Any]:
    """Keys that share one hash would take quadratic time to put in a dict or a set."""
    if len(keys) > _MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > _MAX_COLLISIONS:
        raise ValueError(f"it has over {_MAX_COLLISIONS} keys with the same hash")
    return keys
