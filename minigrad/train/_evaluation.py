"""The loop of validation, testing and prediction."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

from minigrad._C import Tensor
from minigrad.autograd import inference_mode, no_grad
from minigrad.train import _loaders
from minigrad.train._batches import map_tensors
from minigrad.train._position import datasets_of, set_epoch
from minigrad.train._run import Run


class Evaluation:
    """`stage` is "validation", "test" or "predict", as in the names of the hooks."""

    def __init__(self, run: Run, stage: str, given: Any) -> None:
        self._run, self._stage, self._given = run, stage, given
        self._prefix = "val" if stage == "validation" else stage
        self.hook = f"{self._prefix}_dataloader"
        self._index = 0
        self._batches_logged = 0
        self._method = run.step_method(f"{stage}_step", lambda: self._index)
        self._step = run.in_mode(self._detached, f"{stage}_step")
        self.load()

    def load(self) -> None:
        """Ask for the loaders."""
        setting = f"limit_{self._prefix}_batches"
        limit = getattr(self._run.trainer, setting)
        loaders = None if limit == 0 else self._run.loaders(self._given, self.hook)
        self.lacks_data = loaders is None and limit != 0
        self.sources = [_loaders.Source(each, limit, setting) for each in self._run.shards(loaders)]
        self._run.trainer._sources[self._prefix] = loaders, self.sources

    def _detached(self, batch: Any, *loader_index: int) -> Any:
        return map_tensors(self._method(batch, *loader_index), Tensor.detach)

    def run(self, most: float = math.inf, keeps_outputs: bool = False) -> list[Any]:
        """Go through at most so many batches of each loader, up to the `on_..._end` hooks.

        The result has an item for each loader: its metrics, or the outputs of its steps.
        """
        run, stage, metrics = self._run, self._stage, self._run.metrics
        with self._evaluating():
            run.share_state(with_parameters=run.kind != "fit")
            metrics.start_epoch(training=False)
            run.hooks.call(f"on_{stage}_start")
            run.hooks.call(f"on_{stage}_epoch_start")
            outputs = [self._pass(index, most, keeps_outputs) for index in range(len(self.sources))]
            metrics.batch = metrics.loader_index = None
            metrics.publish_step()  # so that all ranks monitor the same values
            metrics.publish_epoch(training=False)
            run.hooks.call(f"on_{stage}_epoch_end")
            logged = metrics.publish_epoch(training=False)
            run.write(logged)
            run.hooks.call(f"on_{stage}_end")
        if stage == "predict":
            return outputs
        return [
            {k: v for k, v in logged.items() if "/dataloader_idx_" not in k or k.endswith(f"_{i}")}
            for i in range(len(self.sources))
        ]

    def _pass(self, loader_index: int, most: float, keeps_outputs: bool) -> list[Any]:
        run, source, metrics = self._run, self.sources[loader_index], self._run.metrics
        which = (loader_index,) if len(self.sources) > 1 else ()
        metrics.loader_index = loader_index if which else None
        start, end = f"on_{self._stage}_batch_start", f"on_{self._stage}_batch_end"
        limit, kept = min(source.limit, most), []
        set_epoch(source.loader, run.trainer.current_epoch)
        batches: Iterator[Any]
        batches = itertools.islice(source.loader, None if limit == math.inf else int(limit))
        if run.kind == "fit" and (fit := run.trainer._fit):
            with fit.attributes.noting_caches(datasets_of(source.loader)):
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        for self._index, batch in enumerate(batches):
            run.signals.check()
            batch = run.placed(batch, loader_index)
            run.hooks.call(start, batch, self._index, *which)
            outputs = self._step(batch, *which)
            run.hooks.call(end, outputs, batch, self._index, *which)
            if keeps_outputs:
                kept.append(map_tensors(outputs, Tensor.cpu))
            run.write(metrics.unwritten, self._batches_logged)
            metrics.unwritten.clear()
            self._batches_logged += not run.trainer.sanity_checking
        return kept

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        trainer, module = self._run.trainer, self._run.module
        modes = [(each, each.training) for each in module.modules()]
        outer, metrics = trainer._stage, self._run.metrics
        of_training, metrics.unwritten = metrics.unwritten, {}
        if outer != "sanity_check":
            trainer._stage = "validate" if self._stage == "validation" else self._stage
        try:
            getattr(module, f"on_{self._stage}_model_eval")()
            is_strict = trainer._uses_inference_mode and self._run.kind != "fit"
            with inference_mode() if is_strict else no_grad():
                yield
        finally:
            trainer._stage, metrics.unwritten = outer, of_training
            metrics.reset_objects(training=False)
            for each, mode in modes:
                each.training = mode
