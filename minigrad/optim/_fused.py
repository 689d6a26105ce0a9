"""Optimizers whose update is one native kernel for all the parameters of a group.

All that changes between updates is data: rates, settings, counts and moments live in tensors that
stay the same objects for good. So a program records the update once, and the host only writes the
rates and settings before each run.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._recording import Count, HostValues, Recording
from minigrad._system.validation import AT_LEAST_0, BELOW_1, FRACTION, Rule, check
from minigrad.autograd import enable_grad
from minigrad.lr._deferral import rate_variable, require_unmoved
from minigrad.optim import _tickets
from minigrad.optim._groups import ParamGroup
from minigrad.optim._slots import Slots
from minigrad.optim.optimizer import Optimizer, _Gradients

_FLAG = Rule("True or False", lambda x: x in (0, 1))
_RULES = {
    **dict.fromkeys(["maximize", "nesterov", "amsgrad", "centered"], _FLAG),
    "decoupled_weight_decay": _FLAG,
    "rho": FRACTION,
    "dampening": Rule("a finite number", lambda x: AT_LEAST_0.holds(abs(x))),
    "betas": Rule(
        f"two numbers, each {BELOW_1.expected}",
        lambda xs: len(xs) == 2 and BELOW_1.holds(xs[0]) and BELOW_1.holds(xs[1]),
    ),
}
_SPEED_OPTIONS = {"foreach", "fused", "capturable"}  # they tune PyTorch, and change no result
_SHARED_STEP = "a program can count only in a shared 'step' that is a 0-d int64 tensor"


class _Inputs:
    """What the host writes for the kernel call of one group."""

    def __init__(self, group: ParamGroup, names: tuple[str, ...]) -> None:
        self.group, self.read = group, operator.itemgetter(*names)
        self.written: tuple[Any, ...] = (None,) * len(names)
        self.settings = HostValues((len(names) + ("betas" in names) + 1,))  # and a ticket
        self.rate = HostValues()  # for eager mode; each program has its own
        self.rate_value = 0.0


def _list_guards(items: list[Any]) -> list[tuple[Any, ...]]:
    """For `_C._first_changed`, which is far quicker than a loop in Python."""
    return [(items, ..., len(items)), *((items, *pair) for pair in enumerate(items))]


class FusedOptimizer(Optimizer, _records_step=True):
    _built_in = True
    _kernel: ClassVar[str]
    _settings: ClassVar[tuple[str, ...]]  # in the kernel's order
    _slots: ClassVar[Mapping[str, str | None]]  # with the setting, if any, that calls for each
    _filled_with: ClassVar[str] = ""  # the setting that fresh slots hold, instead of zeros
    _shows_step: ClassVar[bool] = True
    _gate: Tensor | None = None

    def __init__(
        self, params: Iterable[Any], defaults: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._check_options(options)
        if unknown := options.keys() - _SPEED_OPTIONS - {"differentiable"}:
            raise TypeError(f"{type(self).__name__}: unexpected arguments {sorted(unknown)}")
        super().__init__(params, defaults)
        self._start()

    def _start(self) -> None:
        self._inputs: list[_Inputs] = []  # by the position of the group
        self._matched: list[ParamGroup] = []  # the `param_groups` that those were made for
        self._group_guards: list[tuple[Any, ...]] = []  # what that list held then
        self._tensors = Slots(type(self), self._state)
        self._due: list[Count] = []  # of the update under way; a GPU that refuses it empties this

    def __getstate__(self) -> dict[str, Any]:
        self._show_state()
        derived = ("_inputs", "_matched", "_group_guards", "_tensors", "_due")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a `.grad`. Returns what `closure`, called first, did."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        self._update(None)
        return loss

    # ---- Before an update ----

    def _match_groups(self) -> None:
        """Follow `param_groups`, which is a user's to change."""
        known = {id(inputs.group): inputs for inputs in self._inputs}
        self._inputs = [known.get(id(g)) or _Inputs(g, self._settings) for g in self._groups()]
        # A wrapper that shares the list may have added a group, and claimed its schedule.
        schedules = [group.schedule for group in self.param_groups]
        self._schedules = tuple({id(each): each for each in schedules if each is not None}.values())
        self._matched, self._group_guards = self.param_groups, _list_guards(self.param_groups)

    def _read_settings(self, groups: list[_Inputs]) -> None:
        for inputs in groups:
            if (settings := inputs.read(inputs.group.data)) != inputs.written:
                self._write(inputs, settings)

    def _follow_state(self) -> bool:
        """Bring the slots up to date, and say whether the layout of one has changed."""
        tensors = self._tensors
        if tensors.stale or (tensors.exposed and tensors.was_edited()):
            return tensors.follow_state(self._groups())
        return False

    def _write(self, inputs: _Inputs, settings: tuple[Any, ...]) -> None:
        written, numbers = list(inputs.written), list[float]()
        for index, name in enumerate(self._settings):
            if (value := settings[index]) != (old := written[index]):
                check(self, name, value, _RULES.get(name, AT_LEAST_0))
                # As floats, so that a list or a tensor that is changed in place differs from them.
                written[index] = tuple(map(float, value)) if name == "betas" else float(value)
                if value and not old:  # it may call for a slot
                    self._tensors.stale = True
            numbers += written[index] if name == "betas" else [written[index]]
        inputs.settings.array[:-1] = numbers
        inputs.written = tuple(written)

    def _announce(self, groups: list[_Inputs], rate: float) -> None:
        """Say how the next update counts, and give it a ticket."""
        if _C._cuda_is_initialized():
            ticket = _tickets.issue(self)
            for inputs in groups:
                inputs.settings.array[-1] = ticket
        self._due[:] = self._counts(rate)

    # ---- Updates ----

    @contextlib.contextmanager
    def _gated(self, gate: Tensor) -> Iterator[None]:
        """An update that is recorded within it happens only in the runs where `gate` is true."""
        self._gate = gate
        try:
            yield
        finally:
            del self._gate

    def _update_with(self, grads: _Gradients) -> None:
        super()._update_with(grads) if self._has_own_step() else self._update(grads)

    def _has_own_step(self) -> bool:
        return type(self).step is not FusedOptimizer.step

    def _update(self, grads: _Gradients | None) -> None:
        if _recording.active and (recording := _recording.state.recording):
            return self._record_update(recording, grads)
        if self._matched is not self.param_groups or _C._first_changed(self._group_guards, None):
            self._match_groups()
        groups = self._inputs
        self._read_settings(groups)
        self._follow_state()
        rows = []
        for inputs in groups:
            if (rate := inputs.group._next_rate()) != inputs.rate_value:
                inputs.rate.array[()] = inputs.rate_value = rate
            rows.append((inputs.rate.tensor, inputs.settings.tensor, inputs.group.data))
        self._announce(groups, groups[0].rate_value)
        if self._tensors.shared_steps:
            with self._tensors.counting_in_shared_steps():
                _C._update(self._kernel, rows, self._tensors, grads, None, self._due)
        else:
            _C._update(self._kernel, rows, self._tensors, grads, None, self._due)
        if self._tensors.unshown:
            self._tensors.show_updated()

    def _record_update(self, recording: Recording, grads: _Gradients | None) -> None:
        if self in recording.preparations:
            _recording.refuse(
                "one optimizer can update only once in a program or a compiled call, since its "
                "rate is set before the run. Make each update a call of its own"
            )
        if _C._in_body():
            _recording.refuse("the body of cond() or while_loop() cannot step an optimizer")
        self._parameters()  # a trace watches these, and is made again if they change
        groups = self.param_groups
        require_unmoved(recording, [*map(id, groups)])
        with _recording.using(None):
            self._match_groups()
            read_settings = recording.ahead(functools.partial(self._read_settings, self._inputs))
            read_settings()
            self._follow_state()
        if self._tensors.shared_steps:
            _recording.refuse(_SHARED_STEP)
        rows = []
        for inputs in self._inputs:
            group = inputs.group
            group._on_change = self._tensors.follow_setting
            group._require_own_schedule()
            rate = (
                rate_variable(recording, group._rate_key, group._next_rate)
                if group.schedule is None
                else group.schedule()
            )
            rows.append((rate, inputs.settings.tensor, group.data))
        happens = _C._update(self._kernel, rows, self._tensors, grads, self._gate)
        recording.training_only.add(self)
        first_rate = recording.variables[groups[0]._rate_key].items
        recording.preparations[self] = self._preparation(first_rate, read_settings)
        if happens is not False:
            with _recording.updating():
                flags = [happens] if isinstance(happens, Tensor) else []
                recording.defer((self._due, self._tensors.show_updated), flags)

    def _preparation(
        self, first_rate: Any, read_settings: Callable[[], None]
    ) -> Callable[[], None]:
        """What precedes each run of the update that has just been recorded."""
        line, is_trace = _C._user_line(), _recording.is_tracing()
        groups = self._inputs
        guards = [(vars(self), "param_groups", self._matched), *self._group_guards]
        # By group, since that moves to a new dict when the user's goes to another optimizer.
        items: list[tuple[ParamGroup, str, Any]] = []
        for group in [inputs.group for inputs in groups]:
            if group.schedule is not None:
                items.append((group, "lr", group.schedule))
            if not is_trace:
                items.append((group, "params", group["params"]))
                guards += _list_guards(group["params"])

        def prepare() -> None:
            has_changed = _C._first_changed(guards, None) is not None
            for group, key, value in items:
                has_changed |= group.data.get(key) is not value
            if has_changed:
                raise _C.TraceError(
                    f"{line}: the optimizer's groups or their parameters have changed since this "
                    "update was recorded. Build the program again"
                )
            read_settings()
            if self._follow_state() and is_trace:
                raise _C.TraceError(f"{line}: the state was laid out anew")  # so it is traced again
            if self._tensors.shared_steps:
                raise _C.TraceError(f"{line}: {_SHARED_STEP}")
            self._announce(groups, first_rate[0])

        return prepare

    # ---- Settings and state ----

    def _check_options(self, settings: Mapping[str, Any]) -> None:
        if settings.get("differentiable"):
            raise NotImplementedError(f"{type(self).__name__}: differentiable is not supported")

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        self._check_options(group.data)
        for name in filter(None, (*self._settings, self._filled_with)):
            check(self, name, group.data[name], _RULES.get(name, AT_LEAST_0))

    def _check_saved_group(self, settings: dict[str, Any]) -> None:
        # PyTorch has added flags over the years, so only those may be missing.
        self._require_saved([n for n in self._settings if _RULES.get(n) is not _FLAG], settings)

    def _check_saved_entry(self, param: Tensor, entry: dict[str, Any]) -> None:
        if entry and self._shows_step and not self._has_own_step():
            self._require_saved(["step", *(k for k, v in self._slots.items() if not v)], entry)
        self._tensors.check_entry(param, entry)

    def _show_state(self) -> None:
        self._tensors.show_updated()

    def _expose_state(self) -> None:
        self._tensors.state = self._state
        self._tensors.exposed = self._tensors.stale = True

    def _replace_state(self, state: Mapping[Tensor, dict[str, Any]]) -> None:
        super()._replace_state(state)
        self._tensors.unshown.clear()
        self._tensors.follow_state(self._groups())
