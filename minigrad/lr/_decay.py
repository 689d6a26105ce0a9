"""The base of all schedules: one formula and one clock, for both modes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from minigrad import _recording
from minigrad._system.lazy import import_extra
from minigrad._system.validation import AT_LEAST_0, COUNT, POSITIVE_COUNT, check, one_of
from minigrad.lr._deferral import deferred, rate_variable, require_unmoved

_D = TypeVar("_D", bound="LearningRateDecay")
_ONLY_VALUE_AT = (
    "a LearningRateDecay has no step() or get_lr(): its optimizer moves the clock, decay() gives "
    "the next rate, and a subclass defines only value_at(n)"
)
_NOT_PLAIN = object()
_INTERVAL = one_of("step", "epoch")
Commit = Callable[[], None]


class LearningRateDecay:
    """A learning rate as a function of a clock. A subclass defines `value_at`.

    The clock starts at `begin`, and grows by `step` whenever the optimizer applies an update, or
    with `interval="epoch"` whenever `epoch()` is called.
    """

    begin: int
    interval: str
    _clock: int
    _increment: int
    _owner: Callable[[], object] | None = None  # a weak reference to the optimizer
    _is_nested = False  # an outer schedule evaluates it, and leaves its clock alone

    def __new__(cls: type[_D], *args: Any, **kwargs: Any) -> _D:
        _recording.refuse_in_trace("create or copy a schedule", "Do that before the first call")
        self = super().__new__(cls)
        # A subclass need not call this class's constructor.
        begin, interval = getattr(cls, "begin", 0), getattr(cls, "interval", "step")
        vars(self).update(begin=begin, interval=interval, _clock=begin, _increment=1)
        _recording.note_created(self)
        return self

    def __init__(
        self, begin: int | None = None, step: int = 1, interval: str | None = None
    ) -> None:
        begin = self.begin if begin is None else begin
        interval = self.interval if interval is None else interval
        self._check_clock(begin, begin, step, interval)
        vars(self).update(
            begin=int(begin), interval=interval, _clock=int(begin), _increment=int(step)
        )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(getattr(cls, name) is not LearningRateDecay.step for name in ("step", "get_lr")):
            raise TypeError(f"{cls.__name__}: {_ONLY_VALUE_AT}")

    def __setattr__(self, name: str, value: Any) -> None:
        _recording.refuse_in_trace(f"assign a schedule's {name}", "Assign it between calls")
        if name == "step":
            raise TypeError("a schedule's `step` is set by super().__init__(step=...) alone")
        if name == "interval":
            check(self, name, value, _INTERVAL)
        if name == "begin":
            check(self, name, value, COUNT)
            if self._clock == self.begin:
                self._clock = int(value)
        super().__setattr__(name, value)

    def value_at(self, n: int) -> float:
        """The rate when the clock reads `n`. It depends on nothing else that changes."""
        raise NotImplementedError(f"{type(self).__name__} must define value_at(n)")

    @property
    def step_num(self) -> int:
        """The clock."""
        _recording.refuse_in_trace("read a schedule's clock", "Use decay(), or read it outside")
        return self._clock

    @step_num.setter
    def step_num(self, n: int) -> None:
        check(self, "step_num", n, COUNT)
        self._clock = int(n)

    def __call__(self) -> Any:
        """The next update's rate: a float, or in a program or a trace its 0-d float64 variable."""
        if _recording.active and (recording := _recording.state.recording):
            recording.watch(self)
            require_unmoved(recording, [*map(id, self._parts())])
            return rate_variable(recording, id(self), self._rate)
        return self._rate()

    def epoch(self) -> None:
        """Move the clock of a schedule that was made with `interval="epoch"`."""
        if self.interval != "epoch":
            raise RuntimeError(
                f"{type(self).__name__}: epoch() needs interval='epoch'; this clock counts updates"
            )
        self._tick_after_run()

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Always raises: PaddlePaddle has given this name two opposite meanings."""
        raise TypeError(_ONLY_VALUE_AT)

    get_lr = step

    def state_dict(self) -> dict[str, Any]:
        """The clock and the plain settings, with those of nested schedules."""
        state = {"class": type(self).__name__, "step_num": self.step_num}
        for name, value in self.__getstate__().items():
            if name not in ("_clock", "_is_nested") and (saved := _saved(value)) is not _NOT_PLAIN:
                state[name] = saved
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave. If it does not fit, nothing changes."""
        _recording.refuse_in_trace("load a schedule's state", "Load it between calls")
        commits: list[Commit] = []
        self._plan_load(state_dict, commits)
        for commit in commits:
            commit()

    def clone(self: _D) -> _D:
        """An equal schedule with a clock of its own, for another optimizer."""
        _recording.refuse_in_trace("clone a schedule", "Clone it before the first call")
        twin = copy.deepcopy(self)
        vars(twin).pop("_is_nested", None)
        return twin

    def plot(self, steps: int | Iterable[int], ax: Any = None) -> Any:
        """Draw the first `steps` rates, or those at the given clocks. Returns matplotlib's axes."""
        if not isinstance(steps, Iterable):
            check(self, "steps", steps, POSITIVE_COUNT)
            steps = (self.begin + i * self._increment for i in range(int(steps)))
        clocks = list(steps)
        rates = [self.value_at(n) for n in clocks]
        if ax is None:
            ax = import_extra("matplotlib.pyplot", "plot()", extra="plot").gca()
        ax.plot(clocks, rates, label=type(self).__name__)
        ax.set(xlabel=self.interval, ylabel="learning rate")
        return ax

    def __repr__(self) -> str:
        shown = {k: v for k, v in vars(self).items() if not k.startswith("_")}
        clock = {"begin": shown.pop("begin"), "step": self._increment}
        clock["interval"] = shown.pop("interval")
        shown.update({k: v for k, v in clock.items() if v != _DEFAULT_CLOCK[k]})
        arguments = [f"{name}={value!r}" for name, value in shown.items()]
        return f"{type(self).__name__}({', '.join([*arguments, f'step_num={self._clock}'])})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_owner"}

    def _rate(self) -> float:
        rate = self.value_at(self._clock)
        if type(rate) is not float or not 0 <= rate < math.inf:
            check(self, f"the learning rate at step_num {self._clock}", rate, AT_LEAST_0)
        return float(rate)

    def _per_update(self) -> int:
        """How far an update moves the clock."""
        return self._increment if self.interval == "step" else 0

    def _tick(self) -> None:
        vars(self)["_clock"] += self._increment

    _tick_after_run = deferred(_tick)

    def _moves(self) -> list[int]:
        return [id(self)]

    def _parts(self) -> list[LearningRateDecay]:
        """This schedule and all that are nested in it."""
        return [self, *(part for inner in _nested(self.__getstate__()) for part in inner._parts())]

    def _check_clock(self, clock: int, begin: int, step: int, interval: str) -> None:
        check(self, "begin", begin, COUNT)
        check(self, "step_num", clock, COUNT)
        check(self, "step", step, POSITIVE_COUNT)
        check(self, "interval", interval, _INTERVAL)

    def _check(self) -> None:
        """Raise if the settings make no sense."""

    def _plan_load(self, state: Any, commits: list[Commit]) -> None:
        """Try the state on a copy, and add the assignments that load it, which cannot fail."""
        name = type(self).__name__
        if not isinstance(state, Mapping) or "step_num" not in state:
            raise ValueError(f"load_state_dict: expected the state of a {name}, got {state!r}")
        if state.get("class", name) != name:
            raise ValueError(f"load_state_dict: a {name} cannot load a {state['class']}")
        loaded = {"_clock": state["step_num"]}
        for key in state.keys() - {"class", "step_num"}:
            loaded[key] = _restored(vars(self).get(key), state[key], commits)
        trial = object.__new__(type(self))
        vars(trial).update(vars(self), **loaded)
        trial._check_clock(trial._clock, trial.begin, trial._increment, trial.interval)
        trial._check()
        loaded["_clock"] = int(trial._clock)
        commits.append(lambda: vars(self).update(loaded))

    def _snapshot(self) -> Commit:
        state = self.__getstate__()
        return lambda: vars(self).update(state)


_DEFAULT_CLOCK = {"begin": 0, "step": 1, "interval": "step"}


def _nested(value: Any) -> list[LearningRateDecay]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in _nested(item)]
    return [value] if isinstance(value, LearningRateDecay) else []


def _saved(value: Any) -> Any:
    """The value as plain data of its own, or _NOT_PLAIN."""
    if isinstance(value, LearningRateDecay):
        return value.state_dict()
    if type(value) in (list, tuple, dict):
        items = [_saved(item) for item in (value.values() if type(value) is dict else value)]
        if any(item is _NOT_PLAIN for item in items):
            return _NOT_PLAIN
        return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)
    if isinstance(value, np.generic):
        value = value.item()
    return value if value is None or isinstance(value, int | float | str) else _NOT_PLAIN


def _restored(own: Any, saved: Any, commits: list[Commit]) -> Any:
    """What replaces the setting `own`. Nested schedules stay the objects that they are."""
    if isinstance(own, LearningRateDecay):
        own._plan_load(saved, commits)
        return own
    if not _nested(own):
        return copy.deepcopy(saved)
    keys = list(own) if isinstance(own, dict) else range(len(own))
    if not isinstance(saved, list | tuple | dict) or len(saved) != len(own):
        raise ValueError(f"load_state_dict: expected {len(own)} nested schedules, got {saved!r}")
    items = [_restored(own[key], saved[key], commits) for key in keys]
    return dict(zip(keys, items, strict=True)) if isinstance(own, dict) else type(own)(items)
