"""The Python state that a trace depends on.

A place is a (holder, key) pair: an entry of a dict or a list, a closure cell, an attribute, or with
the key `...` a length. Starting from the compiled function, `Guards` follows every global, closure
variable and attribute that the user's code names, and notes what each place held before the trace.
"""

from __future__ import annotations

import argparse
import collections
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._compile.bytecode import Names, names_in
from minigrad._tree import PLAIN
from minigrad.nn import Module

MISSING = object()
_OPEN_TYPES = (types.SimpleNamespace, argparse.Namespace)  # of the library, but only user data
_CONTAINERS = (dict, list, tuple, set, collections.deque)
# Code calls these without naming them.
_IMPLICIT = ("forward", "__call__", "__getitem__", "__getattr__", "__enter__", "__iter__")


class Guard(NamedTuple):
    holder: Any
    key: Any
    expected: Any
    label: str


def read(holder: Any, key: Any) -> Any:
    return _C._read_place(holder, key, MISSING)


def write(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, types.CellType):
        key = "cell_contents"
    by_item = isinstance(holder, dict) or (isinstance(holder, list) and isinstance(key, int))
    if value is not MISSING:
        holder.__setitem__(key, value) if by_item else setattr(holder, key, value)
    elif read(holder, key) is not MISSING:
        holder.__delitem__(key) if by_item else delattr(holder, key)


class Guards:
    def __init__(self, skipped: set[tuple[int, Any]]) -> None:
        self.places: list[Guard] = []
        self._copies: list[tuple[Any, object, str]] = []  # of arrays, sets and deques
        self._placed = set(skipped)
        self._holders = {holder for holder, _ in skipped}
        self._seen: dict[int, object] = {}
        self._pending: list[tuple[Any, str, bool]] = []
        self._objects: list[tuple[Any, str, set[str]]] = []  # with the attributes done so far
        self._module_keys: list[tuple[dict[str, Any], set[str], str]] = []
        self._whole: set[int] = set()  # the containers whose plain values count too
        self._names = Names(methods=set(_IMPLICIT))
        self._packages: set[str] = set()  # installed, but the user's own

    def first_change(self) -> str | None:
        """The name of something that is not as it was before the trace."""
        if (guard := _C._first_changed(self.places, MISSING)) is not None:
            return str(guard.label)
        for original, contents, label in self._copies:
            if not _C._same_value(_contents(original), contents):
                return f"the contents of {label}"
        return None

    def changed_places(self) -> list[Guard]:
        """The places that hold something else now, new attributes of modules among them."""
        changed = [
            guard
            for guard in self.places
            if guard.key is not ...
            and not _C._same_value(read(guard.holder, guard.key), guard.expected)
        ]
        for holder, keys, label in self._module_keys:
            changed += [
                Guard(holder, key, MISSING, f"{label}.{key}") for key in holder.keys() - keys
            ]
        return changed

    def covers(self, holder: object) -> bool:
        """Whether this is a holder from before the trace."""
        return id(holder) in self._holders

    def watch_class_only(self, module: Module) -> None:
        """For a module that the trace itself makes: each eager call would make it anew."""
        self._seen[id(module)] = module
        self.watch(type(module), type(module).__name__)

    def watch(self, value: Any, label: str, whole: bool = False) -> None:
        """Guard all that user code can reach from `value` by name."""
        if id(value) in self._seen and not whole:
            return
        if isinstance(value, types.FunctionType | types.MethodType):
            self._packages.add((value.__module__ or "").partition(".")[0])
        self._pending.append((value, label, whole))
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner, name, done in self._objects:
                self._visit_attributes(owner, name, done)

    def _place(self, holder: Any, key: Any, label: str, whole: bool = False) -> None:
        if (id(holder), key) not in self._placed:
            self._placed.add((id(holder), key))
            self._holders.add(id(holder))
            value = read(holder, key)
            self.places.append(Guard(holder, key, value, label))
            self._pending.append((value, label, whole))

    def _is_users(self, module_name: str | None) -> bool:
        package = (module_name or "").partition(".")[0]
        if package in ("minigrad", "numpy") or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)

    def _visit(self, value: Any, label: str, whole: bool) -> None:
        """With `whole`, the numbers and strings inside a container count too."""
        if whole and isinstance(value, _CONTAINERS) and id(value) not in self._whole:
            self._whole.add(id(value))
        elif isinstance(value, PLAIN) or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor | types.FunctionType) and vars(value):
            self._objects.append((value, label, set()))
        if isinstance(value, Tensor):
            return
        if isinstance(value, np.ndarray):
            self._copies.append((value, _contents(value), label))
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value, label, whole)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, label)
        elif isinstance(value, Module):
            self._visit_module(value, label)
        elif isinstance(value, types.ModuleType | type):
            if self._is_users(value.__module__ if isinstance(value, type) else value.__name__):
                self._objects.append((value, label, set()))
                self._pending.append((value.__init__, label, False))  # type: ignore[misc]
        elif isinstance(value, _OPEN_TYPES) or self._is_users(type(value).__module__):
            self._objects.append((value, label, set()))
        else:
            self._pending += [(part, label, False) for part in _wrapped(value)]

    def _visit_container(self, items: Any, label: str, whole: bool) -> None:
        counts = whole
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            escaped = isinstance(item, Tensor) and _C._recorder_of(item)
            if escaped or (_is_plain(item) and not whole):
                continue
            counts = True
            if isinstance(items, dict | list):
                self._place(items, key, f"{label}[{key!r}]", whole)
            else:
                self._pending.append((item, f"{label}[{key}]", whole))
        if counts and isinstance(items, set | collections.deque):
            self._copies.append((items, _contents(items), label))
        elif counts and not isinstance(items, tuple):
            self._place(items, ..., f"the length of {label}")

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        self._pending += [(part, label, False) for part in _wrapped(function)]
        if not self._is_users(function.__globals__.get("__name__")):
            return
        names = names_in(function.__code__)
        self._names.add(names)
        for name in sorted(names.globals):
            if name in function.__globals__ or name in names.assigned:
                self._place(function.__globals__, name, name)
        self._pending += [(sys.modules.get(name), name, False) for name in sorted(names.imports)]
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._place(cell, None, name)
        self._pending.append(((function.__defaults__, function.__kwdefaults__), label, False))

    def _visit_module(self, module: Module, label: str) -> None:
        self._packages.add(type(module).__module__.partition(".")[0])
        own = vars(module)
        registries = [own[name] for name in ("_parameters", "_buffers", "_modules") if name in own]
        for holder in own, *registries:
            self._seen[id(holder)] = holder
            self._whole.add(id(holder))
            self._module_keys.append((holder, set(holder), label))
            for name in holder:
                shown = "training" if name == "_training" else name
                self._place(holder, name, f"{label}.{shown}", whole=True)
            self._place(holder, ..., f"the set of attributes of {label}")
        if any(self._is_users(cls.__module__) for cls in type(module).__mro__):
            self._objects.append((module, label, set()))

    def _visit_attributes(self, owner: Any, label: str, done: set[str]) -> None:
        is_class = isinstance(owner, type)
        own = {} if is_class else getattr(owner, "__dict__", {})
        classes = [
            cls
            for cls in (owner if is_class else type(owner)).__mro__
            if self._is_users(cls.__module__)
        ]
        names, has_dict = self._names, not is_class and hasattr(owner, "__dict__")
        for name in sorted(
            (names.attributes | names.methods) - done | names.assigned & names.attributes
        ):
            if name in names.attributes:
                done.add(name)
            inherited = [(cls, vars(cls)[name]) for cls in classes if name in vars(cls)]
            if name in own and (name in names.attributes or callable(own[name])):
                self._place(own, name, f"{label}.{name}")
            elif name in names.assigned and has_dict and not isinstance(owner, Module):
                self._place(own, name, f"{label}.{name}")  # the trace may create it
            for cls, member in inherited:
                if isinstance(member, types.MemberDescriptorType):
                    if not is_class:
                        self._place(owner, name, f"{label}.{name}")
                elif hasattr(member, "__get__"):
                    if id(member) not in self._seen:
                        self._pending.append((member, f"{label}.{name}", False))
                elif name in names.attributes:
                    self._place(cls, name, f"{cls.__name__}.{name}")
                    if has_dict:
                        self._place(own, name, f"{label}.{name}")


def _is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _wrapped(value: Any) -> Iterator[Any]:
    """What a bound method, a decorator or a similar wrapper calls."""
    if isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif callable(value):
        yield getattr(value, "__dict__", {}).get("__wrapped__")


def _contents(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    return tuple(value)
