"""Places in Python's objects: what kinds of object there are, and how to read and write one."""

from __future__ import annotations

import collections
import enum
import functools
import re
import types
import weakref
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._recording.live import LiveNumber
from minigrad.nn.parameter import Parameter

# How a place is found in its holder, as in csrc/python/guards.h. A class's is INHERITED.
CONSTANT, ARGUMENTS, ITSELF, ITEM, LENGTH, ITEMS, CELL, ATTRIBUTE, INHERITED = range(9)


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()

# The sorts of object. Nothing is known of a NATIVE one, and a FIXED one has no state that counts.
PLAIN, NUMBER, TENSOR, ARRAY, CONTAINER, INSTANCE, CALLABLE, FIXED, NATIVE = range(9)

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented),
          _Missing, _C.dtype, _C.device}  # fmt: skip
INERT = frozenset({*_PLAIN, Tensor, Parameter, _C.Size, _C._FreeDim})
CONTAINERS = collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque
_FIXED = (
    types.ModuleType, types.CodeType, types.GenericAlias, types.UnionType, re.Pattern, np.dtype,
    property, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType,
    str, bytes, int, float, slice, BaseException,
)  # fmt: skip
OPERATION = type(_C.relu)
CACHE = type(functools.cache(len))
_CALLABLES = (
    type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial,
    types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType,
    types.ClassMethodDescriptorType, np.ufunc, type(np.sum), OPERATION, CACHE,
)  # fmt: skip
IMMUTABLE_TYPE, _HEAP_TYPE, _NO_INSTANCES = 1 << 8, 1 << 9, 1 << 7


def is_native(cls: type) -> bool:
    """Whether this very class was written in C, whatever its bases."""
    if cls.__flags__ & (IMMUTABLE_TYPE | _NO_INSTANCES) or not cls.__flags__ & _HEAP_TYPE:
        return True
    return cls is _C.Size or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def native_base(cls: type) -> type:
    """The class that holds whatever state Python's own attributes do not."""
    return next(base for base in cls.__mro__ if is_native(base))


def slots_of(cls: type) -> list[str]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return [k for k, v in members if isinstance(v, types.MemberDescriptorType) and k != "__dict__"]


def container_base(cls: type) -> Any:
    return next(base for base in CONTAINERS if issubclass(cls, base))


def _find_sort(cls: type) -> int:
    if cls in _PLAIN or (issubclass(cls, np.generic) and not issubclass(cls, np.void)):
        return PLAIN
    if cls in (LiveNumber, _C._FreeDim):
        return NUMBER
    for sort, kinds in (
        (TENSOR, Tensor),
        (ARRAY, np.ndarray),
        (CONTAINER, CONTAINERS),
        (CALLABLE, _CALLABLES),
        (FIXED, (*_FIXED, enum.Enum)),
    ):
        if issubclass(cls, kinds):
            return sort
    return INSTANCE if native_base(cls) in (object, types.SimpleNamespace) else NATIVE


_sorts: dict[int, int] = {}  # by id, since a metaclass may compare classes in Python


def sort_of(value: object) -> int:
    if (sort := _sorts.get(id(cls := type(value)))) is None:
        sort = _sorts[id(cls)] = _find_sort(cls)
        weakref.finalize(cls, _sorts.pop, id(cls), None).atexit = False
    return sort


def is_plain(value: Any) -> bool:
    """Whether it cannot change, and has nothing inside that can."""
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) is tuple or type(value) is _C.Size:
        return all(map(is_plain, value))
    return sort_of(value) == PLAIN


def read(holder: Any, access: int, key: Any = None) -> Any:
    return _C._read_place(holder, access, key, MISSING)


def fetch(holder: Any, access: int, key: Any) -> Any:
    """What `write` would need in order to change nothing."""
    return entries(holder) if access == ITEMS else read(holder, access, key)


def write(holder: Any, access: int, key: Any, value: Any) -> None:
    """Put a value in a place, or with MISSING empty it, past anything that a subclass overrides.

    With ITEMS the value is all the `entries`, and with LENGTH it is some to append.
    """
    if access == ITEMS:
        return refill(holder, value)
    if value is MISSING and read(holder, access, key) is MISSING:
        return
    owner: Any
    if access in (ITEM, LENGTH):
        owner = dict if type(holder) is dict else container_base(type(holder))
        put, remove = owner.__setitem__, owner.__delitem__
    else:
        owner = type if access == INHERITED else native_base(type(holder))
        put, remove, key = (
            owner.__setattr__,
            owner.__delattr__,
            "cell_contents" if access == CELL else key,
        )
    if access == LENGTH:
        owner.extend(holder, value)
    elif value is MISSING:
        remove(holder, key)
    else:
        put(holder, key, value)


def entries(container: Any) -> tuple[Any, ...]:
    """The items in order, or of a dict the pairs."""
    items: tuple[Any, ...] = read(container, ITEMS)
    if not isinstance(container, dict):
        return items
    return tuple((key, dict.__getitem__(container, key)) for key in items)


def refill(container: Any, items: Any) -> None:
    """Give a container these `entries`."""
    base = container_base(type(container))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)
