"""The Trainer: its settings, and its four entry points."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from minigrad import _recording
from minigrad._serialization import save_safetensors
from minigrad._system.validation import check
from minigrad.amp import GradScaler
from minigrad.optim import Optimizer
from minigrad.train import _checkpoints, _finding, _settings
from minigrad.train._evaluation import Evaluation
from minigrad.train._fit import Fit
from minigrad.train._hooks import overrides
from minigrad.train._loaders import DataModule, Source
from minigrad.train._metrics import Metrics
from minigrad.train._module import TrainModule
from minigrad.train._optimizers import SchedulerConfig
from minigrad.train._progress import Progress
from minigrad.train._properties import TrainerProperties
from minigrad.train._resuming import draw_as_before
from minigrad.train._run import Run
from minigrad.train.callbacks import Callback
from minigrad.train.loggers import CSVLogger, Logger
from minigrad.train.loggers._base import SilentLogger

_Path = str | os.PathLike[str]


class Trainer(TrainerProperties):
    """Trains and evaluates a `TrainModule`. The arguments are Lightning's, but for `mode`.

    Args:
        mode: "eager", or "static" to trace the steps once and replay them.
        accelerator: "cpu", "cuda", or "auto" for a GPU if there is one.
        devices: The ranks on each machine, or a list of GPUs. "auto" joins the job that it finds.
        precision: "32-true", "64-true", "16-mixed", "bf16-mixed", "16-true" or "bf16-true".
        logger: One or several loggers; False for none. The default is a `CSVLogger`.
        fast_dev_run: Run only this many batches of each kind, and write nothing.
        max_steps: The most batches in which an update is applied; -1 for no limit.
        min_epochs: `should_stop` waits for this many epochs, and for `min_steps`.
        limit_train_batches: A count, or as a float a fraction of the epoch. The others likewise.
        val_check_interval: Validate after this count of batches, or this fraction of an epoch.
        num_sanity_val_steps: How many validation batches to try before training; -1 for all.
        accumulate_grad_batches: Update once for this many batches, by the mean over their samples.
        gradient_clip_val: The limit on the gradients' joint norm, or by algorithm on each "value".
        default_root_dir: Where logs and checkpoints go. The default is the working folder.
    """

    # Those that a checkpoint keeps if a hook has changed them.
    _run_attributes = "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"

    def __init__(
        self,
        *,
        mode: str = "eager",
        accelerator: str = "auto",
        strategy: str = "auto",
        devices: Any = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        fast_dev_run: int = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        limit_train_batches: float | None = None,
        limit_val_batches: float | None = None,
        limit_test_batches: float | None = None,
        limit_predict_batches: float | None = None,
        val_check_interval: float | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        detect_anomaly: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: _Path | None = None,
        **others: Any,
    ) -> None:
        _settings.check_others(others)
        self.mode = mode
        self.precision = _settings.OLD_PRECISIONS.get(str(precision or 32), str(precision))
        self.fast_dev_run = fast_dev_run
        self.max_epochs, self.min_epochs = max_epochs, min_epochs
        self.max_steps, self.min_steps = max_steps, min_steps
        self.limit_train_batches = _or(limit_train_batches, 1.0)
        self.limit_val_batches = _or(limit_val_batches, 1.0)
        self.limit_test_batches = _or(limit_test_batches, 1.0)
        self.limit_predict_batches = _or(limit_predict_batches, 1.0)
        self.val_check_interval = _or(val_check_interval, 1.0)
        self.check_val_every_n_epoch = check_val_every_n_epoch
        self.num_sanity_val_steps = (
            math.inf if num_sanity_val_steps == -1 else _or(num_sanity_val_steps, 2)
        )
        self.log_every_n_steps = int(_or(log_every_n_steps, 50))
        self.accumulate_grad_batches = accumulate_grad_batches
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.reload_dataloaders_every_n_epochs = reload_dataloaders_every_n_epochs
        self.default_root_dir = os.path.expanduser(default_root_dir or os.getcwd())
        self._uses_inference_mode, self._detects_anomalies = inference_mode, detect_anomaly
        self.strategy, self._device = _settings.placement(accelerator, devices, num_nodes, strategy)
        self.global_rank, self.local_rank = self.strategy.rank, self.strategy.local_rank
        self.world_size, self.is_global_zero = self.strategy.size, self.strategy.rank == 0
        self.num_nodes, self.num_devices = num_nodes, self.world_size // num_nodes
        self._splits_data = use_distributed_sampler

        if logger is None or isinstance(logger, bool):
            logger = [] if logger is False else [CSVLogger(self.default_root_dir)]
        self.loggers: list[Logger] = _settings.listed(logger, Logger, "loggers")
        self.callbacks = _settings.with_defaults(
            _settings.listed(callbacks, Callback, "callbacks"),
            checkpointing=enable_checkpointing,
            progress_bar=enable_progress_bar,
            model_summary=enable_model_summary,
        )
        if fast_dev_run:
            self._shorten(int(fast_dev_run))
        if self.loggers and (fast_dev_run or not self.is_global_zero):
            self.loggers = [SilentLogger()]

        self.scaler = GradScaler(self._device.type) if self.precision == "16-mixed" else None
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.datamodule: DataModule | None = None
        self.ckpt_path: str | None = None
        self._given_files: set[str] = set()  # to resume from, and so never to be deleted
        self.should_stop = self.interrupted = False
        self._progress = Progress()
        self._metrics = Metrics(self.strategy, self._device.type == "cuda")
        self._sources: dict[str, tuple[Any, list[Source]]] = {}
        self._stage: str | None = None
        self._run: Run | None = None  # while it lasts
        self._latest: Run | None = None
        self._fit: Fit | None = None

    def _shorten(self, batches: int) -> None:
        self.max_epochs, self.max_steps = 1, batches
        self.limit_train_batches = self.limit_val_batches = batches
        self.limit_test_batches = self.limit_predict_batches = batches
        self.num_sanity_val_steps, self.val_check_interval = 0, 1.0
        self.check_val_every_n_epoch = 1

    def __setattr__(self, name: str, value: Any) -> None:
        if rule := _settings.RULES.get(name):
            check(self, name, value, rule)
        if name in ("optimizers", "lr_scheduler_configs") and vars(self).get("_stage"):
            raise NotImplementedError(f"Trainer: {name} cannot be replaced during a run")
        object.__setattr__(self, name, value)

    # ---- Entry points ----

    def fit(
        self,
        model: TrainModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: _Path | None = None,
    ) -> None:
        """Train. `ckpt_path` is a checkpoint to resume from, or "last" for the latest, if any.

        Ctrl-C or SIGTERM waits for the batch, writes interrupted.ckpt, and then raises.
        """
        if isinstance(train_dataloaders, DataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        for name in "training_step", "configure_optimizers":
            self._require(model, name, "fit")
        previous = model._trainer
        earlier = previous._fit if previous else None
        checkpoint: dict[str, Any] | None = None

        def read_checkpoint() -> None:
            nonlocal checkpoint
            if checkpoint := self._checkpoint(ckpt_path):
                draw_as_before(checkpoint, self.strategy)

        with self._running(model, datamodule, "fit", read_checkpoint) as run:
            self.should_stop = False
            if previous and previous is not self and not checkpoint:
                previous._metrics.reset_objects(training=True)  # its last epoch may be unfinished
            fit = Fit(run, train_dataloaders, val_dataloaders)
            fit.configure(previous.optimizers if previous else [])
            if earlier and earlier.run.module is model and (previous is self or checkpoint):
                fit.keep_base_of(earlier)
            earlier = None
            self._take_over(fit, checkpoint is not None)
            if checkpoint and ckpt_path == "last":
                self.print(f"Resuming from {self.ckpt_path}", file=sys.stderr)
            elif ckpt_path == "last":
                self.print("Found no checkpoint to resume from, so starting anew", file=sys.stderr)
            elif checkpoint:
                self._given_files.add(os.path.realpath(str(self.ckpt_path)))
            fit.start(checkpoint)
            checkpoint = None  # it is as large as the model and the optimizers
            fit.train()

    def _take_over(self, fit: Fit, is_resumed: bool) -> None:
        """A second `fit` goes on within the first's epoch only if the model and data allow."""
        earlier, self._fit, progress = self._fit, fit, self._progress
        if earlier is not None and earlier.run.module is fit.run.module and not is_resumed:
            fit.go_on_from(earlier)
        if earlier is None or not progress.epoch_started:
            return
        is_alike = earlier.run.module is fit.run.module and earlier.source.count == fit.source.count
        if is_alike and not progress.epoch_ended:
            fit.saved_pass = earlier.saved_pass
        else:
            progress.next_epoch()
            progress.window_batches = progress.window_samples = 0

    def validate(
        self,
        model: TrainModule | None = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
    ) -> list[dict[str, float]]:
        """Run `validation_step` over the data, and return the metrics of each loader.

        Without a model, it takes the last one, with its best checkpoint's weights if there is one.
        """
        return self._evaluate("validate", model, dataloaders, datamodule, ckpt_path, verbose)

    def test(
        self,
        model: TrainModule | None = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
    ) -> list[dict[str, float]]:
        """Like `validate`, with `test_step`."""
        return self._evaluate("test", model, dataloaders, datamodule, ckpt_path, verbose)

    def predict(
        self,
        model: TrainModule | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: _Path | None = None,
    ) -> list[Any] | None:
        """A list of what `predict_step` returns for each batch; for several loaders, one each."""
        keeps = return_predictions is None or return_predictions
        outputs = self._evaluate("predict", model, dataloaders, datamodule, ckpt_path, keeps)
        return (outputs[0] if len(outputs) == 1 else outputs) if keeps else None

    def _evaluate(
        self,
        kind: str,
        model: TrainModule | None,
        loaders: Any,
        datamodule: DataModule | None,
        ckpt_path: _Path | None,
        reports: bool,
    ) -> list[Any]:
        if isinstance(loaders, DataModule):
            loaders, datamodule = None, loaders
        if model is None:
            model, datamodule = self.lightning_module, datamodule or self.datamodule
            if ckpt_path is None and any(c.best_model_path for c in self.checkpoint_callbacks):
                ckpt_path = "best"
        stage = "validation" if kind == "validate" else kind
        self._require(model, None if kind == "predict" else f"{stage}_step", kind)
        with self._running(model, datamodule, kind) as run:
            evaluation = Evaluation(run, stage, loaders)
            if evaluation.lacks_data:
                raise ValueError(f"{kind}: pass dataloaders, or define {evaluation.hook}()")
            if checkpoint := self._checkpoint(ckpt_path):
                _checkpoints.load_weights(run, checkpoint)
            elif ckpt_path is not None:
                raise FileNotFoundError(f"{kind}: no checkpoint is in {_finding.folder(self)}")
            results = evaluation.run(keeps_outputs=kind == "predict" and reports)
            if kind == "validate":
                run.hooks.conclude("on_validation_end")
        if reports and kind != "predict":
            merged = {name: value for result in results for name, value in result.items()}
            for name, value in merged.items():
                self.print(f"{name:<{max(map(len, merged))}}  {value:.6g}")
        return results

    def _require(self, model: Any, method: str | None, kind: str) -> None:
        if not isinstance(model, TrainModule):
            raise TypeError(f"{kind}: expected a TrainModule, got a {type(model).__name__}")
        if method is not None and not overrides(model, method, TrainModule):
            raise NotImplementedError(f"{kind}: {type(model).__name__} must define {method}()")
        for name in "on_validation_model_train", "on_test_model_train":
            if hasattr(model, name):
                raise NotImplementedError(f"{name} is never called; the modes are always put back")
        for old in "training_epoch_end", "validation_epoch_end", "test_epoch_end":
            if hasattr(model, old):
                new = f"on_{old.replace('training', 'train')}"
                raise NotImplementedError(f"{old} is never called; collect the outputs for {new}")

    @contextlib.contextmanager
    def _running(
        self,
        model: TrainModule,
        data: DataModule | None,
        kind: str,
        before_setup: Callable[[], None] | None = None,
    ) -> Iterator[Run]:
        if self._run is not None:
            raise RuntimeError(f"{kind}: this Trainer is in {self._run.kind}(); use another one")
        self.strategy._enter()
        model._trainer, self.datamodule, self.interrupted = self, data, False
        if data is not None:
            data.trainer = self
        if own := _settings.listed(model.configure_callbacks(), Callback, "callbacks"):
            kept = [c for c in self.callbacks if not any(isinstance(o, type(c)) for o in own)]
            self.callbacks = sorted(kept + own, key=lambda callback: callback._turn)
        self._run = self._latest = run = Run(self, model, data, kind)
        try:
            with run.entered(before_setup):
                yield run
        finally:
            self._run = self._stage = None

    def _checkpoint(self, path: _Path | None) -> dict[str, Any] | None:
        self.ckpt_path = None if path is None else self._agreed(_finding.find(self, path))
        return None if self.ckpt_path is None else _checkpoints.read(self.ckpt_path)

    def save_checkpoint(self, filepath: _Path, weights_only: bool = False) -> None:
        """Write all that `fit(ckpt_path=...)` needs, or only the weights and hyperparameters.

        In a job, all ranks call it, and rank 0 writes.
        """
        _recording.refuse_in_trace("save a checkpoint", "Save it in on_train_batch_end")
        if (run := self._latest) is None:
            raise RuntimeError("save_checkpoint: this Trainer has not been given a model yet")
        has_trained = self._fit is not None and self._fit.run.module is run.module
        checkpoint = _checkpoints.make(run, self._fit if has_trained and not weights_only else None)
        for logger in self.loggers:
            logger.save()
        if self.is_global_zero:
            Path(filepath).parent.mkdir(parents=True, exist_ok=True)
            save_safetensors(checkpoint, filepath)
        self.strategy.barrier()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 alone, above the progress bar if one is showing."""
        if self.is_global_zero:
            bar = self.progress_bar_callback
            (print if bar is None else bar.print)(*args, **kwargs)

    def _agreed(self, value: Any) -> Any:
        return self.strategy.broadcast(value)


def _or(value: float | None, default: float) -> float:
    return default if value is None else value
