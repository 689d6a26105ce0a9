"""Writing the pickle that `torch.save` would, as far as can be in what its safe loader takes.

`pickle.Pickler` cannot name PyTorch's functions without importing them, and would copy each array.
"""

import enum
import functools
import pickle as op
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from minigrad import _C, _recording, nn
from minigrad._serialization import objects
from minigrad._serialization.storages import PIECE_BYTES, Storages
from minigrad._serialization.structure import MAX_DEPTH, PATHS, Steps, shown
from minigrad._serialization.unpickling import FACTORIES, GENERATOR, NUMPY_CODES

_CONSTANTS = {None: op.NONE, True: op.NEWTRUE, False: op.NEWFALSE}
_Later = Callable[[], Iterable[bytes | memoryview]]


def _text(value: str) -> bytes:
    data = str.encode(value, "utf-8", "surrogatepass")
    return op.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    if -(2**31) <= value < 2**31:
        return op.BININT + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    is_short = len(data) < 256
    return (
        (op.LONG1 if is_short else op.LONG4) + len(data).to_bytes(4 - 3 * is_short, "little") + data
    )


def _tuple(*items: bytes) -> bytes:
    return op.MARK + b"".join(items) + op.TUPLE


def _global(module: str, name: str) -> bytes:
    outer, _, last = name.rpartition(".")
    if outer:
        return _call("builtins.getattr", _global(module, outer), _text(last))
    return op.GLOBAL + f"{module}\n{name}\n".encode()


def _call(name: str, *args: bytes) -> bytes:
    return _global(*name.rsplit(".", 1)) + _tuple(*args) + op.REDUCE


def _bytes(data: memoryview, is_raw: bool = False) -> Iterator[bytes | memoryview]:
    """Protocol 2 has only text for them, which is slow and may be twice as long."""
    pieces = [data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES)]
    if is_raw or len(data) >= 2**31:
        yield op.BINBYTES8 + struct.pack("<Q", len(data))
        yield from pieces
        return
    size = len(data) + sum(int(np.count_nonzero(np.asarray(x) > 127)) for x in pieces)
    yield _global("_codecs", "encode") + op.BINUNICODE + struct.pack("<I", size)
    yield from (str(piece, "latin-1").encode() for piece in pieces)
    yield _text("latin1") + op.TUPLE2 + op.REDUCE


def _numpy_dtype(dtype: np.dtype[Any]) -> bytes:
    order, code = dtype.str[0], dtype.str[1:]
    state = _tuple(_integer(3), _text(order), op.NONE * 3, *map(_integer, (-1, -1, 0)))
    return _call("numpy.dtype", _text(code), op.NEWFALSE, op.NEWTRUE) + state + op.BUILD


def _array(value: Any) -> Iterator[bytes | memoryview]:
    array = np.asarray(value, value.dtype.newbyteorder("="), "C")
    dtype = _numpy_dtype(array.dtype)
    # PyTorch's safe loader takes arrays only if it is told to, so large ones may as well be fast.
    data = _bytes(array.reshape(-1).view("u1").data, is_raw=array.nbytes > PIECE_BYTES)
    home = np.uint8(0).__reduce__()[0].__module__
    if isinstance(value, np.ndarray):
        empty = _global("numpy", "ndarray"), _tuple(_integer(0)), _text("b")
        yield _call(f"{home}._reconstruct", *empty) + op.MARK + _integer(1)
        yield _tuple(*map(_integer, array.shape)) + dtype + op.NEWFALSE
        yield from data
        yield op.TUPLE + op.BUILD
    else:
        yield _global(home, "scalar") + dtype
        yield from data
        yield op.TUPLE2 + op.REDUCE


class Pickler:
    """Describes one object, and raises if it cannot. Elements are read only by `pieces`.

    Inside a module, where code depends on them, types are kept exactly or else refused.
    """

    def __init__(self, root: object) -> None:
        self.storages = Storages()
        self._parts: list[bytes | _Later] = [op.PROTO + b"\2"]
        self._numbers: dict[int, tuple[bytes, object]] = {}  # with the object, so its id stays
        self._is_exact = False
        self._add(root, (), ())
        self._parts.append(op.STOP)

    def pieces(self) -> Iterator[bytes | memoryview]:
        small = bytearray()
        for part in self._parts:
            for piece in [part] if isinstance(part, bytes) else part():
                if len(small) + len(piece) < PIECE_BYTES:
                    small += piece
                else:
                    yield from (bytes(small), piece)
                    small.clear()
        yield bytes(small)

    def _remember(self, value: object) -> None:
        number = struct.pack("<I", len(self._numbers))
        self._numbers[_identity(value)] = number, value
        self._parts.append(op.LONG_BINPUT + number)

    def _add(self, value: Any, path: Steps, outer: tuple[int, ...], is_key: bool = False) -> None:
        kind, put = type(value), self._parts.append
        if is_key and kind not in (str, int) and objects.has_own_hash(value):
            raise TypeError(f"save: a file cannot hold {shown(path)}, which has its own __hash__")
        if value is None or kind is bool:
            put(_CONSTANTS[value])
        elif kind is int:
            put(_integer(value))
        elif kind is float:
            put(op.BINFLOAT + struct.pack(">d", value))
        elif isinstance(value, str) and not isinstance(value, enum.Enum):
            put(_text(value))
        elif known := self._numbers.get(_identity(value)):
            put(op.LONG_BINGET + known[0])
        elif kind in (_C.Tensor, nn.Parameter, nn.Buffer):
            self._add_tensor(value, path, outer)
        elif kind in (np.ndarray, np.memmap) or isinstance(value, np.number | np.bool_):
            if value.dtype.str[1:] not in NUMPY_CODES:
                raise _refusal(f"{value.dtype} array", path)
            put(functools.partial(_array, value))
            if isinstance(value, np.ndarray):
                self._remember(value)
        elif kind is bytes:
            put(lambda: _bytes(memoryview(value)))
        elif kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            put(_call(GENERATOR, _text("PCG64")))
            self._add(value.bit_generator.state, path, outer)
            put(op.BUILD)
            self._remember(value)
        elif simple := _simple(value):
            put(simple)
        elif id(value) in outer or len(outer) == MAX_DEPTH:
            fault = "contains itself" if id(value) in outer else f"nests over {MAX_DEPTH} deep"
            raise ValueError(f"save: {shown(path)} {fault}")
        elif not self._add_container(value, path, (*outer, id(value)), is_key):
            self._add_object(value, path, outer)

    def _add_tensor(self, value: _C.Tensor, path: Steps, outer: tuple[int, ...]) -> None:
        """A parameter keeps its attributes, such as `need_clip`. Outside a module, plain ones."""
        put, is_parameter = self._parts.append, type(value) is nn.Parameter
        state = {
            name: x
            for name, x in (vars(value).items() if is_parameter else ())
            if self._is_exact or isinstance(x, bool | int | float | str | None)
        }
        if is_parameter:
            put(
                _global("torch._utils", "_rebuild_parameter" + "_with_state" * bool(state))
                + op.MARK
            )
        put(functools.partial(self._tensor, self.storages.add(_recording.settled(value)), value))
        if is_parameter:
            put(_CONSTANTS[value.requires_grad] + _call("collections.OrderedDict"))
            if state:
                self._add(state, path, (*outer, id(value)))
            put(op.TUPLE + op.REDUCE)
        self._remember(value)

    def _tensor(self, number: int, value: _C.Tensor) -> list[bytes]:
        x, (kind, key, count, offset, strides) = self.storages.view(number)
        device, hooks = _text(str(x.device)), _call("collections.OrderedDict")
        storage = _text("storage"), _global("torch", kind), _text(key), device, _integer(count)
        layout = [_integer(offset), *(_tuple(*map(_integer, n)) for n in (x.shape, strides))]
        learns, is_parameter = _CONSTANTS[value.requires_grad], type(value) is nn.Parameter
        rest = *layout, op.NEWFALSE if is_parameter else learns, hooks
        return [_call("torch._utils._rebuild_tensor_v2", _tuple(*storage) + op.BINPERSID, *rest)]

    def _add_container(self, value: Any, path: Steps, outer: tuple[int, ...], is_key: bool) -> bool:
        kind, put = type(value), self._parts.append
        if not self._is_exact and isinstance(value, tuple) and hasattr(value, "_fields"):
            kind = tuple
        elif not self._is_exact and isinstance(value, dict) and kind is not Counter and not is_key:
            kind = OrderedDict if isinstance(value, OrderedDict) else dict
            if lost := [
                x for x in getattr(value, "__dict__", ()) if x[0] != "_" and x not in value
            ]:
                raise _refusal(f"attribute {lost[0]!r} of the {type(value).__name__}", path)
        if kind in (tuple, list, set, frozenset):
            is_set = kind in (set, frozenset)
            put(_global("builtins", kind.__name__) if is_set else b"")
            put(op.MARK if kind is tuple else op.EMPTY_LIST + op.MARK)
            for i, item in enumerate(value):
                self._add(item, (*path, i), outer, is_key or is_set)
            put(op.TUPLE if kind is tuple else op.APPENDS + (op.TUPLE1 + op.REDUCE) * is_set)
        elif kind is Counter:  # the safe loader fills only dicts and ordered ones
            put(_global("collections", "Counter") + op.EMPTY_DICT)
            self._add_items(value, path, outer)
            put(op.TUPLE1 + op.REDUCE)
        elif kind is Namespace:
            put(_global("argparse", "Namespace") + op.EMPTY_TUPLE + op.NEWOBJ + op.EMPTY_DICT)
            self._add_items(vars(value), path, outer)
            put(op.BUILD)
        elif kind is defaultdict and value.default_factory in FACTORIES:
            put(
                _call(
                    "collections.defaultdict", _global("builtins", value.default_factory.__name__)
                )
            )
            self._add_items(value, path, outer)
        elif kind in (dict, OrderedDict):
            put(op.EMPTY_DICT if kind is dict else _call("collections.OrderedDict"))
            self._add_items(value, path, outer)
            if kind is OrderedDict and (metadata := getattr(value, "_metadata", None)) is not None:
                self._add({"_metadata": metadata}, path, outer)
                put(op.BUILD)
        else:
            return False
        if (
            kind is type(value)
            and kind not in (tuple, frozenset)
            and id(value) not in self._numbers
        ):
            self._remember(value)
        return True

    def _add_items(self, value: Any, path: Steps, outer: tuple[int, ...]) -> None:
        self._parts.append(op.MARK)
        for i, (key, item) in enumerate(value.items()):
            self._add(key, (*path, f"<key {i}>"), outer, is_key=True)
            is_short = type(key) is str or (type(key) is int and abs(key) < 2**53)
            self._add(item, (*path, key if is_short else f"<item {i}>"), outer)
        self._parts.append(op.SETITEMS)

    def _add_object(self, value: Any, path: Steps, outer: tuple[int, ...]) -> None:
        """A module, a function, a class, or an object that is no more than its attributes."""
        put, kind = self._parts.append, type(value)
        is_module = isinstance(value, nn.Module)
        is_wanted = is_module or self._is_exact or objects.is_allowed(kind)
        if hasattr(kind, "state_dict") and not is_wanted:
            raise _refusal(kind.__name__, path, "; save its state_dict()")
        outer = (*outer, id(value))
        if kind is functools.partial:
            put(_global("functools", "partial"))
            self._add((value.func,), path, outer)
            put(op.REDUCE)
            self._add((value.func, value.args, value.keywords, None), path, outer)
            put(op.BUILD)
        elif (
            isinstance(value, enum.Enum)
            and value in list(type(value))
            and (name := objects.name_of(kind))
        ):
            put(_global(*name))
            self._add((value.value,), path, outer)
            put(op.REDUCE)
        elif not is_module and callable(value) and (name := objects.name_of(value)):
            put(_global(*name))
        elif (known := objects.class_of(value)) and (name := objects.name_of(known)):
            try:
                state = objects.state_of(value)
            except TypeError as error:
                raise _refusal(kind.__name__, path, f": {error}. {_REMEDY}") from None
            put(_global(*name) + op.EMPTY_TUPLE + op.NEWOBJ)
            self._remember(value)
            was_exact, self._is_exact = self._is_exact, True
            put(op.EMPTY_DICT)
            self._add_items(state, path, outer)
            put(op.BUILD)
            self._is_exact = was_exact
        else:
            remedy = f". {_REMEDY}" if is_module or self._is_exact else ""
            raise _refusal(kind.__name__, path, f": it is local, or not plain data{remedy}")


_REMEDY = "Save the module's state_dict()"


def _identity(value: object) -> int:
    """A compiled module is the module whose attributes it shares."""
    return -id(vars(value)) if isinstance(value, nn.Module) else id(value)


def _simple(value: Any) -> bytes | None:
    """The code for a value that holds no others."""
    kind = type(value)
    if kind is _C.dtype:
        return _global("torch", str(value).rpartition(".")[2])
    if kind is _C.device:
        index = [] if value.index is None else [_integer(value.index)]
        return _call("torch.device", _text(value.type), *index)
    if isinstance(value, np.dtype) and value.str[1:] in NUMPY_CODES:
        return _numpy_dtype(value)
    if kind is _C.Size:
        return _call("torch.Size", _tuple(*map(_integer, value)))
    if isinstance(value, PurePath) and kind in PATHS.values():
        return _call(f"pathlib.{kind.__name__}", _text(str(value)))
    if kind is complex:
        parts = (op.BINFLOAT + struct.pack(">d", x) for x in (value.real, value.imag))
        return _call("builtins.complex", *parts)
    if kind is bytearray:
        return _call("builtins.bytearray", b"".join(_bytes(memoryview(value))))
    return None


def _refusal(what: str, path: Steps, more: str = "") -> TypeError:
    return TypeError(f"save: a file cannot hold the {what} at {shown(path)}{more}")
