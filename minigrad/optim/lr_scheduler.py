"""PyTorch's schedulers, over the formulas of `minigrad.lr`. The user calls `step` on these."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from minigrad._C import Tensor
from minigrad._system import validation as rules
from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad._system.validation import Rule, check
from minigrad.lr import _formulas as f
from minigrad.lr._settings import CYCLIC_RULES, PLATEAU_RULES, check_all
from minigrad.optim._scheduler_base import LRScheduler
from minigrad.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

_LRScheduler = LRScheduler  # its older name
_PerGroup = float | Sequence[float]


class _Builtin(LRScheduler):
    _rules: ClassVar[dict[str, Rule]] = {}

    def _accept(self, optimizer: Optimizer) -> None:
        """Check the attributes that are set so far, before any group changes."""
        vars(self).update({name: rules.plain(value) for name, value in vars(self).items()})
        check_all(self, vars(self), self._rules)
        self._attach(optimizer)

    def _start(self, optimizer: Optimizer, last_epoch: int) -> None:
        self._accept(optimizer)
        LRScheduler.__init__(self, optimizer, last_epoch)

    def _check_saved(self, state: dict[str, Any]) -> None:
        if type(self).__module__ != __name__:  # a user's subclass may add attributes at any time
            return
        state.pop("verbose", None)  # of PyTorch before 2.7
        if unknown := [name for name in state if not hasattr(self, name)]:
            raise ValueError(f"load_state_dict: a {type(self).__name__} has no {unknown}")
        if isinstance(state.get("milestones"), dict):  # PyTorch counts them
            found = Counter(state["milestones"]).elements()  # JSON turns keys into text
            state["milestones"] = sorted(float(n) if isinstance(n, str) else n for n in found)
        check_all(self, state, self._rules)

    def _per_group(self, name: str, value: Any, rule: Rule = rules.AT_LEAST_0) -> list[Any]:
        count, value = len(self.optimizer.param_groups), rules.plain(value)
        values = value if isinstance(value, list) else [value] * count
        if len(values) != count:
            raise ValueError(f"{type(self).__name__}: {name} has {len(values)} values, not {count}")
        for item in values:
            check(self, name, item, rule)
        return values


# ---- These change each group's present rate, so that they can be chained ----


class _Dropping(_Builtin):
    """Multiplies by `gamma` at each drop."""

    gamma: float

    def _drops(self, n: int) -> float:
        """How many there have been up to `n`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        drops = self._drops(self.last_epoch) - self._drops(self.last_epoch - 1)
        return [f.geometric(rate, self.gamma, drops) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [f.geometric(b, self.gamma, self._drops(self.last_epoch)) for b in self.base_lrs]


class StepLR(_Dropping):
    """Multiplies the rates by `gamma` at every `step_size`-th step."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        self._start(optimizer, last_epoch)

    def _drops(self, n: int) -> float:
        return max(n, 0) // self.step_size


class MultiStepLR(_Dropping):
    """Multiplies the rates by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        self._start(optimizer, last_epoch)

    def _drops(self, n: int) -> float:
        return f.passed(self.milestones, n)

    def state_dict(self) -> dict[str, Any]:
        """With the milestones counted, as PyTorch reads them."""
        return super().state_dict() | {"milestones": dict(Counter(self.milestones))}


class ExponentialLR(_Dropping):
    """Multiplies the rates by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        self._start(optimizer, last_epoch)

    def _drops(self, n: int) -> float:
        return 0 if self._is_initial else n


class _Scaling(_Builtin):
    """Scales the part of a rate that lies above `eta_min`, along a curve."""

    eta_min: float = 0

    def _scale(self, n: int) -> float:
        raise NotImplementedError

    def _resumes(self) -> bool:
        """Whether this is the first step after `last_epoch=...`, which leaves the rates alone."""
        return self._is_initial and self.last_epoch > 0

    def get_lr(self) -> list[float]:
        n, floor, rates = self.last_epoch, self.eta_min, self._rates()
        now, before = self._scale(n), self._scale(n - 1) if n else 1
        if now == before or self._resumes():
            return rates
        if before == 0:
            return [r + (b - floor) * now for r, b in zip(rates, self.base_lrs, strict=True)]
        return [f.linear(floor, rate, now / before) for rate in rates]

    def _get_closed_form_lr(self) -> list[float]:
        return [f.linear(self.eta_min, b, self._scale(self.last_epoch)) for b in self.base_lrs]


class ConstantLR(_Scaling):
    """Scales the rates by `factor` for the first `total_iters` steps."""

    _rules: ClassVar = {"factor": rules.FRACTION}

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor, self.total_iters = factor, total_iters
        self._start(optimizer, last_epoch)

    def _scale(self, n: int) -> float:
        return self.factor if n < self.total_iters else 1

    def _resumes(self) -> bool:
        return False


class LinearLR(_Scaling):
    """Scales the rates by a factor that goes straight from one value to another."""

    _rules: ClassVar = {"start_factor": Rule("above 0 and at most 1", lambda x: 0 < x <= 1)}

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        self._start(optimizer, last_epoch)

    def _scale(self, n: int) -> float:
        return f.linear(self.start_factor, self.end_factor, f.progress(n, self.total_iters))


class PolynomialLR(_Scaling):
    """Takes the rates to 0 at `total_iters`, as a power of the time that is left."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        self._start(optimizer, last_epoch)

    def _scale(self, n: int) -> float:
        return f.polynomial(1, 0, f.progress(n, self.total_iters), self.power)


class CosineAnnealingLR(_Scaling):
    """A cosine down to `eta_min` at `T_max`. After that it rises again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        self._start(optimizer, last_epoch)

    def _scale(self, n: int) -> float:
        return f.cosine(1, 0, n / self.T_max)


class ReduceLROnPlateau(_Builtin, f.Plateau):
    """Scales the rates by `factor` after more than `patience` steps without an improvement."""

    _rules: ClassVar = PLATEAU_RULES

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: _PerGroup = 0,
        eps: float = 1e-8,
    ) -> None:
        self.mode, self.factor, self.patience = mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps, self.last_epoch = cooldown, eps, 0
        self._accept(optimizer)
        self.min_lrs, self._min_lr = self._per_group("min_lr", min_lr), rules.plain(min_lr)
        self._forget_metrics()

    def step(self, metrics: float | Tensor, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take in the latest value of the metric."""
        rates = self._rates()
        if len(self.min_lrs) != len(rates):
            self.min_lrs = self._per_group("min_lr", self._min_lr)
        if self._has_stalled(float(metrics)):
            rates = [self._reduced(*pair) for pair in zip(rates, self.min_lrs, strict=True)]
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(rates)

    def _check_saved(self, state: dict[str, Any]) -> None:
        state.pop("mode_worse", None)  # PyTorch's, which follows from the mode
        if (shared := state.pop("default_min_lr", None)) is not None:
            state["_min_lr"] = shared
        super()._check_saved(state)


# ---- These set the rates outright ----


class LambdaLR(_Builtin):
    """Each group's first rate times a function of the count of steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._accept(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda, rules.CALLABLE)
        self._start(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * scale(self.last_epoch) for base, scale in pairs]

    def state_dict(self) -> dict[str, Any]:
        return {"lr_lambdas": [None] * len(self.lr_lambdas)} | super().state_dict()


class CosineAnnealingWarmRestarts(_Builtin):
    """Half cosines down to `eta_min`. The first takes `T_0`, and each `T_mult` times the last."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0, self.T_mult, self.eta_min, self._fraction = T_0, T_mult, eta_min, 0
        self._start(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        self.T_cur, self.T_i = f.restart(self.last_epoch + self._fraction, self.T_0, self.T_mult)
        return [f.cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def _move_to(self, epoch: Any) -> None:
        if epoch is not None:  # it may lie between two epochs
            check(self, "epoch", epoch := rules.plain(epoch), rules.AT_LEAST_0)
            epoch, self._fraction = math.floor(epoch), epoch % 1
        super()._move_to(epoch)


class _Cycling(_Builtin):
    """Moves the momentum, or Adam's first beta, against the rate."""

    _momentum: str | None = None  # the name of that setting

    def _accept_momentum(self, cycles: bool, base: _PerGroup, peak: _PerGroup) -> None:
        self.cycle_momentum = cycles
        if not cycles:
            return
        names = [name for name in ("betas", "momentum") if name in self.optimizer.defaults]
        if not names:
            raise ValueError(
                f"{type(self).__name__}: the optimizer has no momentum; pass cycle_momentum=False"
            )
        self._momentum = names[0]
        self.base_momentums = self._per_group("base_momentum", base)
        self.max_momentums = self._per_group("max_momentum", peak)

    def _set_momentums(self, curve: Callable[[float, float], float]) -> None:
        """`curve` takes the momentum for the lowest rate and that for the highest."""
        if (name := self._momentum) is None:
            return
        ranges = zip(self.max_momentums, self.base_momentums, strict=True)
        for group, ends in zip(self.optimizer.param_groups, ranges, strict=False):
            group[name] = (curve(*ends), group[name][1]) if name == "betas" else curve(*ends)
            group["max_momentum"], group["base_momentum"] = ends  # PyTorch resumes from these

    def _written_settings(self) -> list[str]:
        return ["lr", self._momentum] if self._momentum else ["lr"]

    def state_dict(self) -> dict[str, Any]:
        """With the entries from which PyTorch's class resumes."""
        return super().state_dict() | {"use_beta1": self._momentum == "betas"}

    def _check_saved(self, state: dict[str, Any]) -> None:
        state.pop("use_beta1", None)  # PyTorch's, which follows from the optimizer
        if not state.get("cycle_momentum", True):
            state["_momentum"] = None
        super()._check_saved(state)


class CyclicLR(_Cycling):
    """Triangles from `base_lr` towards `max_lr`, scaled by `mode` or else by `scale_fn`."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: _PerGroup,
        max_lr: _PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: _PerGroup = 0.8,
        max_momentum: _PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self.step_size_up = step_size_up
        self.step_size_down = step_size_up if step_size_down is None else step_size_down
        self.mode, self.gamma, self.scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        check_all(self, vars(self), {} if scale_fn else CYCLIC_RULES)
        self._accept(optimizer)
        base_lrs, self.max_lrs = (
            self._per_group("base_lr", base_lr),
            self._per_group("max_lr", max_lr),
        )
        self._accept_momentum(cycle_momentum, base_momentum, max_momentum)
        for group, base in zip(optimizer.param_groups, base_lrs, strict=True):
            if last_epoch == -1:
                group["lr"] = base
        self._start(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def get_lr(self) -> list[float]:
        envelope = self.mode, self.gamma, self.scale_fn, self.scale_mode
        part = f.cyclic(self.last_epoch, self.step_size_up, self.step_size_down, *envelope)
        self._set_momentums(lambda low, high: f.linear(low, high, part))
        return [f.linear(*ends, part) for ends in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        state, total = super().state_dict(), self.step_size_up + self.step_size_down
        (custom,) = state.pop("scale_fn", None) or [None]  # the name of a method in PyTorch
        theirs = {"total_size": total, "step_ratio": self.step_size_up / total}
        return state | theirs | {"_scale_fn_custom": custom}

    def _check_saved(self, state: dict[str, Any]) -> None:
        if "step_ratio" in state:  # PyTorch has only these
            total, rise = state.pop("total_size"), state.pop("step_ratio")
            state.setdefault("step_size_up", total * rise)
            state.setdefault("step_size_down", total - total * rise)
            if custom := state.pop("_scale_fn_custom", None):
                state["scale_fn"] = [custom]
        super()._check_saved(state)


class OneCycleLR(_Cycling):
    """Rises to `max_lr` for `pct_start` of the run, then falls far below where it began."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: _PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: _PerGroup = 0.85,
        max_momentum: _PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR: give total_steps, or epochs and steps_per_epoch")
            check(self, "epochs", epochs, rules.POSITIVE_COUNT)
            total_steps = epochs * steps_per_epoch
        self.total_steps, self.pct_start, self.three_phase = total_steps, pct_start, three_phase
        self.div_factor, self.final_div_factor = div_factor, final_div_factor
        self.anneal_strategy = anneal_strategy
        self._accept(optimizer)
        peaks = self._per_group("max_lr", max_lr)
        self._accept_momentum(cycle_momentum, base_momentum, max_momentum)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            if last_epoch == -1:
                first = peak / div_factor
                group.update(initial_lr=first, max_lr=peak, min_lr=first / final_div_factor)
        self._start(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        n, total = self.last_epoch, self.total_steps
        if n > total:
            raise ValueError(f"OneCycleLR: this is step {n}, but total_steps is {total}")
        rise, shape = self.pct_start, (self.anneal_strategy, self.three_phase)

        def curve(*levels: float) -> float:
            return f.one_cycle(n, total, rise, levels, *shape)

        self._set_momentums(lambda low, high: curve(low, high, low))
        return [curve(g["initial_lr"], g["max_lr"], g["min_lr"]) for g in self._own_groups()]

    def state_dict(self) -> dict[str, Any]:
        rise, first = self.pct_start * self.total_steps - 1, ("initial_lr", "max_momentum")
        ends = [rise, *[2 * rise] * self.three_phase, self.total_steps - 1]
        levels = [first, ("max_lr", "base_momentum"), *[first] * self.three_phase]
        levels.append(("min_lr", "max_momentum"))
        names = "end_step", "start_lr", "start_momentum", "end_lr", "end_momentum"
        phases = [
            dict(zip(names, (end, *levels[n], *levels[n + 1]), strict=True))
            for n, end in enumerate(ends)
        ]
        theirs = {"_schedule_phases": phases, "_anneal_func_type": self.anneal_strategy}
        return super().state_dict() | theirs

    def _check_saved(self, state: dict[str, Any]) -> None:
        if phases := state.pop("_schedule_phases", None):  # PyTorch has only these
            state.setdefault("pct_start", (phases[0]["end_step"] + 1) / state["total_steps"])
            state["three_phase"] = len(phases) == 3
            state["anneal_strategy"] = state.pop("_anneal_func_type")
        super()._check_saved(state)


class SequentialLR(_Builtin):
    """Schedulers in turn, each from its own beginning. They change at the milestones."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._accept(optimizer)
        check(self, "milestones", milestones, rules.SORTED)
        if len(schedulers) != len(milestones) + 1:
            raise ValueError(
                f"SequentialLR: expected {len(milestones) + 1} schedulers, got {len(schedulers)}"
            )
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError("SequentialLR: ReduceLROnPlateau needs a metric for each step")
            if getattr(scheduler, "optimizer", None) is not optimizer:
                raise ValueError("SequentialLR: each scheduler must be one of this optimizer")
        self._schedulers, self._milestones = list(schedulers), rules.plain(milestones)
        # Each has taken its first step already, one on top of the other.
        self._set_rates([group.get("initial_lr", group["lr"]) for group in optimizer.param_groups])
        for scheduler in schedulers:
            scheduler.last_epoch -= 1
        first = schedulers[f.passed(self._milestones, 0)]
        first._initial_step()
        self.last_epoch, self._last_lr = last_epoch + 1, self._rates()

    def _move_to(self, epoch: Any) -> None:
        n = self.last_epoch + 1 if epoch is None else epoch
        index, elapsed = f.stage(self._milestones, n)
        if epoch is None and elapsed > 0:
            self._schedulers[index].step()
        else:
            self._schedulers[index]._move_to(elapsed)
        self.last_epoch, self._last_lr = n, self._rates()


_explain_in_module(__name__)
