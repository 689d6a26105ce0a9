"""The objects that a function's code names, in the order by which a state file numbers them.

Unlike what a trace has read, this is the same whichever branch ran. It is part of that format.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from minigrad._C import Tensor
from minigrad._observing import places
from minigrad._observing.state import wrapped_by
from minigrad._recording import tree
from minigrad.nn import Module
from minigrad.nn._registry import REGISTRIES

Place = tuple[Any, int, Any]  # a holder, an access and a key

# Classes of libraries whose attributes are the user's data. By name, which spares importing them.
# Ours say so themselves, by `_holds_users_data`.
_OPEN_TYPES = {("types", "SimpleNamespace"), ("argparse", "Namespace")}
_CONTAINERS = dict, list, tuple, set, collections.deque
# Code calls these without naming them.
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_PROTOCOLS = (
    "call getattr getitem setitem missing contains len iter next reversed enter exit "
    "bool int float index array neg pos abs invert lt le gt ge"
)
_IMPLICIT = (
    *("forward", "backward", "setup_context"),
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
)


@dataclasses.dataclass
class _Names:
    globals: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)
    methods: set[str] = dataclasses.field(default_factory=set)  # attributes that are called
    imports: set[str] = dataclasses.field(default_factory=set)
    stored: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: _Names) -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


def _names_in(code: types.CodeType) -> _Names:
    names = _Names()
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        calls = op == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1
        if op in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            names.stored.add(name)
        if op in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            names.globals.add(name)
        elif calls or op in ("LOAD_METHOD", "LOAD_SUPER_ATTR"):
            names.methods.add(name)
        elif op in ("LOAD_ATTR", "STORE_ATTR", "IMPORT_FROM"):
            names.attributes.add(name)
        elif op == "IMPORT_NAME":
            names.imports.add(name)
    if names.globals & {"getattr", "hasattr", "setattr"}:
        names.attributes |= {c for c in code.co_consts if isinstance(c, str) and c.isidentifier()}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.add(_names_in(constant))
    return names


def _called_by(value: Any) -> Iterator[Any]:
    """What a bound method, a decorator or a similar wrapper calls."""
    if isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif callable(value):
        yield wrapped_by(value)


class _Search:
    def __init__(self) -> None:
        self.found: list[tuple[str, Any]] = []
        self.homes: dict[str, Place] = {}  # by label
        self._pending: list[tuple[Any, str]] = []
        self._seen: dict[int, object] = {}
        self._places: set[tuple[int, Any]] = set()
        self._objects: list[tuple[Any, str, set[str]]] = []  # with the attributes done so far
        self._names = _Names(methods=set(_IMPLICIT))
        self._packages: set[str] = set()  # installed, but the user's own

    def start_at(self, value: Any, label: str) -> None:
        if isinstance(value, types.FunctionType | types.MethodType):
            self._packages.add((value.__module__ or "").partition(".")[0])
        self._pending.append((value, label))
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner, name, done in self._objects:
                self._visit_attributes(owner, name, done)

    def may_assign(self, label: str) -> bool:
        """Whether the code may put a tensor there. The items of a list are places of their own."""
        place, name = self.homes[label], label.rpartition(".")[2].partition("[")[0]
        is_log = isinstance(place[0], list) and "append" in self._names.methods  # of any length
        is_stored = name in self._names.stored or (label.endswith("]") and not is_log)
        return is_stored and isinstance(places.read(*place), Tensor | tuple | None)

    def _place(self, holder: Any, key: Any, label: str, access: int = places.ITEM) -> None:
        if (id(holder), key) not in self._places:
            self._places.add((id(holder), key))
            self.homes[label] = holder, access, key
            self._pending.append((places.read(holder, access, key), label))

    def _is_users(self, module_name: str | None) -> bool:
        package = (module_name or "").partition(".")[0]
        if package in ("minigrad", "numpy") or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)

    def _visit(self, value: Any, label: str) -> None:
        if places.is_plain(value):
            return
        self.found.append((label, value))
        if id(value) in self._seen:
            return
        self._seen[id(value)], cls = value, type(value)
        has_attributes = False
        if isinstance(value, Tensor):
            has_attributes = bool(vars(value))
        elif isinstance(value, _CONTAINERS):
            has_attributes = cls not in _CONTAINERS
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._pending.append((item, path := f"{label}[{key!r}]"))
                if isinstance(value, dict | list) and (item is None or not places.is_plain(item)):
                    self.homes[path] = value, places.ITEM, key
        elif isinstance(value, types.FunctionType):
            has_attributes = bool(vars(value))
            self._visit_function(value, label)
        elif isinstance(value, Module):
            self._packages.add(cls.__module__.partition(".")[0])
            has_attributes = any(self._is_users(base.__module__) for base in cls.__mro__)
            own = vars(value)
            for holder in own, *(own[name] for name in REGISTRIES if name in own):
                self._seen[id(holder)] = holder
                for name in holder:
                    self._place(holder, name, f"{label}.{name}")
        elif isinstance(value, types.ModuleType | type):
            home = value.__module__ if isinstance(value, type) else value.__name__
            if has_attributes := self._is_users(home):
                self._pending.append((value.__init__, label))  # type: ignore[misc]
        else:
            is_open = any((base.__module__, base.__name__) in _OPEN_TYPES for base in cls.__mro__)
            is_open |= hasattr(cls, "_holds_users_data")
            if not (has_attributes := is_open or self._is_users(cls.__module__)):
                self._pending += [(part, label) for part in _called_by(value)]
        if has_attributes:
            self._objects.append((value, label, set()))

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        self._pending += [(part, label) for part in _called_by(function)]
        if not self._is_users(function.__globals__.get("__name__")):
            return
        self._names.add(names := _names_in(function.__code__))
        for name in sorted(names.globals):
            self._place(function.__globals__, name, name)
        self._pending += [(sys.modules.get(name), name) for name in sorted(names.imports)]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._place(cell, None, name, places.CELL)
        self._pending.append(((function.__defaults__, function.__kwdefaults__), label))

    def _visit_attributes(self, owner: Any, label: str, done: set[str]) -> None:
        is_class, names = isinstance(owner, type), self._names
        own = {} if is_class else getattr(owner, "__dict__", {})
        classes = (owner if is_class else type(owner)).__mro__
        classes = [cls for cls in classes if self._is_users(cls.__module__)]
        for name in sorted((names.attributes | names.methods) - done):
            is_read, path = name in names.attributes, f"{label}.{name}"
            if is_read:
                done.add(name)
            if name in own and (is_read or callable(own[name])):
                self._place(own, name, path)
            for cls in [cls for cls in classes if name in vars(cls)]:
                if isinstance(member := vars(cls)[name], types.MemberDescriptorType):
                    if not is_class:
                        self._place(owner, name, path, places.ATTRIBUTE)
                elif hasattr(member, "__get__"):
                    if id(member) not in self._seen:
                        self._pending.append((member, path))
                elif is_read:
                    self._place(cls, name, f"{cls.__name__}.{name}", places.INHERITED)


class Named(NamedTuple):
    """A label is the variable and the attributes that lead to a thing."""

    values: list[tuple[str, Any]]  # in the alphabetical order of their labels
    homes: dict[str, Place]  # the places that the code may assign to


def named_by(function: Any, arguments: tree.Structure) -> Named:
    search = _Search()
    search.start_at(function, "")
    search.start_at([leaf.value for leaf in tree.leaves(arguments)], "~")
    homes = {label: place for label, place in search.homes.items() if search.may_assign(label)}
    return Named(sorted(search.found, key=lambda pair: pair[0]), homes)
