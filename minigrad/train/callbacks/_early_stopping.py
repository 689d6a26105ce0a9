"""Ending a run when a metric no longer improves."""

from __future__ import annotations

import dataclasses
import math
import warnings
from typing import TYPE_CHECKING, Any

from minigrad._system.validation import AT_LEAST_0, NOT_NEGATIVE, check, one_of
from minigrad.train.callbacks import _monitoring
from minigrad.train.callbacks._base import Callback

if TYPE_CHECKING:
    from minigrad.train import Trainer, TrainModule


@dataclasses.dataclass(eq=False)
class EarlyStopping(Callback):
    """Stops when `monitor` has not improved by over `min_delta` in `patience` checks.

    It stops at once at a value that is not finite (with `check_finite`), better than
    `stopping_threshold` or worse than `divergence_threshold`. Without `strict`, a missing metric
    only warns.
    """

    monitor: str
    min_delta: float = 0.0
    patience: int = 3
    verbose: bool = False
    mode: str = "min"
    strict: bool = True
    check_finite: bool = True
    stopping_threshold: float | None = None
    divergence_threshold: float | None = None
    check_on_train_epoch_end: bool | None = None
    log_rank_zero_only: bool = False

    _turn = 2

    def __post_init__(self) -> None:
        check(self, "mode", self.mode, one_of("min", "max"))
        check(self, "patience", self.patience, NOT_NEGATIVE)
        check(self, "min_delta", self.min_delta, AT_LEAST_0)
        self.wait_count = self.stopped_epoch = 0
        self.best_score = _monitoring.as_tensor(_monitoring.SIGNS[self.mode] * math.inf)
        self._has_stopped = False
        self._checked: tuple[Any, ...] | None = (
            None  # when the latest value that counted was logged
        )

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{dict(monitor=self.monitor, mode=self.mode)}"

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("wait_count", "stopped_epoch", "patience")}
        state |= {"checked": self._checked, "criteria": self._criteria()}
        return {**state, "best_score": float(self.best_score), "has_stopped": self._has_stopped}

    def _criteria(self) -> list[float | None]:
        given = (
            self.min_delta,
            self.check_finite,
            self.stopping_threshold,
            self.divergence_threshold,
        )
        return [None if each is None else float(each) for each in given]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.wait_count, self.stopped_epoch = state_dict["wait_count"], state_dict["stopped_epoch"]
        self.best_score = _monitoring.as_tensor(state_dict["best_score"])
        self._checked = state_dict.get("checked")
        is_alike = state_dict.get("criteria", self._criteria()) == self._criteria()
        is_alike &= self.patience <= state_dict["patience"]
        self._has_stopped = state_dict["has_stopped"] and is_alike

    def on_train_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if trainer.ckpt_path is None:
            self._has_stopped, self._checked = False, None
        if self._has_stopped and _monitoring.is_fitting(trainer):
            trainer.should_stop = True

    def on_validation_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if not _monitoring.acts_at_epoch_end(trainer, self.check_on_train_epoch_end):
            self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if _monitoring.acts_at_epoch_end(trainer, self.check_on_train_epoch_end):
            self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        if not _monitoring.is_fitting(trainer):
            return
        if (score := _monitoring.score_of(trainer, self.monitor)) is None:
            if trainer._fit is not None and trainer._fit.awaits_validation():
                return
            message = trainer._metrics.not_logged(self, self.monitor)
            if self.strict:
                raise RuntimeError(message)
            return warnings.warn(message, RuntimeWarning, stacklevel=1)
        moment = tuple(trainer._agreed(trainer._metrics.moment_of(self.monitor)))
        if moment == self._checked:
            return
        self._checked = moment
        stops, finding = self._judge(score)
        if stops:
            trainer.should_stop = self._has_stopped = True
            self.stopped_epoch = trainer._progress.epoch
        if self.verbose and finding and trainer.is_global_zero:
            trainer.print(f"{self.monitor} = {score:.6g} {finding}{'; stopping' if stops else ''}")

    def _judge(self, score: float) -> tuple[bool, str]:
        sign, best = _monitoring.SIGNS[self.mode], float(self.best_score)
        if self.check_finite and not math.isfinite(score):
            return True, "is not finite"
        if (goal := self.stopping_threshold) is not None and sign * score < sign * goal:
            return True, f"is better than {goal}"
        if (limit := self.divergence_threshold) is not None and sign * score > sign * limit:
            return True, f"is worse than {limit}"
        if sign * score + self.min_delta < sign * best:
            self.best_score, self.wait_count = _monitoring.as_tensor(score), 0
            return False, "is the best so far"
        self.wait_count += 1
        stops = self.wait_count >= self.patience
        return stops, f"has not improved on {best:.6g} in {self.wait_count} checks" if stops else ""
