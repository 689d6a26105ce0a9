"""How the copies of a module follow its lists, configuration objects and unregistered tensors."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import pickle
import types
import weakref
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._observing.places import is_plain
from minigrad.nn import Module
from minigrad.nn._registry import REGISTRIES

_BY_IDENTITY = Tensor, Module, type, types.FunctionType, types.ModuleType, weakref.ref
_ABSENT = object()


class _Pickler(pickle.Pickler):
    """It reaches all that `deepcopy` would, at native speed. Nothing loads the result."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.parts: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is int or not isinstance(value, _BY_IDENTITY):
            return NotImplemented
        self.parts.append(value)
        return int, (id(value),)


class _Snapshot:
    """Tells whether a value has changed, at any depth."""

    def __init__(self, value: object, registered: set[int]) -> None:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump(value)
            self.content: object = file.getvalue()
        except Exception:  # such as an open file, which no copy can have but by sharing it
            self.content = id(value)
        self._alive = value, pickler.parts  # so that no id is used again
        tensors = [x for x in pickler.parts if isinstance(x, Tensor) and id(x) not in registered]
        self.computed = [x for x in tensors if x.requires_grad or _C._recorder_of(x)]
        self._tensors = [x for x in tensors if not (x.requires_grad or _C._recorder_of(x))]
        self._stamp = _C._Stamp(self._tensors)

    def equals(self, later: _Snapshot) -> bool:
        return self.content == later.content and self._stamp.holds(later._tensors)


class Attributes:
    """A copy keeps its own of each, as its forward pass may write there, until the model's changes.

    Each of `rows` has a module and then its copies.
    """

    def __init__(self, rows: list[tuple[Module, ...]]) -> None:
        self._rows = rows
        self._seen: dict[tuple[int, str], Any] = {}
        self._registered: set[int] = set()
        self.follow(look_again=True, sends=False)

    def follow(self, look_again: bool, sends: bool = True) -> None:
        """Without `look_again`, no attribute has been assigned since the last time."""
        if look_again:
            self._registered = {id(x) for row in self._rows for x in _members(row[0])}
            self._values = {
                (number, name): value
                for number, (module, *_) in enumerate(self._rows)
                for name, value in vars(module).items()
                if not isinstance(value, int | float | str) and not _is_built_in(module, name)
            }
            self._mutable = [key for key, value in self._values.items() if not is_plain(value)]
        changed, taken = [], dict[int, _Snapshot]()  # many modules may have one configuration
        for key in self._values if look_again else self._mutable:
            value, before = self._values[key], self._seen.get(key, _ABSENT)
            if is_plain(value):
                now, is_same = value, before is value
            else:
                now = taken.get(id(value)) or _Snapshot(value, self._registered)
                taken[id(value)], is_same = now, type(before) is _Snapshot and before.equals(now)
            changed += [] if is_same else [(key, now)]
        if changed and sends:
            shared = [x for snapshot in taken.values() for x in snapshot.computed]
            for index in range(1, len(self._rows[0])):
                self._send([key for key, _ in changed], index, shared)
        self._seen.update(changed)

    def _send(self, keys: list[tuple[int, str]], index: int, shared: list[Tensor]) -> None:
        memo: dict[int, Any] = {id(x): x for x in shared}
        for row in self._rows:
            memo[id(row[0])] = row[index]
            for registry in REGISTRIES:
                own = vars(row[index])[registry]
                memo |= {id(x): own[n] for n, x in vars(row[0])[registry].items() if n in own}
        for number, name in keys:
            value = self._values[number, name]
            with contextlib.suppress(TypeError, pickle.PicklingError):  # as above
                value = copy.deepcopy(value, memo)
            vars(self._rows[number][index])[name] = value


def _members(module: Module) -> Any:
    return itertools.chain(module._parameters.values(), module._buffers.values())


def _is_built_in(module: Module, name: str) -> bool:
    is_member = any(name in vars(module)[registry] for registry in REGISTRIES)
    return is_member or name in (*REGISTRIES, "_call_hooks", "_call_block", "_state_hooks")
