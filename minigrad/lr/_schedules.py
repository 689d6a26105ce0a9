"""The built-in schedules. Each also takes the keywords `begin`, `step` and `interval`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from minigrad import _recording
from minigrad._C import Tensor
from minigrad._system import validation as rules
from minigrad._system.validation import Rule, check
from minigrad.lr import _formulas as f
from minigrad.lr._decay import LearningRateDecay
from minigrad.lr._deferral import deferred
from minigrad.lr._settings import CYCLIC_RULES, PLATEAU_RULES, check_all

_Stage = float | LearningRateDecay
_STAGE = Rule(
    f"a schedule or {rules.AT_LEAST_0.expected}",
    lambda x: isinstance(x, LearningRateDecay) or rules.AT_LEAST_0.holds(x),
)


class _Builtin(LearningRateDecay):
    """Checks its settings by their names, at construction and when they are loaded."""

    _rules: ClassVar[dict[str, Rule]] = {}

    def _finish(self, clock: dict[str, Any]) -> None:
        vars(self).update({name: rules.plain(value) for name, value in vars(self).items()})
        LearningRateDecay.__init__(self, **clock)
        self._check()
        for inner in self._parts()[1:]:
            vars(inner)["_is_nested"] = True

    def _check(self) -> None:
        check_all(self, vars(self), self._rules)
        for inner in self._parts()[1:]:
            if inner.interval == "epoch":
                raise ValueError(
                    f"{type(self).__name__}: a nested schedule follows the outer clock, so give "
                    "interval='epoch' to the outer one alone"
                )

    def _check_length(self, name: str, length: int) -> None:
        check(self, name, vars(self)[name], Rule(f"{length} long", lambda x: len(x) == length))


def _from_beginning(stage: _Stage, elapsed: int) -> float:
    if isinstance(stage, LearningRateDecay):
        return stage.value_at(stage.begin + elapsed * stage._increment)
    return float(stage)


class PiecewiseDecay(_Builtin):
    """`values[i]` for the first `i` whose boundary lies ahead, and then the last value."""

    _rules: ClassVar = {"values": rules.each(rules.AT_LEAST_0)}

    def __init__(self, boundaries: Sequence[int], values: Sequence[float], **clock: Any) -> None:
        self.boundaries, self.values = boundaries, values
        self._finish(clock)

    def _check(self) -> None:
        super()._check()
        self._check_length("values", len(self.boundaries) + 1)

    def value_at(self, n: int) -> float:
        return float(self.values[f.passed(self.boundaries, n)])


class _PeriodicDecay(_Builtin):
    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        decay_rate: float,
        staircase: bool = False,
        **clock: Any,
    ) -> None:
        self.learning_rate, self.decay_steps = learning_rate, decay_steps
        self.decay_rate, self.staircase = decay_rate, staircase
        self._finish(clock)

    def _periods(self, n: int) -> float:
        return n // self.decay_steps if self.staircase else n / self.decay_steps


class NaturalExpDecay(_PeriodicDecay):
    """`learning_rate * exp(-decay_rate * n / decay_steps)`; `staircase` floors the quotient."""

    def value_at(self, n: int) -> float:
        return self.learning_rate * math.exp(-self.decay_rate * self._periods(n))


class ExponentialDecay(_PeriodicDecay):
    """`learning_rate * decay_rate ** (n / decay_steps)`; `staircase` floors the quotient."""

    def value_at(self, n: int) -> float:
        return f.geometric(self.learning_rate, self.decay_rate, self._periods(n))


class InverseTimeDecay(_PeriodicDecay):
    """`learning_rate / (1 + decay_rate * n / decay_steps)`; `staircase` floors the quotient."""

    def value_at(self, n: int) -> float:
        return self.learning_rate / (1 + self.decay_rate * self._periods(n))


class PolynomialDecay(_Builtin):
    """Falls to `end_learning_rate` at `decay_steps`, or with `cycle` at each multiple of it."""

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_learning_rate: float = 1e-4,
        power: float = 1.0,
        cycle: bool = False,
        **clock: Any,
    ) -> None:
        self.learning_rate, self.decay_steps = learning_rate, decay_steps
        self.end_learning_rate, self.power, self.cycle = end_learning_rate, power, cycle
        self._finish(clock)

    def value_at(self, n: int) -> float:
        cycles = max(1, -(-n // self.decay_steps)) if self.cycle else 1
        part = f.progress(n, self.decay_steps * cycles)
        return f.polynomial(self.learning_rate, self.end_learning_rate, part, self.power)


class CosineDecay(_Builtin):
    """Half a cosine down to 0 over `epochs`, in stairs that are `step_each_epoch` long."""

    def __init__(
        self, learning_rate: float, step_each_epoch: int, epochs: int, **clock: Any
    ) -> None:
        self.learning_rate, self.step_each_epoch = learning_rate, step_each_epoch
        self.epochs = epochs
        self._finish(clock)

    def value_at(self, n: int) -> float:
        part = f.progress(n // self.step_each_epoch, self.epochs)
        return float(f.cosine(self.learning_rate, 0, part))


class NoamDecay(_Builtin):
    """The Transformer's: a ramp, and then the inverse square root. Its clock begins at 1."""

    def __init__(
        self, d_model: int, warmup_steps: int, learning_rate: float = 1.0, **clock: Any
    ) -> None:
        self.d_model, self.warmup_steps, self.learning_rate = d_model, warmup_steps, learning_rate
        self._finish({"begin": 1, **clock})

    def value_at(self, n: int) -> float:
        shape = n * self.warmup_steps**-1.5 if n < self.warmup_steps else max(n, 1) ** -0.5
        return float(self.learning_rate * self.d_model**-0.5 * shape)


class StepDecay(_Builtin):
    """Is multiplied by `decay_rate` after every `step_size`, but stays at least `min_lr`."""

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        decay_rate: float = 0.1,
        min_lr: float = 0,
        **clock: Any,
    ) -> None:
        self.learning_rate, self.step_size = learning_rate, step_size
        self.decay_rate, self.min_lr = decay_rate, min_lr
        self._finish(clock)

    def value_at(self, n: int) -> float:
        rate = f.multiplied(self.learning_rate, self.decay_rate, int(n // self.step_size))
        return max(rate, float(self.min_lr))


class MultiStepDecay(_Builtin):
    """Is multiplied by `decay_rate` at each milestone."""

    def __init__(
        self, learning_rate: float, milestones: Sequence[int], decay_rate: float = 0.1, **clock: Any
    ) -> None:
        self.learning_rate, self.milestones, self.decay_rate = learning_rate, milestones, decay_rate
        self._finish(clock)

    def value_at(self, n: int) -> float:
        return f.geometric(self.learning_rate, self.decay_rate, f.passed(self.milestones, n))


class LambdaDecay(_Builtin):
    """`learning_rate * lr_lambda(n)`."""

    def __init__(
        self, learning_rate: float, lr_lambda: Callable[[int], float], **clock: Any
    ) -> None:
        self.learning_rate, self.lr_lambda = learning_rate, lr_lambda
        self._finish(clock)

    def value_at(self, n: int) -> float:
        return float(self.learning_rate) * self.lr_lambda(n)


class LinearWarmup(_Builtin):
    """A ramp from `start_lr` towards `end_lr`, and then a number or a schedule from its start."""

    _rules: ClassVar = {"learning_rate": _STAGE}

    def __init__(
        self, learning_rate: _Stage, warmup_steps: int, start_lr: float, end_lr: float, **clock: Any
    ) -> None:
        self.learning_rate, self.warmup_steps = learning_rate, warmup_steps
        self.start_lr, self.end_lr = start_lr, end_lr
        self._finish(clock)

    def value_at(self, n: int) -> float:
        if n < self.warmup_steps:
            return f.linear(self.start_lr, self.end_lr, n / self.warmup_steps)
        return _from_beginning(self.learning_rate, n - math.ceil(self.warmup_steps))


class SequentialDecay(_Builtin):
    """Schedules or numbers in turn, each from its own beginning. They change at the boundaries."""

    _rules: ClassVar = {"schedules": rules.each(_STAGE)}

    def __init__(
        self, schedules: Sequence[_Stage], boundaries: Sequence[int], **clock: Any
    ) -> None:
        self.schedules, self.boundaries = schedules, boundaries
        self._finish(clock)

    def _check(self) -> None:
        super()._check()
        self._check_length("schedules", len(self.boundaries) + 1)

    def value_at(self, n: int) -> float:
        index, elapsed = f.stage(self.boundaries, n)
        return _from_beginning(self.schedules[index], int(elapsed))


class CosineAnnealingDecay(_Builtin):
    """Half a cosine from `learning_rate` down to `eta_min` at `T_max`, where it stays."""

    def __init__(self, learning_rate: float, T_max: int, eta_min: float = 0, **clock: Any) -> None:
        self.learning_rate, self.T_max, self.eta_min = learning_rate, T_max, eta_min
        self._finish(clock)

    def value_at(self, n: int) -> float:
        return float(f.cosine(self.learning_rate, self.eta_min, f.progress(n, self.T_max)))


class CosineAnnealingWarmRestarts(_Builtin):
    """Half cosines down to `eta_min`. The first takes `T_0`, and each `T_mult` times the last."""

    def __init__(
        self, learning_rate: float, T_0: int, T_mult: int = 1, eta_min: float = 0, **clock: Any
    ) -> None:
        self.learning_rate, self.T_0, self.T_mult = learning_rate, T_0, T_mult
        self.eta_min = eta_min
        self._finish(clock)

    def value_at(self, n: int) -> float:
        elapsed, period = f.restart(n, self.T_0, self.T_mult)
        return float(f.cosine(self.learning_rate, self.eta_min, elapsed / period))


class OneCycleDecay(_Builtin):
    """Rises from the peak over `divide_factor` for `phase_pct` of the run, then falls to the end.

    With `three_phase` it first returns to where it started, as fast as it rose.
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = 1e-4,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
        **clock: Any,
    ) -> None:
        self.max_learning_rate, self.total_steps = max_learning_rate, total_steps
        self.divide_factor, self.end_learning_rate = divide_factor, end_learning_rate
        self.phase_pct, self.anneal_strategy = phase_pct, anneal_strategy
        self.three_phase = three_phase
        self._finish(clock)

    def _check(self) -> None:
        super()._check()
        if self.three_phase:
            rule = Rule("below 0.5 with three_phase", lambda x: x < 0.5)
            check(self, "phase_pct", self.phase_pct, rule)

    def value_at(self, n: int) -> float:
        peak, total = self.max_learning_rate, self.total_steps
        levels = peak / self.divide_factor, float(peak), float(self.end_learning_rate)
        return f.one_cycle(
            min(n, total - 1), total, self.phase_pct, levels, self.anneal_strategy, self.three_phase
        )


class CyclicDecay(_Builtin):
    """Triangles from the base rate towards the peak, scaled by `mode` or else by `scale_fn`."""

    _rules: ClassVar = CYCLIC_RULES

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        **clock: Any,
    ) -> None:
        self.base_learning_rate, self.max_learning_rate = base_learning_rate, max_learning_rate
        self.step_size_up = step_size_up
        self.step_size_down = step_size_up if step_size_down is None else step_size_down
        self.mode, self.exp_gamma = mode, exp_gamma
        self.scale_fn, self.scale_mode = scale_fn, scale_mode
        self._finish(clock)

    def value_at(self, n: int) -> float:
        envelope = self.mode, self.exp_gamma, self.scale_fn, self.scale_mode
        part = f.cyclic(n, self.step_size_up, self.step_size_down, *envelope)
        return float(f.linear(self.base_learning_rate, self.max_learning_rate, part))


class WarmupStableDecay(_Builtin):
    """A ramp from 0, a constant stretch, and a straight fall to `min_lr`."""

    _rules: ClassVar = {"decay_steps": rules.AT_LEAST_0}

    def __init__(
        self,
        learning_rate: float,
        warmup_steps: int,
        stable_steps: int,
        decay_steps: int,
        min_lr: float = 0,
        **clock: Any,
    ) -> None:
        self.learning_rate, self.warmup_steps = learning_rate, warmup_steps
        self.stable_steps, self.decay_steps, self.min_lr = stable_steps, decay_steps, min_lr
        self._finish(clock)

    def value_at(self, n: int) -> float:
        peak, falling = float(self.learning_rate), n - self.warmup_steps - self.stable_steps
        if falling < 0:
            return f.linear(0, peak, f.progress(n, self.warmup_steps))
        return f.linear(peak, float(self.min_lr), f.progress(falling, self.decay_steps))


class ReduceOnPlateau(_Builtin, f.Plateau):
    """Drops by `factor` when `observe` has seen no improvement more than `patience` times."""

    _rules: ClassVar = {**PLATEAU_RULES, "_current": rules.AT_LEAST_0}

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        eps: float = 1e-8,
        **clock: Any,
    ) -> None:
        self.learning_rate = self._current = learning_rate
        self.mode, self.factor, self.patience = mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.min_lr, self.eps = cooldown, min_lr, eps
        self._forget_metrics()
        self._finish(clock)

    def value_at(self, n: int) -> float:
        """The present rate, whatever `n` is."""
        _recording.refuse_in_trace("read a ReduceOnPlateau's rate as a number", "Use decay()")
        return float(self._current)

    @deferred
    def observe(self, metric: float | Tensor) -> None:
        """Take in the latest value of the metric, and move the clock."""
        if self._has_stalled(float(metric)):
            self._current = self._reduced(self._current, self.min_lr)
        self._tick()

    def epoch(self) -> None:
        """Always raises, since only `observe` moves this schedule."""
        raise RuntimeError("ReduceOnPlateau moves on observe(metric), not on epoch()")

    def _per_update(self) -> int:
        return 0


class AnnealingDecay(_Builtin):
    """Megatron's and GLM's: a ramp, and a fall to `decay_ratio` of the peak over `num_iters`.

    The styles "constant" (or None) and "inverse_square_root" have no ramp.
    """

    _rules: ClassVar = {
        "decay_style": rules.one_of(
            "linear", "cosine", "exponential", "constant", "inverse_square_root"
        )
    }

    def __init__(
        self,
        start_lr: float,
        warmup_iter: float,
        num_iters: float,
        decay_style: str | None = "linear",
        decay_ratio: float = 0.5,
        **clock: Any,
    ) -> None:
        style = str(decay_style).lower()
        self.start_lr, self.warmup_iter, self.num_iters = start_lr, warmup_iter, num_iters
        self.decay_style, self.decay_ratio = "constant" if style == "none" else style, decay_ratio
        self._switches: list[list[float]] = []  # each has its clock, its rate and its last clock
        self._finish(clock)

    @classmethod
    def for_run(
        cls,
        lr: float,
        train_iters: int,
        warmup: float = 0.01,
        accumulation_steps: int = 1,
        decay_iters: int | None = None,
        decay_style: str | None = "linear",
        decay_ratio: float = 0.5,
        **clock: Any,
    ) -> AnnealingDecay:
        """The schedule for `train_iters` batches, of which the fraction `warmup` is the ramp."""
        check("for_run", "train_iters", train_iters, rules.AT_LEAST_0)
        check("for_run", "decay_iters", decay_iters, rules.optional(rules.AT_LEAST_0))
        check("for_run", "warmup", warmup, rules.BELOW_1)
        check("for_run", "accumulation_steps", accumulation_steps, rules.POSITIVE_COUNT)
        updates = max(1, (decay_iters or train_iters) // accumulation_steps)
        ramp = warmup * updates
        return cls(lr, ramp, updates - ramp, decay_style, decay_ratio, **clock)

    def switch_linear(self, total_iters: int) -> None:
        """Go straight from the present rate to `decay_ratio` times it at clock `total_iters`."""
        _recording.refuse_in_trace("switch a schedule", "Switch it between calls")
        if self._is_nested and self._owner is None:
            raise RuntimeError("switch_linear: a nested schedule has no clock of its own to go by")
        ahead = Rule(f"above step_num, {self._clock}", lambda x: self._clock < x < math.inf)
        check(self, "total_iters", total_iters, ahead)
        self._switches = [*self._switches, [self._clock, self._rate(), rules.plain(total_iters)]]

    def value_at(self, n: int) -> float:
        style, ratio, ramp = self.decay_style, self.decay_ratio, self.warmup_iter
        for begin, rate, end in reversed(self._switches):
            if n >= begin:
                return f.linear(rate, rate * ratio, f.progress(n - begin, end - begin))
        peak = float(self.start_lr)
        if style == "constant":
            return peak
        if style == "inverse_square_root":
            return peak * math.sqrt(max(ramp, 1) / max(ramp, 1, n))
        if n < ramp:
            return f.linear(0, peak, n / ramp)
        part = f.progress(n - ramp, self.num_iters)
        if style == "exponential":
            return f.geometric(peak, ratio, part)
        return (f.linear if style == "linear" else f.cosine)(peak, peak * ratio, part)
