"""Loss scaling. Its numbers are tensors on the host, so that a trace treats them as data."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import CPU, DeviceLike
from minigrad._system.interrupts import uninterrupted
from minigrad.autograd import _marks, no_grad

if TYPE_CHECKING:
    from minigrad.optim import Optimizer

# By key of the state dict.
_DTYPES = {
    "scale": _C.float32,
    "growth_factor": _C.float64,
    "backoff_factor": _C.float64,
    "growth_interval": _C.int64,
    "_growth_tracker": _C.int64,
}


class _Check:
    """Whether one optimizer's gradients were finite.

    In a list, `stepped` stands for its step, and `outdated` for a loss that was scaled after that.
    """

    def __init__(self, optimizer: Optimizer, device: _C.device) -> None:
        self.optimizer = optimizer
        with _recording.using(None):
            self.finite = _C._full((), True, _C.bool, device)
        self.stepped, self.outdated = object(), object()
        self.handles: list[Any] = []  # of hooks that wait for more scaled gradients

    def stop_waiting(self) -> None:
        while self.handles:
            self.handles.pop().remove()


_MISSED = object()  # in the same list: an update() has been left out


# What a scaler's `_done` will be at this point of a run of the trace.
_traced: weakref.WeakKeyDictionary[_recording.Recording, dict[GradScaler, list[object]]]
_traced = weakref.WeakKeyDictionary()


class _Passing(threading.local):
    """The latest backward pass that went through a scaled loss, and the scaler of that."""

    reached: object = object()
    scaler: GradScaler | None = None


_passing = _Passing()


def scaler_of_pass() -> GradScaler | None:
    """During a backward pass, the scaler whose factor its gradients have."""
    return _passing.scaler if _passing.reached is _marks._state.reached else None


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    if hasattr(optimizer, "_parameters"):
        return optimizer._parameters()
    return [param for group in optimizer.param_groups for param in group["params"]]


class GradScaler:
    """Multiplies the loss, so that float16 gradients do not vanish, and skips steps that overflow.

    An overflow multiplies the scale by `backoff_factor`, and `growth_interval` updates without one
    by `growth_factor`. It serves tensors on any device, whatever `device` is.
    """

    def __init__(
        self,
        device: DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str | _C.device):
            raise TypeError(f"GradScaler: expected a device as the first argument, got {device!r}")
        if enabled:
            _recording.refuse_in_trace("create a GradScaler", "Create it before the first call")
            if not (growth_factor > 1 and backoff_factor < 1):
                raise AssertionError("GradScaler: needs growth_factor > 1 and backoff_factor < 1")
        self._enabled, self._has_scaled = bool(enabled), False
        numbers = init_scale, growth_factor, backoff_factor, growth_interval, 0
        with _recording.using(None):
            self._state = {
                key: _C._full((), number, dtype, CPU)
                for (key, dtype), number in zip(_DTYPES.items(), numbers, strict=True)
            }
        self._checks: dict[int, _Check] = {}  # by the id of the optimizer
        self._done: list[object] = []  # the checks and steps since update()

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each in a sequence, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._has_scaled = True
            self._forget_abandoned()
            loss = outputs * self._scale_on(outputs.device)
            if _marks.in_use and loss.requires_grad:
                _marks.mark(loss, self._note_pass)
            return loss
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale: expected a tensor or an iterable of them, got {outputs!r}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @uninterrupted
    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, say to clip them. At most once a step."""
        if not self._enabled:
            return
        check = self._check_of(optimizer)
        done = self._progress_of(check)
        if not self._has_scaled:
            raise AssertionError("GradScaler: nothing was scaled; call scale(loss).backward()")
        if check.stepped in done:
            raise RuntimeError("unscale_() is being called after step(); call update() first")
        if check in done:
            raise RuntimeError("unscale_() has already been called on this optimizer; call step()")
        grads = _C._existing_grads(_parameters(optimizer))
        if any(grad.dtype is _C.float16 for grad in grads):
            raise ValueError("cannot unscale FP16 gradients; keep the parameters in float32")
        inverse = functools.cache(lambda device: 1 / self._scale_on(device))
        for grad in grads:
            grad.mul_(inverse(grad.device))
        if grads:
            self._run_check(check, grads)

    @uninterrupted
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that has not been done, and step unless a gradient is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or (args and callable(args[0])):
            raise RuntimeError("GradScaler.step: a closure is not supported")
        check = self._check_of(optimizer)
        if check.stepped in self._progress_of(check):
            raise RuntimeError("step() has already been called since the last update()")
        if check not in self._progress():
            self.unscale_(optimizer)
        if check not in self._progress():
            raise AssertionError("No inf checks were recorded: the optimizer has no gradients")
        return self._gated_step(check, optimizer, args, kwargs)

    @uninterrupted
    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale, or set it, once all optimizers have stepped."""
        if not self._enabled:
            return
        flags = [each.finite for each in self._progress() if isinstance(each, _Check)]
        scale, growth, backoff, interval, count = self._state.values()
        if isinstance(new_scale, Tensor):
            if new_scale.numel() != 1 or new_scale.requires_grad:
                raise AssertionError("update: new_scale must have one element and no gradient")
            scale.copy_(new_scale.reshape(()))
        elif new_scale is not None:
            scale.copy_(float(new_scale))
        elif not flags:
            raise AssertionError("No inf checks were recorded prior to update(); call step() first")
        else:
            finite = functools.reduce(Tensor.__and__, (_C._transfer(f, CPU) for f in flags))
            clean, grown = _C.where(finite, count + 1, 0), (scale * growth).float()
            is_due = finite & (clean >= interval)
            kept = _C.where(finite, scale, (scale * backoff).float())
            scale.copy_(_C.where(is_due & grown.isfinite(), grown, kept))
            count.copy_(_C.where(is_due, 0, clean))
        self._set_progress([])

    # ---- Settings and state ----

    def is_enabled(self) -> bool:
        """Whether it does anything. If not, `step` is the optimizer's own."""
        return self._enabled

    def get_scale(self) -> float:
        """The scale, which is lower after an `update` that followed a skipped step."""
        return float(self._state["scale"]) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by when it grows."""
        return float(self._state["growth_factor"])

    def set_growth_factor(self, new_factor: float) -> None:
        """Set what the scale is multiplied by when it grows."""
        self._state["growth_factor"].copy_(new_factor)

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return float(self._state["backoff_factor"])

    def set_backoff_factor(self, new_factor: float) -> None:
        """Set what the scale is multiplied by after an overflow."""
        self._state["backoff_factor"].copy_(new_factor)

    def get_growth_interval(self) -> int:
        """After how many updates without an overflow the scale grows."""
        return int(self._state["growth_interval"])

    def set_growth_interval(self, new_interval: int) -> None:
        """Set after how many updates without an overflow the scale grows."""
        self._state["growth_interval"].copy_(new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count as numbers; empty if it is disabled."""
        return {key: value.item() for key, value in self._state.items() if self._enabled}

    @_recording.acts_at_once
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, this class's or PyTorch's. If it fails, nothing changes."""
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("load_state_dict: the state is empty, as a disabled GradScaler's is")
        values = [_C._full((), float(state_dict[k]), dtype, CPU) for k, dtype in _DTYPES.items()]
        for tensor, value in zip(self._state.values(), values, strict=True):
            tensor.copy_(value)

    # ---- For the Trainer, which unscales by itself ----

    def _scale_on(self, device: _C.device) -> Tensor:
        self._refuse_program()
        return _C._transfer(self._state["scale"], device)

    def _step_if_finite(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        check = self._check_of(optimizer)
        with no_grad():
            self._run_check(check, _C._existing_grads(_parameters(optimizer)))
        return self._gated_step(check, optimizer, (), kwargs)

    # ---- Checks and steps ----

    def _note_pass(self) -> None:
        _passing.reached, _passing.scaler = _marks._state.reached, self

    def _check_of(self, optimizer: Optimizer) -> _Check:
        if id(optimizer) not in self._checks:
            params = _parameters(optimizer)
            self._checks[id(optimizer)] = _Check(optimizer, params[0].device if params else CPU)
        return self._checks[id(optimizer)]

    def _forget_abandoned(self) -> None:
        """After Ctrl-C between `unscale_` and the update, new gradients have to be unscaled too."""
        for check in [each for each in self._progress() if isinstance(each, _Check)]:
            if check.stepped in self._progress():
                if check.outdated not in self._progress():
                    self._set_progress([*self._progress(), check.outdated])
                continue
            params = _parameters(check.optimizer)
            if not _C._existing_grads(params):
                self._set_progress([each for each in self._progress() if each is not check])
            elif not _recording.is_tracing():
                check.stop_waiting()
                hook = functools.partial(self._scale_again, check)
                check.handles += (p.register_hook(hook) for p in params if p.requires_grad)
            elif check in self._done:
                _recording.refuse("GradScaler has gradients that were unscaled, but had no step")

    @uninterrupted
    @no_grad()
    def _scale_again(self, check: _Check, _: Tensor) -> None:
        """A scaled gradient is about to join the unscaled ones."""
        check.stop_waiting()
        if check in self._done and check.stepped not in self._done:
            for grad in _C._existing_grads(_parameters(check.optimizer)):
                grad.mul_(self._scale_on(grad.device))
            self._done.remove(check)

    def _progress_of(self, check: _Check) -> list[object]:
        """Ctrl-C may have come before `update()`. A loop that never calls that still raises."""
        if check.outdated in (done := self._progress()) and _MISSED not in done:
            old = [each for each in self._checks.values() if each.outdated in done]
            gone = [x for each in old for x in (each, each.stepped, each.outdated)]
            self._set_progress([*(x for x in done if x not in gone), _MISSED])
        return self._progress()

    def _run_check(self, check: _Check, grads: list[Tensor]) -> None:
        device = check.finite.device
        zeros = [_C._transfer((grad - grad).sum(), device) for grad in grads]  # or else NaN
        check.finite.copy_(_C.stack(zeros).sum() == 0 if zeros else True)
        self._set_progress([*self._progress(), check])

    def _gated_step(self, check: _Check, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not _recording.is_tracing():
            check.stop_waiting()
            result = optimizer.step(*args, **kwargs) if check.finite else None
        elif not hasattr(type(optimizer), "_gated"):
            _recording.refuse("GradScaler can compile only a built-in first-order optimizer's step")
        else:
            with optimizer._gated(check.finite):  # type: ignore[attr-defined]
                result = optimizer.step(*args, **kwargs)
        self._set_progress([*self._progress(), check.stepped])
        return result

    def _refuse_program(self) -> None:
        if _recording.active and _recording.is_building():
            _recording.refuse(
                "GradScaler works on .grad, which a Program does not have. Use compile(), or "
                "bfloat16, which needs no scaling"
            )

    def _progress(self) -> list[object]:
        """`_done`. A trace is guarded on it, and changes a copy, which each run then assigns."""
        self._refuse_program()
        if (recording := _recording.state.recording) is None:
            return self._done
        recording.watch(self)
        recording.depend_on(self, "_done")
        return _traced.setdefault(recording, {}).setdefault(self, list(self._done))

    def _set_progress(self, done: list[object]) -> None:
        self._progress()[:] = done
        if (recording := _recording.state.recording) is not None:
            recording.defer(lambda _: self._done.__setitem__(slice(None), done))
