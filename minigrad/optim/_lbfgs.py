"""Limited-memory BFGS. It branches on the loss, so it runs in eager mode only."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops.creation import zeros_like
from minigrad._ops.products import dot
from minigrad._system.validation import COUNT, POSITIVE_COUNT, check, one_of
from minigrad.autograd import enable_grad, no_grad
from minigrad.lr import LearningRateDecay
from minigrad.optim._groups import ParamGroup
from minigrad.optim._line_search import Point, strong_wolfe
from minigrad.optim._slots import widened
from minigrad.optim.optimizer import Optimizer, _Gradients, _refuse_recording

_RULES = {
    "max_iter": COUNT,
    "max_eval": COUNT,
    "history_size": POSITIVE_COUNT,
    "line_search_fn": one_of(None, "strong_wolfe"),
}
_MIN_CURVATURE = 1e-10  # a flatter pair of steps and changes says nothing reliable


class _Objective:
    """The loss as a function of all parameters in one vector."""

    def __init__(self, params: list[Tensor], closure: Callable[[], Any]) -> None:
        self.params, self.closure = params, closure
        self.evaluations = 0

    def evaluate(self) -> tuple[Any, Tensor]:
        self.evaluations += 1
        with enable_grad():
            loss = self.closure()
        grads = [(zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.params]
        return loss, widened(_C.cat(grads))

    def move(self, direction: Tensor, distance: float) -> None:
        parts = direction.split([param.numel() for param in self.params])
        for param, part in zip(self.params, parts, strict=True):
            param.add_(part.view_as(param), alpha=distance)

    def probe(self, direction: Tensor, distance: float) -> Point:
        """Evaluate at some distance, and come back."""
        origin = [param.clone() for param in self.params]
        self.move(direction, distance)
        try:
            loss, grad = self.evaluate()
        finally:
            for param, value in zip(self.params, origin, strict=True):
                param.copy_(value)
        return Point(distance, float(loss), float(dot(grad, direction)), grad)


def _largest(vector: Tensor) -> float:
    return float(vector.abs().amax())


def _direction(state: dict[str, Any], grad: Tensor, history_size: int) -> Tensor:
    """Remember the latest step, and apply the inverse Hessian that the history implies."""
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
        return -grad
    change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := float(dot(change, step))) > _MIN_CURVATURE:
        for name, latest in ("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature):
            state[name] = [*state[name], latest][-history_size:]
        state["H_diag"] = curvature / float(dot(change, change))

    history = list(zip(state["old_dirs"], state["old_stps"], map(float, state["ro"]), strict=True))
    direction, weights = -grad, []
    for change, step, inverse in reversed(history):
        weights.append(float(dot(step, direction)) * inverse)
        direction.sub_(change, alpha=weights[-1])
    direction.mul_(state["H_diag"])
    for change, step, inverse in history:
        direction.add_(step, alpha=weights.pop() - float(dot(change, direction)) * inverse)
    return direction


class LBFGS(Optimizer):
    """A quasi-Newton method. One `step(closure)` takes up to `max_iter` iterations."""

    _built_in = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | LearningRateDecay = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        limits = dict(max_iter=max_iter, max_eval=max_eval, history_size=history_size)
        tolerances = dict(tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
        super().__init__(params, dict(lr=lr, **limits, **tolerances, line_search_fn=line_search_fn))

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """`closure` clears the gradients, goes backward and returns the loss. Returns its first."""
        group = self.param_groups[0]
        self._check_group(group)
        settings, rate = group.data, group._next_rate()
        objective = _Objective(settings["params"], closure)
        first_loss, grad = objective.evaluate()
        state = self._state[objective.params[0]]
        state.setdefault("n_iter", 0)
        try:
            self._iterate(objective, state, settings, rate, float(first_loss), grad)
        finally:
            state["func_evals"] = state.get("func_evals", 0) + objective.evaluations
        return first_loss

    def _iterate(
        self,
        objective: _Objective,
        state: dict[str, Any],
        settings: dict[str, Any],
        rate: float,
        loss: float,
        grad: Tensor,
    ) -> None:
        tolerance = settings["tolerance_change"]
        for remaining in reversed(range(settings["max_iter"])):
            if _largest(grad) <= settings["tolerance_grad"]:
                return
            state["n_iter"] += 1
            direction = _direction(state, grad, settings["history_size"])
            distance = rate / max(1.0, float(grad.abs().sum())) if state["n_iter"] == 1 else rate
            state.update(d=direction, t=distance, prev_flat_grad=grad, prev_loss=loss)
            start = Point(0.0, loss, float(dot(grad, direction)), grad)
            if start.slope > -tolerance:
                return
            if settings["line_search_fn"]:
                budget = settings["max_eval"] - objective.evaluations
                probe = functools.partial(objective.probe, direction)
                distance, loss, _, grad = strong_wolfe(
                    probe, start, distance, _largest(direction), budget
                )
                state["t"] = distance
            objective.move(direction, distance)
            _C._count_update(self._counts(rate))
            if remaining and not settings["line_search_fn"]:
                value, grad = objective.evaluate()
                loss = float(value)
            has_stalled = _largest(direction) * distance <= tolerance
            is_level = abs(loss - start.loss) < tolerance
            if has_stalled or is_level or objective.evaluations >= settings["max_eval"]:
                return

    def _new_group(self, settings: dict[str, Any]) -> ParamGroup:
        if self.param_groups:
            raise ValueError("LBFGS takes only one group of parameters")
        return super()._new_group(settings)

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        for name, rule in _RULES.items():
            check(self, name, group.data[name], rule)

    def _check_saved_group(self, settings: dict[str, Any]) -> None:
        self._require_saved(["max_iter", "history_size"], settings)

    def _check_saved_entry(self, param: Tensor, entry: dict[str, Any]) -> None:
        size = sum(each.numel() for each in self._parameters())
        if "d" in entry and entry["d"].shape != (size,):
            raise ValueError(f"load_state_dict: this LBFGS state is not one of {size} elements")
        for name in entry.keys() & {"d", "prev_flat_grad"}:
            entry[name] = widened(entry[name])
        for name in entry.keys() & {"old_dirs", "old_stps"}:
            entry[name] = list(map(widened, entry[name]))

    def _update_with(self, grads: _Gradients) -> None:
        _refuse_recording(self)
        raise TypeError("LBFGS evaluates the loss many times, so call step(closure), not minimize")
