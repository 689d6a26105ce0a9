"""Reading a pickle as data. It is parsed into inert nodes, and those become plain values.

`pickle.Unpickler` is not used, even with `find_class`: it allocates whatever a length or a memo
index claims, lets a file set the state of any object, and hashes keys of any depth.
"""

import pickletools
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from minigrad import nn
from minigrad._serialization import objects
from minigrad._serialization.structure import checked_keys

_MAX_DEPTH, _NEWEST_PROTOCOL = 128, 5
_TOO_DEEP = f"its pickle nests more than {_MAX_DEPTH} deep"
# A pickle may share values until they would fill this much, if each use were a copy.
_FREE_BYTES, _MAX_GROWTH = 2**26, 256

_ALIASES = {"__builtin__": "builtins", "pathlib._local": "pathlib"}
_ALIASES |= {f"numpy._core.{name}": f"numpy.core.{name}" for name in ("multiarray", "numeric")}
_TYPES = [list, tuple, dict, set, frozenset, int, float, complex, bytes, bytearray]
_TYPES += [OrderedDict, Counter, defaultdict, Namespace, np.ndarray, np.dtype, partial]
_PATHS = {"PosixPath": Path, "PurePosixPath": PurePosixPath}
_PATHS |= dict.fromkeys(["WindowsPath", "PureWindowsPath"], PureWindowsPath)
# What each allowed name stands for. `_plain` says which calls of them are made.
_ALLOWED: dict[str, Any] = {f"{kind.__module__}.{kind.__name__}": kind for kind in _TYPES}
_ALLOWED |= {f"pathlib.{name}": kind for name, kind in _PATHS.items()} | {"builtins.long": int}
_ALLOWED |= {"_codecs.encode": "encode", "numpy.core.numeric._frombuffer": "frombuffer"}
_ALLOWED |= {f"numpy.core.multiarray.{name}": name for name in ("scalar", "_reconstruct")}
_ALLOWED[GENERATOR := "numpy.random._pickle.__generator_ctor"] = "generator"
# Only these may be given an object, since they look at no more than its type.
_HOLDERS = {f"builtins.{name}" for name in ("list", "tuple", "dict", "set", "frozenset")}
_HOLDERS |= {"collections.OrderedDict", "collections.defaultdict", "functools.partial"}
FACTORIES = list, dict, set, int, float  # of a defaultdict
NUMPY_CODES = {np.dtype(letter).str[1:] for letter in "?bBhHiIqQefdFD"}

_OPCODES = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BYTEARRAY8"}
_LITERALS |= {f"{a}BIN{b}" for a in ("", "SHORT_") for b in ("UNICODE", "BYTES", "STRING")}
_LITERALS |= {"BINUNICODE8", "BINBYTES8"}
_CONTAINERS = {"EMPTY_LIST": "list", "EMPTY_DICT": "dict", "EMPTY_SET": "set"}
_CONTAINERS |= dict.fromkeys(["EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"], "tuple")
_CONTAINERS["FROZENSET"] = "frozenset"
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "BUILD": 1}
_OPERANDS |= {"REDUCE": 2, "NEWOBJ": 2, "STACK_GLOBAL": 2, "BINPERSID": 1, "NEWOBJ_EX": 3, "POP": 1}
_AFTER_A_MARK = {"TUPLE", "FROZENSET", "APPENDS", "SETITEMS", "ADDITEMS", "POP_MARK"}
REFERENCE = "reference to stored data"


class Node:
    """A global, if `args` is None. Otherwise a call of it, and what is then put into the result."""

    __slots__ = ("args", "is_mapping", "items", "name", "state")

    def __init__(self, name: str, args: Any = None, items: list[Any] | None = None) -> None:
        self.name, self.args, self.items = name, args, items or []
        self.state: Any = None
        self.is_mapping = False


class Pickle:
    """One pickle, from the file's position on.

    `names` are further globals with their values. `make` gets the calls of those, and the
    references, as a name and arguments. A lenient one looks no class up, and has stand-ins for
    whatever it cannot make.
    """

    def __init__(
        self,
        file: IO[bytes],
        end: int,
        names: Mapping[str, Any],
        make: Callable[[str, Any], Any],
        is_lenient: bool,
    ) -> None:
        self._allowed, self._make, self._is_lenient = _ALLOWED | dict(names), make, is_lenient
        self._found: dict[str, Any] = {}  # the other globals, with what `objects.find` gave
        # Objects get their contents last, since those may lead back to them.
        self._empty: list[tuple[Any, Node]] = []
        self._objects = set[int]()  # the ids of those whose classes may have code of their own
        # By node: the value, its depth, and its bytes as a tree; or None while it is being built.
        self._built: dict[Node, tuple[Any, int, int] | None] = {}
        self.references = list[Node]()

        def read(count: int) -> bytes:  # a file allocates what it is asked for before it reads
            return b"" if count > 4096 and count > end - file.tell() else file.read(count)

        start = file.tell()
        try:
            self.root = self._parse(SimpleNamespace(read=read, readline=lambda: file.readline(256)))
        except NotImplementedError as error:
            raise ValueError(f"it has protocol {error}, which needs a newer minigrad") from None
        except (ValueError, LookupError, AttributeError, TypeError):
            if not self.unknown:  # a class may use opcodes that data does not, and says more
                place = f"at byte {file.tell() - start}"
                raise ValueError(f"its pickle is truncated or corrupt {place}") from None
        self._bytes_left = _FREE_BYTES + _MAX_GROWTH * (file.tell() - start)

    @property
    def unknown(self) -> list[str]:
        """The globals that are not allowed."""
        return [] if self._is_lenient else [name for name, x in self._found.items() if x is None]

    def _global(self, name: str) -> Node:
        if name not in self._allowed and name not in self._found:
            self._found[name] = None if self._is_lenient else objects.find(name)
        return Node(name)

    def _call(self, callee: Node, args: Any) -> Node:
        match callee.name, getattr(args, "items", None):
            case "builtins.getattr", [Node(args=None) as owner, str(name)]:  # as of a nested class
                for part in callee.name, owner.name:
                    if self._found.get(part) is None:
                        self._found.pop(part, None)
                return self._global(f"{owner.name}.{name}"[:200])
        return Node(
            callee.name if callee.args is None else self._global("a call's result").name, args
        )

    def _parse(self, source: Any) -> Any:
        stack, below, memo = list[Any](), list[list[Any]](), dict[int, Any]()
        while (op := (opcode := _OPCODES[source.read(1)]).name) != "STOP":
            if opcode.proto == 0 and opcode.arg and op not in ("INT", "GLOBAL"):
                raise ValueError(op)  # text, whose reader would interpret escapes
            arg: Any = opcode.arg.reader(source) if opcode.arg and op != "GLOBAL" else None
            if op in _AFTER_A_MARK:
                taken, stack = stack, below.pop()
            else:
                taken = [stack.pop() for _ in range(_OPERANDS[op])][::-1] if op in _OPERANDS else []
            if op in _LITERALS:
                stack.append(_from_python_2(arg) if op.endswith("STRING") else arg)
            elif op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if arg is None else arg] = stack[-1]
            elif op in ("BINGET", "LONG_BINGET"):
                stack.append(memo[arg])
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op in _CONTAINERS:
                stack.append(Node(f"builtins.{_CONTAINERS[op]}", (), taken))
            elif op == "MARK":
                below.append(stack)
                stack = []
            elif op in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"):
                stack[-1].items += taken
                stack[-1].is_mapping = op.startswith("SET")
            elif op in ("GLOBAL", "STACK_GLOBAL"):
                module, name = taken or (source.readline()[:-1].decode() for _ in range(2))
                stack.append(self._global(f"{_ALIASES.get(module, module)[:100]}.{name[:100]}"))
            elif op in ("REDUCE", "NEWOBJ") or (op == "NEWOBJ_EX" and self._is_lenient):
                stack.append(self._call(*taken[:2]))
            elif op == "BUILD":
                stack[-1].state = taken[0]
            elif op == "BINPERSID" and taken[0].items[0] == "module":  # with its source, unused
                stack.append(taken[0].items[1])
            elif op == "BINPERSID":
                stack.append(Node(REFERENCE, taken[0]))
                self.references.append(stack[-1])
            elif op == "PROTO" and arg > _NEWEST_PROTOCOL:
                raise NotImplementedError(arg)
            elif op not in ("PROTO", "FRAME", "POP", "POP_MARK"):
                raise ValueError(op)
        (root,) = [] if below else stack
        return root

    def value(self, node: Any) -> Any:
        """What a node stands for. Each is built once, so shared values stay shared."""
        value, filled = self._value(node, 1)[0], []
        for target, source in self._empty:  # which grows meanwhile
            parts = source.args, source.state, *source.items
            filled.append((target, *(self._value(part, 1)[0] for part in parts)))
        self._empty.clear()
        for target, args, state, *items in reversed(filled):
            if type(target) is objects.Unknown:
                target.args, target.state, target.items = args, state, items
            elif type(target) is dict:
                target.update(zip(_keys(items[::2]), items[1::2], strict=True))
            else:
                objects.fill(target, {} if state is None else state, not self._is_lenient)
        return value

    def plain_value(self, node: Any) -> Any:
        """The same, for a part of the format, where an object has no place."""
        if self._has_object(value := self.value(node)):
            raise ValueError("it is corrupt: it has an object in place of plain data")
        return value

    def _has_object(self, value: Any) -> bool:
        """Whether comparing, counting or unpacking it could run the code of an object's class."""
        if self._objects and type(value) in (tuple, list):
            return any(map(self._has_object, value))
        return id(value) in self._objects

    def _stand_in(self, node: Node) -> Any:
        keys = node.state.items[::2] if type(node.state) is Node else []
        if "_modules" in keys and "_parameters" in keys:
            return object.__new__(nn.Module)
        return {} if node.is_mapping else objects.Unknown(node.name)

    def _blank(self, node: Node, depth: int) -> Any:
        """The object that the node stands for, without its contents. None if it is no object."""
        if node.name in self._allowed or node.name == REFERENCE:
            return Namespace() if node.name == "argparse.Namespace" and node.args else None
        if self._is_lenient:
            return self._stand_in(node)
        if node.args is None or node.items:
            return None
        args = self._value(node.args, depth + 1)[0]
        if self._has_object(args) or (value := objects.blank(self._found[node.name], args)) is None:
            return None
        self._objects.add(id(value))
        return value

    def _value(self, node: Any, depth: int) -> tuple[Any, int]:
        """The value, and how deep it nests."""
        if type(node) is not Node:
            self._spend(sys.getsizeof(node))
            return node, 0
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if node in self._built:
            if (built := self._built[node]) is None:
                raise ValueError("it has a value that contains itself")
            if depth + built[1] - 1 > _MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            self._spend(built[2])
            return built[:2]
        self._built[node], before = None, self._bytes_left
        if (value := self._blank(node, depth)) is not None:
            self._empty += [] if isinstance(value, Enum) else [(value, node)]
            self._built[node] = value, 1, 0
            return value, 1
        parts = [self._value(x, depth + 1) for x in (node.args, node.state, *node.items)]
        (args, state, *items), heights = zip(*parts, strict=True)
        if args is None:
            value = (self._allowed if node.name in self._allowed else self._found)[node.name]
        elif (
            node.name in self._found
            or type(args) is not tuple
            or id(state) in self._objects
            or (node.name not in _HOLDERS and self._has_object((args, state)))
        ):
            value = None
        elif node.name in _ALLOWED:
            value = _plain(_ALLOWED[node.name], args, state, items)
        else:
            value = self._make(node.name, args) if state is None and not items else None
        if value is None and self._is_lenient:
            self._empty.append((value := self._stand_in(node), node))
        if value is None:
            raise ValueError(f"it has a {node.name} that is corrupt or not supported")
        size = 0 if type(value) is np.ndarray else before - self._bytes_left  # nothing copies those
        self._built[node] = built = value, 1 + max(heights), size
        return built[:2]

    def _spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise ValueError("its pickle repeats shared values far beyond its own size")


def _keys(keys: list[Any]) -> list[Any]:
    if any(objects.has_own_hash(key) for key in keys if type(key) not in (str, int)):
        raise ValueError("it has a key whose own __hash__ would run. Pass skip_unknown=True")
    return checked_keys(keys)


def _from_python_2(text: str) -> str | bytes:
    """Its strings served for both text and bytes."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeDecodeError:
        return text.encode("latin-1")


def _plain(kind: Any, args: Any, state: Any, items: list[Any]) -> Any:
    """The value that Python or NumPy pickles like this, or None."""
    match getattr(kind, "__name__", kind), args, state:
        case "list" | "tuple", (), None:
            return kind(items)
        case "set" | "frozenset", () | (list(),), None:
            return kind(_keys(args[0] if args else items))
        case "dict" | "OrderedDict" | "Counter" | "defaultdict", () | (_,), None | dict():
            result, given = kind(), args[0] if args else []
            if kind is defaultdict and (not args or any(given is x for x in FACTORIES)):
                result.default_factory, given = given or None, []
            if type(given) is dict or (type(given) is list and {*map(type, given)} <= {list}):
                pairs = [*(given.items() if type(given) is dict else given)]
                pairs += zip(items[::2], items[1::2], strict=True)
                _keys([key for key, _ in pairs])
                result.update(dict(pairs))
                if state and "_metadata" in state:
                    result._metadata = state["_metadata"]
                return result
        case _ if items:
            pass
        case "partial", _, (function, tuple(given), dict(options), None | {}) if callable(function):
            return partial(function, *given, **options)
        case "encode", (str(text), "latin1"), None:
            return text.encode("latin-1")
        case ("bytes" | "bytearray", () | (bytes(),), None) | ("complex", (float(), float()), None):
            return kind(*args)
        case "Path" | "PurePosixPath" | "PureWindowsPath", tuple(), None if {*map(type, args)} <= {
            str
        }:
            return kind(*args)
        case "dtype", (str(code), _, _), (int(3), "<" | ">" | "|" as order, None, None, None, *_):
            return np.dtype(order + code) if code in NUMPY_CODES else None
        case "generator", ("PCG64",), {"state": dict(inner), **rest}:
            generator = np.random.Generator(np.random.PCG64(0))
            if {*map(type, [*rest.values(), *inner.values()])} <= {int, str}:
                generator.bit_generator.state = state
                return generator
        case "scalar", (np.dtype() as dtype, data), None:
            return _array(data, dtype, (), "C")[()]
        case "_reconstruct", _, (int(1), tuple(shape), np.dtype() as dtype, bool(by_column), data):
            return _array(data, dtype, shape, "F" if by_column else "C")
        case "frombuffer", (data, np.dtype() as dtype, tuple(shape), "C" | "F" as order), None:
            return _array(data, dtype, shape, order)
        case "frombuffer", (data, np.dtype() as dtype, tuple(shape), "K", tuple(axes)), None:
            return _array(data, dtype, shape, "C").transpose(axes)
    return None


def _array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> Any:
    if type(data) not in (str, bytes, bytearray):
        raise ValueError("it has an array that is corrupt")
    flat = np.frombuffer(data.encode() if type(data) is str else data, dtype)
    return flat.reshape(shape, order=order).astype(dtype.newbyteorder("="))
