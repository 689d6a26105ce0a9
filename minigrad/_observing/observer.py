"""Follows the instructions of a call, and stops it before any that a replay cannot repeat."""

from __future__ import annotations

import builtins
import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._observing import events, free_sizes, places, trust
from minigrad._observing.bytecode import Listing, Step
from minigrad._observing.calls import Calls
from minigrad._observing.entry import enter, probe
from minigrad._observing.places import (
    CALLABLE,
    CELL,
    CONTAINER,
    ITEM,
    MISSING,
    TENSOR,
    sort_of,
)
from minigrad._observing.refusal import Refusal
from minigrad._observing.state import TooLarge

_BUILT_INS = vars(builtins)


class Abandoned(BaseException):
    """Unwinds a call that cannot be traced. Catching it changes nothing: the refusal stands."""


class Observer(Calls):
    """A `lenient` one refuses nothing, and serves only to see or undo what the code assigns."""

    def __init__(self, lenient: bool = False) -> None:
        super().__init__()
        self.refusal: Refusal | None = None
        self.has_heard = False
        self.handles_errors = False  # the user's code would notice if an operation failed
        self._lenient = lenient
        self._known_globals: set[tuple[int, str]] = set()  # functions and modules that are guarded
        self._own_cells: dict[int, Any] = {}
        self._in_native: set[types.FrameType] = set()  # by what each frame is doing just now

    def run(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        """The function's result, or None after a refusal. Its writes are not undone yet."""

        def call() -> Any:
            probe()
            if not self.has_heard:
                self.refuse("this Python does not show its instructions here, as inside a debugger")
            return enter(function, args, kwargs or {})

        try:
            result = events.observe(self, call)
        except (Abandoned, Exception) as error:
            if self.refusal is None:
                raise
            if isinstance(error, _C.TraceError) and self.refusal.reason in str(error):
                self.refusal = self.refusal._replace(reason=Refusal.from_error(error).reason)
            return None
        finally:
            self._in_native.clear()
            vars(self).pop("frame", None)
        if (index := self.state.changed_array()) is not None and not self._lenient:
            reason = f"it writes to the array {self.state.label(index)}. Keep that in a tensor"
            self.refusal = self.refusal or Refusal.of(function, reason)
        return result

    def refuse(self, reason: str) -> None:
        if not self._lenient:
            self.refusal = self.refusal or Refusal.here(reason)
            raise Abandoned

    # ---- Events ----

    def started(self, frame: types.FrameType, listing: Listing) -> None:
        if listing.handles_errors or frame.f_code.co_name == "__exit__":
            self.handles_errors |= not trust.is_ours(frame.f_globals.get("__name__"))

    def step(self, frame: types.FrameType, step: Step, operands: tuple[Any, ...]) -> None:
        self.frame, self._step, self.has_heard = frame, step, True
        try:
            if self.cached_calls:
                self.finish_cached_call()
            is_native = getattr(self, step.action)(step.detail, *operands)
        except TooLarge as error:
            return self.refuse(str(error))
        except Exception as error:  # the user's code must not be the one to catch it
            return self.refuse(f"following this line raised {error!r}")
        self._in_native.add(frame) if is_native else self._in_native.discard(frame)

    # ---- Instructions. Each says whether native code may get the results of what it calls. ----

    def unknown(self, name: str) -> None:
        self.refuse(f"the instruction {name} cannot be traced. Move this statement out")

    def loop(self, _: Any) -> None:
        if self.refusal is not None:  # or else `except: continue` would go on for ever
            raise Abandoned

    def load_global(self, name: str) -> None:
        own = self.frame.f_globals
        if (id(own), name) in self._known_globals:
            return
        self.state.constant(own, "")
        if self.state.read(own, ITEM, name) is MISSING:
            self.state.constant(self.frame.f_builtins, "")
            self.state.read(self.frame.f_builtins, ITEM, name)
        if sort_of(own.get(name, len)) == CALLABLE or isinstance(own.get(name), types.ModuleType):
            self._known_globals.add((id(own), name))

    def store_global(self, name: str) -> None:
        self.state.constant(self.frame.f_globals, "")
        self.state.assign(self.frame.f_globals, ITEM, name)

    def _outside_cell(self, name: str, slot: int) -> Any:
        cell = _C._frame_slot(self.frame, slot)
        if id(cell) not in self._own_cells and self.state.step_of(cell) is None:
            self.state.constant(cell, name)
        return cell

    def load_cell(self, where: tuple[str, int]) -> None:
        self.state.read(self._outside_cell(*where), CELL)

    def store_cell(self, where: tuple[str, int]) -> None:
        self.state.assign(self._outside_cell(*where), CELL)

    def make_function(self, slots: list[int]) -> None:
        for slot in slots:
            cell = _C._frame_slot(self.frame, slot)
            self._own_cells[id(cell)] = cell

    def load_attribute(self, name: str, value: Any) -> None:
        self.attribute(value, name)

    def load_super_attribute(self, name: str, _: Any, start: type, instance: Any) -> None:
        self.attribute_after(start, instance, name)

    def store_attribute(self, name: str, new: Any, value: Any) -> None:
        self.special(value, "__setattr__", name, new)

    def delete_attribute(self, name: str, value: Any) -> None:
        self.special(value, "__delattr__", name)

    def load_item(self, _: Any, holder: Any, key: Any) -> bool:
        return not isinstance(holder, type) and self.special(holder, "__getitem__", key)

    def load_slice(self, _: Any, holder: Any, start: Any, stop: Any) -> bool:
        return self.special(holder, "__getitem__", slice(start, stop))

    def store_item(self, _: Any, new: Any, holder: Any, key: Any) -> bool:
        return self.special(holder, "__setitem__", key, new)

    def store_slice(self, _: Any, new: Any, holder: Any, start: Any, stop: Any) -> bool:
        return self.special(holder, "__setitem__", slice(start, stop), new)

    def delete_item(self, _: Any, holder: Any, key: Any) -> bool:
        return self.special(holder, "__delitem__", key)

    def contains(self, _: Any, item: Any, holder: Any) -> bool:
        self.special(holder, "__contains__", item)
        if sort_of(holder) == places.NATIVE:
            self.use(holder)
        return True

    def test(self, goes_back: bool, value: Any) -> None:
        if goes_back:
            self.loop(None)
        if type(value) is list:
            self.state.read(value, places.LENGTH)
        elif sort_of(value) == CONTAINER:
            self.special(value, "__len__")
        elif sort_of(value) == places.ARRAY or hasattr(type(value), "__len__"):
            self.list_items(value)

    def iterate(self, _: Any, value: Any) -> bool:
        self.list_items(value)
        return True

    def compute(self, _: Any, *operands: Any) -> bool:
        beside_tensor = len(operands) == 2 and TENSOR in map(sort_of, operands)
        for value in operands:
            if not (beside_tensor and type(value) is np.ndarray and value.ndim):
                self.use(value)
        return True

    def compute_in_place(self, is_addition: bool, target: Any, other: Any) -> bool:
        if sort_of(target) != CONTAINER or isinstance(target, tuple | frozenset):
            self.use(target)
        elif is_addition:
            return self.special(target, "__iadd__", other)
        else:
            self.state.rearrange(target)
        return self.compute(None, target, other)

    def match_class(self, count: int, value: Any, cls: Any, names: tuple[str, ...]) -> None:
        if isinstance(cls, type) and cls in type(value).__mro__:
            by_position = self.inherited(cls, "__match_args__")
            for name in (*(() if by_position is MISSING else by_position[:count]), *names):
                self.attribute(value, name)

    def enter(self, _: Any, manager: Any) -> bool:
        return self.special(manager, "__enter__")

    def throw(self, _: Any, *errors: Any) -> None:
        pass

    def import_module(self, name: str, level: int, names: Any) -> None:
        """An import happens once in any mode, so it is done now, and outside the recording."""
        with _recording.using(None), contextlib.suppress(Exception):
            __import__(name, self.frame.f_globals, None, names, level)
        if level == 0 and not self.is_in_our_code():
            self.state.constant(sys.modules, "sys.modules")
            self.state.read(sys.modules, ITEM, name)

    def hand_back(self, _: Any, value: Any = None) -> None:
        """Only an observed caller shows what it does with a result."""
        if sort_of(value) <= TENSOR and not self.cached_calls:
            return
        caller = self.frame.f_back
        if self.cached_calls and self.cached_calls[-1].caller is caller:
            self.vet_cached_result(value)
        is_unseen = caller in self._in_native or not events.is_observed(caller)
        if is_unseen and self.frame.f_code is not enter.__code__:
            self.use(value)

    def call_plain(self, names: tuple[str, ...], function: Any, *values: Any) -> bool:
        is_simple = len(values) == 1 and not names and _recording.is_tracing()
        if is_simple and (other := free_sizes.stand_in_for(function, values[0])):
            _C._replace_function(self.frame, self._step.top, self._step.operands, other)
            return False
        if not names:
            return self.call(function, values, {})
        count = len(values) - len(names)
        return self.call(function, values[:count], dict(zip(names, values[count:], strict=True)))

    def call_with_names(self, _: Any, *operands: Any) -> bool:
        return self.call_plain(operands[-1], *operands[:-1])

    def call_unpacking(self, _: Any, function: Any, args: Any, keywords: Any = None) -> bool:
        self.list_items(args)
        self.list_items(keywords)
        named = dict(keywords) if isinstance(keywords, dict) else {}
        if isinstance(args, list | tuple):
            return self.call(function, places.entries(args), named)
        self.use(args)  # what it will give cannot be seen from here
        if sort_of(function) == CALLABLE:
            self.use(function, may_call=True)
        self.call(function, (), named)
        return True
