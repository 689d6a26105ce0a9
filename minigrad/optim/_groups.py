"""A parameter group: a dict of settings whose rate may come from a schedule."""

from __future__ import annotations

import math
import weakref
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from minigrad import _recording
from minigrad.lr._decay import LearningRateDecay
from minigrad.lr._settings import checked_rate

_ABSENT = object()
_borrowers: weakref.WeakValueDictionary[int, ParamGroup] = weakref.WeakValueDictionary()  # by dict


def is_group(value: object) -> bool:
    """Whether this is a user's dict in which a group keeps its settings."""
    return id(value) in _borrowers


def take_back(given: dict[str, Any]) -> None:
    """Make the dict as its user has left it, so that it passes no optimizer's values to another."""
    if (group := _borrowers.pop(id(given), None)) is not None:
        group._give_back()
        if group.data["params"] is not group._written["params"][1]:  # the dict is a template
            group.data.update({key: ours for key, (_, ours) in group._written.items()})


class ParamGroup(UserDict[str, Any]):
    """`group["lr"]` is always the float that the next update will use.

    A trace would freeze the settings, so it may only look at "params". The package uses `data`,
    which as in PyTorch is the very dict that the user has given.
    """

    _rate_was_read = _is_borrowed = False
    _on_change: Callable[[ParamGroup, str, Any], None] | None = None  # gets the name and old value

    def __init__(self, settings: dict[str, Any]) -> None:
        self.data = settings
        rate = settings.get("lr")
        self.schedule = rate if isinstance(rate, LearningRateDecay) else None
        self._written: dict[str, tuple[Any, Any]] = {}  # by key: the user's value, and the latest

    def _move_into(self, given: dict[str, Any]) -> None:
        settings, self.data = self.data, given
        given["params"] = settings["params"]
        self._write(settings)
        _borrowers[id(given)] = self
        self._is_borrowed = True

    def _give_back(self) -> None:
        if self._is_borrowed:
            given, self.data, self._is_borrowed = self.data, dict(self.data), False
            for key, (users, ours) in self._written.items():
                if given.get(key, _ABSENT) is ours:
                    given.pop(key) if users is _ABSENT else given.update({key: users})

    __del__ = _give_back

    def _write(self, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            now = self.data.get(key, _ABSENT)
            users, ours = self._written.get(key, (now, now))
            self._written[key], self.data[key] = (users if now is ours else now, value), value

    @property
    def _rate_key(self) -> int:
        """What identifies the variable of this group's rate within a program."""
        return id(self if self.schedule is None else self.schedule)

    def _next_rate(self) -> float:
        """The next update's rate. It raises if no update may use that."""
        rate = self.data["lr"]
        if (schedule := self.schedule) is None and type(rate) is float and 0 <= rate < math.inf:
            return rate
        if schedule is not None and rate is schedule:
            return schedule._rate()
        self._require_own_schedule()
        return checked_rate(rate, "step")

    def _require_own_schedule(self) -> None:
        """The user's dict takes any value."""
        rate = self.data["lr"]
        if (rate if isinstance(rate, LearningRateDecay) else None) is not self.schedule:
            raise RuntimeError(
                "a group's 'lr' cannot get or lose a schedule once the group is made"
            )

    def __getitem__(self, key: str) -> Any:
        if _recording.active and (recording := _recording.state.recording):
            if key == "params":
                recording.depend_on(self.data, key)
            else:
                _recording.refuse_in_trace(
                    f"read param_groups[...][{key!r}]", "Read it between calls"
                )
        value = self.data[key]
        if key != "lr":
            return value
        self._rate_was_read = True
        return value._rate() if isinstance(value, LearningRateDecay) else value

    def __setitem__(self, key: str, value: Any) -> None:
        self._allow_change(key)
        if key == "lr" and isinstance(value, LearningRateDecay):
            raise RuntimeError("group['lr'] cannot be given a schedule once the group is made")
        if key == "params":
            self.data[key][:] = value  # traces watch this very list
            return
        before = self.data.get(key)
        self._write({key: value})
        if self._on_change is not None:
            self._on_change(self, key, before)

    def __delitem__(self, key: str) -> None:
        self._allow_change(key)
        del self.data[key]

    def __ior__(self, other: Any) -> ParamGroup:  # type: ignore[override,misc]
        self.update(other)
        return self

    def _allow_change(self, key: str) -> None:
        if _recording.active:
            _recording.refuse_in_trace(
                f"assign param_groups[...][{key!r}]", "Assign it between calls"
            )
        if key == "lr" and isinstance(self.data.get("lr"), LearningRateDecay):
            raise RuntimeError(
                "group['lr'] cannot be assigned while a schedule drives it; give the optimizer a "
                "number as its lr instead"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self.data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ParamGroup.__init__(self, state["data"])

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        if _recording.active and (recording := _recording.state.recording):
            recording.require(lambda: key in self.data, key in self.data)
        return key in self.data

    def copy(self) -> Any:
        return dict(self)

    def __repr__(self) -> str:
        return repr(self.data)


def _refuse_at_the_callers_line(name: str) -> None:
    """The inherited method would be refused too, but with a line of the standard library."""

    def method(self: ParamGroup, *args: Any, **kwargs: Any) -> Any:
        _recording.refuse_in_trace(f"call param_groups[...].{name}()", "Call it between calls")
        return getattr(UserDict, name)(self, *args, **kwargs)

    setattr(ParamGroup, name, method)


for _name in "items", "pop", "setdefault", "update", "values":
    _refuse_at_the_callers_line(_name)
