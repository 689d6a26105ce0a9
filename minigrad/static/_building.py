"""The recording of an explicit program, and what its modules may do with Python's state.

Python runs only once there. State that a call leaves for the next one would silently have no
effect, and so is refused.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._observing import events, places
from minigrad._observing.bodies import record_body
from minigrad._observing.observer import Observer
from minigrad._observing.places import ITEM, ITEMS
from minigrad._observing.state import State
from minigrad._recording import tree
from minigrad.nn import Module
from minigrad.static._labels import add_labels, users_frame
from minigrad.static._modes import Modes


class Building(_recording.Recording):
    builder: _C._ExplicitBuilder

    def __init__(self, builder: _C._ExplicitBuilder) -> None:
        super().__init__(builder)
        self._modes = Modes()
        self._reset: set[tuple[int, Any]] = set()  # (id of a dict, key): assigned before any read
        self._carried: list[tuple[str, str, Any, int, Any]] = []  # (line, label, *place)
        self.labels: dict[str, Any] = {}
        self._frames: dict[FrameType, None] = {}  # that have called a module, in order

    def enter(self, module: object) -> Callable[..., Any] | None:
        self.watch(module)
        if events.is_observing():
            return None
        self._frames[users_frame()] = None
        return self._observed

    def note_labels(self) -> None:
        """At the end of a guard, while the variables of the code inside it still exist."""
        frames, self._frames = {users_frame(): None} | self._frames, {}
        add_labels(self.labels, frames, [*self.owners.values(), *dict(self.sources())])

    def _observed(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        observer, line = Observer(lenient=True), _C._user_line()
        observer.state.constant(args[0])
        result = observer.run(call, args, kwargs)
        self._modes.note_call(observer.state)
        self._keep_modes()
        self._note_carried(observer.state, line)
        return result

    def record_body(self, code: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return record_body(code, args)

    # ---- State ----

    def assigning(self, module: Any, name: str, value: Any) -> None:
        old = places.read(vars(module), ITEM, name)
        is_real = isinstance(old, Tensor) and not _C._recorder_of(old)
        is_variable = isinstance(value, Tensor) and _C._recorder_of(value)
        if is_real and is_variable and not self.may_replace(old):
            _recording.refuse(
                f"a program cannot replace the tensor '{name}' at each run. Change it in place "
                f"with self.{name}.copy_(...), or use minigrad.compile"
            )
        if events.is_observing():
            return
        place = id(vars(module)), name
        if place not in self._reset and not _variables_in(old) and _caller_reads(name):
            label = f"{type(module).__name__}.{name}"
            if _variables_in(value):
                self._carried.append((_C._user_line(), label, vars(module), ITEM, name))
        self._reset.add(place)

    def may_replace(self, old: Tensor) -> bool:
        """Whether a variable may take the place of this tensor in a module."""
        return False

    def _note_carried(self, state: State, line: str) -> None:
        for index, change in state.changes.items():
            if any(place in self._reset for place in state.way_to(index)):
                continue
            is_refilled = change.appended or change.is_rearranged
            if is_refilled and state.is_read_whole(index) and not _variables_in(change.before):
                self._carried.append((line, state.label(index), change.holder, ITEMS, None))
            for (access, key), (old, was_read) in change.assigned.items():
                if (
                    was_read
                    and not _variables_in(old)
                    and (id(change.holder), key) not in self._reset
                ):
                    label = state.label_of_place(index, access, key)
                    self._carried.append((line, label, change.holder, access, key))
        for change in state.changes.values():
            self._reset |= {(id(change.holder), key) for _, key in change.assigned}

    def close(self) -> None:
        """At the end of a guard. A cache that holds the same at every run carries nothing."""
        carried, self._carried = self._carried, []
        for line, label, *place in carried:
            if any(map(self.builder.varies, _variables_in(places.fetch(*place)))):
                raise _C.TraceError(
                    f"{line}: this call reads {label} and leaves a variable there, but each run "
                    "would start again from the first value. Keep the state in a buffer and use "
                    "copy_(), reset it inside the guard, or use minigrad.compile"
                )

    # ---- Modes ----

    def read_flag(self, owner: object) -> None:
        self._modes.note_read(owner, sys._getframe(2))
        self._keep_modes()

    def take_flag(self) -> None:
        self._modes.note_argument()

    def _keep_modes(self) -> None:
        if self._modes.in_training:
            self.preparations[Modes] = self._modes.check
            self.training_only.add(Modes)

    def clone(self, for_test: bool) -> Building:
        if for_test:
            self._modes.require_no_branch()
        twin = Building(self.builder.clone(for_test))
        dropped = self.training_only if for_test else set()
        twin.preparations = {k: v for k, v in self.preparations.items() if k not in dropped}
        twin.training_only, twin.effects = self.training_only - dropped, list(self.effects)
        twin.variables, twin.labels = dict(self.variables), dict(self.labels)
        twin.notes.update({topic: set(items) for topic, items in self.notes.items()})
        twin._modes.branches = list(self._modes.branches)
        for owner in self.owners.values():
            if not for_test or isinstance(owner, Module):
                twin.watch(owner)
        return twin


def _variables_in(value: Any) -> list[Tensor]:
    return list(filter(_C._recorder_of, tree.tensors_in(value)))


def _caller_reads(name: str) -> bool:
    """For a method that is called directly, and so is not observed."""
    code = users_frame().f_code
    reads = (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_ATTR")
    return name in reads
