"""When to save a run, under which name, and which files to keep."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import string
import sys
import time
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad._system.validation import COUNT, Rule, check, int_at_least, one_of, optional
from minigrad.train import _finding
from minigrad.train.callbacks import _monitoring, _shelf
from minigrad.train.callbacks._base import Callback, leave_out
from minigrad.train.loggers._base import local_path

if TYPE_CHECKING:
    from minigrad.train import Trainer, TrainModule

_RULES = {
    "mode": one_of("min", "max"),
    "save_top_k": int_at_least(-1),
    "every_n_train_steps": optional(COUNT),
    "every_n_epochs": optional(COUNT),
    "train_time_interval": optional(Rule("a timedelta", lambda x: isinstance(x, timedelta))),
}
_TRIGGERS = "every_n_train_steps", "every_n_epochs", "train_time_interval"


@dataclasses.dataclass(eq=False)
class ModelCheckpoint(Callback):
    """Saves the run, and keeps the `save_top_k` best files by `monitor`, or else the latest.

    A save waits until the weights have a score of their own. Weights that are no longer finite go
    to diverged.ckpt, and replace no other file.

    Args:
        dirpath: By default, "checkpoints" in the logger's folder.
        filename: A template over `epoch`, `step` and the metrics, as "{epoch}-{val_loss:.2f}".
        save_last: Also keep last.ckpt up to date.
        save_top_k: 0 keeps none, and -1 all.
        auto_insert_metric_name: Write "epoch=3" for "{epoch}".
        every_n_train_steps: This, `train_time_interval` or `every_n_epochs` (1) says when to save.
        save_on_train_epoch_end: False saves after each validation instead.
        enable_version_counter: Add "-v1" to a name that is taken. False overwrites.
    """

    dirpath: str | os.PathLike[str] | None = None
    filename: str | None = None
    monitor: str | None = None
    verbose: bool = False
    save_last: bool | str | None = None
    save_top_k: int = 1
    save_weights_only: bool = False
    mode: str = "min"
    auto_insert_metric_name: bool = True
    every_n_train_steps: int | None = None
    train_time_interval: timedelta | None = None
    every_n_epochs: int | None = None
    save_on_train_epoch_end: bool | None = None
    enable_version_counter: bool = True
    save_on_exception: bool = False

    _turn = 3

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            check(self, name, getattr(self, name), rule)
        if self.save_last == "link" or self.save_on_exception:
            option = "save_on_exception" if self.save_on_exception else "save_last='link'"
            raise NotImplementedError(f"ModelCheckpoint: {option} is not supported")
        if self.monitor is None and self.save_top_k > 1:
            raise ValueError(f"ModelCheckpoint: save_top_k={self.save_top_k} needs a monitor")
        triggers = [getattr(self, name) for name in _TRIGGERS]
        if sum(map(bool, triggers)) > 1:
            raise ValueError(f"ModelCheckpoint: give only one of {', '.join(_TRIGGERS)}")
        if triggers == [None] * 3:
            self.every_n_epochs = 1
        self.dirpath = None if self.dirpath is None else os.path.realpath(local_path(self.dirpath))
        self.format_checkpoint_name({})  # a bad template fails now, not after an epoch
        self._shelf = _shelf.Shelf()
        self._written: dict[str, int] = {}
        self._planned: str | None = None  # the default folder, until the logger has reserved it
        self._is_saving = self._has_validated = self._has_diverged = False
        self._is_waiting = False  # a save is due, but the weights have no score yet
        self._step, self._time = 0, time.monotonic()
        if not self.every_n_train_steps and self.train_time_interval is None:
            leave_out(self, ModelCheckpoint, "on_train_batch_end")

    # ---- The files ----

    def _ranked(self) -> dict[str, float]:
        """The scores by path, best first. The earlier wins a tie."""
        sign = _monitoring.SIGNS[self.mode]
        scores = [
            (path, score) for path, (_, score) in self._shelf.kept.items() if score is not None
        ]
        return dict(sorted(scores, key=lambda item: sign * item[1]))

    @property
    def best_k_models(self) -> dict[str, Tensor]:
        """The scores of the kept files by path, best first."""
        return {path: _monitoring.as_tensor(score) for path, score in self._ranked().items()}

    @property
    def best_model_path(self) -> str:
        """The best file, or without a monitor the latest. It is "" until there is one."""
        return next(iter(self._ranked()) if self.monitor else reversed(self._shelf.kept), "")

    @property
    def best_model_score(self) -> Tensor | None:
        """The score of the best file."""
        return next(map(_monitoring.as_tensor, self._ranked().values()), None)

    @property
    def last_model_path(self) -> str:
        """The file of `save_last`, or ""."""
        return self._shelf.last

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None
    ) -> str:
        """The path that the template gives for these values. A missing one counts as 0."""
        template, name = filename or self.filename or "{epoch}-{step}", ""
        for text, field, spec, _ in string.Formatter().parse(template):
            name += text
            if field is not None:
                value = metrics.get(field, 0)
                name += f"{field}=" if self.auto_insert_metric_name else ""
                name += format(value.item() if isinstance(value, Tensor) else value, spec or "")
        return os.path.join(self.dirpath or "", f"{name}.ckpt")

    def _depth(self) -> int:
        """A "/" in the template makes a subfolder."""
        return self.format_checkpoint_name({}).removeprefix(str(self.dirpath)).count(os.sep) - 1

    @property
    def state_key(self) -> str:
        settings = {name: getattr(self, name) for name in ("monitor", "mode", *_TRIGGERS)}
        return f"{type(self).__qualname__}{settings}"

    def state_dict(self) -> dict[str, Any]:
        names = "best_model_path", "best_model_score", "last_model_path"
        return {
            **{name: getattr(self, name) for name in names},
            _shelf.KEY: self._stored_shelf(),
            "is_waiting": self._is_waiting,
        }

    def _stored_shelf(self) -> dict[str, Any]:
        """Where all are kept, a file lists the best and each run's latest, or it would grow."""
        kept = self._shelf.kept
        if self.save_top_k == -1:
            depth = self._depth()
            homes = {path.rsplit(os.sep, depth + 1)[0]: path for path in kept if self.monitor}
            chosen = self.best_model_path, *homes.values()
            kept = {path: entry for path, entry in kept.items() if path in chosen}
        return {**vars(self._shelf), "kept": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._shelf = _shelf.Shelf(**state_dict[_shelf.KEY])
        self._is_waiting = state_dict.get("is_waiting", False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: TrainModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_saving:
            checkpoint[_shelf.KEY] = self._stored_shelf()

    # ---- When to save ----

    def setup(self, trainer: Trainer, pl_module: TrainModule, stage: str) -> None:
        if self.dirpath == self._planned:
            home = (trainer.logger and trainer.logger._planned_dir()) or trainer.default_root_dir
            self.dirpath = self._planned = _folder_in(home, trainer)

    def on_train_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._step, self._time = trainer._progress.global_step, time.monotonic()
        self._has_validated = self._has_diverged = False
        if trainer.fast_dev_run:
            return
        if self.dirpath == self._planned:
            self.dirpath, self._planned = _folder_in(trainer.log_dir, trainer), None
        shelf, folder = self._shelf, str(self.dirpath)
        if trainer.ckpt_path is not None and trainer.is_global_zero:
            # Without scores to compete by, a run that goes back leaves the later files alone.
            resumed, given = os.path.realpath(trainer.ckpt_path), trainer._given_files
            goes_back = resumed in given and resumed != shelf.last
            if self.monitor or not (goes_back or self.save_top_k == -1):
                shelf = shelf.caught_up(folder, self._depth(), keeps_all=self.save_top_k == -1)
            shelf = shelf.located(folder)
            shelf.sweep(folder, self._written, given)
        self._shelf = trainer._agreed(shelf)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: TrainModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, interval, is_due = trainer._progress.global_step, self.train_time_interval, False
        if step != self._step and self.every_n_train_steps:
            is_due = step % self.every_n_train_steps == 0
        elif step != self._step and interval is not None:
            is_due = trainer._agreed(time.monotonic() - self._time >= interval.total_seconds())
        self._step = step
        if is_due:
            self._save(trainer, is_due)
            self._time = time.monotonic()
        else:
            self._save_if_scored(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._has_validated = _monitoring.is_fitting(trainer)
        if not _monitoring.acts_at_epoch_end(trainer, self.save_on_train_epoch_end):
            self._save(trainer, self._is_epoch_due(trainer))
        elif self._has_validated and trainer._fit and not trainer._progress.batches_ended:
            # The weights at the epoch's end will have no score, so the last that have one stand in.
            is_score = trainer._agreed(trainer._metrics.moment_of(self.monitor).in_validation)
            if is_score and self._is_epoch_due(trainer) and not trainer._fit.validates_again():
                self._is_waiting = True
            self._save_if_scored(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if _monitoring.acts_at_epoch_end(trainer, self.save_on_train_epoch_end):
            self._save(trainer, self._is_epoch_due(trainer))
        else:
            self._save_if_scored(trainer)
            self._is_waiting &= not self.every_n_epochs

    def on_train_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if _monitoring.is_fitting(trainer) and trainer._progress.total_batches:
            self._require_monitor(trainer, has_reported=True)

    def _is_epoch_due(self, trainer: Trainer) -> bool:
        every = self.every_n_epochs
        return bool(every and (trainer._progress.epoch + 1) % every == 0)

    def _is_scored(self, trainer: Trainer) -> bool:
        """Whether the monitored value is of the present weights, or of this epoch's training."""
        progress, moment = trainer._progress, trainer._metrics.moment_of(self.monitor)
        ends_epoch = self.every_n_epochs and progress.epoch_ended and moment.epoch == progress.epoch
        is_new = moment.batches >= progress.total_batches or (
            ends_epoch and not moment.in_validation
        )
        return not self.monitor or bool(trainer._agreed(is_new))

    def _save_if_scored(self, trainer: Trainer) -> None:
        if self._is_waiting and self._is_scored(trainer):
            self._save(trainer, is_due=False)

    def _save_unfinished(self, trainer: Trainer) -> None:
        """Save a run that stops in the middle of an epoch, where there is no new score."""
        now, shelf = trainer._progress.total_batches, self._shelf
        is_due = not self.monitor and any(getattr(self, name) for name in _TRIGGERS)
        is_due = is_due and all(batches != now for batches, _ in shelf.kept.values())
        if (is_due and self.save_top_k) or shelf.last_batches != now:
            self._save(trainer, is_due)

    def _require_monitor(self, trainer: Trainer, has_reported: bool) -> None:
        """Raise if the metric is missing although whatever might log it has had its turn."""
        had_turn = self._has_validated if any(trainer.num_val_batches) else has_reported
        monitor = self.monitor if self.save_top_k and had_turn else None
        if monitor and _monitoring.score_of(trainer, monitor) is None:
            raise RuntimeError(trainer._metrics.not_logged(self, monitor))

    # ---- Saving ----

    def _save(self, trainer: Trainer, is_due: bool) -> None:
        """Write the ordinary file if it is due and good enough, and then last.ckpt."""
        if not _monitoring.is_fitting(trainer):
            return
        progress, before = trainer._progress, self._shelf
        is_wanted = bool((is_due or self._is_waiting) and self.save_top_k)
        is_ranked = is_wanted and self._is_scored(trainer)
        is_over = self.every_n_epochs and progress.epoch_ended
        self._is_waiting = is_wanted and not (is_ranked or is_over)
        shelf, path = self._with_new_file(trainer) if is_ranked else (before, "")
        paths = [path] if path else []
        if self.save_last:
            last = self._free(trainer, self.format_checkpoint_name({}, "last"), [before.last])
            shelf = dataclasses.replace(shelf, last=last, last_batches=progress.total_batches)
            paths.append(last)
        if paths and (before.kept or before.last) and trainer._fit and trainer._fit.has_diverged():
            self._save_diverged(trainer)
            paths = []
        for each in paths:
            self._write(trainer, each, shelf)
        if paths and trainer.is_global_zero:
            shelf.sweep(str(self.dirpath), self._written, trainer._given_files)
            if self.verbose:
                trainer.print(f"Step {progress.global_step}: saved {' and '.join(paths)}")
        self._shelf = dataclasses.replace(self._shelf, stale=() if paths else before.stale)
        if is_due:
            self._require_monitor(trainer, progress.epoch > 0 or progress.epoch_ended)

    def _save_diverged(self, trainer: Trainer) -> None:
        """Weights that are ruined replace no others. They get one file, to be looked into."""
        shelf = self._shelf
        path = self._free(
            trainer, os.path.join(str(self.dirpath), _finding.DIVERGED), [shelf.diverged]
        )
        self._write(trainer, path, dataclasses.replace(shelf, diverged=path))
        if not self._has_diverged:
            message = f"The weights are no longer finite, so further checkpoints go to {path}"
            trainer.print(message, file=sys.stderr)
        self._has_diverged = True

    def _with_new_file(self, trainer: Trainer) -> tuple[_shelf.Shelf, str]:
        """The shelf after saving now, and the new file's path; or "" if it would not be kept."""
        progress, shelf, score = trainer._progress, self._shelf, None
        if self.monitor:
            score = _monitoring.score_of(trainer, self.monitor)
            if score is None or (math.isnan(score) and self.save_top_k != -1):
                return shelf, ""
        entry = progress.total_batches, None if score is None or math.isnan(score) else score
        # A resumed run may come to a checkpoint that was saved before the kill.
        dropped = [path for path, other in shelf.kept.items() if other == entry]
        if self.save_top_k != -1 and score is None:
            dropped = list(shelf.kept)
        elif self.save_top_k != -1 and score is not None and not dropped:
            ranked, sign = self._ranked(), _monitoring.SIGNS[self.mode]
            dropped = list(ranked)[self.save_top_k - 1 :]
            if dropped and sign * score >= sign * ranked[dropped[0]]:
                return shelf, ""
        counts = {"epoch": progress.epoch, "step": progress.global_step}
        name = self.format_checkpoint_name(trainer._metrics.for_callbacks | counts)
        # A file that the user has resumed from stays, unless its name is the only one there is.
        is_fixed = all(part[1] is None for part in string.Formatter().parse(self.filename or "{}"))
        spared = () if is_fixed else trainer._given_files
        path = self._free(trainer, name, [old for old in dropped if old not in spared])
        kept = {old: other for old, other in shelf.kept.items() if old not in (*dropped, path)}
        stale = tuple(old for old in dropped if old != path)
        return dataclasses.replace(shelf, kept=kept | {path: entry}, stale=stale), path

    def _free(self, trainer: Trainer, path: str, replaceable: Collection[str]) -> str:
        versions = (f"{path.removesuffix('.ckpt')}-v{n}.ckpt" for n in itertools.count(1))
        while self.enable_version_counter and path not in replaceable and os.path.exists(path):
            path = next(versions)
        return str(trainer._agreed(path))

    def _write(self, trainer: Trainer, path: str, shelf: _shelf.Shelf) -> None:
        before, self._is_saving = self._shelf, True
        self._shelf = dataclasses.replace(shelf, saves=before.saves + 1)
        try:
            trainer.save_checkpoint(path, self.save_weights_only)
        except BaseException:
            self._shelf = before
            raise
        finally:
            self._is_saving = False
        if trainer.is_global_zero:
            self._written[path] = os.stat(path).st_mtime_ns


def _folder_in(home: str, trainer: Trainer) -> str:
    return str(trainer._agreed(os.path.realpath(os.path.join(home, "checkpoints"))))
