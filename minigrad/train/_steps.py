"""The work on one training batch. Static mode traces these very functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._recording.live import live
from minigrad.autograd import enable_grad, no_grad
from minigrad.distributed._gradients import average
from minigrad.optim import LBFGS, Optimizer
from minigrad.optim._fused import FusedOptimizer
from minigrad.train._averaging import (
    Count,
    Passes,
    mean_over_ranks,
    nonzero,
    require_same_shares,
    scale_gradients,
)
from minigrad.train._batches import map_tensors, size_of
from minigrad.train._hooks import overrides
from minigrad.train._metrics import IN_UPDATE
from minigrad.train._module import TrainModule

if TYPE_CHECKING:
    from minigrad.train._progress import Progress
    from minigrad.train._run import Run


_PARTS = "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"


class SteppedOptimizer:
    """An optimizer whose `step` goes through the Trainer. All else is the optimizer's own."""

    _configured: Optimizer
    _steps: Steps

    def __init__(self, optimizer: Optimizer, steps: Steps) -> None:
        vars(self).update(_configured=optimizer, _steps=steps)

    @property
    def optimizer(self) -> Optimizer:
        """What `configure_optimizers` returned."""
        return self._configured

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update, passing both on. Under 16-mixed precision, an overflow skips the update."""
        return self._steps.step(self._configured, closure, kwargs)

    @contextlib.contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """Freeze what only other optimizers own, for a `with` block.

        Without `sync_grad`, its backward passes leave the averaging over ranks to a later one.
        """
        steps = self._steps
        outer, steps.averages = steps.averages, bool(sync_grad)
        try:
            with steps.module.toggled_optimizer(self._configured):
                yield
        finally:
            steps.averages = outer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._configured)  # for isinstance()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._configured, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._configured, name, value)

    def __eq__(self, other: object) -> bool:
        return self._configured is getattr(other, "_configured", other)

    def __hash__(self) -> int:
        return hash(self._configured)

    def __repr__(self) -> str:
        return repr(self._configured)


class Steps:
    def __init__(self, run: Run, progress: Progress, optimizers: list[Optimizer]) -> None:
        self.module, self._trainer, self._hooks = run.module, run.trainer, run.hooks
        self._progress, self._optimizers = progress, optimizers
        self._scaler, self._has_peers = self._trainer.scaler, run.job.size > 1
        self.averages = True
        self.samples, self.is_even = 1, True  # see `Turn`
        self._metrics = run.metrics
        self.stepped = [SteppedOptimizer(optimizer, self) for optimizer in optimizers]
        self._is_automatic = bool(self.module.automatic_optimization)
        self._check_settings()
        self._size = 1  # of this batch, by its first tensor
        self._counted: Count = 0  # what it has counted for in its window
        self._counts: list[tuple[Count, Count]] = []  # of each pass: as weighed, and as stated
        self._weighed: list[tuple[Tensor | None, Count]] = []
        self._passes = None
        if self._has_peers and not self._is_automatic:
            self._passes = Passes(self._learning, self._count_of_rank)
            self._passes.watch(self._parameters())
        self._index: Callable[[], int] = lambda: progress.batch
        self._epoch: Callable[[], int] = lambda: progress.epoch
        self._training_step = run.step_method("training_step", self._index)
        self._has_own = {name: overrides(self.module, name, TrainModule) for name in _PARTS}
        self._manual = run.in_mode(self._manual_step, "training_step")
        self._gradients = run.in_mode(self._make_gradients, "training_step")
        # An update that is written in Python stays outside the trace, around a compiled closure.
        is_native = all(isinstance(o, FusedOptimizer) and not o._has_own_step() for o in optimizers)
        self._update = self._make_update
        if is_native and not self._has_own["optimizer_step"]:
            self._update = run.in_mode(self._make_update, "training_step")
        is_hooked = any(self._hooks.first[name] for name in IN_UPDATE) or self._scaler
        self._plain = None
        if is_native and not (is_hooked or self._has_peers or any(self._has_own.values())):
            self._plain = run.in_mode(self._plain_update, "training_step")

    def _check_settings(self) -> None:
        trainer = self._trainer
        accumulates = trainer.accumulate_grad_batches != 1
        if self._is_automatic and len(self._optimizers) != 1:
            raise RuntimeError(
                f"configure_optimizers returned {len(self._optimizers)} optimizers, but automatic "
                "optimization takes one. Set automatic_optimization = False in the module"
            )
        if not self._is_automatic and trainer.gradient_clip_val:
            raise ValueError(
                "Trainer(gradient_clip_val=...) cannot serve manual optimization. Call "
                "self.clip_gradients(optimizer, ...) in training_step"
            )
        if not self._is_automatic and accumulates:
            raise ValueError(
                "Trainer(accumulate_grad_batches=...) cannot serve manual optimization. Call "
                "step() and zero_grad() at every nth batch in training_step"
            )
        is_split = accumulates or self._scaler or self._has_peers
        if is_split and any(isinstance(each, LBFGS) for each in self._optimizers):
            raise ValueError(
                "LBFGS evaluates a batch several times, so it excludes accumulate_grad_batches, "
                "precision='16-mixed' and several ranks"
            )

    def train(self, batch: Any) -> Any:
        """Do all the work of a batch, and give the outputs for `on_train_batch_end`."""
        if not self._is_automatic:
            if self._passes is not None:
                if self._progress.defers_averaging and not self.is_even:
                    self._passes.average(1)  # before gradients of another weight join them
                self._passes.has_averaged = False
            outputs = self._manual(batch)
            if self._passes is not None:
                require_same_shares(self._counts, self._trainer.strategy)
            return outputs
        progress, window = self._progress, self._trainer.accumulate_grad_batches
        opens = progress.window_batches == 0
        closes = progress.window_batches + 1 >= window or progress.is_last_batch
        if opens and closes and self._plain is not None:
            result = self._plain(batch)
            return {"loss": result} if type(result) is Tensor else result
        self._size = size_of(batch)
        if closes:
            outputs = self._update(batch, opens)
            progress.window_batches = progress.window_samples = 0
        else:
            outputs = self._gradients(batch, opens, False)
            counted = float(self._counted)
            if opens:
                progress.window_expected = window * nonzero(counted)
            progress.window_batches += 1
            progress.window_samples += 0 if outputs is None else counted
        return outputs

    # ---- Automatic optimization ----

    def _plain_update(self, batch: Any) -> Any:
        """`_make_update` for one batch and no hooks, in a tenth of the calls."""
        result, optimizer = self._training_step(batch), self._optimizers[0]
        loss = result if type(result) is Tensor else _loss_in(result)
        optimizer.zero_grad()
        if loss is not None:
            loss.backward()
        if self._trainer.gradient_clip_val:
            self.module.clip_gradients(optimizer)
        optimizer.step()
        return result.detach() if loss is result is not None else _outputs(result)

    def _make_update(self, batch: Any, opens: bool) -> Any:
        outputs: list[Any] = []

        def closure() -> Any:
            if outputs and not opens:
                raise RuntimeError("accumulate_grad_batches needs a closure that runs only once")
            outputs.append(self._gradients(batch, opens, True))
            return outputs[-1] and outputs[-1]["loss"]

        if self._has_own["optimizer_step"]:
            self.module.optimizer_step(self._epoch(), self._index(), self.stepped[0], closure)
        else:
            self.step(self._optimizers[0], closure, {})
        if not outputs:
            raise RuntimeError("the optimizer's step did not call the closure, which does the work")
        return outputs[-1]

    def _make_gradients(self, batch: Any, opens: bool, closes: bool) -> Any:
        """Add this batch's share to the gradients. `opens` and `closes` refer to its window."""
        progress, trainer, shares = self._progress, self._trainer, not (opens and closes)
        is_idle = self._has_peers and live(lambda: self.samples) == 0
        self._metrics.await_sizes(batch)
        result = None if is_idle else self._training_step(batch)
        loss, optimizer = _loss_in(result), self._optimizers[0]
        # The gradients hold the sum over the samples so far, divided by `expected`.
        size: Count = 1
        expected: Count = 1
        if shares or self._has_peers:
            stated = self._metrics.stated_size(loss, result)
            size = expected = live(lambda: self._size) if stated is None else stated
        self._metrics.forget_sizes()
        if shares and opens:
            expected = nonzero(size) * live(lambda: trainer.accumulate_grad_batches)
        elif shares:
            expected = live(lambda: progress.window_expected)
        if opens:
            self._hooks.call("on_before_zero_grad", optimizer)
            if self._has_own["optimizer_zero_grad"]:
                zero_grad = self.module.optimizer_zero_grad
                zero_grad(live(self._epoch), live(self._index), optimizer)
            else:
                optimizer.zero_grad()
        if loss is not None and shares:
            share = size / expected
            self._backward(loss * (share.to(loss.dtype) if isinstance(share, Tensor) else share))
        elif loss is not None:
            self._backward(loss)
        if not closes:
            self._counted = size
        elif shares or self._has_peers:
            self._close_window(expected, 0 if loss is None else size)
        if loss is not None or (closes and self._has_peers):
            self._hooks.call("on_after_backward")
        if closes:
            self._hooks.call("on_before_optimizer_step", optimizer)
            if (limit := trainer.gradient_clip_val) or self._has_own["configure_gradient_clipping"]:
                clip = self.module.configure_gradient_clipping
                clip(optimizer, limit, trainer.gradient_clip_algorithm)
        return _outputs(result)

    def _close_window(self, expected: Count, size: Count) -> None:
        """Make the gradients the mean over the samples that the window has really had."""
        progress, parameters = self._progress, self._optimizers[0]._parameters()
        samples = live(lambda: progress.window_samples) + size
        if self._has_peers:
            samples = mean_over_ranks(samples)
        scale_gradients(parameters, expected / nonzero(samples))
        if self._has_peers:
            average(parameters)

    # ---- Manual optimization ----

    def _manual_step(self, batch: Any) -> Any:
        if (passes := self._passes) is None:
            return _outputs(self._training_step(batch))
        self._metrics.await_sizes(batch)
        passes.is_watching, self._weighed = True, []
        try:
            outputs, weighed = _outputs(self._training_step(batch)), list(self._weighed)
            self._counts = [(count, self._stated_count(loss)) for loss, count in weighed]
            return outputs
        finally:
            passes.is_watching, self._weighed = False, []
            self._metrics.forget_sizes()

    def _count_of_rank(self, loss: Tensor | None = None) -> Count:
        self._weighed.append((loss, count := self._stated_count(loss)))
        return count

    def _stated_count(self, loss: Tensor | None) -> Count:
        """The samples of this rank: as the step has stated them so far, or else as were dealt."""
        stated, samples = self._metrics.stated_size(loss), live(lambda: self.samples)
        return samples if stated is None or samples == 0 else stated

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._passes is None:
            self._backward(loss, *args, **kwargs)
        else:
            self._backward_together(self._passes, loss, args, kwargs)
        self._hooks.call("on_after_backward")

    def _backward_together(self, passes: Passes, loss: Tensor, args: Any, kwargs: Any) -> None:
        was_watching, passes.is_watching = passes.is_watching, False
        try:
            self._backward(loss, *args, **kwargs)
        finally:
            passes.is_watching = was_watching
        # Gradients can wait on their rank only while all ranks count alike.
        is_stated = self._metrics.stated_size(loss) is not None
        count = self._count_of_rank(loss)
        if self.averages or is_stated or live(lambda: int(self.is_even)) == 0:
            passes.average(count)
        else:
            passes.has_averaged, self._progress.defers_averaging = False, True

    # ---- Both kinds ----

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._hooks.call("on_before_backward", loss)
        if self._scaler is None:
            return self.module.backward(loss, *args, **kwargs)
        with self._scaled_gradients():
            self.module.backward(self._scaler.scale(loss), *args, **kwargs)

    def _parameters(self) -> list[Tensor]:
        owned = [p for optimizer in self._optimizers for p in optimizer._parameters()]
        return list(dict.fromkeys([*self.module.parameters(), *owned]))

    def _learning(self) -> list[Tensor]:
        return [p for p in self._parameters() if p.requires_grad]

    @contextlib.contextmanager
    def _scaled_gradients(self) -> Iterator[None]:
        """Gradients carry the loss scale only during backward, so that hooks see the true ones.

        Optimizers can then also share parameters and accumulate, while the scale changes.
        """
        assert self._scaler is not None
        learning = self._learning()
        scale = self._scaler._scale_on(self._trainer._device)
        with no_grad():
            for grad in _C._existing_grads(learning):
                grad.mul_(scale)
        try:
            yield
        finally:
            with no_grad():
                for grad in _C._existing_grads(learning):
                    grad.copy_(grad / scale + (grad - grad))  # NaN, unlike inf, outlasts clipping

    def step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, options: dict[str, Any]
    ) -> Any:
        is_hooked = self._hooks.first["on_before_optimizer_step"]
        if self._passes is not None or (is_hooked and not self._is_automatic):
            closure = self._announcing(optimizer, closure)
        if self._scaler is None:
            return optimizer.step(**options if closure is None else {**options, "closure": closure})
        if closure is not None:  # its gradients decide whether there is a step
            with enable_grad():
                loss = closure()
            options = {**options, "closure": lambda: loss}
        self._scaler._step_if_finite(optimizer, **options)
        self._scaler.update()
        return None if closure is None else loss

    def _announcing(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None
    ) -> Callable[[], Any] | None:
        """Have the hook come when the gradients are ready: after the closure, or else now."""

        def announced() -> Any:
            loss = closure and closure()
            if self._passes is not None and not self._passes.has_averaged:
                self._passes.average(self._count_of_rank())  # such as those of `autograd.grad`
            self._hooks.call("on_before_optimizer_step", optimizer)
            return loss

        return announced() if closure is None else announced


def _loss_in(result: Any) -> Any:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if result is not None and not isinstance(loss, Tensor):
        raise TypeError(
            "training_step must return the loss as a tensor, a dict with it as 'loss', or "
            f"None; got {result!r}"
        )
    return loss


def _outputs(result: Any) -> Any:
    if isinstance(result, Tensor):
        return {"loss": result.detach()}
    return map_tensors(result, Tensor.detach)
