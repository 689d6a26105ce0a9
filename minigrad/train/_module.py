"""A model that knows its own steps and optimizers."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from minigrad import _C, distributed
from minigrad._C import Tensor
from minigrad._data import CPU
from minigrad._ops.creation import empty_like
from minigrad.nn import Module
from minigrad.nn.utils import clip_grad_norm_, clip_grad_value_
from minigrad.train import _checkpoints, _hyperparameters
from minigrad.train._batches import map_tensors
from minigrad.train._module_hooks import DataHooks, ModelHooks

if TYPE_CHECKING:
    from minigrad.optim import Optimizer
    from minigrad.train import Logger, Trainer

_M = TypeVar("_M", bound="TrainModule")


class TrainModule(_hyperparameters.HasHyperparameters, DataHooks, ModelHooks, Module):
    """A module for the `Trainer`. A subclass defines `training_step` and `configure_optimizers`.

    With `automatic_optimization` False, `training_step` goes backward and updates by itself.
    """

    automatic_optimization = True
    strict_loading = True
    _trainer: Trainer | None = None
    # For each toggled optimizer, the parameters that it froze. A tuple, so that a trace guards it.
    _toggles: tuple[tuple[Optimizer, tuple[Tensor, ...]], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}

    # ---- What a subclass defines ----

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Given `batch` and `batch_idx`, return the mean loss, a dict with a "loss", or None."""
        raise NotImplementedError(f"{type(self).__name__} has no training_step()")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Given `batch`, `batch_idx` and, for several loaders, `dataloader_idx`, log metrics."""
        raise NotImplementedError(f"{type(self).__name__} has no validation_step()")

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Like `validation_step`, for `Trainer.test`."""
        raise NotImplementedError(f"{type(self).__name__} has no test_step()")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """The prediction for a batch: by default, `self(batch)`."""
        return self(batch)

    def configure_optimizers(self) -> Any:
        """An optimizer; a list of them; that and a list of schedulers; or a dict for each."""
        raise NotImplementedError(f"{type(self).__name__} has no configure_optimizers()")

    def configure_model(self) -> None:
        """Make layers after `setup`. Each entry point calls it, so make them only once."""

    def on_validation_model_eval(self) -> None:
        """Go into the mode for validation. Each submodule's mode is put back afterwards."""
        self.eval()

    def on_test_model_eval(self) -> None:
        """Likewise for testing."""
        self.eval()

    def on_predict_model_eval(self) -> None:
        """Likewise for prediction."""
        self.eval()

    def configure_callbacks(self) -> Any:
        """Callbacks that replace the Trainer's of the same class, or join them."""
        return []

    # ---- The parts of an update ----

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Go backward from the loss."""
        loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients, once for each window of accumulation."""
        optimizer.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any]
    ) -> None:
        """Update. The closure runs `training_step`, goes backward and clips."""
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip before an update, given the Trainer's settings."""
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Limit the joint "norm", or each "value", of the optimizer's gradients."""
        limit = self.trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val
        algorithm = gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm"
        if algorithm not in ("norm", "value"):
            raise ValueError(
                f"clip_gradients: the algorithm is 'norm' or 'value', not {algorithm!r}"
            )
        if limit:
            clip = clip_grad_norm_ if algorithm == "norm" else clip_grad_value_
            clip(optimizer._parameters(), limit)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step one of PyTorch's schedulers. `metric` is None unless it monitors one."""
        scheduler.step() if metric is None else scheduler.step(metric)

    # ---- Manual optimization ----

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list of several, in the order of `configure_optimizers`.

        Their `step` calls the hooks and checks for overflow, unless `use_pl_optimizer` is False.
        """
        found = self.trainer._steps().stepped if use_pl_optimizer else self.trainer.optimizers
        return found[0] if len(found) == 1 else list(found)

    def lr_schedulers(self) -> Any:
        """The scheduler, a list of several, or None."""
        found = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return found[0] if len(found) == 1 else found or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """`loss.backward(...)`, with its hooks, and with the loss scale if there is one."""
        if self.automatic_optimization:
            raise RuntimeError("manual_backward needs automatic_optimization = False")
        self.trainer._steps().manual_backward(loss, *args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only other optimizers own."""
        own = set(optimizer._parameters())
        others = (p for each in self.trainer.optimizers for p in each._parameters() if p not in own)
        frozen = tuple(p for p in dict.fromkeys(others) if p.requires_grad)
        self._toggles = (*self._toggles, (_unwrapped(optimizer), frozen))
        for parameter in frozen:
            parameter.requires_grad = False

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Undo `toggle_optimizer`."""
        toggles, optimizer = self._toggles, _unwrapped(optimizer)
        for parameter in (p for each, frozen in toggles if each is optimizer for p in frozen):
            parameter.requires_grad = True
        self._toggles = tuple(toggle for toggle in toggles if toggle[0] is not optimizer)

    @contextlib.contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        """`toggle_optimizer` for a `with` block."""
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    # ---- Logging ----

    def log(
        self,
        name: str,
        value: Tensor | float | Module,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        *,
        enable_graph: bool = False,
        sync_dist: bool = False,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number: by default at each step of training, and otherwise once an epoch.

        With both `on_step` and `on_epoch`, the names are `name_step` and `name_epoch`. An epoch's
        mean weighs each value by `batch_size`, by default the length of the batch's first tensor.
        That of the loss also weighs its gradient, under accumulation and between ranks. Values are
        always reduced over the ranks that log them, whatever `sync_dist` says. Outside a Trainer's
        run it does nothing, so that a step can be called by hand.

        A metric object, such as those of torchmetrics, gives its latest call's result for a step,
        and `compute()` for an epoch. It is reset after each epoch.
        """
        if (trainer := self._trainer) is not None and (run := trainer._run) is not None:
            if enable_graph:
                raise NotImplementedError("log: enable_graph is not supported")
            if rank_zero_only and run.job.rank:
                return
            options = prog_bar, logger, on_step, on_epoch, reduce_fx, add_dataloader_idx
            if isinstance(value, Module):
                latest = getattr(value, "_forward_cache", None)
                return run.metrics.log_object(value, latest, batch_size, name, *options)
            run.metrics.log(value, batch_size, name, *options)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """`log` each entry, with these options."""
        for name, value in dictionary.items():
            self.log(name, value, *args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor in `data`, stacked with those of the other ranks if there are any."""
        if sync_grads or group is not None:
            raise NotImplementedError("all_gather: group and sync_grads are not supported")

        def stacked(own: Tensor) -> Tensor:
            parts = [empty_like(own) for _ in range(self.trainer.world_size)]
            distributed.all_gather(parts, own.detach())
            return _C.stack(parts)

        return map_tensors(data, stacked) if self.trainer.world_size > 1 else data

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 alone."""
        (print if self._trainer is None else self._trainer.print)(*args, **kwargs)

    # ---- The run ----

    @property
    def trainer(self) -> Trainer:
        """The Trainer that was last given this module."""
        if self._trainer is None:
            raise RuntimeError(f"{type(self).__name__} has not been given to a Trainer yet")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer

    @property
    def current_epoch(self) -> int:
        """The Trainer's, or 0."""
        return 0 if self._trainer is None else self._trainer.current_epoch

    @property
    def global_step(self) -> int:
        """The Trainer's, or 0."""
        return 0 if self._trainer is None else self._trainer.global_step

    @property
    def global_rank(self) -> int:
        """The Trainer's, or 0."""
        return 0 if self._trainer is None else self._trainer.global_rank

    @property
    def local_rank(self) -> int:
        """The Trainer's, or 0."""
        return 0 if self._trainer is None else self._trainer.local_rank

    @property
    def logger(self) -> Logger | None:
        """The Trainer's first logger."""
        return None if self._trainer is None else self._trainer.logger

    @property
    def loggers(self) -> list[Logger]:
        """The Trainer's loggers."""
        return [] if self._trainer is None else self._trainer.loggers

    @property
    def device(self) -> _C.device:
        """Where the first parameter or buffer is."""
        for first in itertools.chain(self.parameters(), self.buffers()):
            return first.device
        return CPU if self._trainer is None else self._trainer._device

    @property
    def dtype(self) -> _C.dtype:
        """The first floating-point parameter's."""
        found = (p.dtype for p in self.parameters() if p.is_floating_point())
        return next(found, _C.get_default_dtype())

    def freeze(self) -> None:
        """Stop all parameters from learning, and go into evaluation mode."""
        self.requires_grad_(False).eval()

    def unfreeze(self) -> None:
        """Let all parameters learn, and go into training mode."""
        self.requires_grad_(True).train()

    @classmethod
    def load_from_checkpoint(
        cls: type[_M],
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> _M:
        """Build the module from a checkpoint's hyperparameters, or `kwargs`, and load its weights.

        It is on the CPU, unless `map_location` names a device.
        """
        checkpoint = _checkpoints.read(checkpoint_path)
        module: _M = _hyperparameters.construct(cls, checkpoint, kwargs)
        module.on_load_checkpoint(checkpoint)
        strict = module.strict_loading if strict is None else strict
        module.load_state_dict(_checkpoints.weights_in(checkpoint), strict)
        return module.to(map_location) if isinstance(map_location, str | _C.device) else module


def _unwrapped(optimizer: Any) -> Optimizer:
    return getattr(optimizer, "_configured", optimizer)  # type: ignore[no-any-return]
