"""What hooks and scripts may ask of a Trainer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minigrad import _recording
from minigrad._C import Tensor
from minigrad._recording.live import live
from minigrad.train._fit import Fit
from minigrad.train._loaders import Source
from minigrad.train._metrics import Metrics, floats
from minigrad.train._module import TrainModule
from minigrad.train._progress import Progress
from minigrad.train._run import Run
from minigrad.train._steps import Steps
from minigrad.train.callbacks import Callback, EarlyStopping, ModelCheckpoint, ProgressBar
from minigrad.train.loggers import Logger
from minigrad.train.loggers._base import SilentLogger

_DEFAULT_EPOCHS = 1000  # Lightning's, when no limit is given


class _State(NamedTuple):
    fn: str | None
    stage: str | None


class TrainerProperties:
    """In a trace, a count follows the run, and what cannot is refused."""

    max_epochs: int | None
    max_steps: int
    accumulate_grad_batches: int
    default_root_dir: str
    is_global_zero: bool
    loggers: list[Logger]
    callbacks: list[Callback]
    _progress: Progress
    _metrics: Metrics
    _sources: dict[str, tuple[Any, list[Source]]]
    _stage: str | None
    _run: Run | None
    _latest: Run | None
    _fit: Fit | None

    # ---- Progress ----

    @property
    def global_step(self) -> int:
        """The number of batches in which an optimizer applied an update."""
        progress = self._progress
        return live(lambda: progress.global_step)

    @property
    def current_epoch(self) -> int:
        """The number of epochs that have been finished."""
        progress = self._progress
        return live(lambda: progress.epoch)

    @property
    def is_last_batch(self) -> bool:
        """Whether the training batch is the last of its epoch."""
        progress = self._progress
        return bool(live(lambda: int(progress.is_last_batch)))

    @property
    def estimated_stepping_batches(self) -> int | float:
        """How many updates `fit` will apply. `configure_optimizers` may ask."""
        if "train" not in self._sources:
            raise RuntimeError("estimated_stepping_batches is known from configure_optimizers on")
        batches, epochs = self.num_training_batches, self._last_epoch()
        steps = math.inf if self.max_steps < 0 else self.max_steps
        if epochs < 0 or batches == math.inf:
            return steps
        return min(steps, math.ceil(batches / self.accumulate_grad_batches) * epochs)

    def _last_epoch(self) -> int:
        if self.max_epochs is not None:
            return self.max_epochs
        return _DEFAULT_EPOCHS if self.max_steps < 0 else -1

    @property
    def state(self) -> _State:
        """`fn` is the entry point that is running, and `stage` the loop within it."""
        return _State(self._run.kind if self._run else None, self._stage)

    training = property(lambda self: self._stage == "train", doc="Whether it is training.")
    sanity_checking = property(
        lambda self: self._stage == "sanity_check", doc="Whether it is trying the validation."
    )
    validating = property(lambda self: self._stage == "validate", doc="Whether it is validating.")
    testing = property(lambda self: self._stage == "test", doc="Whether it is testing.")
    predicting = property(lambda self: self._stage == "predict", doc="Whether it is predicting.")

    # ---- Metrics ----

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of all that has been logged. Callbacks monitor these."""
        return self._metrics.as_tensors(self._readable().for_callbacks)

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """The latest values for the loggers."""
        return self._metrics.as_tensors(self._readable().logged)

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values that were logged with `prog_bar`."""
        return floats(self._readable().shown)

    def _readable(self) -> Metrics:
        _recording.refuse_in_trace("read the Trainer's metrics", "Read them in a batch's hook")
        return self._metrics

    # ---- Data ----

    def _loaders(self, stage: str) -> Any:
        return self._sources.get(stage, (None, []))[0]

    def _counts(self, stage: str) -> list[float]:
        return [source.count for source in self._sources.get(stage, (None, []))[1]]

    train_dataloader = property(lambda self: self._loaders("train"), doc="As it was given.")
    val_dataloaders = property(lambda self: self._loaders("val"), doc="As they were given.")
    test_dataloaders = property(lambda self: self._loaders("test"), doc="As they were given.")
    predict_dataloaders = property(lambda self: self._loaders("predict"), doc="As they were given.")
    num_val_batches = property(lambda self: self._counts("val"), doc="For each loader.")
    num_test_batches = property(lambda self: self._counts("test"), doc="For each loader.")
    num_predict_batches = property(lambda self: self._counts("predict"), doc="For each loader.")

    @property
    def num_training_batches(self) -> float:
        """The batches of an epoch; infinite if the loader does not say."""
        return next(iter(self._counts("train")), math.inf)

    # ---- Parts ----

    @property
    def lightning_module(self) -> TrainModule:
        """The module of the latest run."""
        if self._latest is None:
            raise RuntimeError("this Trainer has not been given a model yet")
        return self._latest.module

    model = lightning_module

    def _steps(self) -> Steps:
        if self._fit is None:
            raise RuntimeError("there are no optimizers before fit() has configured them")
        return self._fit.steps

    @property
    def logger(self) -> Logger | None:
        """The first logger."""
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [] if not logger else [logger if self.is_global_zero else SilentLogger()]

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or else `default_root_dir`."""
        return (self.logger and self.logger.log_dir) or self.default_root_dir

    def _callbacks(self, kind: type) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        """Each `ModelCheckpoint`."""
        return self._callbacks(ModelCheckpoint)

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        """The first `ModelCheckpoint`."""
        return next(iter(self.checkpoint_callbacks), None)

    def _early_stoppings(self) -> list[EarlyStopping]:
        return self._callbacks(EarlyStopping)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        """The first `EarlyStopping`."""
        return next(iter(self._early_stoppings()), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        """The `ProgressBar`."""
        return next(iter(self._callbacks(ProgressBar)), None)
