"""All the state of a run as one dict. docs/trainer.md describes the entries."""

from __future__ import annotations

import copy
import dataclasses
import io
import os
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad._serialization import can_save, load, save_safetensors
from minigrad.optim import Optimizer
from minigrad.train import _epoch_start, _groups, _hyperparameters, _position
from minigrad.train._batches import map_tensors

if TYPE_CHECKING:
    from minigrad.train import Trainer
    from minigrad.train._fit import Fit
    from minigrad.train._run import Run

VERSION = 1
_OF_EACH_RANK: tuple[str, ...] = "gradients", "progress", "random", "data", "metrics", "changes"
_OF_EACH_RANK += "epoch_starts", "batch_end"
Checkpoint = dict[str, Any]


def read(path: str | os.PathLike[str]) -> Checkpoint:
    checkpoint = load(path, map_location="cpu")
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise ValueError(
            f"{path} is not a Trainer's checkpoint, as it has no 'state_dict'. For plain weights, "
            "use module.load_state_dict(minigrad.load(path))"
        )
    if (version := checkpoint.get("checkpoint_version", VERSION)) != VERSION:
        raise ValueError(
            f"{path} is a checkpoint of version {version}, but this minigrad reads version "
            f"{VERSION}. Upgrade minigrad"
        )
    return checkpoint


def make(run: Run, fit: Fit | None) -> Checkpoint:
    """The weights and hyperparameters, and with `fit` all that resuming needs."""
    trainer = run.trainer
    saved_at = time.time_ns()
    if (latest := trainer._fit) is not None:  # the clock of another machine may have been ahead
        saved_at = latest.saved_at = max(saved_at, latest.saved_at + 1)
    checkpoint = {
        "checkpoint_version": VERSION,
        "epoch": trainer._progress.epoch,
        "global_step": trainer._progress.global_step,
        "saved_at": saved_at,
        "state_dict": (state := run.module.state_dict()),
        "state_metadata": getattr(state, "_metadata", None),  # a file keeps only a dict's items
        **_hyperparameters.saved(run.module),
        **({} if fit is None else training_state(fit)),
    }
    if fit is not None:
        if not any(fit.reported):  # or else the data was read before those hooks
            fit.attributes.notice_edits()
        checkpoint["changes"] = fit.attributes.state_dict() if fit.has_started else None
        checkpoint["epoch_starts"] = _epoch_start.due(fit)
        checkpoint["batch_end"] = _rest_of_batch(fit)
        checkpoint["is_within_step"] = fit.has_half_a_step()
        # An `EarlyStopping` remembers for itself, since more patience lets a run go on.
        stops = trainer.should_stop and not any(c._has_stopped for c in trainer._early_stoppings())
        checkpoint["stopped_within"] = fit.limits() if any(run.job.gathered(stops)) else None
    if fit is not None and run.job.size > 1:
        own = {key: checkpoint[key] for key in _OF_EACH_RANK}
        own["buffers"] = {name: buffer.detach() for name, buffer in run.module.named_buffers()}
        checkpoint["other_ranks"] = run.job.gathered(map_tensors(own, Tensor.cpu))[1:]
    run.hooks.call("on_save_checkpoint", checkpoint)
    return checkpoint


def callbacks(trainer: Trainer) -> dict[str, Any]:
    """By `state_key`, which is numbered where it repeats."""
    found: dict[str, Any] = {}
    for callback in trainer.callbacks:
        key = callback.state_key
        while key in found:
            key += "+"
        found[key] = callback
    return found


def hook_owners(fit: Fit) -> dict[int, str]:
    """By their ids, the names of the module and the callbacks."""
    return {id(each): key for key, each in callbacks(fit.trainer).items()} | {
        id(fit.run.module): ""
    }


def _rest_of_batch(fit: Fit) -> dict[str, Any] | None:
    """Whose `on_train_batch_end` comes after the one that saves, and its arguments."""
    hooks, args = fit.run.hooks.rest
    if not hooks:
        return None
    names = hook_owners(fit)
    return {
        "owners": [names.get(id(getattr(hook, "__self__", None))) for hook, _ in hooks],
        "args": [each if can_save(each) else None for each in map_tensors(args, Tensor.detach)],
    }


def settings(fit: Fit) -> dict[Any, Any]:
    """The small parts of the state, which `on_train_epoch_end` may move on."""
    found: dict[Any, Any] = {i: each.state_dict() for i, each in enumerate(_schedulers(fit))}
    found |= {key: each.state_dict() for key, each in callbacks(fit.trainer).items()}
    for index, optimizer in enumerate(fit.optimizers):
        is_plain = type(optimizer).state_dict is Optimizer.state_dict  # then no state is copied
        found["groups", index] = (
            optimizer._saved_groups() if is_plain else optimizer.state_dict().get("param_groups")
        )
    return copy.deepcopy(map_tensors(found, Tensor.detach))  # type: ignore[no-any-return]


def _schedulers(fit: Fit) -> list[Any]:
    return [config.scheduler for config in fit.configs]


def _unreported(fit: Fit, key: Any, state: Any) -> Any:
    """An epoch that was cut short gets its hook again at its end, so the first does not count."""
    if key in fit.before_hooks and len(fit.before_hooks[key]) == len(state):
        return fit.before_hooks[key]
    before, after = fit.reported
    is_as_left = key in before and _as_bytes(state) == _as_bytes(after.get(key))
    return before[key] if is_as_left and len(before[key]) == len(state) else state


def _as_bytes(state: Any) -> bytes:
    save_safetensors(copy.deepcopy(state), file := io.BytesIO())
    return file.getvalue()


def training_state(fit: Fit, with_gradients: bool = False) -> Checkpoint:
    trainer, run = fit.trainer, fit.run
    own, others = _groups.trained(fit)
    # Automatic optimization clears the gradients of a closed window before it uses any.
    with_gradients |= bool(fit.progress.window_batches) or not run.module.automatic_optimization
    with_gradients |= bool(run.hooks.rest[0])  # which may read them
    grads = {name: p.grad for name, p in (own | others).items() if with_gradients}
    states = {k: _unreported(fit, k, each.state_dict()) for k, each in callbacks(trainer).items()}
    optimizers = [optimizer.state_dict() for optimizer in fit.optimizers]
    for index, state in enumerate(optimizers):
        if "param_groups" in state:
            state["param_groups"] = _unreported(fit, ("groups", index), state["param_groups"])
    groups, progress = _groups.names(fit), fit.progress
    return {
        "optimizer_states": optimizers,
        "lr_schedulers": [
            _unreported(fit, i, s.state_dict()) for i, s in enumerate(_schedulers(fit))
        ],
        "scaler": trainer.scaler and trainer.scaler.state_dict(),
        "other_tensors": {name: tensor.detach() for name, tensor in others.items()},
        "gradients": {name: grad.detach() for name, grad in grads.items() if grad is not None},
        "switches": fit.switches.state_dict(),
        "progress": dataclasses.asdict(progress),
        "random": fit.before_hooks.get("random") or fit.streams().state_dict(),
        "data": {
            "batches": fit.source.count,
            "loader": _position.loader_state(fit.source.loader),
            "pass": fit.pass_state(),
            "draws": dict(run.draws),
            "datamodule": run.datamodule and run.datamodule.state_dict(),
        },
        "metrics": run.metrics.state_dict(),
        "callbacks": {key: state for key, state in states.items() if state},
        "groups": None if groups == fit.configured_groups else [fit.configured_groups, groups],
        "nonfinite": fit.nonfinite,
    }


def weights_in(checkpoint: Checkpoint) -> Any:
    """Its state dict, with the versions that its modules had."""
    state: Any = OrderedDict(given := checkpoint["state_dict"])
    state._metadata = getattr(given, "_metadata", None) or checkpoint.get("state_metadata")
    return state


def load_weights(run: Run, checkpoint: Checkpoint) -> None:
    run.hooks.call("on_load_checkpoint", checkpoint)
    run.module.load_state_dict(weights_in(checkpoint), run.module.strict_loading)
