"""All that a checkpoint can make. It names classes and functions, but holds and calls none.

Those must be loaded already, and be the user's own, or layers, data and mathematics.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import functools
import gc
import inspect
import io
import random
import re
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.random import Generator
from minigrad._serialization.pytorch import _view
from minigrad.autograd._handles import RemovableHandle
from minigrad.nn import Module, Parameter
from minigrad.train._loaders import pass_at, place_in_loader
from minigrad.train._module_hooks import DataHooks
from minigrad.train.callbacks import Callback
from minigrad.utils.data import Dataset, Sampler

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN_HOMES = "minigrad.utils.data", "minigrad.distributions"  # their objects are only attributes
_HARMLESS = *_PLAIN_HOMES, "minigrad.nn", "minigrad._ops", "math."
CONTAINERS: tuple[Any, ...] = collections.OrderedDict, collections.defaultdict, collections.Counter
CONTAINERS += dict, list, set, collections.deque
EMPTY = *CONTAINERS, argparse.Namespace, types.SimpleNamespace, object  # made so, and then filled
_PLAIN = *EMPTY, abs, min, max, sum, pow, bool, int, float, str, tuple
# Values that `__reduce__` describes as a call of their class.
_VALUES: tuple[Any, ...] = (range, slice, type(Path()), decimal.Decimal, fractions.Fraction)
_VALUES += datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone
_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(())), type(iter(range(0)))
_PLAIN_DTYPES = "biufcSUmM"
_BITS = {n: getattr(np.random, n) for n in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


@functools.lru_cache(maxsize=1024)
def is_own(module: str, packages: frozenset[str]) -> bool:
    if (top := module.partition(".")[0]) in packages or top == "minigrad":
        return top != "minigrad"
    source = getattr(sys.modules.get(module), "__file__", None)
    return not source.startswith(_LIBRARIES) if source else top not in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def is_open(kind: type, packages: frozenset[str]) -> bool:
    """Whether its attributes are all its state. A library's object may stand for a file or job."""
    if issubclass(kind, type | io.IOBase | Tensor) or hasattr(kind, "param_groups"):
        return False
    if issubclass(kind, Module | DataHooks | Callback | Dataset | Sampler) or hasattr(
        kind, "_run_attributes"
    ):
        return True
    if issubclass(kind, dict | list):
        return is_own(kind.__module__, packages) or kind.__name__ == "AttributeDict"
    homes = [each.__module__ for each in kind.__mro__[:-1]]
    is_data = kind.__module__.startswith(_PLAIN_HOMES) and not issubclass(kind, Iterator)
    kept = "abc", "typing", "collections.abc"
    return is_data or all(home in kept or is_own(home, packages) for home in homes)


def _is_nameable(value: Any, packages: frozenset[str]) -> bool:
    home = f"{getattr(value, '__module__', None) or 'builtins'}."
    if any(value is each for each in _PLAIN) or (
        isinstance(value, type) and is_open(value, packages)
    ):
        return True
    return home.startswith(_HARMLESS) or is_own(home[:-1], packages)


def _operation(name: str) -> Any:
    """A function such as `minigrad.tanh`, which is a method of tensors as well."""
    return _at("minigrad", name) if name[:1] != "_" and hasattr(Tensor, name) else None


def recipe_of_array(value: Any) -> tuple[Any, ...] | None:
    """That of a tensor or an array, whose elements are kept apart."""
    if isinstance(value, Tensor):
        flags = type(value) is Parameter, value.requires_grad and value.is_leaf, value.is_cuda
        return "tensor", repr(value.dtype), *flags, *value.shape
    is_plain = type(value) is np.ndarray and value.dtype.kind in _PLAIN_DTYPES
    return ("array", value.dtype.str, *value.shape) if is_plain else None


def recipe_of(value: Any, packages: frozenset[str]) -> tuple[Any, ...] | None:
    """The name of a maker and its arguments, for all but arrays and objects that start empty."""
    kind: Any = type(value)
    if isinstance(value, type):
        return _recipe_of_class(value, packages)
    if isinstance(value, np.generic) and value.dtype.kind in _PLAIN_DTYPES:
        return "scalar", value.dtype.str, value.tobytes().hex()
    if kind in (tuple, frozenset, _C.Size):
        return kind.__name__, *value
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", kind, *value
    if kind is _C.dtype:
        return "dtype", repr(value)  # which is the same under the facade
    if kind in (bytes, complex, _C.device):
        return kind.__name__, value.hex() if kind is bytes else str(value)
    if kind is re.Pattern:
        return "pattern", value.pattern, value.flags
    if kind in _VALUES:
        return f"a {kind.__name__}", *value.__reduce__()[1]
    if kind in _SEQUENCE_ITERATORS:
        _, (sequence,), *index = value.__reduce__()
        return "iterator", sequence, (index or [0])[0] or 0
    if arguments := place_in_loader(value):
        return "pass", *arguments
    if isinstance(value, enum.Enum):
        return "member", kind, value._value_
    if kind is np.random.Generator:
        return "numpy stream", type(value.bit_generator).__name__
    if kind in (Generator, random.Random, np.random.RandomState):
        return (f"a {kind.__name__}",)
    if kind is functools.partial:
        return "partial", value.func, value.args, value.keywords
    if kind is types.MethodType:
        return "method", value.__func__, value.__self__
    if isinstance(value, io.IOBase) and value.closed:
        return ("closed file",)
    if isinstance(value, RemovableHandle) and value.id not in value._hooks:
        return ("removed hook",)
    if callable(value) and _operation(name := str(getattr(value, "__name__", "_"))) is value:
        return "operation", name
    if not (callable(value) and hasattr(value, "__qualname__") and _is_nameable(value, packages)):
        return None
    if _at(value.__module__, value.__qualname__) is value:
        return "name", value.__module__, value.__qualname__
    if kind is types.FunctionType and is_own(home := value.__globals__["__name__"], packages):
        defaults = value.__defaults__, value.__kwdefaults__
        return "function", home, _checksum(value.__code__), *defaults, *(value.__closure__ or ())
    return None


@functools.lru_cache(maxsize=1024)
def _recipe_of_class(kind: type, packages: frozenset[str]) -> tuple[Any, ...] | None:
    if _operation(kind.__name__) is kind:  # such as `minigrad.device`
        return "operation", kind.__name__
    return ("name", kind.__module__, kind.__qualname__) if _is_nameable(kind, packages) else None


def _at(module: str, name: str) -> Any:
    """Without `getattr`, which may import a module or run a property."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        found = inspect.getattr_static(found, step, None)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found


def named(packages: frozenset[str], module: str, name: str) -> Any:
    found = _at(module, name)
    if found is None:  # a class inside a function: the latest of that name
        kinds = (each for each in gc.get_objects() if issubclass(type(each), type))
        found = [k for k in kinds if (k.__module__, k.__qualname__) == (module, name)][-1]
    if not _is_nameable(found, packages):
        raise LookupError(name)
    return found


def _inner(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]


@functools.lru_cache(maxsize=1024)
def _checksum(code: types.CodeType) -> int:
    """Equal for the same code, wherever in its file it has moved."""
    constants = [sorted(map(repr, c)) if type(c) is frozenset else c for c in code.co_consts]
    constants = [_checksum(c) if isinstance(c, types.CodeType) else c for c in constants]
    names = code.co_name, code.co_names, code.co_freevars, code.co_varnames
    return zlib.crc32(repr((names, constants)).encode() + code.co_code)


def function(packages: frozenset[str], home: str, checksum: int, *parts: Any) -> Any:
    """A lambda or a local function, from the code of the function that contains it."""
    for outer in gc.get_objects() if is_own(home, packages) else ():
        if type(outer) is types.FunctionType and outer.__globals__.get("__name__") == home:
            for code in (codes := [outer.__code__]):
                codes += _inner(code)
                if _checksum(code) == checksum:
                    made = types.FunctionType(code, outer.__globals__, None, parts[0], parts[2:])
                    made.__kwdefaults__ = parts[1]
                    return made
    raise LookupError(home)


def _dtype(name: str) -> _C.dtype:
    return {repr(each): each for each in vars(_C).values() if type(each) is _C.dtype}[name]


def tensor(dtype: str, is_parameter: bool, learns: bool, *shape: int, device: _C.device) -> Tensor:
    made: Tensor = _C._full(shape, 0, _dtype(dtype), device)
    return Parameter(made, learns) if is_parameter else made.requires_grad_(learns)


def _iterator(sequence: Any, index: int) -> Any:
    made: Any = iter(sequence if type(sequence) in (list, tuple, range) else ())
    made.__setstate__(index)
    return made


def _member(kind: Any, value: Any) -> Any:
    """A call of the class would run the user's `_missing_`. Only flags need that, to combine."""
    if issubclass(kind, enum.Flag):
        return kind(value)
    return kind[next((n for n, each in kind.__members__.items() if each._value_ == value), None)]


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    made: Any = functools.partial(function)
    made.__setstate__((function, args, keywords, None))  # it shares the dict, which is filled later
    return made


MAKERS: dict[str, Callable[..., Any]] = {
    **{f"a {k.__name__}": k for k in (*_VALUES, Generator, random.Random, np.random.RandomState)},
    "array": lambda dtype, *shape: np.zeros(shape, dtype),
    "view": lambda whole, offset, shape, strides: _view(
        Tensor.detach(whole).view(-1), offset, shape, strides
    ),
    "scalar": lambda dtype, digits: np.frombuffer(bytes.fromhex(digits), dtype)[0],
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "Size": lambda *items: _C.Size(items),
    "namedtuple": lambda kind, *items: tuple.__new__(kind, items),
    "bytes": bytes.fromhex,
    "complex": complex,
    "dtype": _dtype,
    "device": _C.device,
    "deque": lambda length: collections.deque(maxlen=length),
    "cell": types.CellType,
    "iterator": _iterator,
    "pass": pass_at,
    "member": _member,
    "pattern": re.compile,
    "numpy stream": lambda name: np.random.Generator(_BITS[name]()),
    "partial": _partial,
    "operation": _operation,
    "method": types.MethodType,
    "closed file": _closed_file,
    "removed hook": lambda: RemovableHandle({}),
}
