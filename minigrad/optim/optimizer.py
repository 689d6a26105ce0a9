"""The base of all optimizers: parameter groups, the count of updates, and saved state."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._system.interrupts import uninterrupted
from minigrad._system.lacking import explain_in_class
from minigrad.autograd import _marks
from minigrad.autograd._gradients import differentiate
from minigrad.lr._decay import Commit, LearningRateDecay
from minigrad.lr._settings import checked_rate
from minigrad.optim._groups import ParamGroup, take_back

__all__ = ["Optimizer", "required"]

required: Any = object()  # as a default: each group has to give this setting

_State = defaultdict[Tensor, dict[str, Any]]
_Pairs = list[tuple[Tensor, Tensor]]
# By parameter: its gradient, and a flag if only a run can tell whether that exists.
_Gradients = dict[Tensor, tuple[Tensor, Tensor | None]]

# The steps that a program can hold, and those that already refuse to be recorded.
_managed_steps: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def _refuse_recording(optimizer: Optimizer) -> None:
    if _recording.active and _recording.state.recording:
        _recording.refuse(
            f"{type(optimizer).__name__}.step() is written in Python, so a program would freeze "
            "its rates and counts. Compile only the forward and backward passes and call step() "
            "between the calls, or use a built-in first-order optimizer"
        )


def _eager_only(step: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `step` that is written in Python one update, which a signal does not cut short."""

    @functools.wraps(step)
    def counted(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        _refuse_recording(self)
        return (whole if self._applied is None else step)(self, *args, **kwargs)  # or via super()

    @uninterrupted
    def whole(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        groups, count = self._groups(), self._num_updates
        rates = [group._next_rate() if _has_rate(group) else None for group in groups]
        for group in groups:
            group._rate_was_read = False
        clocks = [(schedule, schedule._clock) for schedule in self._schedules]
        had_grads = _has_grads(groups)
        applied = self._applied = {}
        try:
            result = step(self, *args, **kwargs)
            # A subclass of a built-in optimizer may skip the built-in step, or replace it.
            if not applied and (
                any(group._rate_was_read for group in groups)
                or (not self._built_in and (had_grads or rates[0] is None or _has_grads(groups)))
            ):
                applied["rate"] = rates[0]
            return result
        finally:
            self._applied = None
            if applied:
                self._num_updates, self._last_lr = count + 1, applied["rate"]
                for schedule, clock in clocks:
                    if schedule._clock == clock:  # or else a wrapped optimizer has moved it
                        vars(schedule)["_clock"] += schedule._per_update()

    _managed_steps.add(counted)
    return counted


def _has_rate(group: ParamGroup) -> bool:
    return isinstance(group.data.get("lr"), int | float | Tensor | LearningRateDecay)


def _has_grads(groups: list[ParamGroup]) -> bool:
    return any(param.grad is not None for group in groups for param in group.data["params"])


def _copied(value: Any, like: Tensor | None = None) -> Any:
    """A deep copy of some state: counts aside, on the device of `like`, and floats as its dtype.

    Nothing is narrowed to 16 bits, where a moment would underflow.
    """
    if isinstance(value, Tensor):
        like = value if like is None else like
        converts = like.is_floating_point() and value.is_floating_point()
        is_16_bit = like.dtype.itemsize == 2 and value.dtype is not like.dtype
        dtype = _C.float32 if is_16_bit else like.dtype
        return value.detach().to(like.device, dtype if converts else None, copy=True)
    if type(value) is dict:
        return {k: _copied(v, None if k == "step" else like) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, like) for item in value)
    return copy.deepcopy(value)


class Optimizer:
    """Changes parameters by their gradients. `params` are tensors, or dicts that are groups.

    A subclass defines `step`, as it would for PyTorch. That runs in eager mode only.
    """

    _built_in: ClassVar[bool] = False  # its own step makes the `_counts`

    # Defaults, since an optimizer that wraps another often skips this class's constructor.
    _num_updates = 0
    _last_lr: float | None = None
    _schedules: tuple[LearningRateDecay, ...] = ()
    _applied: dict[str, Any] | None = None  # during a step in Python, its latest update's "rate"

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        _recording.refuse_in_trace("create an optimizer", "Create it before the first call")
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or dicts, not one tensor")
        groups = list(_ordered(params))
        if not groups:
            raise ValueError("the optimizer got an empty parameter list")
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = []
        self._state: _State = defaultdict(dict)
        try:
            for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
                self.add_param_group(group)
        except BaseException:
            for schedule in self._schedules:
                del vars(schedule)["_owner"]
            raise
        _recording.note_created(self)

    def __init_subclass__(cls, _records_step: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _records_step:
            _managed_steps.add(cls.step)
        elif cls.step not in _managed_steps:
            cls.step = _eager_only(cls.step)  # type: ignore[method-assign]

    @property
    def state(self) -> _State:
        """What the optimizer remembers for each parameter."""
        _recording.refuse_in_trace("use optimizer.state", "Use it between calls")
        self._show_state()
        self._expose_state()
        return self._state

    @state.setter
    def state(self, state: _State) -> None:
        _recording.refuse_in_trace("assign optimizer.state", "Assign it between calls")
        self._state = state
        self._expose_state()

    @property
    def num_updates(self) -> int:
        """How many updates have been applied."""
        _recording.refuse_in_trace("read optimizer.num_updates", "Read it between calls")
        return self._num_updates

    @num_updates.setter
    def num_updates(self, count: int) -> None:
        _recording.refuse_in_trace("assign optimizer.num_updates", "Assign it between calls")
        self._num_updates = count

    @property
    def last_lr(self) -> float | None:
        """The first group's rate in the latest update."""
        _recording.refuse_in_trace("read optimizer.last_lr", "Read it between calls")
        return self._last_lr

    @last_lr.setter
    def last_lr(self, rate: float | None) -> None:
        _recording.refuse_in_trace("assign optimizer.last_lr", "Assign it between calls")
        self._last_lr = rate

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add `param_group["params"]`, with settings of their own where the dict has any."""
        _recording.refuse_in_trace("add a parameter group", "Add it between calls")
        if not isinstance(param_group, Mapping):
            raise TypeError(f"a parameter group is a dict, got a {type(param_group).__name__}")
        if isinstance(param_group, dict):
            take_back(param_group)
        given = param_group.data if isinstance(param_group, ParamGroup) else param_group
        settings = {"params": None, **self.defaults, **given}
        if (params := given.get("params")) is None:
            raise ValueError("a parameter group needs the key 'params'")
        if inspect.isgenerator(params) and inspect.getgeneratorstate(params) == inspect.GEN_CLOSED:
            raise ValueError("the generator of a group's parameters is used up; call it again")
        params = [params] if isinstance(params, Tensor) else list(_ordered(params))
        if params and all(isinstance(item, tuple) for item in params):
            settings["param_names"], params = map(list, zip(*params, strict=True))
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"an optimizer takes tensors, got a {type(param).__name__}")
            if _C._recorder_of(param):
                raise ValueError("an optimizer cannot change a variable; wrap it in nn.Parameter")
            if not param.is_leaf:
                raise ValueError("an optimizer can only change a leaf tensor, such as a Parameter")
        if len(set(params)) != len(params) or not set(params).isdisjoint(self._parameters()):
            raise ValueError("a parameter appears more than once in the optimizer's groups")
        group = self._new_group({**settings, "params": params})
        if isinstance(param_group, ParamGroup):  # a wrapper's settings must reach what it wraps
            param_group._write({name: group.data[name] for name in group.keys() - given.keys()})
            param_group.schedule, group = group.schedule, param_group
        elif isinstance(param_group, dict):
            group._move_into(param_group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients: to None, or to zeros."""
        if _recording.active:
            return _C._zero_grad(self._parameters(), set_to_none)
        for group in self.param_groups:
            _C._zero_grad(
                (group.data if type(group) is ParamGroup else group)["params"], set_to_none
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a `.grad`. Returns what `closure`, called first, did."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def minimize(
        self, loss: Tensor, *, grad_clip: Callable[[_Pairs], _Pairs] | None = None
    ) -> None:
        """Update the parameters by the gradients of `loss`, without reading or writing `.grad`.

        `grad_clip`, such as an `nn.ClipGradByGlobalNorm`, changes the gradients first.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"minimize: expected a tensor as the loss, got {type(loss).__name__}")
        if grad_clip is not None and not callable(grad_clip):
            raise TypeError(f"minimize: expected an nn.ClipGradBy... object, got {grad_clip!r}")
        parameters = self._parameters()
        if not _recording.is_building():  # a program looks at requires_grad in each run
            parameters = [param for param in parameters if param.requires_grad]
        with _recording.updating():
            try:
                (values, flags), models = _marks.watched(
                    differentiate, [loss], [None], parameters, True, False
                )
            except RuntimeError as error:
                if "freed" not in str(error):
                    raise
                raise type(error)(
                    "minimize: backward() has freed the graph of this loss. minimize() goes "
                    "backward itself; after backward(), call step()"
                ) from None
            for model in models:
                model._after_gradients(parameters, values, flags)
            pairs = [(p, g) for p, g in zip(parameters, values, strict=True) if g is not None]
            if not pairs:
                raise RuntimeError("minimize: the loss depends on none of these parameters")
            if grad_clip is not None:
                pairs = grad_clip(pairs)
            flag_of = dict(zip(parameters, flags, strict=True))
            self._update_with({param: (grad, flag_of[param]) for param, grad in pairs})

    def learning_rate_var(self, program: _recording.Recorded) -> Tensor | None:
        """The variable that holds the first group's rate in `program`, if that has one."""
        values = program._recording.variables.get(self._groups()[0]._rate_key)
        return None if values is None else values.tensor

    @_recording.acts_at_once
    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, settings and schedules, with numbers in place of the parameters."""
        _recording.refuse_in_trace("save an optimizer's state", "Save it between calls")
        self._show_state()
        numbers = {param: number for number, param in enumerate(self._parameters())}
        state = {
            numbers.get(key, key): _copied(entry)
            for key, entry in self._state.items()
            if not isinstance(key, Tensor) or (key in numbers and entry)
        }
        counts = {"num_updates": self._num_updates, "last_lr": self._last_lr}
        return {"state": state, "param_groups": self._saved_groups(), **counts}

    def _saved_groups(self) -> Any:
        numbers, groups = {param: number for number, param in enumerate(self._parameters())}, []
        for group in self._groups():
            groups.append({**group, "params": [numbers[param] for param in group["params"]]})
            if group.schedule is not None:
                groups[-1]["schedule"] = group.schedule.state_dict()
        return _copied(groups)

    @_recording.acts_at_once
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, this class's or PyTorch's. If it fails, nothing changes."""
        _recording.refuse_in_trace("load an optimizer's state", "Load it between calls")
        if not isinstance(state_dict, Mapping) or {"state", "param_groups"} - state_dict.keys():
            raise ValueError("load_state_dict: expected a dict with 'state' and 'param_groups'")
        saved, groups = state_dict["param_groups"], self._groups()
        theirs, ours = ([len(group["params"]) for group in each] for each in (saved, groups))
        if theirs != ours:
            raise ValueError(f"load_state_dict: the groups have {theirs} parameters, not {ours}")
        commits: list[Commit] = []
        by_rate: dict[int, Any] = {}
        for group, settings in zip(groups, saved, strict=True):
            schedule = settings.get("schedule")
            if by_rate.setdefault(group._rate_key, schedule) != schedule:
                raise ValueError(
                    "load_state_dict: groups share a schedule, but their states differ"
                )
            self._plan_group_load(group, settings, commits)

        numbers = [number for group in saved for number in group["params"]]
        parameters = dict(zip(numbers, self._parameters(), strict=True))
        state = {}
        for key, entry in state_dict["state"].items():
            if (param := parameters.get(key)) is not None:
                state[param] = _copied(dict(entry), param)
                self._check_saved_entry(param, state[param])
            elif isinstance(key, int) or self._built_in:
                raise ValueError(f"load_state_dict: no group has the parameter {key!r}")
            else:
                state[key] = _copied(entry)
        counts = int(state_dict.get("num_updates", 0)), state_dict.get("last_lr")

        @uninterrupted
        def load() -> None:
            for commit in commits:
                commit()
            self._replace_state(state)
            self._num_updates, self._last_lr = counts

        load()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for schedule in self._schedules:
            vars(schedule).setdefault("_owner", weakref.ref(self))
        _recording.note_created(self)

    def __repr__(self) -> str:
        lines = [
            ", ".join(
                f"{len(value)} parameters" if name == "params" else f"{name}={value!r}"
                for name, value in group.data.items()
            )
            for group in self._groups()
        ]
        return "\n    ".join([f"{type(self).__name__}(", *lines]) + "\n)"

    # ---- Groups ----

    def _groups(self) -> list[ParamGroup]:
        """`param_groups`, with a group in place of any plain dict that a user has put there."""
        groups = self.param_groups
        for index, group in enumerate(groups):
            if type(group) is not ParamGroup:
                given: Any = group
                take_back(given)
                groups[index] = self._new_group(dict(given))
                groups[index]._move_into(given)
        return groups

    def _new_group(self, settings: dict[str, Any]) -> ParamGroup:
        for name, value in {**self.defaults, **settings}.items():
            if settings.setdefault(name, value) is required:
                raise ValueError(f"{type(self).__name__}: a parameter group lacks {name}")
        group = ParamGroup(settings)
        self._check_group(group)
        schedule = group.schedule
        in_use = [each.schedule for each in self.param_groups if type(each) is ParamGroup]
        if schedule is not None and all(schedule is not own for own in (*in_use, *self._schedules)):
            clock = schedule._clock, schedule.begin, schedule._increment, schedule.interval
            schedule._check_clock(*clock)  # a dataclass may have a field with one of these names
            if schedule._owner is not None and schedule._owner() is not self:
                raise ValueError("this schedule is another optimizer's; pass decay.clone()")
            vars(schedule)["_owner"] = weakref.ref(self)
            self._schedules += (schedule,)
        return group

    def _check_group(self, group: ParamGroup) -> None:
        """Raise if a setting is out of range."""
        if group.schedule is None and (self._built_in or _has_rate(group)):
            checked_rate(group.data["lr"], self)

    def _parameters(self) -> list[Tensor]:
        groups = self._groups()
        if _recording.active and _recording.state.recording:
            _recording.state.recording.depend_on(self, "param_groups")
        return [param for group in groups for param in group["params"]]

    # ---- Updates ----

    def _update_with(self, grads: _Gradients) -> None:
        """Update by these gradients. `step` finds them in `.grad`, which is put back afterwards."""
        _refuse_recording(self)
        before = {param: param.grad for param in self._parameters()}
        try:
            for param in before:
                param.grad = grads[param][0].clone() if param in grads else None
            self.step()
        finally:
            for param, grad in before.items():
                param.grad = grad

    def _counts(self, rate: float | None) -> list[_recording.Count]:
        """What an update at this rate changes on the host."""
        if self._applied is not None:
            return [(self._applied, "rate", rate, False)]
        own = self.__dict__
        counts = [(own, "_num_updates", 1, True), (own, "_last_lr", rate, False)]
        for schedule in self._schedules:
            counts.append((schedule.__dict__, "_clock", schedule._per_update(), True))
        return counts

    # ---- State ----

    def _show_state(self) -> None:
        """Bring `_state` up to date, if a signal has ended a first update before that."""

    def _expose_state(self) -> None:
        """Called when `_state` comes from, or gets into, a user's hands."""

    def _check_saved_entry(self, param: Tensor, entry: dict[str, Any]) -> None:
        """Raise if this is not the state of such a parameter."""

    def _check_saved_group(self, settings: dict[str, Any]) -> None:
        """Raise if these are another optimizer's settings."""

    def _require_saved(self, names: list[str], saved: dict[str, Any]) -> None:
        if missing := [name for name in names if saved.get(name) is None]:
            raise ValueError(
                f"load_state_dict: {type(self).__name__} needs {missing}; is this the state of "
                "another kind of optimizer?"
            )

    def _plan_group_load(
        self, group: ParamGroup, saved: Mapping[str, Any], commits: list[Commit]
    ) -> None:
        settings = {name: _copied(saved[name]) for name in saved if name != "params"}
        self._check_saved_group(settings)
        if group.schedule is not None:
            settings.pop("lr", None)
            if "schedule" in settings:
                group.schedule._plan_load(settings.pop("schedule"), commits)
        elif "schedule" in settings and "schedule" not in group:
            raise ValueError(
                "load_state_dict: a saved group has a schedule, but this one has a plain rate. "
                "Give the optimizer that schedule, or delete the group's 'schedule' entry"
            )
        self._check_group(ParamGroup({**group.data, **settings}))
        commits.append(lambda: group._write(settings))

    def _replace_state(self, state: Mapping[Tensor, dict[str, Any]]) -> None:
        self._state.clear()
        self._state.update(state)

    def _snapshot(self) -> Commit:
        """A function that restores the state and the counts, but leaves the settings alone."""
        state = _copied(dict(self._state))
        counts = self._num_updates, self._last_lr

        def restore() -> None:
            self._replace_state(_copied(state))
            self._num_updates, self._last_lr = counts

        return restore


def _ordered(items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, set | frozenset):
        raise TypeError("parameters must come in a fixed order, which a set does not have")
    return items


explain_in_class(
    Optimizer,
    [
        f"register_{at}_{when}_hook"
        for at in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ],
)
