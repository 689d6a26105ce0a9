"""What the methods of lists, dicts and their kin read and change."""

from __future__ import annotations

import collections
from typing import Any

from minigrad._observing import callables, places
from minigrad._observing.places import (
    ATTRIBUTE,
    ITEM,
    LENGTH,
    MISSING,
    NUMBER,
    sort_of,
)
from minigrad._observing.trust import names
from minigrad._observing.values import Args, Keywords, Values
from minigrad._recording.live import pinned

_BY_KEY = names("__contains__ __delitem__ __getitem__ __setitem__ get pop setdefault")


class Containers(Values):
    def _key(self, key: Any) -> Any:
        """The key of an outside dict, as a guard has to keep it."""
        if type(key) is tuple:
            return tuple(map(self._key, self.state.read_all(key)))
        is_lasting = sort_of(key) == NUMBER or places.is_plain(key) or isinstance(key, type)
        if not is_lasting and self.state.step_of(key) is None:
            self.refuse(f"a new {type(key).__name__} is the key of an older dict. Use a name")
        self.state.pin(key)
        return pinned(key)

    def set_entry(self, holder: dict[Any, Any], key: Any, new: Any) -> None:
        if new is not MISSING:
            self.state.assign(holder, ITEM, key)
        elif self.state.read(holder, ITEM, key) is not MISSING:
            self.state.rearrange(holder)

    def _on_dict(self, holder: dict[Any, Any], name: str, key: Any) -> None:
        state = self.state
        if not isinstance(key, collections.abc.Hashable):
            return  # it is about to raise
        if name == "__setitem__":
            return state.assign(holder, ITEM, self._key(key))
        found = state.read(holder, ITEM, key := self._key(key), name == "__contains__")
        if name in ("pop", "__delitem__"):
            self.set_entry(holder, key, MISSING)
        elif found is MISSING and name == "setdefault":
            state.assign(holder, ITEM, key)
        elif (
            found is MISSING
            and name == "__getitem__"
            and isinstance(holder, collections.defaultdict)
        ):
            self.use(state.read(holder, ATTRIBUTE, "default_factory"), may_call=True)
            state.assign(holder, ITEM, key)

    def _on_container(self, holder: Any, name: str, args: Args, keywords: Keywords) -> None:
        state = self.state
        is_outside = state.step_of(holder) is not None
        if isinstance(holder, dict) and name in _BY_KEY and args:
            return self._on_dict(holder, name, args[0]) if is_outside else self.use(args[0])
        is_sequence = isinstance(holder, list | tuple)
        if name in ("__len__", "__bool__"):
            state.read(holder, LENGTH)
        elif name == "__getitem__" and is_sequence and type(index := pinned(args[0])) is int:
            state.read(holder, ITEM, index) if abs(index) < 2**62 else None
        elif name in callables.LISTERS:
            state.read_all(holder)
            self.use(args)
        elif name in callables.READERS:
            self.use((holder, args))
        elif name == "append" and args:
            state.append(holder, args[:1])
        elif name in ("extend", "__iadd__") and args and type(args[0]) in (list, tuple):
            state.append(holder, state.read_all(args[0]))
        elif name == "update" and isinstance(holder, dict) and all(type(x) is dict for x in args):
            for given in *args, keywords:
                state.read_all(given)
                for key in given if is_outside else ():
                    state.assign(holder, ITEM, self._key(key))
        else:
            state.rearrange(holder)
            if name in ("sort", "remove"):
                self.use((holder, args, keywords), may_call=True)
            elif (
                name not in ("add", "insert", "appendleft", "__setitem__") or type(args[0]) is slice
            ):
                for given in args:
                    self.use(given)
