"""One call of `fit`, `validate`, `test` or `predict`: what all their loops share."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from minigrad import _C, cuda
from minigrad._C import Tensor
from minigrad._compile.compiled import Compiled
from minigrad._recording.live import live
from minigrad.amp import autocast
from minigrad.autograd import detect_anomaly
from minigrad.distributed._gradients import broadcast_state
from minigrad.train._batches import map_tensors
from minigrad.train._hooks import Hooks, overrides
from minigrad.train._loaders import listed
from minigrad.train._metrics import floats
from minigrad.train._module_hooks import DataHooks
from minigrad.train._random import Streams
from minigrad.train._sharding import sharded
from minigrad.train._signals import Signals

if TYPE_CHECKING:
    from minigrad.train import DataModule, Trainer, TrainModule

# By precision: the dtype of the weights and batches, and that of autocast.
PRECISIONS = {
    "32-true": (None, None),
    "64-true": (_C.float64, None),
    "16-true": (_C.float16, None),
    "bf16-true": (_C.bfloat16, None),
    "16-mixed": (None, _C.float16),
    "bf16-mixed": (None, _C.bfloat16),
}
_TRANSFER = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


class Run:
    def __init__(
        self, trainer: Trainer, module: TrainModule, datamodule: DataModule | None, kind: str
    ) -> None:
        self.trainer, self.module, self.datamodule, self.kind = trainer, module, datamodule, kind
        self.metrics, self.signals = trainer._metrics, Signals(is_alone=trainer.world_size == 1)
        self.job = trainer.strategy
        # The global random streams: as `fit` found them, and when the data was set up and loaded.
        self.found_streams: dict[str, Any] = {}
        self.draws: dict[str, Any] = {}
        self.hooks = Hooks(trainer, module, self.metrics)
        self._device = trainer._device
        self._dtype, self._autocast_dtype = PRECISIONS[trainer.precision]
        self._transfers = [getattr(self.data_owner(name) or module, name) for name in _TRANSFER]
        self._changes_batches = bool(
            self._device.type != "cpu" or self._dtype or any(map(self.data_owner, _TRANSFER))
        )

    def data_owner(self, hook: str) -> DataHooks | None:
        """The data module if it overrides this hook, or else the module if that does."""
        owners = self.datamodule, self.module
        return next((each for each in owners if overrides(each, hook, DataHooks)), None)

    def loaders(self, given: Any, hook: str) -> Any:
        owner = self.data_owner(hook)
        return given if given is not None or owner is None else getattr(owner, hook)()

    def shards(self, loaders: Any) -> list[Any]:
        """Each of these loaders, or this rank's part of it."""
        splits = self.trainer._splits_data
        return [sharded(each, self.job) if splits else each for each in listed(loaders)]

    def share_state(
        self, with_parameters: bool, with_buffers: bool = True, others: Iterable[Tensor] = ()
    ) -> None:
        """Give every rank these tensors of rank 0."""
        if self.job.size > 1:
            parameters = [*self.module.parameters(), *others] if with_parameters else []
            buffers = self.module.buffers() if with_buffers else ()
            broadcast_state(list(dict.fromkeys([*parameters, *buffers])))

    @contextlib.contextmanager
    def entered(self, before_setup: Callable[[], None] | None) -> Iterator[None]:
        """Set everything up, and take it down again however the block ends."""
        trainer, module = self.trainer, self.module
        owners = [each for each in (self.datamodule, module) if each is not None]
        self.metrics.attach(module, training=self.kind == "fit")
        home, status = module.device, "failed"
        with contextlib.ExitStack() as stack:
            try:
                for owner in owners:
                    if not (self.job.local_rank if owner.prepare_data_per_node else self.job.rank):
                        owner.prepare_data()
                self.job.barrier()
                for callback in trainer.callbacks:
                    callback.setup(trainer, module, self.kind)
                if before_setup is not None:
                    self.found_streams = Streams([]).state_dict()
                    before_setup()
                    self.draws["setup"] = Streams([]).state_dict()
                for owner in owners:
                    owner.setup(self.kind)
                module.configure_model()
                if module.device.type != self._device.type or self._device.type != "cpu":
                    stack.callback(module.to, home)
                    module.to(self._device)
                if self._dtype is not None:
                    module.to(self._dtype)
                if self._device.type == "cuda":
                    stack.enter_context(cuda.device(self._device))
                if trainer._detects_anomalies:
                    stack.enter_context(detect_anomaly())
                self._log_hyperparameters(owners)
                yield
                status = "success"
            except BaseException as error:
                trainer.interrupted = True
                for optimizer, _ in module._toggles:
                    module.untoggle_optimizer(optimizer)
                self.hooks.call("on_exception", error)
                raise
            finally:
                self.metrics.hook = self.metrics.batch = self.metrics.loader_index = None
                self.metrics.forget_sizes()
                for logger in trainer.loggers:
                    logger.finalize(status)
        for callback in trainer.callbacks:
            callback.teardown(trainer, module, self.kind)
        for owner in owners:
            owner.teardown(self.kind)

    def _log_hyperparameters(self, owners: list[Any]) -> None:
        values = {k: v for each in owners if each._logs_hparams for k, v in each.hparams.items()}
        for logger in self.trainer.loggers if values else []:
            logger.log_hyperparams(values)

    def write(self, values: dict[str, Any], step: int | None = None) -> None:
        """Send metrics to the loggers: by default, as of the latest update."""
        if not values or self.trainer.sanity_checking:
            return
        progress = self.trainer._progress
        row = {"epoch": progress.epoch, **floats(values)}
        step = int(row.pop("step", max(progress.global_step - 1, 0) if step is None else step))
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(row), step)

    def placed(self, batch: Any, loader_index: int = 0) -> Any:
        """The batch as a step takes it."""
        if self._changes_batches:
            before, transfer, after = self._transfers
            if dtype := self._dtype:
                batch = map_tensors(batch, lambda x: x.to(dtype) if x.is_floating_point() else x)
            batch = before(batch, loader_index)
            batch = after(transfer(batch, self._device, loader_index), loader_index)
        self.metrics.batch = batch
        return batch

    def step_method(self, name: str, index: Callable[[], int]) -> Callable[..., Any]:
        """The module's step at this precision, as a function of the batch and `dataloader_idx`."""
        method, metrics = getattr(self.module, name), self.metrics
        parameters = list(inspect.signature(method).parameters.values())
        takes_index = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        is_cast = self._dtype or self._autocast_dtype

        def step(batch: Any, *loader_index: int) -> Any:
            args = (batch, live(index), *loader_index) if takes_index else (batch,)
            outer, metrics.hook = metrics.hook, name
            try:
                if not is_cast:
                    return method(*args)
                with self._precision():
                    return method(*args)
            finally:
                metrics.hook = outer

        return step

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        if self._dtype is None:
            dtype = self._autocast_dtype
            with autocast(self._device.type, dtype) if dtype else contextlib.nullcontext():
                yield
            return
        default = _C.get_default_dtype()
        _C.set_default_dtype(self._dtype)
        try:
            yield
        finally:
            _C.set_default_dtype(default)

    def in_mode(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """The function itself, or in static mode its compiled form, which warnings call `name`."""
        if self.trainer.mode == "eager":
            return function
        named = functools.partial(function)
        named.__name__ = name  # type: ignore[attr-defined]
        return Compiled(named, patience=0)  # so that a resumed run rounds as an unbroken one
