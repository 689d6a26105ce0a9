"""The base of all schedules: one formula and one clock, for both modes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from minigrad import _recording

_D = TypeVar("_D", bound="LearningRateDecay")
_ONLY_VALUE_AT = (
    "a LearningRateDecay has no step() or get_lr(): its optimizer moves the clock, decay() gives "
    "the next rate, and a subclass defines only value_at(n)"
)


def checked_rate(rate: Any, source: object) -> float:
    """The rate as a float, if it is one that an update may use."""
    if isinstance(rate, str | bytes | complex) or not 0 <= float(rate) < math.inf:
        raise ValueError(f"{source}: a learning rate must be finite and at least 0, got {rate!r}")
    return float(rate)


class LearningRateDecay:
    """A learning rate as a function of a clock. A subclass defines `value_at`.

    The clock starts at `begin`, and grows by `step` whenever the optimizer applies an update.
    """

    # Defaults, for a subclass that does not call this constructor.
    _clock: int = 0
    _increment: int = 1
    _owner: Callable[[], object] | None = None  # a weak reference to the optimizer

    def __new__(cls: type[_D], *args: Any, **kwargs: Any) -> _D:
        self = super().__new__(cls)
        _recording.note_created(self)
        return self

    def __init__(self, *, begin: int = 0, step: int = 1) -> None:
        if begin < 0 or step < 1 or begin != int(begin) or step != int(step):
            raise ValueError(
                f"expected whole numbers begin >= 0 and step >= 1, got {begin} and {step}"
            )
        self._clock, self._increment = int(begin), int(step)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if {"step", "get_lr"} & vars(cls).keys():
            raise TypeError(f"{cls.__name__}: {_ONLY_VALUE_AT}")

    def value_at(self, n: int) -> float:
        """The rate when the clock reads `n`. It depends on nothing else that changes."""
        raise NotImplementedError(f"{type(self).__name__} must define value_at(n)")

    @property
    def step_num(self) -> int:
        """The clock."""
        _recording.refuse_in_trace("read a schedule's clock", "Use decay(), or read it outside")
        return self._clock

    def __call__(self) -> Any:
        """The next update's rate: a float, or in a program or a trace its 0-d float64 variable."""
        if _recording.active and (recording := _recording.state.recording):
            return recording.rate_variable(self, self._rate)
        return self._rate()

    def step(self, *args: Any) -> NoReturn:
        """Always raises: PaddlePaddle has given this name two opposite meanings."""
        raise TypeError(_ONLY_VALUE_AT)

    def state_dict(self) -> dict[str, Any]:
        """The clock."""
        return {"step_num": self.step_num}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._clock = int(state["step_num"])

    def clone(self: _D) -> _D:
        """An equal schedule with a clock of its own, for another optimizer."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_owner"}

    def _rate(self) -> float:
        return checked_rate(self.value_at(self._clock), type(self).__name__)

    def _updated(self) -> None:
        self._clock += self._increment

    def _snapshot(self) -> Callable[[], None]:
        state = self.state_dict()
        return lambda: self.load_state_dict(state)
