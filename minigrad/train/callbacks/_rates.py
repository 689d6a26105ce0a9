"""Logging the learning rates."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from minigrad._system.validation import check, one_of
from minigrad.train.callbacks._base import Callback

if TYPE_CHECKING:
    from minigrad.train import Trainer, TrainModule


@dataclasses.dataclass(eq=False)
class LearningRateMonitor(Callback):
    """Logs each group's rate as "lr-Adam" or "lr-Adam/pg1", and lists the values in `lrs`.

    `logging_interval` is "step", "epoch", or None for the interval of each optimizer's schedule.
    """

    logging_interval: str | None = None
    log_momentum: bool = False
    log_weight_decay: bool = False

    _turn = 1  # after the hooks that may set a rate

    def __post_init__(self) -> None:
        check(self, "logging_interval", self.logging_interval, one_of(None, "step", "epoch"))
        self.lrs: dict[str, list[float]] = {}
        self._before: tuple[int, list[int], list[tuple[str, int, dict[str, float]]]] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if not trainer.loggers:
            raise ValueError("LearningRateMonitor needs a logger, but the Trainer has none")
        names = [name for name, _, _ in self._read(trainer, None)]
        if len(set(names)) < len(names):
            raise ValueError(f"LearningRateMonitor: groups need different names, got {names}")
        self.lrs, self._before = {name: [] for name in names}, None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._log(trainer, list(self._read(trainer, "epoch")), trainer._progress.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: TrainModule, batch: Any, batch_idx: int
    ) -> None:
        step, self._before = trainer._progress.global_step, None
        if (step + 1) % trainer.log_every_n_steps == 0:
            counts = [optimizer._num_updates for optimizer in trainer.optimizers]
            self._before = step, counts, list(self._read(trainer, "step"))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: TrainModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._before is None or self._before[0] == trainer._progress.global_step:
            return
        step, counts, groups = self._before
        # The step itself may have set a rate. An optimizer remembers that of its first group.
        for name, index, values in groups:
            if index >= 0 and (optimizer := trainer.optimizers[index])._num_updates > counts[index]:
                values[name] = values[name] if optimizer._last_lr is None else optimizer._last_lr
        self._log(trainer, groups, step)

    def _read(
        self, trainer: Trainer, now: str | None
    ) -> Iterator[tuple[str, int, dict[str, float]]]:
        """For each group that is due: its name, its optimizer's index or -1, and its values."""
        seen = collections.Counter[str]()
        for index, optimizer in enumerate(trainer.optimizers):
            configs = [
                config
                for config in trainer.lr_scheduler_configs
                if getattr(config.scheduler, "optimizer", None) is optimizer
                or any(config.scheduler is each for each in optimizer._schedules)
            ]
            base = next((c.name for c in configs if c.name), f"lr-{type(optimizer).__name__}")
            seen[base] += 1
            base += f"-{seen[base] - 1}" if seen[base] > 1 else ""
            own = [each.interval for each in configs] + [s.interval for s in optimizer._schedules]
            intervals = [self.logging_interval] if self.logging_interval else own
            if now and intervals and now not in intervals:
                continue
            for number, group in enumerate(optimizer.param_groups, 1):
                part = group.get("name", f"pg{number}" if len(optimizer.param_groups) > 1 else "")
                name = f"{base}/{part}" if part else base
                values = {name: float(group["lr"])}
                if self.log_momentum:
                    momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                    values[f"{name}-momentum"] = float(momentum)
                if self.log_weight_decay:
                    values[f"{name}-weight_decay"] = float(group.get("weight_decay", 0))
                yield name, index if number == 1 else -1, values

    def _log(
        self, trainer: Trainer, groups: list[tuple[str, int, dict[str, float]]], step: int
    ) -> None:
        row: dict[str, float] = {}
        for name, _, values in groups:
            self.lrs.setdefault(name, []).append(values[name])
            row |= values
        trainer._metrics.for_callbacks.update(row)
        trainer._metrics.moments.update(dict.fromkeys(row, trainer._metrics.now))
        for logger in trainer.loggers if row else []:
            logger.log_metrics(dict(row), step)
