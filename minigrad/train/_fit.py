"""The loop of training. All its state is in `Progress`, so it can start from any checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigrad._C import Tensor
from minigrad._ops.random import default_generator
from minigrad.autograd import enable_grad
from minigrad.optim import Optimizer
from minigrad.train import _epoch_start, _finding, _groups, _loaders, _optimizers
from minigrad.train._attributes import Attributes
from minigrad.train._averaging import require_equal
from minigrad.train._batches import map_tensors
from minigrad.train._checkpoints import Checkpoint, callbacks, settings
from minigrad.train._divergence import nonfinite
from minigrad.train._evaluation import Evaluation
from minigrad.train._hooks import overrides
from minigrad.train._module import TrainModule
from minigrad.train._parts import held_by
from minigrad.train._position import Pass, parts_of, set_epoch
from minigrad.train._random import Streams
from minigrad.train._resuming import resuming
from minigrad.train._run import Run
from minigrad.train._sharding import CombinedShards, take_turn
from minigrad.train._steps import Steps
from minigrad.train._switches import Switches

_UPDATES = operator.attrgetter("_num_updates")


class Fit:
    attributes: Attributes  # once it is configured

    def __init__(self, run: Run, train_loaders: Any, val_loaders: Any) -> None:
        self.run, self.trainer, self.progress = run, run.trainer, run.trainer._progress
        self._given = train_loaders
        self._pass: Pass | None = None
        self.saved_pass: dict[str, Any] | None = None  # where to go on, while there is no pass
        self._is_whole = True  # false while a checkpoint would catch a batch half done
        self._updates_before_step: int | None = None  # while one runs
        self.has_started = False
        self.epoch_starts: _epoch_start.Calls = {}
        self.nonfinite: list[str] | None = None  # the weights that were so from the beginning
        # The `settings` before and after the report of an epoch that was cut short.
        self.reported: tuple[dict[Any, Any], ...] = {}, {}
        self.before_hooks: dict[Any, Any] = {}  # likewise, while an epoch's hooks run
        self.saved_at = 0  # of the latest checkpoint, written or resumed
        self.validation: Evaluation | None = None
        if overrides(run.module, "validation_step", TrainModule):
            self.validation = Evaluation(run, "validation", val_loaders)
        elif val_loaders is not None:
            raise ValueError(
                "fit: there are val_dataloaders, but the module has no validation_step"
            )
        self.load_training_data()

    def load_training_data(self) -> None:
        trainer = self.trainer
        loaders = self.run.loaders(self._given, "train_dataloader")
        if loaders is None:
            raise ValueError("fit: pass train_dataloaders, or define train_dataloader()")
        shards = self.run.shards(loaders)
        loader = CombinedShards(shards, loaders) if _loaders.are_several(loaders) else shards[0]
        self.source = _loaders.Source(loader, trainer.limit_train_batches, "limit_train_batches")
        self.source.count = max(self.run.job.gathered(self.source.count))
        trainer._sources["train"] = loaders, [self.source]
        self._check_every = self._validation_interval()

    def _validation_interval(self) -> float:
        """In batches, or infinite for the end of an epoch."""
        interval, count = self.trainer.val_check_interval, self.source.count
        if isinstance(interval, int):
            if interval > count > 0 and self.trainer.check_val_every_n_epoch is not None:
                raise ValueError(
                    f"val_check_interval={interval} exceeds the {count} batches of an epoch. With "
                    "check_val_every_n_epoch=None it counts across epochs"
                )
            return interval
        if interval == 1:
            return math.inf
        if count == math.inf:
            raise ValueError(f"val_check_interval={interval} needs a loader with a length")
        return max(1, int(count * interval))

    def configure(self, earlier: list[Optimizer]) -> None:
        """Make the optimizers. The module's schedules are free again of the `earlier` ones."""
        trainer, module = self.trainer, self.run.module
        self.run.share_state(with_parameters=True)  # before an optimizer or a hook copies them
        owners = {id(each): (each, old) for old in earlier for each in old._schedules}.values()
        for schedule, _ in owners:
            vars(schedule).pop("_owner", None)
        try:
            trainer.optimizers, trainer.lr_scheduler_configs = _optimizers.configure(module)
        finally:
            for schedule, old in owners:
                vars(schedule).setdefault("_owner", weakref.ref(old))
        self.optimizers, self.configs = trainer.optimizers, trainer.lr_scheduler_configs
        self.switches = Switches(module)
        self.steps = Steps(self.run, self.progress, self.optimizers)
        self.configured_groups = _groups.names(self)
        self._clocks = self._new_clocks()
        self.attributes = Attributes(self._roots, self._held, trainer._device)

    def _new_clocks(self) -> _optimizers.Clocks:
        module, metrics = self.run.module, self.run.metrics
        return _optimizers.Clocks(
            module, self.optimizers, self.configs, metrics, self.awaits_validation
        )

    def go_on_from(self, earlier: Fit) -> None:
        """Its changes to the module belong in this run's checkpoints too."""
        if earlier.has_started:
            self.has_started, self.saved_at = True, earlier.saved_at
            self.epoch_starts, self.nonfinite = earlier.epoch_starts, earlier.nonfinite

    def keep_base_of(self, earlier: Fit) -> None:
        """The module is as that run has left it, and not as a new process would make it."""
        self.attributes = earlier.attributes
        self.attributes.release()
        with self.attributes.reloading():
            self.attributes.roots, self.attributes.held = self._roots, self._held

    def _roots(self) -> dict[str, Any]:
        """All that may keep a part of the run's state in its attributes."""
        roots = {"train": self.source.loader}
        for index, source in enumerate(self.validation.sources if self.validation else []):
            roots[f"val.{index}"] = source.loader
        roots |= {"module": self.run.module, "datamodule": self.run.datamodule}
        roots |= {f"callback.{key}": each for key, each in callbacks(self.trainer).items()}
        return {**roots, "trainer": self.trainer, **self._saved_apart()}

    def _saved_apart(self) -> dict[str, Any]:
        trainer = self.trainer
        built_in = {k: each for k, each in callbacks(trainer).items() if each._turn}
        kinds = {
            "optimizer": [*self.optimizers, *self.steps.stepped],
            "scheduler": [config.scheduler for config in self.configs],
            "schedule": _optimizers.schedules(self.optimizers),
            "logger": trainer.loggers,
            "other": [trainer.scaler, trainer.strategy, default_generator],
        }
        found = {f"{kind}.{i}": x for kind, each in kinds.items() for i, x in enumerate(each)}
        return found | {f"callback.{key}": each for key, each in built_in.items()}

    def _held(self) -> list[Any]:
        """What other entries of a checkpoint have."""
        trained = (p for each in self.optimizers for p in each._parameters())
        return [*held_by(self.run.module), *trained, *self._saved_apart().values()]

    def streams(self) -> Streams:
        holders = [*self.run.module.named_modules(prefix="module")]
        holders += parts_of("train", self.source.loader)
        for index, source in enumerate(self.validation.sources if self.validation else []):
            holders += parts_of(f"val.{index}", source.loader)
        apart = self._saved_apart()
        return Streams(
            [*holders, *(each for each in self._roots().items() if each[0] not in apart)]
        )

    def limits(self) -> tuple[int, int]:
        """The most epochs and steps, or -1."""
        return self.trainer._last_epoch(), self.trainer.max_steps

    def awaits_validation(self) -> bool:
        """Whether a metric that is missing may yet come from the first validation."""
        return bool(self.validation and self.validation.sources) and not self.progress.has_validated

    def validates_again(self) -> bool:
        """After a validation, whether the epoch has another."""
        return self.progress.batch + self._check_every <= self.source.count

    def has_diverged(self) -> bool:
        """Whether some weights have become NaN or infinite, on any rank."""
        broken = set(nonfinite(self.run.module, self.optimizers)).difference(self.nonfinite or ())
        return any(self.run.job.gathered(bool(broken)))

    def has_half_a_step(self) -> bool:
        """Whether a run that did the present batch again would learn from it twice."""
        if (before := self._updates_before_step) is None:
            return False
        has_gradient = self.run.metrics.hook in ("on_after_backward", "on_before_optimizer_step")
        is_kept = has_gradient and self.progress.window_batches > 0
        return is_kept or before != sum(map(_UPDATES, self.optimizers))

    def pass_state(self) -> dict[str, Any] | None:
        if not self.progress.is_within_data:
            return None
        return self.saved_pass if self._pass is None else self._pass.state_dict()

    # ---- The run ----

    def start(self, checkpoint: Checkpoint | None) -> None:
        trainer, is_resumed = self.trainer, checkpoint is not None
        with contextlib.nullcontext() if checkpoint is None else resuming(self, checkpoint):
            self._call_at_start("on_fit_start")
            # A checkpoint may lack some parameters, but it has each rank's own buffers.
            owned = (p for each in self.optimizers for p in each._parameters())
            self.run.share_state(with_parameters=True, with_buffers=not is_resumed, others=owned)
            if not is_resumed:
                self._check_sanity()
            trainer._stage, self.run.metrics.now = "train", self.progress.moment()
            if not self.progress.epoch_started:
                self.run.metrics.start_epoch(training=True)
            self._call_at_start("on_train_start")
            if not self.progress.epoch_started:
                self.run.write(self.run.metrics.publish_epoch(training=True))
        self.has_started = True
        if self.nonfinite is None:
            self.nonfinite = nonfinite(self.run.module, self.optimizers)
        if checkpoint and trainer.should_stop and checkpoint.get("stopped_within"):
            message = "This run was told to stop. To go on, raise max_epochs or max_steps"
            trainer.print(message, file=sys.stderr)

    def _call_at_start(self, name: str) -> None:
        is_own = self.run.hooks.has_own(name)
        with self.attributes.giving_settings() if is_own else contextlib.nullcontext():
            self.run.hooks.call(name)

    def train(self) -> None:
        hooks = self.run.hooks
        try:
            with enable_grad(), self._saving_if_interrupted():
                hooks.end_batch(*hooks.rest)
                self._epochs()
        finally:
            self.saved_pass, self._pass = self.pass_state(), None  # which ends the workers
            self.switches.hold()
            self.attributes.hold()
            if self.before_hooks:  # they were cut short, and a later run calls them again
                self.streams().load_state_dict(self.before_hooks["random"])
        self.run.share_state(with_parameters=False)
        hooks.call("on_train_end")
        hooks.call("on_fit_end")

    def _check_sanity(self) -> None:
        trainer, metrics = self.trainer, self.run.metrics
        if not (self.validation and self.validation.sources and trainer.num_sanity_val_steps):
            return
        before, trainer._stage = metrics.state_dict(), "sanity_check"
        with self.streams().untouched():
            self.run.hooks.call("on_sanity_check_start")
            self.validation.run(trainer.num_sanity_val_steps)
            self.run.hooks.conclude("on_validation_end")
            self.run.hooks.call("on_sanity_check_end")
        metrics.load_state_dict(before)

    @contextlib.contextmanager
    def _saving_if_interrupted(self) -> Iterator[None]:
        signals = self.run.signals
        with signals.put_off():
            try:
                yield
                self._agree()
                signals.check()
            except BaseException as error:
                # SIGTERM also ends a loader's workers, and the error may then be theirs.
                is_alone = self.run.job.size == 1
                is_interrupt = signals.received or (
                    is_alone and isinstance(error, KeyboardInterrupt)
                )
                if is_interrupt and self._is_whole and not signals.was_forced:
                    path = self._interrupted_path()
                    self.trainer.save_checkpoint(path)
                    self.trainer.print(f"Resume with fit(ckpt_path={str(path)!r})", file=sys.stderr)
                    signals.check()
                raise

    def _interrupted_path(self) -> Path:
        """It replaces only the file that this run has gone on from."""
        name = _finding.DIVERGED if self.has_diverged() else _finding.INTERRUPTED
        path = first = Path(_finding.folder(self.trainer), name)
        others = (first.with_stem(f"{first.stem}-v{n}") for n in itertools.count(1))
        resumed = os.path.realpath(self.trainer.ckpt_path or "")
        while path.exists() and os.path.realpath(path) != resumed:
            path = next(others)
        return Path(self.trainer._agreed(path))

    def _agree(self) -> None:
        """Stop on all ranks if one has been told to."""
        if (job := self.run.job).size > 1:
            trainer, signals = self.trainer, self.run.signals
            told = job.gathered((bool(trainer.should_stop), signals.pending))
            trainer.should_stop = any(stops for stops, _ in told)
            signals.received = next((number for _, number in told if number), None)

    def _must_stop(self) -> bool:
        trainer, progress = self.trainer, self.progress
        return 0 <= trainer.max_steps <= progress.global_step or (
            trainer.should_stop
            and progress.epoch >= (trainer.min_epochs or 0)
            and progress.global_step >= (trainer.min_steps or 0)
        )

    def _epochs(self) -> None:
        trainer, progress = self.trainer, self.progress
        while self.source.limit and not 0 <= trainer._last_epoch() <= progress.epoch:
            if not progress.epoch_started:
                self._agree()
                if self._must_stop():
                    return
                self.run.signals.check()
                self._start_epoch()
            if not self._batches():
                return self._leave_epoch()
            self._end_epoch()

    @contextlib.contextmanager
    def _as_if_before(self, has_hooks: bool) -> Iterator[None]:
        """A run that resumes from a save inside the block calls its hooks again, from the first."""
        if has_hooks:
            self.attributes.hold()
            self.switches.hold()
            self.before_hooks = {**settings(self), "random": self.streams().state_dict()}
        yield
        self.attributes.release()
        self.switches.release()
        self.before_hooks = {}

    def _start_epoch(self) -> None:
        every, epoch = self.trainer.reload_dataloaders_every_n_epochs, self.progress.epoch
        if every and epoch and epoch % every == 0:
            self.reload()
        self.run.metrics.start_epoch(training=True)
        self.run.metrics.now = self.progress.moment()
        with self._as_if_before(self.run.hooks.has_own("on_train_epoch_start")):
            _epoch_start.call(self)
        self._pass = self.saved_pass = None
        self.progress.epoch_started = True

    def reload(self) -> None:
        """Ask for the loaders, as of the latest epoch in which that was due."""
        progress, every = self.progress, self.trainer.reload_dataloaders_every_n_epochs
        epoch, self.run.draws["reload"] = progress.epoch, Streams([]).state_dict()
        self.run.draws["changes"] = self.attributes.state_dict()
        progress.epoch -= epoch % every if every else 0
        try:
            with self.attributes.reloading():
                self.load_training_data()
                if self.validation:
                    self.validation.load()
        finally:
            progress.epoch = epoch

    def open_pass(self) -> Pass:
        if self._pass is None:
            set_epoch(self.source.loader, self.progress.epoch)
            self._pass = Pass(self.source, self.attributes, self.saved_pass)
        return self._pass

    def _batches(self) -> bool:
        """Go through the rest of the epoch, and say whether it got to the end."""
        progress, signals, job = self.progress, self.run.signals, self.run.job
        while True:
            if job.size > 1:
                self._agree()
            if signals.received:
                signals.check()
            if progress.validation_due:
                self._validate()
                continue
            if progress.batches_ended:
                self._pass = None
                return True
            if self._must_stop():
                return False
            data = self.open_pass()
            found: Any = data.peek()
            if job.size > 1:
                found = take_turn(found, self.source.loader, progress.batch, job)
            if found is None:
                raise ValueError(
                    f"fit: the training data has no batches in epoch {progress.epoch}. An iterator "
                    "serves only once; pass a loader or a list"
                )
            self._batch(data, *found)

    def _batch(
        self,
        data: Pass,
        batch: Any,
        is_last: bool,
        samples: int = 1,
        is_even: bool = True,
        lender: int | None = None,
    ) -> None:
        """The arguments are those of a `Turn`."""
        run, progress, hooks, metrics = self.run, self.progress, self.run.hooks, self.run.metrics
        index, progress.is_last_batch, has_peers = progress.batch, is_last, run.job.size > 1
        metrics.now = progress.moment(ahead=1)
        batch = run.placed(batch)
        if not samples:
            metrics.start_idling()
        self.steps.samples, self.steps.is_even = samples, is_even
        if not samples and run.module.automatic_optimization:
            batch = map_tensors(batch, lambda x: x[:0] if x.ndim else x)
        if hooks.at_batches and hooks.call("on_train_batch_start", batch, index) == -1:
            metrics.end_idling()
            return self._end_batches()
        self._is_whole = False
        before = self._updates_before_step = sum(map(_UPDATES, self.optimizers))
        outputs = self.steps.train(batch)
        self._updates_before_step = None
        data.advance()
        if has_peers:
            metrics.publish_step()
        if lender is not None:  # hooks expect a step's outputs on every rank
            lent = run.job.broadcast(map_tensors(outputs, Tensor.cpu), lender)
            outputs = outputs if samples else lent
        progress.batch += 1
        progress.total_batches += 1
        if applied := sum(map(_UPDATES, self.optimizers)) != before:
            progress.global_step += 1
            if self._clocks.by_step:
                self._clocks.move(self._clocks.by_step, progress.global_step)
        if self._check_every != math.inf:
            across = self.trainer.check_val_every_n_epoch is None
            count = progress.total_batches if across else progress.batch
            progress.validation_due = count % self._check_every == 0 and self._validates_now()
        if is_last:
            self._end_batches()
        self._is_whole = True
        if hooks.at_batches:
            metrics.now = progress.moment()
            hooks.end_batch(hooks.first["on_train_batch_end"], (outputs, batch, index))
        if has_peers:
            metrics.end_idling()
            metrics.publish_step()
        if applied:
            if progress.global_step % self.trainer.log_every_n_steps == 0:
                run.write(metrics.unwritten)
            metrics.unwritten.clear()
        if hooks.at_batches:
            hooks.conclude("on_train_batch_end", outputs, batch, index)

    def _validates_now(self) -> bool:
        every = self.trainer.check_val_every_n_epoch or 1
        has_data = self.validation is not None and bool(self.validation.sources)
        return has_data and (self.progress.epoch + 1) % every == 0

    def _end_batches(self) -> None:
        progress = self.progress
        progress.batches_ended = True
        if self._check_every == math.inf:
            progress.validation_due = self._validates_now()
        self._clocks = self._new_clocks()  # a new group may have brought a schedule
        if progress.global_step > progress.step_at_epoch_start:
            self._clocks.move(self._clocks.by_epoch, progress.epoch + 1)

    def _validate(self) -> None:
        if self.validation is not None and self.validation.sources:
            self.run.metrics.now = self.progress.moment(in_validation=True)
            with self._as_if_before(has_hooks=True):
                self.validation.run()
            self.progress.has_validated = True
        self.progress.validation_due = False
        self.run.hooks.conclude("on_validation_end")

    def _report_epoch(self) -> None:
        metrics = self.run.metrics
        if self.run.job.size > 1 and not self.run.module.automatic_optimization:
            owned = {p for each in self.optimizers for p in each._parameters()}
            named = self.run.module.named_parameters()
            require_equal({name: p for name, p in named if p in owned}, self.run.job)
        metrics.now = self.progress.moment()
        metrics.publish_epoch(training=True)
        self.run.hooks.call("on_train_epoch_end")
        self.run.write(metrics.publish_epoch(training=True))

    def _end_epoch(self) -> None:
        progress = self.progress
        self._is_whole = False
        with self._as_if_before(bool(self.run.hooks.first["on_train_epoch_end"])):
            self._report_epoch()
        self.run.metrics.reset_objects(training=True)
        if progress.global_step > progress.step_at_epoch_start:
            self._clocks.move(self._clocks.by_epoch_metric, progress.epoch + 1)
        progress.epoch_ended = self._is_whole = True
        self.run.hooks.conclude("on_train_epoch_end")
        progress.next_epoch()

    def _leave_epoch(self) -> None:
        """Report an epoch that is cut short, but leave it open for a later run to finish."""
        trainer = self.trainer
        for each in trainer.checkpoint_callbacks:
            each._save_unfinished(trainer)
            if each.monitor and not (
                each.best_model_path or each.save_last or trainer.fast_dev_run
            ):
                message = f"Nothing was saved, as the run ended before '{each.monitor}' was checked"
                trainer.print(message, file=sys.stderr)
        meters = self.run.metrics.state_dict()["meters"]
        if is_hooked := self.run.hooks.first["on_train_epoch_end"]:
            self.attributes.notice_edits()
        self.attributes.hold()
        self.switches.hold()
        before = settings(self) if is_hooked else {}
        with self.streams().untouched():
            self._report_epoch()
        self.reported = before, settings(self) if is_hooked else {}
        self.run.metrics.load_state_dict({**self.run.metrics.state_dict(), "meters": meters})
