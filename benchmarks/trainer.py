"""Time the Trainer beside a hand-written loop, with its default logger, callbacks and progress bar.

The module logs its loss at each step, and the loop reads it. They take turns, an epoch each, and
the figure is the median of their ratios, so that a drift in the machine's speed reaches both alike.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from workloads import N_BATCHES, WORKLOADS

import minigrad
from minigrad.train import Callback, Trainer, TrainModule

LIMIT = 1.1
STEPS = 200  # of an epoch


def hand_written(name: str, mode: str, batches: list[Any]) -> Callable[[], float]:
    """A function that trains for an epoch, and gives the seconds that took."""
    work = WORKLOADS[name](minigrad)
    optimizer = minigrad.optim.Adam(work.model.parameters())

    def step(x: minigrad.Tensor, y: minigrad.Tensor) -> minigrad.Tensor:
        optimizer.zero_grad()
        loss = work.loss(x, y)
        loss.backward()
        optimizer.step()
        return loss

    run = minigrad.compile(step) if mode == "static" else step

    def epoch() -> float:
        start = time.perf_counter()
        for x, y in batches:
            run(x, y).item()
        return time.perf_counter() - start

    return epoch


class Module(TrainModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        work = WORKLOADS[name](minigrad)
        self.model, self.loss = work.model, work.loss

    def training_step(self, batch: Any, batch_idx: int) -> minigrad.Tensor:
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return minigrad.optim.Adam(self.parameters())


class Turns(Callback):
    """Times each epoch's batches, and then runs the loop. The checkpoint comes after both."""

    # Of the class, or else the loop's own model would count as state of the Trainer's run.
    loop: Callable[[], float]

    def __init__(self) -> None:
        self.times = list[tuple[float, float]]()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self.start = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        self.times.append((time.perf_counter() - self.start, Turns.loop()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="mlp", choices=WORKLOADS)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    arrays = WORKLOADS[args.workload](minigrad).batches
    batches = [tuple(map(minigrad.from_numpy, pair)) for pair in arrays] * (STEPS // N_BATCHES)

    ratios = []
    for mode in "eager", "static":
        turns, Turns.loop = Turns(), hand_written(args.workload, mode, batches)
        with tempfile.TemporaryDirectory() as folder:
            settings = {"default_root_dir": folder, "enable_model_summary": False}
            trainer = Trainer(
                mode=mode, accelerator="cpu", max_epochs=args.epochs, callbacks=turns, **settings
            )
            trainer.fit(Module(args.workload), batches)
        ratios.append(statistics.median(ours / loop for ours, loop in turns.times))
        loop_ms = statistics.median(loop for _, loop in turns.times) / STEPS * 1e3
        print(f"{mode}: the loop takes {loop_ms:.3f} ms a step, the Trainer {ratios[-1]:.3f}x")
    if args.workload == "mlp" and max(ratios) > LIMIT:
        sys.exit(f"the Trainer takes over {LIMIT} times as long as the loop")


if __name__ == "__main__":
    main()
