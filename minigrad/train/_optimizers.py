"""What `configure_optimizers` returns, and when each schedule moves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from minigrad._system.validation import POSITIVE_COUNT, check, one_of
from minigrad.lr import LearningRateDecay, ReduceOnPlateau
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import ReduceLROnPlateau

if TYPE_CHECKING:
    from minigrad.train import TrainModule
    from minigrad.train._metrics import Metrics

_WHO = "configure_optimizers"


@dataclasses.dataclass
class SchedulerConfig:
    """A scheduler or a schedule, and when the Trainer moves it."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    name: str | None = None
    reduce_on_plateau: bool = False


def configure(module: TrainModule) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """The module's optimizers and the schedulers that it lists, each in order."""
    optimizers, listed = _split(module.configure_optimizers())
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{_WHO}: expected an optimizer, got a {type(optimizer).__name__}")
    configs = [_config(each) for each in listed]
    for scheduler in (config.scheduler for config in configs):
        if isinstance(scheduler, LearningRateDecay):
            if not any(each is scheduler for each in schedules(optimizers)):
                raise ValueError(
                    f"{_WHO}: a {type(scheduler).__name__} drives none of these optimizers; pass "
                    "it to one as its lr"
                )
        elif not callable(getattr(scheduler, "step", None)):
            raise TypeError(f"{_WHO}: expected a scheduler, got a {type(scheduler).__name__}")
        elif getattr(scheduler, "optimizer", None) not in (None, *optimizers):
            raise ValueError(f"{_WHO}: a {type(scheduler).__name__}'s optimizer is not returned")
    return optimizers, configs


def _split(given: Any) -> tuple[list[Any], list[Any]]:
    if given is None:
        return [], []
    items = list(given) if isinstance(given, list | tuple) else [given]
    if len(items) == 2 and isinstance(items[0], list | tuple):
        return list(items[0]), list(items[1] if isinstance(items[1], list | tuple) else items[1:])
    optimizers, listed = [], []
    for item in items:
        entry = item if isinstance(item, Mapping) else {"optimizer": item}
        if "optimizer" not in entry or entry.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise ValueError(
                f"{_WHO}: a dict has 'optimizer', and may have 'lr_scheduler' and 'monitor', but "
                f"this one has {list(entry)}"
            )
        optimizers.append(entry["optimizer"])
        monitor = {"monitor": entry["monitor"]} if "monitor" in entry else {}
        if (scheduler := entry.get("lr_scheduler")) is not None:
            is_config = isinstance(scheduler, Mapping)
            listed.append({**monitor, **(scheduler if is_config else {"scheduler": scheduler})})
        elif monitor:
            plateaus = [s for s in schedules(optimizers[-1:]) if isinstance(s, ReduceOnPlateau)]
            listed += [{"scheduler": each, **monitor} for each in plateaus]
    return optimizers, listed


def _config(given: Any) -> SchedulerConfig:
    settings = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    known = [field.name for field in dataclasses.fields(SchedulerConfig)]
    if "scheduler" not in settings or settings.keys() - set(known):
        raise ValueError(f"{_WHO}: a scheduler's dict has some of {known}, not {list(settings)}")
    scheduler = settings["scheduler"]
    if isinstance(scheduler, ReduceOnPlateau | ReduceLROnPlateau):
        settings["reduce_on_plateau"] = True
    elif isinstance(scheduler, LearningRateDecay):
        if settings.setdefault("interval", scheduler.interval) != scheduler.interval:
            raise ValueError(
                f"{_WHO}: a schedule has its own interval; pass interval="
                f"{settings['interval']!r} to {type(scheduler).__name__}()"
            )
        if scheduler.interval == "step" and settings.get("frequency", 1) != 1:
            raise ValueError(f"{_WHO}: this schedule moves at every update, so it has no frequency")
    config = SchedulerConfig(**settings)
    check(_WHO, "interval", config.interval, one_of("step", "epoch"))
    check(_WHO, "frequency", config.frequency, POSITIVE_COUNT)
    return config


def schedules(optimizers: list[Optimizer]) -> list[LearningRateDecay]:
    return [each for optimizer in optimizers for each in getattr(optimizer, "_schedules", ())]


class Clocks:
    """Moves what automatic optimization has to. An update itself moves the other schedules."""

    def __init__(
        self,
        module: TrainModule,
        optimizers: list[Optimizer],
        configs: list[SchedulerConfig],
        metrics: Metrics,
        awaits_validation: Callable[[], bool],
    ) -> None:
        self._module, self._metrics, self._awaits_validation = module, metrics, awaits_validation
        listed = {id(config.scheduler) for config in configs}
        unlisted = [_config(each) for each in schedules(optimizers) if id(each) not in listed]
        configs = [*configs, *unlisted] if module.automatic_optimization else []
        for config in configs:
            if config.reduce_on_plateau and config.monitor is None:
                raise ValueError(
                    f"{_WHO}: a {type(config.scheduler).__name__} needs a metric. Return "
                    '{"optimizer": ..., "lr_scheduler": ..., "monitor": "val_loss"}'
                )
        self.by_step = [
            config
            for config in configs
            if config.interval == "step"
            and (config.reduce_on_plateau or not isinstance(config.scheduler, LearningRateDecay))
        ]
        by_epoch = [config for config in configs if config.interval == "epoch"]
        self.by_epoch = [config for config in by_epoch if not config.reduce_on_plateau]
        self.by_epoch_metric = [config for config in by_epoch if config.reduce_on_plateau]

    def move(self, configs: list[SchedulerConfig], count: int) -> None:
        """Move those that are due after this many updates or epochs."""
        for config in configs:
            if count % config.frequency:
                continue
            scheduler = config.scheduler
            metric: Any = None
            if config.reduce_on_plateau and (metric := self._monitored(config, count)) is None:
                continue
            if isinstance(scheduler, ReduceOnPlateau):
                scheduler.observe(metric)
            elif isinstance(scheduler, LearningRateDecay):
                scheduler.epoch()
            else:
                self._module.lr_scheduler_step(scheduler, metric)

    def _monitored(self, config: SchedulerConfig, count: int) -> Any:
        """The metric, if it has been logged since the scheduler's last turn."""
        values, moment = self._metrics.for_callbacks, self._metrics.moment_of(config.monitor)
        if config.monitor in values:
            then = moment.step if config.interval == "step" else moment.epoch
            return (
                float(values[config.monitor]) if then >= max(count - config.frequency, 0) else None
            )
        if config.strict and not self._awaits_validation():
            raise RuntimeError(self._metrics.not_logged(config.scheduler, config.monitor))
        return None
