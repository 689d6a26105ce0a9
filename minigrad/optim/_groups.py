"""A parameter group: a dict of settings whose rate may come from a schedule."""

from __future__ import annotations

from collections import UserDict
from typing import Any

from minigrad import _recording
from minigrad.lr._decay import LearningRateDecay, checked_rate


class ParamGroup(UserDict[str, Any]):
    """`group["lr"]` is always the float that the next update will use."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.data = settings

    @property
    def schedule(self) -> LearningRateDecay | None:
        rate = self.data.get("lr")
        return rate if isinstance(rate, LearningRateDecay) else None

    def rate(self) -> float:
        rate = self.data["lr"]
        return rate._rate() if isinstance(rate, LearningRateDecay) else checked_rate(rate, "lr")

    def __getitem__(self, key: str) -> Any:
        if key != "params":
            _recording.refuse_in_trace(f"read param_groups[...]['{key}']", "Read it between calls")
        elif _recording.active and _recording.state.recording:
            _recording.state.recording.watch(self.data[key])
        value = self.data[key]
        return value._rate() if isinstance(value, LearningRateDecay) else value

    def __setitem__(self, key: str, value: Any) -> None:
        _recording.refuse_in_trace(f"assign param_groups[...]['{key}']", "Assign it between calls")
        if key == "lr" and (self.schedule or isinstance(value, LearningRateDecay)):
            raise RuntimeError(
                "group['lr'] cannot be assigned while a schedule drives it, or be given one: a "
                "schedule is attached when its group is made"
            )
        self.data[key] = value

    def copy(self) -> Any:
        return dict(self)

    def __repr__(self) -> str:
        return repr(dict(self))
