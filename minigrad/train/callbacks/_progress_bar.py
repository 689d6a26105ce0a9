"""One line on the terminal that follows the innermost loop."""

from __future__ import annotations

import math
import os
import shutil
import sys
from time import monotonic
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad._system.validation import COUNT, check
from minigrad.train.callbacks._base import Callback, leave_out

if TYPE_CHECKING:
    from minigrad.train import Trainer, TrainModule

_REDRAW_SECONDS = 0.1  # a redraw takes some 0.2 ms, and waits for a GPU
_LOOPS = "train", "validation", "test", "predict"
FORCED = "MINIGRAD_PROGRESS_BAR"  # for a terminal that lies behind mpiexec


class ProgressBar(Callback):
    """Shows the loss, the `prog_bar` metrics, the rate and the time left, on a terminal.

    It redraws at multiples of `refresh_rate` batches (never for 0), up to ten times a second.
    `leave` keeps each epoch's line, and `process_position` moves the line down.
    """

    _turn = 1

    def __init__(
        self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False
    ) -> None:
        check(self, "refresh_rate", refresh_rate, COUNT)
        self.refresh_rate, self.process_position, self.leave = refresh_rate, process_position, leave
        is_seen = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._is_shown = bool((is_seen or os.environ.get(FORCED) == "1") and refresh_rate)
        self._is_first_rank = True
        self._bars: list[Any] = []  # a validation's covers that of its epoch
        self._done, self._due = 0, math.inf
        self._outputs: Any = None
        if not self._is_shown:
            leave_out(self, ProgressBar, *(f"on_{loop}_batch_end" for loop in _LOOPS))

    def get_metrics(self, trainer: Trainer, pl_module: TrainModule) -> dict[str, Any]:
        """What the line shows, by name."""
        metrics = trainer.progress_bar_metrics
        loss = self._outputs.get("loss") if isinstance(self._outputs, dict) else None
        is_logged = any("loss" in name and not name.startswith("val") for name in metrics)
        if is_logged or not isinstance(loss, Tensor) or loss.numel() != 1:
            return metrics
        return {"loss": loss.item(), **metrics}

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print above the line."""
        for bar in self._bars[-1:]:
            bar.clear()
        if self._is_first_rank:
            kwargs.setdefault("flush", bool(self._bars))
            print(*args, **kwargs)
        for bar in self._bars[-1:]:
            bar.refresh()

    def _open(self, label: str, total: float, done: int = 0) -> None:
        if not (self._is_shown and self._is_first_rank):
            return
        from tqdm import tqdm

        self._done, self._due, self._outputs = done, 0.0, None
        size = None if total == math.inf else int(total)
        # A terminal in a container may claim to have no size, and tqdm then draws nothing.
        columns, rows = shutil.get_terminal_size()
        bar = tqdm(desc=label, total=size, initial=done, position=self.process_position,
                   file=sys.stderr, ncols=columns or 80, nrows=rows or 24, mininterval=0,
                   miniters=0)  # fmt: skip
        self._bars.append(bar)

    def _draw(self, trainer: Trainer, pl_module: TrainModule) -> None:
        for bar in self._bars[-1:]:
            bar.set_postfix(self.get_metrics(trainer, pl_module), refresh=False)
            bar.update(self._done - bar.n)
            self._due = monotonic() + _REDRAW_SECONDS

    def _close(self, leave: bool) -> None:
        if self._bars:
            bar, self._due = self._bars.pop(), math.inf
            bar.leave = leave
            bar.close()

    def setup(self, trainer: Trainer, pl_module: TrainModule, stage: str) -> None:
        self._is_first_rank = trainer.is_global_zero

    def on_train_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        if trainer._progress.epoch_started:  # and so resumed, with no hook for the epoch's start
            ProgressBar.on_train_epoch_start(self, trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._close(self.leave)
        progress = trainer._progress
        self._open(f"Epoch {progress.epoch}", trainer.num_training_batches, progress.batch)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._done += 1
        self._outputs = outputs
        if monotonic() >= self._due and self._done % self.refresh_rate == 0:
            self._draw(trainer, pl_module)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def on_train_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._draw(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._draw(trainer, pl_module)
        self._close(leave=True)
        self._outputs = None

    on_test_end = on_predict_end = on_train_end

    def on_validation_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._draw(trainer, pl_module)
        self._covered = self._done, self._outputs
        most = trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf
        total = sum(min(count, most) for count in trainer.num_val_batches)
        self._open("Sanity check" if trainer.sanity_checking else "Validation", total)

    def on_validation_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._draw(trainer, pl_module)
        self._close(leave=trainer.state.fn != "fit")
        (self._done, self._outputs), self._covered = self._covered, (0, None)
        for bar in self._bars:
            bar.unpause()
        self._draw(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._open("Testing", sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self._open("Predicting", sum(trainer.num_predict_batches))

    def on_exception(
        self, trainer: Trainer, pl_module: TrainModule, exception: BaseException
    ) -> None:
        while self._bars:
            self._close(leave=len(self._bars) == 1)
