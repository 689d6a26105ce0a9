"""The base of PyTorch's schedulers, which the user steps, and what makes them safe to compile."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from minigrad import _recording
from minigrad._recording.tree import as_list
from minigrad._system.interrupts import uninterrupted
from minigrad.lr._deferral import ANY_RATE, deferred
from minigrad.optim._groups import ParamGroup
from minigrad.optim.optimizer import Optimizer

_Method = Callable[..., Any]
_adapted: weakref.WeakSet[_Method] = weakref.WeakSet()
# By id, oldest first. An optimizer does not know its schedulers, but `static.save` has to.
schedulers: weakref.WeakValueDictionary[int, LRScheduler] = weakref.WeakValueDictionary()


def _between_runs(method: _Method) -> _Method:
    """The method acts at once inside `program_guard`, with any `step` that it takes."""
    at_once = _recording.acts_at_once(method)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        _recording.refuse_in_trace("create or load a scheduler", "Do that between calls")
        return at_once(*args, **kwargs)

    return call


def _after_runs(method: _Method) -> _Method:
    return deferred(uninterrupted(method))


def _adapt(cls: type) -> None:
    for name, decorate in [
        ("step", _after_runs),
        ("__init__", _between_runs),
        ("load_state_dict", _between_runs),
    ]:
        if (method := getattr(cls, name)) in _adapted:
            continue
        adapted: Any = decorate(method)
        if not cls.__module__.startswith("minigrad."):
            # No trace runs this code. If its guards found it, they would watch the counters in it.
            adapted.__signature__ = inspect.signature(vars(adapted).pop("__wrapped__"))
        _adapted.add(adapted)
        setattr(cls, name, adapted)


class LRScheduler:
    """Writes the rates of an optimizer's groups each time that `step` is called.

    A subclass defines `get_lr`, or a `step` of its own, and may skip this constructor. Inside a
    compiled function or a `program_guard`, any `step` is taken at the end of each run.
    """

    optimizer: Optimizer
    last_epoch: Any = -1
    _step_count = 0
    _is_initial = False
    _get_lr_called_within_step = False  # classes written for PyTorch look at this
    _last_lr: list[float] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        schedulers[id(self)] = self
        _recording.note_created(self)
        return self

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", float(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"group {index} has no 'initial_lr', which last_epoch={last_epoch} needs; "
                    "load the optimizer's state first"
                )
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _adapt(cls)

    def __getattribute__(self, name: str) -> Any:
        if _recording.active and name != "optimizer" and name in _attributes(self):
            _recording.refuse_in_trace(f"read a scheduler's {name}", "Read it between calls")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _recording.active:
            _recording.refuse_in_trace(f"assign a scheduler's {name}", "Assign it between calls")
        object.__setattr__(self, name, value)

    def get_lr(self) -> list[float]:
        """Each group's rate for `last_epoch`. `step` calls it."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr() or step()")

    def get_last_lr(self) -> list[float]:
        """Each group's rate after the latest `step`."""
        return list(self._last_lr or self._rates())

    def step(self, epoch: Any = None) -> None:
        """Go on by one, or jump to `epoch`."""
        self._step_count += 1
        self._move_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Its data, that of its callable objects, and the settings that it has given the groups."""
        _recording.refuse_in_trace("save a scheduler's state", "Save it between calls")
        state = {
            name: copy.deepcopy(value) for name, value in vars(self).items() if not _is_kept(value)
        }
        for name, functions in self._callables().items():
            state[name] = [_data_of(function) for function in functions]
        inner = {name: [s.state_dict() for s in found] for name, found in self._inner().items()}
        names = self._written_settings()
        written = [{name: group[name] for name in names} for group in self._own_groups()]
        return {**state, **inner, "_written": written, "_class": type(self).__name__}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave, rates included. If it fails, nothing changes."""
        state, groups, inner = copy.deepcopy(dict(state_dict)), self._own_groups(), self._inner()
        written = state.pop("_written", [{}] * len(groups))
        own_class = type(self).__name__
        if (saved_class := state.pop("_class", own_class)) != own_class:
            raise ValueError(f"load_state_dict: a {own_class} cannot load a {saved_class}")
        self._check_saved(state)
        counts = {name: (len(state.get(name, ())), len(inner[name])) for name in inner}
        for name, (got, own) in {"groups": (len(written), len(groups)), **counts}.items():
            if got != own:
                raise ValueError(f"load_state_dict: expected {own} {name}, got {got}")
        undo = self._snapshot()
        try:
            for name, schedulers in inner.items():
                for scheduler, saved in zip(schedulers, state.pop(name), strict=True):
                    scheduler.load_state_dict(saved)
            for group, settings in zip(groups, written, strict=True):
                group.update(settings)
        except BaseException:
            undo()
            raise
        for name, functions in self._callables().items():
            for function, data in zip(functions, state.get(name) or (), strict=False):
                if isinstance(data, dict) and _data_of(function) is not None:
                    vars(function).update(data)
        vars(self).update({k: v for k, v in state.items() if not _is_kept(vars(self).get(k))})

    def _check_saved(self, state: dict[str, Any]) -> None:
        """Raise if these are not this scheduler's attributes."""

    def _attach(self, optimizer: Optimizer) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: expected an Optimizer, got a {type(optimizer).__name__}")
        if any(group.schedule is not None for group in optimizer._groups()):
            raise RuntimeError(f"{name}: a schedule already drives this optimizer's rate")
        self.optimizer = optimizer

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def _move_to(self, epoch: Any) -> None:
        before = self.last_epoch
        self.last_epoch = before + 1 if epoch is None else epoch
        self._get_lr_called_within_step = True
        try:
            jumps = epoch is not None and hasattr(self, "_get_closed_form_lr")
            self._set_rates(self._get_closed_form_lr() if jumps else self.get_lr())
        except BaseException:
            self.last_epoch = before
            raise
        finally:
            self._get_lr_called_within_step = False

    def _set_rates(self, rates: list[float]) -> None:
        groups, rates = self.optimizer.param_groups, list(rates)
        if len(rates) != len(groups):
            raise ValueError(
                f"{type(self).__name__} has {len(rates)} rates for {len(groups)} groups; make it "
                "after the last add_param_group()"
            )
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = rates

    def _written_settings(self) -> list[str]:
        return ["lr"]

    def _own_groups(self) -> list[ParamGroup]:
        optimizer = getattr(self, "optimizer", None)  # a user's class may call it something else
        return optimizer._groups() if isinstance(optimizer, Optimizer) else []

    def _moves(self) -> list[object]:
        return [*map(id, self._own_groups())] or [ANY_RATE]

    def _inner(self) -> dict[str, list[LRScheduler]]:
        """The schedulers that this one steps, by the attribute that holds them."""
        return self._attribute_lists(lambda items: all(isinstance(x, LRScheduler) for x in items))

    def _callables(self) -> dict[str, list[Any]]:
        """By the attribute that holds them, if any is an object with data of its own."""
        return self._attribute_lists(lambda items: any(_data_of(x) is not None for x in items))

    def _attribute_lists(self, is_wanted: Callable[[list[Any]], bool]) -> dict[str, list[Any]]:
        return {k: xs for k, v in vars(self).items() if (xs := as_list(v)) and is_wanted(xs)}

    def _snapshot(self) -> Callable[[], None]:
        attributes = {k: v if _is_kept(v) else copy.copy(v) for k, v in vars(self).items()}
        inner = [each._snapshot() for found in self._inner().values() for each in found]
        names = self._written_settings()
        groups = [(group, {n: group.data[n] for n in names}) for group in self._own_groups()]

        def restore() -> None:
            for restore_inner in inner:
                restore_inner()
            vars(self).update(
                {k: v if _is_kept(v) else copy.copy(v) for k, v in attributes.items()}
            )
            for group, settings in groups:
                group.update(settings)

        return restore


def _attributes(scheduler: LRScheduler) -> Any:
    return object.__getattribute__(scheduler, "__dict__")


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    return value is None or isinstance(value, int | float | str)


def _data_of(function: Any) -> dict[str, Any] | None:
    """The plain attributes of a callable object."""
    if not callable(function) or inspect.isroutine(function) or isinstance(function, type):
        return None
    own = getattr(function, "__dict__", {})
    return copy.deepcopy({name: x for name, x in own.items() if _is_data(x)}) or None


def _is_kept(value: Any) -> bool:
    """Whether an attribute is more than data, so that loading leaves the object in place."""
    if isinstance(value, list | tuple):
        return any(map(_is_kept, value))
    return callable(value) or isinstance(value, Optimizer | LRScheduler)


_adapt(LRScheduler)
