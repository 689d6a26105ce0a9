"""The base of all optimizers: parameter groups, the count of updates, and saved state."""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad.autograd import _differentiate
from minigrad.lr._decay import LearningRateDecay, checked_rate
from minigrad.optim._groups import ParamGroup

if TYPE_CHECKING:
    from minigrad.static import Program

__all__ = ["Optimizer"]

_Gradients = tuple[list[Tensor | None], list[Tensor | None]]  # values, and `present` flags


class Optimizer:
    """Changes parameters by their gradients. `params` are tensors, or dicts that are groups."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        _recording.refuse_in_trace("create an optimizer", "Create it before the first call")
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or dicts, not one tensor")
        groups = list(params)
        if not groups:
            raise ValueError("the optimizer got an empty parameter list")
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = []
        self._state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._num_updates = 0
        self._last_lr: float | None = None
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)
        _recording.note_created(self)

    @property
    def state(self) -> defaultdict[Tensor, dict[str, Any]]:
        """What the optimizer remembers for each parameter."""
        _recording.refuse_in_trace("use optimizer.state", "Use it between calls")
        return self._state

    @property
    def num_updates(self) -> int:
        """How many updates have been applied."""
        _recording.refuse_in_trace("read optimizer.num_updates", "Read it between calls")
        return self._num_updates

    @property
    def last_lr(self) -> float | None:
        """The first group's rate in the latest update."""
        _recording.refuse_in_trace("read optimizer.last_lr", "Read it between calls")
        return self._last_lr

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group["params"]`, with settings of their own where the dict has any."""
        _recording.refuse_in_trace("add a parameter group", "Add it between calls")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters must come in a fixed order, which a set does not have")
        params = [given] if isinstance(given, Tensor) else list(given)
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"an optimizer takes tensors, got a {type(param).__name__}")
            if not param.is_leaf or _C._recorder_of(param):
                raise ValueError("an optimizer can only change a leaf tensor, such as a Parameter")
        if len({*params, *self._parameters()}) != len(params) + len(self._parameters()):
            raise ValueError("a parameter appears more than once in the optimizer's groups")
        group = ParamGroup({**self.defaults, **param_group, "params": params})
        self._check_group(group.data)
        if group.schedule:
            self._attach(group.schedule)
        elif "lr" in group:
            checked_rate(group.data["lr"], type(self).__name__)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients: to None, or to zeros."""
        _C._zero_grad(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a `.grad`. Returns what `closure`, called first, did."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def minimize(self, loss: Tensor) -> None:
        """Update the parameters by the gradients of `loss`, without reading or writing `.grad`."""
        parameters = self._parameters()
        if not _recording.is_building():
            parameters = [p for p in parameters if p.requires_grad]
        with _recording.updating():
            try:
                values, flags = _differentiate([loss], [None], parameters, True, False)
            except RuntimeError as error:
                if "freed" not in str(error) or isinstance(error, _C.TraceError):
                    raise
                raise RuntimeError(
                    "minimize: backward() has freed the graph of this loss. minimize() goes "
                    "backward itself; after backward(), call step()"
                ) from None
            if all(value is None for value in values):
                raise RuntimeError(
                    "minimize: the loss depends on none of the optimizer's parameters"
                )
            self._update_with({p: pair for p, *pair in zip(parameters, values, flags, strict=True)})

    def learning_rate_var(self, program: Program) -> Tensor | None:
        """The variable that holds the first group's rate in `program`, if that has one."""
        values = program._recording.rates.get(self._rate_owner(0))
        return None if values is None else values.tensor

    def state_dict(self) -> dict[str, Any]:
        """The state, settings and schedules, with numbers in place of the parameters."""
        numbers = {param: number for number, param in enumerate(self._parameters())}
        groups = []
        for group in self.param_groups:
            groups.append({**group, "params": [numbers[param] for param in group["params"]]})
            if group.schedule:
                groups[-1]["schedule"] = group.schedule.state_dict()
        return {
            "state": {numbers[p]: dict(s) for p, s in self.state.items() if p in numbers and s},
            "param_groups": groups,
            "num_updates": self._num_updates,
            "last_lr": self._last_lr,
        }

    @_recording.acts_at_once
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        saved = state_dict["param_groups"]
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved, self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"load_state_dict: the groups have {sizes[0]} parameters, not {sizes[1]}"
            )
        numbers = [number for group in saved for number in group["params"]]
        parameters = dict(zip(numbers, self._parameters(), strict=True))
        self._load_state({parameters[n]: copy.deepcopy(s) for n, s in state_dict["state"].items()})
        for group, settings in zip(self.param_groups, saved, strict=True):
            kept = {"params", "schedule", *(["lr"] if group.schedule else [])}
            group.data.update({k: v for k, v in settings.items() if k not in kept})
            if group.schedule and "schedule" in settings:
                group.schedule.load_state_dict(settings["schedule"])
        self._num_updates = state_dict.get("num_updates", 0)
        self._last_lr = state_dict.get("last_lr")

    def _load_state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        self.state.clear()
        self.state.update(state)

    def _check_group(self, settings: dict[str, Any]) -> None:
        """Raise if a setting is out of range."""

    def _update_with(self, grads: dict[Tensor, list[Tensor | None]]) -> None:
        """Update by these gradients and their `present` flags, rather than by `.grad`."""
        raise NotImplementedError(f"{type(self).__name__} does not support minimize()")

    def _parameters(self) -> list[Tensor]:
        if _recording.active and _recording.state.recording:
            _recording.state.recording.watch(self.param_groups)
        return [param for group in self.param_groups for param in group["params"]]

    def _attach(self, schedule: LearningRateDecay) -> None:
        owner = schedule._owner and schedule._owner()
        if owner is not None and owner is not self:
            raise ValueError("this schedule already drives another optimizer; pass decay.clone()")
        schedule._owner = weakref.ref(self)

    def _rate_owner(self, group: int) -> object:
        """What identifies the variable of a group's rate within a program."""
        return self.param_groups[group].schedule or (self, group)

    def _count_update(self, rate: float) -> None:
        self._num_updates += 1
        self._last_lr = rate
        for schedule in {group.schedule for group in self.param_groups}:
            if schedule:
                schedule._updated()

    def _snapshot(self) -> Callable[[], None]:
        """A function that restores the state and the counts, but leaves the settings alone."""
        state = {param: copy.deepcopy(entry) for param, entry in self.state.items()}
        counts = self._num_updates, self._last_lr

        def restore() -> None:
            self._load_state({param: copy.deepcopy(entry) for param, entry in state.items()})
            self._num_updates, self._last_lr = counts

        return restore
