"""Optimizers whose update is one native kernel for all the parameters of a group.

All that changes between updates is data: rates, settings, counts and moments live in tensors that
stay the same objects for good. So a program records the update once, and the host only writes the
rates and settings before each run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._creation import zeros, zeros_like
from minigrad._recording import HostValues, Recording
from minigrad.autograd import enable_grad
from minigrad.optim._groups import ParamGroup
from minigrad.optim.optimizer import Optimizer


class _GroupData(dict[Tensor, list[Tensor]]):
    """A group's tensors. It maps a parameter to its step count and slots, made on first use."""

    def __init__(self, optimizer: FusedOptimizer, group: ParamGroup) -> None:
        self.kind, self.group = type(optimizer), group
        self.written: tuple[float, ...] = ()
        self.settings = HostValues((len(self.kind._settings(group.data)),))
        self.rate = HostValues()  # for eager mode; each program has its own
        self.rate_value = 0.0

    def __missing__(self, param: Tensor) -> list[Tensor]:
        with _recording.using(None):
            self[param] = [zeros((), dtype=_C.int64), *(zeros(0) for _ in self.kind._slots)]
            self.fit(param)
        return self[param]

    def fit(self, param: Tensor) -> None:
        """Give memory to the slots that the settings need. The others stay empty."""
        for name, slot in zip(self.kind._slots, self[param][1:], strict=True):
            if slot.shape == (0,) and self.kind._needs(name, self.group.data):
                slot.data = zeros_like(param) + self.kind._initial(name, self.group.data)

    def refresh(self) -> None:
        settings = self.kind._settings(self.group.data)
        if settings != self.written:
            self.kind._check_group(self.group.data)
            with _recording.using(None):
                for param in self:
                    self.fit(param)
            self.settings.array[:] = self.written = settings
        self.rate_value = self.group.rate()


class FusedOptimizer(Optimizer):
    _kernel: ClassVar[str]
    _slots: ClassVar[tuple[str, ...]]

    @staticmethod
    def _settings(group: dict[str, Any]) -> tuple[float, ...]:
        """The settings in the kernel's order."""
        raise NotImplementedError

    @staticmethod
    def _check_group(settings: dict[str, Any]) -> None:
        raise NotImplementedError

    @staticmethod
    def _needs(slot: str, group: dict[str, Any]) -> bool:
        return True

    @staticmethod
    def _initial(slot: str, group: dict[str, Any]) -> float:
        return 0.0

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self._data: list[_GroupData] = []
        self._shown: set[Tensor] = set()  # the parameters whose tensors `state` has shown
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._data.append(_GroupData(self, self.param_groups[-1]))

    # ---- Updates ----

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        self._update_with(None)
        return loss

    def _prepare(self) -> None:
        if self._shown or self._state:
            self._adopt_state()
        for data in self._data:
            data.refresh()

    def _update_with(self, grads: dict[Tensor, list[Tensor | None]] | None) -> None:
        recording = _recording.state.recording if _recording.active else None
        if recording:
            return self._record_update(recording, grads)
        self._prepare()
        applied = False
        for data in self._data:
            data.rate.array.fill(data.rate_value)
            applied |= bool(self._update_group(data, data.rate.tensor, grads))
        if applied:
            self._count_update(self._data[0].rate_value)

    def _update_group(
        self, data: _GroupData, rate: Tensor, grads: dict[Tensor, list[Tensor | None]] | None
    ) -> bool | Tensor:
        params, given = data.group.data["params"], None
        if grads is not None:
            params = [param for param in params if param in grads]
            given = [grads[param][0] for param in params], [grads[param][1] for param in params]
        return _C._update(self._kernel, rate, data.settings.tensor, params, data, given)

    def _record_update(
        self, recording: Recording, grads: dict[Tensor, list[Tensor | None]] | None
    ) -> None:
        if self in recording.updated:
            _recording.refuse(
                "one optimizer can update only once in a program or a compiled call, since its "
                "rate is set before the run. Make each update a call of its own"
            )
        if _C._in_body():
            _recording.refuse("the body of cond() or while_loop() cannot step an optimizer")
        owners = [self._rate_owner(index) for index in range(len(self._data))]
        if recording.moved_rates & {self, *owners}:
            _recording.refuse(
                "this call changes the rate before its update, but rates are set before a run. "
                "Step the scheduler after the optimizer, or outside the compiled function"
            )
        parameters, line = self._parameters(), _C._user_line()
        with _recording.using(None):
            self._prepare()
        results = [
            self._update_group(data, recording.rate_variable(owner, data.group.rate), grads)
            for data, owner in zip(self._data, owners, strict=True)
        ]
        recording.updated.add(self)

        def prepare() -> None:
            if len(self._data) != len(owners):
                raise _C.TraceError(
                    f"{line}: the optimizer has got another parameter group since this update of "
                    f"{len(parameters)} parameters was recorded. Build the program again"
                )
            self._prepare()

        def count(flags: list[Tensor]) -> None:
            if not flags or any(flags):
                self._count_update(self._data[0].rate_value)

        recording.preparations[self] = prepare
        flags = [result for result in results if isinstance(result, Tensor)]
        certain = any(result is True for result in results)
        if certain or flags:
            with _recording.updating():
                recording.defer(count, [] if certain else flags)

    # ---- `state` shows the same tensors, under PyTorch's names ----

    @property
    def state(self) -> defaultdict[Tensor, dict[str, Any]]:
        """What the optimizer remembers for each parameter that it has updated."""
        state = super().state
        with _recording.using(None):
            self._adopt_state()
            for data in self._data:
                for param, (step, *slots) in data.items():
                    if step.item() > 0 or param in self._shown:
                        state[param]["step"] = step
                        named = zip(self._slots, slots, strict=True)
                        state[param].update({n: s for n, s in named if s.shape == param.shape})
                        self._shown.add(param)
        return state

    def _adopt_state(self) -> None:
        """Follow what a user has done to `state`: an entry that is gone starts again."""
        for data in self._data:
            for param in data.group.data["params"]:
                entry = self._state.get(param)
                if not entry and param in self._shown:
                    self._shown.remove(param)
                    data[param][0].zero_()
                    for slot in data[param][1:]:
                        slot.data = zeros(0)
                    data.fit(param)
                elif entry:
                    self._adopt_entry(param, entry, data[param])

    def _adopt_entry(self, param: Tensor, entry: dict[str, Any], tensors: list[Tensor]) -> None:
        entry.setdefault("step", 1)  # PyTorch's SGD keeps none
        for name, own in zip(("step", *self._slots), tensors, strict=True):
            given = entry.get(name)
            if given is None or given is own:
                continue
            if name == "step":
                own.fill_(int(given))
            else:
                own.data = given.detach().to(param.dtype, copy=True)
            entry[name] = own
        self._shown.add(param)

    def _load_state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        for param, entry in state.items():
            for name in self._slots:
                if entry.get(name) is not None and entry[name].shape != param.shape:
                    raise ValueError(
                        f"load_state_dict: '{name}' has shape {tuple(entry[name].shape)}, "
                        f"but its parameter has {tuple(param.shape)}"
                    )
        self.state.clear()
        self._adopt_state()
        self._state.update(state)
        self._adopt_state()
