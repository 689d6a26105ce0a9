"""How a replay makes again the Python values that the traced call returned or stored."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._observing import places, trust
from minigrad._observing.places import (
    ARRAY,
    ATTRIBUTE,
    CONTAINER,
    INSTANCE,
    MISSING,
    NUMBER,
    TENSOR,
)
from minigrad._observing.state import State
from minigrad._recording.live import reader_of

# From the tensors of a run, the outside objects that the guards found, and what is made so far.
Recipe = Callable[[list[Tensor], list[Any], dict[int, Any]], Any]


class Unrepeatable(Exception):
    """A value that a replay cannot make. The text describes it."""


class Recipes:
    def __init__(self, state: State, wanted: list[int]) -> None:
        """`wanted` lists the steps whose values a replay gets, and grows."""
        self._state, self._wanted = state, wanted
        self._positions = {step: position for position, step in enumerate(wanted)}
        self.tensors: list[Tensor] = []  # that the program has to deliver
        self.plain: list[Any] = []  # the constants, for comparing two traces
        self.reads_numbers = False  # which each call has to find before the next one starts
        self._known: dict[int, tuple[Recipe | None, Any]] = {}

    def makes(self, value: Any) -> bool:
        return id(value) in self._known

    def position_of(self, step: int) -> int:
        if step not in self._positions:
            self._positions[step] = len(self._wanted)
            self._wanted.append(step)
        return self._positions[step]

    def of(self, value: Any) -> Recipe:
        if places.is_plain(value):
            self.plain.append(value)
            return lambda tensors, found, made: value
        if (step := self._state.step_of(value)) is not None:
            position = self.position_of(step)
            return lambda tensors, found, made: found[position]
        if id(value) not in self._known:
            self._known[id(value)] = None, value
            self._known[id(value)] = self._of_new(value), value
        if (recipe := self._known[id(value)][0]) is None:
            raise Unrepeatable(f"a {type(value).__name__} that holds itself")
        return recipe

    def _of_new(self, value: Any) -> Recipe:
        cls, sort = type(value), places.sort_of(value)
        if sort == NUMBER:
            read, self.reads_numbers = reader_of(value), True
            return lambda tensors, found, made: read()
        if sort == TENSOR and (not _C._recorder_of(value) or (cls is Tensor and not vars(value))):
            position = len(self.tensors)
            self.tensors.append(value)
            return lambda tensors, found, made: tensors[position]
        if cls is slice or isinstance(value, tuple | frozenset):
            return self._of_immutable(value)
        if _is_constant(value):
            return lambda tensors, found, made: value
        if sort == ARRAY and self._is_own_array(value):
            return _once(id(value), lambda tensors, found, made: value.copy("K"))
        is_trusted = any(map(_is_trusted_class, cls.__mro__))
        if sort not in (CONTAINER, INSTANCE) or is_trusted or hasattr(cls, "__del__"):
            raise Unrepeatable(f"a new {cls.__name__}")
        return _once(id(value), self._of_object(value))

    def _is_own_array(self, array: np.ndarray[Any, Any]) -> bool:
        others = [other for other, _ in self._state.arrays]
        others += [x for recipe, x in self._known.values() if recipe and isinstance(x, np.ndarray)]
        return not array.dtype.hasobject and not any(np.may_share_memory(array, x) for x in others)

    def _of_immutable(self, value: Any) -> Recipe:
        cls = type(value)
        items = (value.start, value.stop, value.step) if cls is slice else places.entries(value)
        parts = [self.of(item) for item in items]
        if cls is tuple:
            return lambda *run: tuple([part(*run) for part in parts])
        if cls is slice:
            return lambda *run: slice(*[part(*run) for part in parts])
        if getattr(value, "__dict__", None):
            raise Unrepeatable(f"a new {cls.__name__} with attributes")
        make = places.native_base(cls).__new__
        return lambda *run: make(cls, [part(*run) for part in parts])

    def _of_object(self, value: Any) -> Recipe:
        """A list, a dict, a set, a deque or an instance, with its attributes."""
        cls = type(value)
        is_container = places.sort_of(value) == CONTAINER
        parts = [self.of(item) for item in places.entries(value)] if is_container else []
        if cls is list or cls is dict:
            return lambda *run: cls([part(*run) for part in parts])
        base: Any = places.native_base(cls)
        slots = {
            name: self.of(found)
            for name in places.slots_of(cls)
            if (found := places.read(value, ATTRIBUTE, name)) is not MISSING
        }
        own = places.read(value, ATTRIBUTE, "__dict__")
        is_its_dict = own is value
        pairs = [] if own is MISSING or is_its_dict else [self.of(p) for p in places.entries(own)]
        limit = value.maxlen if isinstance(value, collections.deque) else None

        def make(*run: Any) -> Any:
            new = base.__new__(cls)
            if limit is not None:
                collections.deque.__init__(new, (), limit)
            if is_container:
                places.refill(new, [part(*run) for part in parts])
            for name, part in slots.items():
                places.write(new, ATTRIBUTE, name, part(*run))
            if is_its_dict:
                places.write(new, ATTRIBUTE, "__dict__", new)
            elif pairs:
                places.read(new, ATTRIBUTE, "__dict__").update([pair(*run) for pair in pairs])
            return new

        return make


def _once(key: int, recipe: Recipe) -> Recipe:
    """An object that is in two places is one object in a replay too."""

    def shared(tensors: list[Tensor], found: list[Any], made: dict[int, Any]) -> Any:
        if key not in made:
            made[key] = recipe(tensors, found, made)
        return made[key]

    return shared


def _is_constant(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value))
    return isinstance(value, type | types.ModuleType | np.dtype | places.OPERATION)


def _is_trusted_class(cls: type) -> bool:
    return trust.is_ours(cls.__module__) and trust.standing_of(cls.__module__, "") is trust.TRUSTED
