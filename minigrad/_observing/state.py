"""The Python state that some code has read, and what it has done to it.

An object is *outside* if it is older than the call: an argument, a global, or anything that was
read from those. Each read of one adds a step to the guards, and each write is noted before it
happens. All other objects were made by the call, and need neither.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import _read_place
from minigrad._observing import places
from minigrad._observing.places import (
    ARGUMENTS,
    ARRAY,
    ATTRIBUTE,
    CALLABLE,
    CELL,
    CONSTANT,
    CONTAINER,
    INHERITED,
    INSTANCE,
    ITEM,
    ITEMS,
    ITSELF,
    LENGTH,
    MISSING,
    TENSOR,
    is_plain,
    sort_of,
)
from minigrad._observing.trust import is_ours
from minigrad.nn import Module, Parameter

# What a step checks, as in csrc/python/guards.h.
EQUAL, IDENTICAL, TYPE, SAME_AS, PRESENT, CONTENTS = range(6)

# Beyond these, checking the guards would take longer than most eager calls.
MOST_ITEMS, MOST_BYTES = 20_000, 1 << 20
# Native and trusted code calls these methods without an instruction that names them.
_CALLED_UNSEEN = "forward", "backward", "setup_context"
_CODE = types.ModuleType, staticmethod, classmethod, property, type(MISSING)


class TooLarge(Exception):
    """Some state would be too dear to guard."""

    def __str__(self) -> str:
        return f"each call would have to compare {self.args[0]}. Keep those in a tensor"


@dataclasses.dataclass(slots=True)
class Step:
    holder: int  # an earlier step
    access: int
    key: Any  # of a constant, its name
    check: int
    expected: Any


@dataclasses.dataclass(slots=True)
class Change:
    """What has been done to one outside object."""

    holder: Any
    moment: int  # of the first write
    # By (access, key): what the place held, and whether the code had read that.
    assigned: dict[tuple[int, Any], tuple[Any, bool]] = dataclasses.field(default_factory=dict)
    before: tuple[Any, ...] | None = None  # a container's entries
    appended: list[Any] = dataclasses.field(default_factory=list)
    is_rearranged: bool = False  # so that only its final entries describe it


class State:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.values: list[Any] = []  # by step
        self.changes: dict[int, Change] = {}  # by step
        self.arrays: list[tuple[Any, Any]] = []  # each with a copy, since NumPy's writes are unseen
        self.data_reads: int | None = None  # if counted: of all but code, which hardly changes
        self.lent: list[tuple[Any, Any]] = []  # likewise, the new arrays that tensors share
        self.write_count = 0
        self.clock: Callable[[], int] = int
        self.on_tensor: Callable[[int, Any], None] = lambda step, tensor: None  # one that may vary
        self._outside: dict[int, int] = {}  # the step, by id
        self._settled: set[tuple[int, int, Any]] = set()  # places that need no further guard
        self._dicts: dict[int, dict[str, Any]] = {}  # of fixed objects, by their ids
        self._whole: set[int] = set()  # likewise, containers

    def step_of(self, value: object) -> int | None:
        """None for an object that is not outside."""
        return self._outside.get(id(value))

    # ---- Roots ----

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for index, given in enumerate((args, kwargs)):
            self._outside[id(given)] = self._append(
                Step(index, ARGUMENTS, "", TYPE, type(given)), given
            )
        self.read_all(args)
        self.read_all(kwargs)

    def constant(self, value: Any, name: str | None = None) -> None:
        """Take an object as outside, and as the same one at every call."""
        if (index := self._outside.get(id(value))) is not None:
            self.steps[index].check, self.steps[index].expected = IDENTICAL, value
        elif not is_plain(value):
            name = getattr(type(value), "__name__", "") if name is None else name
            step = Step(0, CONSTANT, name, IDENTICAL, value)
            self._outside[id(value)] = self._append(step, value)
            self._meet(value)

    def pin(self, value: Any) -> None:
        """For a use that depends on which object it is, such as being a dict's key."""
        if type(value) is tuple:
            for item in self.read_all(value):
                self.pin(item)
        elif id(value) in self._outside:
            self.constant(value)

    # ---- Reads ----

    def read(self, holder: Any, access: int, key: Any = None, only_presence: bool = False) -> Any:
        """What a place holds now. If that came from outside, it is guarded."""
        value = _read_place(holder, access, key, MISSING)
        if (index := self._outside.get(id(holder))) is None:
            return value
        if self.data_reads is not None:
            is_variable = access == CELL and not isinstance(value, type)
            is_code = isinstance(value, _CODE) or (sort_of(value) == CALLABLE and not is_variable)
            self.data_reads += not (is_code or (access == ATTRIBUTE and key.startswith("__")))
        change = self.changes.get(index)
        if access in _INSIDE and (
            index in self._whole or (change and (change.appended or access == LENGTH))
        ):
            self.read_all(holder)
        elif (index, access, key) in self._settled:
            pass
        elif only_presence:
            self._append(Step(index, access, key, PRESENT, value is not MISSING), None)
        else:
            self._settled.add((index, access, key))
            self._add(index, access, key, value)
        return value

    def read_all(self, container: Any) -> tuple[Any, ...]:
        """The items, or of a dict the values. Those that came from outside are guarded."""
        is_dict, now = isinstance(container, dict), places.entries(container)
        index = self._outside.get(id(container))
        self.note_data_read(index is not None)
        if index is not None and index not in self._whole:
            self._whole.add(index)
            change = self.changes.get(index)
            before = now if change is None or change.before is None else change.before
            if isinstance(container, collections.deque):
                self.read(container, ATTRIBUTE, "maxlen")
            (self._guard_pairs if is_dict else self._guard_items)(index, before)
        return tuple(value for _, value in now) if is_dict else now

    def note_data_read(self, counts: bool) -> None:
        if self.data_reads is not None:
            self.data_reads += counts

    def _guard_items(self, index: int, items: tuple[Any, ...]) -> None:
        if is_plain(items):
            self._append(Step(index, ITEMS, None, EQUAL, items), items)
            return
        self._require_few(index, items)
        if not isinstance(self.values[index], list | tuple):
            index = self._append(Step(index, ITEMS, None, TYPE, tuple), items)
        self._add(index, LENGTH, None, len(items))
        for position, item in enumerate(items):
            if (index, ITEM, position) not in self._settled:
                self._add(index, ITEM, position, item)

    def _guard_pairs(self, index: int, pairs: tuple[Any, ...]) -> None:
        self._require_few(index, pairs)
        keys = tuple(key for key, _ in pairs)
        self._append(Step(index, ITEMS, None, EQUAL, keys), keys)
        for key, value in pairs:
            self.constant(key)
            if (index, ITEM, key) not in self._settled:
                self._settled.add((index, ITEM, key))
                self._add(index, ITEM, key, value)

    def _require_few(self, index: int, items: tuple[Any, ...]) -> None:
        if len(items) > MOST_ITEMS:
            raise TooLarge(f"all {len(items):,} items of {self.label(index)}")

    def read_contents(self, array: np.ndarray[Any, Any]) -> None:
        index = self._outside.get(id(array))
        self.note_data_read(index is not None)
        if index is None or index in self._whole:
            return
        if (
            array.nbytes > MOST_BYTES
            or getattr(array, "__dict__", None)
            or array.dtype.kind not in "biufcSU"
        ):
            raise TooLarge(f"the {array.size:,} {array.dtype} elements of {self.label(index)}")
        self._whole.add(index)
        self.arrays.append((array, copy := np.array(array)))
        self._append(Step(index, ITSELF, None, CONTENTS, copy), None)
        for name in "strides", "dtype":
            self.read(array, ATTRIBUTE, name)

    def attributes_of(self, value: Any) -> dict[str, Any] | None:
        """An instance's dict. A fixed object keeps its own."""
        if (own := self._dicts.get(id(value))) is not None:
            return own
        own = self.read(value, ATTRIBUTE, "__dict__")
        index = self._outside.get(id(value))
        if index is not None and own is not MISSING and self.steps[index].check == IDENTICAL:
            self.constant(own)
            self._dicts[id(value)] = own
        return None if own is MISSING else own

    def _append(self, step: Step, value: Any) -> int:
        self.steps.append(step)
        self.values.append(value)
        return len(self.steps) - 1

    def _add(self, holder: int, access: int, key: Any, value: Any) -> None:
        if value is MISSING or is_plain(value):
            self._append(Step(holder, access, key, EQUAL, value), value)
        elif (earlier := self._outside.get(id(value))) is not None:
            self._append(Step(holder, access, key, SAME_AS, earlier), value)
        else:
            check = (TYPE, type(value)) if _may_vary(value) else (IDENTICAL, value)
            index = self._outside[id(value)] = self._append(
                Step(holder, access, key, *check), value
            )
            if sort_of(value) == TENSOR:
                self.on_tensor(index, value)
            if type(value) not in _BARE:
                self._meet(value)

    def _meet(self, value: Any) -> None:
        """Follow what Python takes from an object without an instruction for it."""
        cls = type(value)
        if cls is types.FunctionType and not is_ours(value.__globals__.get("__name__")):
            self.read(value, ATTRIBUTE, "__code__")
            for name in "__defaults__", "__kwdefaults__":
                if getattr(value, name) is not None:
                    self.read_all(self.read(value, ATTRIBUTE, name))
        elif cls is types.MethodType:
            self.read(value, ATTRIBUTE, "__func__")
            self.read(value, ATTRIBUTE, "__self__")
        elif cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
            if not isinstance(value.__self__, types.ModuleType | None):
                self.constant(value.__self__)
        elif issubclass(cls, functools.partial):
            self.read(value, ATTRIBUTE, "func")
            for name in "args", "keywords":
                self.read_all(self.read(value, ATTRIBUTE, name))
        elif issubclass(cls, property):
            self.constant(value.fget)
            self.constant(value.fset)
        elif issubclass(cls, staticmethod | classmethod):
            self.constant(value.__func__)
        elif issubclass(cls, type):
            self._meet_class(value)
        elif not places.is_native(cls) and not is_ours(cls.__module__):
            self.constant(cls, cls.__name__)
        if callable(value) and (wrapped := wrapped_by(value)) is not None:
            self.constant(wrapped, getattr(wrapped, "__name__", None))

    def _meet_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if places.is_native(base) or is_ours(base.__module__):
                continue
            for name, member in vars(base).items():
                is_method = isinstance(member, types.FunctionType | staticmethod | classmethod)
                if is_method and (name.startswith("__") or name in _CALLED_UNSEEN):
                    self.read(cls, INHERITED, name)

    # ---- Writes, each noted before it happens ----

    def _change_of(self, holder: Any, of_entries: bool) -> Change | None:
        if (index := self._outside.get(id(holder))) is None:
            return None
        self.write_count += 1
        change = self.changes.get(index) or self.changes.setdefault(
            index, Change(holder, self.clock())
        )
        if of_entries and change.before is None:
            change.before = places.entries(holder)
        return change

    def assign(self, holder: Any, access: int, key: Any = None) -> None:
        change = self._change_of(holder, access == ITEM)
        if change is not None and (access, key) not in change.assigned:
            place = self._outside[id(holder)], access, key
            change.assigned[access, key] = places.read(holder, access, key), place in self._settled
            self._settled.add(place)

    def append(self, container: Any, items: tuple[Any, ...]) -> None:
        """This does not depend on what the container holds, so a log costs no trace."""
        if (change := self._change_of(container, True)) is not None:
            change.appended += items

    def rearrange(self, container: Any) -> None:
        self.read_all(container)
        if (change := self._change_of(container, True)) is not None:
            change.is_rearranged = True

    def has_written_array(self) -> bool:
        return any(a.tobytes() != copy.tobytes() for a, copy in (*self.arrays, *self.lent))

    def changed_array(self) -> int | None:
        """The step of an outside array whose elements have been written."""
        changed = (a for a, copy in self.arrays if a.tobytes() != copy.tobytes())
        return next((self._outside[id(array)] for array in changed), None)

    def differences(self, unread_too: bool = True) -> Iterator[tuple[int, int, Any, Any]]:
        """The (step, access, key, value) that a replay has to write.

        `unread_too` adds the places that hold what they did, if no guard says that they always do.
        """
        for index, change in self.changes.items():
            holder, now = change.holder, None
            if change.is_rearranged:
                now = places.entries(holder)
                was_blind = any(not was_read for _, was_read in change.assigned.values())
                if isinstance(holder, list) and len(now) == len(change.before or ()):
                    for position, (new, old) in enumerate(
                        zip(now, change.before or (), strict=True)
                    ):
                        if not _C._same_value(new, old):
                            yield index, ITEM, position, new
                elif (was_blind and unread_too) or not _C._same_value(now, change.before):
                    yield index, ITEMS, None, now
            elif change.appended:
                yield index, LENGTH, None, tuple(change.appended)
            for (access, key), (old, was_read) in change.assigned.items():
                new = places.read(holder, access, key)
                is_done = access == ITEM and now is not None
                if not is_done and not ((was_read or not unread_too) and _C._same_value(new, old)):
                    yield index, access, key, new

    def undo(self) -> None:
        for change in self.changes.values():
            if change.appended and type(change.holder) is list and not change.is_rearranged:
                _take_back(change.holder, len(change.before or ()), change.appended)
            elif change.before is not None and (change.is_rearranged or change.appended):
                places.refill(change.holder, change.before)
            for (access, key), (old, _) in change.assigned.items():
                places.write(change.holder, access, key, old)
        for array, copy in self.arrays:
            if array.tobytes() != copy.tobytes():
                np.copyto(array, copy)

    # ---- Afterwards ----

    def label(self, index: int) -> str:
        return label_of(self.steps, index)

    def label_of_place(self, holder: int, access: int, key: Any) -> str:
        access = ITSELF if access == LENGTH else access
        return label_of([*self.steps, Step(holder, access, key, EQUAL, None)], len(self.steps))

    def way_to(self, index: int) -> Iterator[tuple[int, Any]]:
        """The (id of the holder, key) of a step, and of those that lead to it."""
        while (step := self.steps[index]).access not in (CONSTANT, ARGUMENTS):
            yield id(self.values[index := step.holder]), step.key

    def is_in_arguments(self, index: int) -> bool:
        """Whether only arguments, and no fixed object such as a module, lead to it."""
        while (step := self.steps[index]).check != IDENTICAL and step.access != ARGUMENTS:
            index = step.holder
        return step.access == ARGUMENTS

    def is_read_whole(self, index: int) -> bool:
        return index in self._whole

    def guards(self, wanted: list[int]) -> _C._Guards:
        """Its `match` gives the values of the wanted steps."""
        rows = [(s.holder, s.access, s.key, s.check, s.expected) for s in self.steps]
        return _C._Guards(rows, wanted, MISSING)


_INSIDE = ITEM, LENGTH
_BARE = dict, list, tuple, _C.Tensor, Parameter  # there is nothing to `_meet`


def _take_back(log: list[Any], start: int, appended: list[Any]) -> None:
    """Another thread may have appended too."""
    for item in appended:
        with contextlib.suppress(StopIteration):
            del log[next(i for i in range(start, len(log)) if log[i] is item)]


def _may_vary(value: Any) -> bool:
    """Whether another object that is built alike may take its place. Trusted code keeps ours."""
    sort, cls = sort_of(value), type(value)
    if sort == INSTANCE:
        return not (issubclass(cls, Module) or any(is_ours(x.__module__) for x in cls.__mro__))
    return sort in (TENSOR, ARRAY, CONTAINER) or cls in (types.MethodType, functools.partial)


def wrapped_by(function: Any) -> Any:
    """What a decorator's result calls, or None."""
    own = places.read(function, ATTRIBUTE, "__dict__")
    return own.get("__wrapped__") if type(own) is dict else None


def label_of(steps: list[Step], index: int, parameters: Sequence[str] = ()) -> str:
    """The place of a step, as the user would write it. Arguments may go by their `parameters`."""
    step = steps[index]
    if step.access in (CONSTANT, ARGUMENTS):
        return ("the arguments", "the keywords")[step.holder] if step.access else str(step.key)
    holder, outer = label_of(steps, step.holder, parameters), steps[step.holder]
    if step.access in (CELL, ITEMS, ITSELF) or (
        step.key == "__dict__" and step.access == ATTRIBUTE
    ):
        return holder
    if step.access == LENGTH:
        return f"the length of {holder}"
    if outer.access == ARGUMENTS and parameters and (outer.holder or step.key < len(parameters)):
        return str(step.key if outer.holder else parameters[step.key])
    if outer.access == ARGUMENTS:
        return f"the argument {step.key}" if outer.holder else f"argument {step.key + 1}"
    if (
        step.access == ITEM
        and holder
        and not (outer.access == ATTRIBUTE and outer.key == "__dict__")
    ):
        return f"{holder}[{step.key!r:.40}]"
    return f"{holder}.{step.key}".lstrip(".").replace("._training", ".training")


def find(steps: list[Step], index: int) -> Any:
    """What the place of a step holds now, or MISSING if the way to it starts at an argument."""
    step = steps[index]
    if step.check == IDENTICAL or step.access == ARGUMENTS:
        return step.expected if step.check == IDENTICAL else MISSING
    if (holder := find(steps, step.holder)) is MISSING:
        return MISSING
    value = places.read(holder, step.access, step.key)
    return value if step.check != TYPE or type(value) is step.expected else MISSING
