"""Putting a run where a checkpoint was taken."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad._ops.creation import empty_like
from minigrad.autograd import no_grad
from minigrad.train import _checkpoints, _epoch_start, _groups, _lost, _position
from minigrad.train._batches import map_tensors
from minigrad.train._checkpoints import Checkpoint
from minigrad.train._progress import Progress
from minigrad.train._random import Streams

if TYPE_CHECKING:
    from minigrad.train._fit import Fit
    from minigrad.train._job import Job

# What every checkpoint that can resume has, and then what those of later versions add.
_ENTRIES: dict[str, Any] = {
    **dict.fromkeys(("optimizer_states", "lr_schedulers"), list),
    **dict.fromkeys(("other_tensors", "gradients", "switches", "callbacks"), dict),
    "scaler": dict | None,
    "progress": {
        key: int | float
        for key in vars(Progress())
        if key not in ("has_validated", "defers_averaging")
    },
    "random": dict.fromkeys(("minigrad", "random", "numpy"), Tensor | tuple | dict),
    "data": {
        "batches": int | float,
        "loader": dict,
        "pass": dict | None,
        "datamodule": dict | None,
    },
    "metrics": {"latest": list | tuple, "single": object, "meters": list},
}
_ADDED: dict[str, Any] = dict.fromkeys(("changes", "epoch_starts", "batch_end"), dict | None)
_ADDED |= {"groups": list | None, "stopped_within": tuple | None}


@contextlib.contextmanager
def resuming(fit: Fit, checkpoint: Checkpoint) -> Iterator[None]:
    """The block calls the hooks of a run's start. If the checkpoint does not fit, nothing changes.

    The unbroken run called those before all that the checkpoint holds of attributes and draws.
    """
    if "progress" not in checkpoint:
        raise ValueError(
            "fit: this checkpoint has only weights, so it cannot resume a run. Start a new one "
            "from load_from_checkpoint(path)"
        )
    if checkpoint.get("is_within_step"):
        raise ValueError(
            "fit: this checkpoint was saved within a step that had learned from its batch already, "
            "so a resumed run would count that twice. Save in on_train_batch_end, or start a new "
            "run from load_from_checkpoint(path)"
        )
    checkpoint, before = _for_this_rank(checkpoint, fit), _present(fit)
    before["changes"] = fit.attributes.state_dict()
    try:
        with fit.attributes.giving_settings():
            fit.run.hooks.call("on_load_checkpoint", checkpoint)
        _require(checkpoint, _ENTRIES | {k: _ADDED[k] for k in _ADDED.keys() & checkpoint.keys()})
        _load_place(fit, checkpoint)
        is_loaded = _load_if_it_fits(fit, checkpoint, before)
        _load_stop(fit, checkpoint)
        fit.streams().load_state_dict(checkpoint["random"])
        with _groups.added_once(fit.optimizers):
            with _epoch_start.files_kept((checkpoint.get("changes") or {}).get("files", [])):
                yield
            _load_changes(fit, checkpoint, is_loaded)
        _load_rest_of_batch(fit, checkpoint)
        fit.streams().load_state_dict(checkpoint["random"])
    except BaseException:
        fit._pass = None
        fit.attributes.load(before["changes"])
        _load_place(fit, before)
        _load_learned(fit, before, strict=False)
        fit.streams().load_state_dict(before["random"] | fit.run.found_streams)
        raise


def _require(found: dict[str, Any], kinds: dict[str, Any], path: str = "") -> None:
    for key, kind in kinds.items():
        is_nested = isinstance(kind, dict)
        if key not in found or not isinstance(found[key], dict if is_nested else kind):
            raise ValueError(f"fit: the checkpoint's entry '{path}{key}' is missing or damaged")
        if is_nested:
            _require(found[key], kind, f"{path}{key}.")


def draw_as_before(checkpoint: Checkpoint, job: Job) -> None:
    """So that `setup` and the `*_dataloader` hooks split the data as in the run that is resumed."""
    ranks = [checkpoint, *checkpoint.get("other_ranks", [])]
    own = ranks[job.rank if len(ranks) == job.size else 0]
    if "progress" in checkpoint:
        _require(own, {"data": dict})
    Streams([]).load_state_dict(own.get("data", {}).get("draws", {}).get("setup", {}))


def _present(fit: Fit) -> Checkpoint:
    state = _checkpoints.training_state(fit, with_gradients=True)
    return copy.deepcopy({"state_dict": fit.run.module.state_dict(), **state})


def _for_this_rank(checkpoint: Checkpoint, fit: Fit) -> Checkpoint:
    job, others = fit.run.job, checkpoint.get("other_ranks", [])
    if len(others) + 1 != job.size and checkpoint["data"]["pass"] is not None:
        raise ValueError(
            f"fit: the checkpoint is from the middle of an epoch on {len(others) + 1} ranks, so "
            f"{job.size} cannot finish it. One from the end of an epoch suits any number"
        )
    if len(others) + 1 != job.size:
        return {**checkpoint, **_pooled([checkpoint, *others], job.rank)}
    if job.rank == 0:
        return checkpoint
    own, weights = others[job.rank - 1], checkpoint["state_dict"]
    buffers = {name: buffer for name, buffer in own["buffers"].items() if name in weights}
    first = checkpoint.get("epoch_starts", {})
    calls = {
        epoch: {**call, "weights": first.get(epoch, {}).get("weights", {})}
        for epoch, call in own.get("epoch_starts", {}).items()
    }
    return {**checkpoint, **own, "state_dict": {**weights, **buffers}, "epoch_starts": calls}


def _pooled(ranks: list[Checkpoint], rank: int) -> Checkpoint:
    """For another number of ranks: the mean of the gradients, and the epoch's sums just once."""
    gradients: dict[str, Tensor] = {}
    for name, grad in (item for each in ranks for item in each["gradients"].items()):
        gradients[name] = grad / len(ranks) + gradients.get(name, 0)
    meters = [] if rank else [meter for each in ranks for meter in each["metrics"]["meters"]]
    return {"gradients": gradients, "metrics": {**ranks[0]["metrics"], "meters": meters}}


def _load_place(fit: Fit, checkpoint: Checkpoint) -> None:
    trainer, run, data = fit.trainer, fit.run, checkpoint["data"]
    vars(fit.progress).update(vars(Progress(**checkpoint["progress"])))
    if fit.progress.epoch_ended:
        fit.progress.next_epoch()
    if run.datamodule is not None and data["datamodule"]:
        run.datamodule.load_state_dict(data["datamodule"])
    # Before its first reload, a run has the loaders that this one has been given already.
    has_reloaded = "draws" not in data or "reload" in data["draws"]
    if (trainer.reload_dataloaders_every_n_epochs and has_reloaded) or data["datamodule"]:
        if changes := data.get("draws", {}).get("changes"):  # the hooks may read attributes
            fit.attributes.load(changes, fit.attributes.walk())
        Streams([]).load_state_dict(data.get("draws", {}).get("reload", {}))
        fit.reload()
    if data["pass"] is not None and data["batches"] != fit.source.count:
        raise ValueError(
            f"fit: the checkpoint is from the middle of an epoch of {data['batches']} batches, "
            f"but an epoch now has {fit.source.count}. Use the same data and batch size"
        )
    fit.saved_pass, fit.nonfinite = data["pass"], checkpoint.get("nonfinite")
    fit.epoch_starts, fit.attributes.patience = {}, 1000 + 100 * fit.progress.total_batches
    fit.attributes.is_strict = run.module.strict_loading
    fit.saved_at = checkpoint.get("saved_at", 0)


def _load_if_it_fits(fit: Fit, checkpoint: Checkpoint, before: Checkpoint) -> bool:
    """It need not fit yet, since the run may have made layers or groups."""
    try:
        _load_learned(fit, checkpoint, fit.run.module.strict_loading)
    except (ValueError, RuntimeError):
        seen = {key: checkpoint[key] for key in ("metrics", "callbacks")}
        _load_learned(fit, {**before, **seen}, strict=False)
        return False
    return True


def _load_learned(fit: Fit, checkpoint: Checkpoint, strict: bool) -> None:
    trainer, run = fit.trainer, fit.run
    run.module.load_state_dict(_checkpoints.weights_in(checkpoint), strict)
    _position.load_loader_state(fit.source.loader, checkpoint["data"]["loader"])
    configured, groups = checkpoint.get("groups") or [fit.configured_groups] * 2
    is_known = "groups" in checkpoint and configured == fit.configured_groups
    if is_known and len(groups) == len(checkpoint["optimizer_states"]):
        _groups.form(fit, groups, checkpoint["optimizer_states"])
    schedulers = [config.scheduler for config in fit.configs]
    for key, owners in ("optimizer_states", fit.optimizers), ("lr_schedulers", schedulers):
        if len(checkpoint[key]) != len(owners):
            raise ValueError(
                f"fit: the checkpoint has {len(checkpoint[key])} {key}, but configure_optimizers "
                f"returned {len(owners)}"
            )
        for owner, state in zip(owners, checkpoint[key], strict=True):
            owner.load_state_dict(state)
    if trainer.scaler is not None and checkpoint["scaler"]:
        trainer.scaler.load_state_dict(checkpoint["scaler"])

    own, others = _groups.trained(fit)
    if unmatched := others.keys() ^ checkpoint["other_tensors"].keys():
        raise ValueError(f"fit: the optimizers and the checkpoint differ in {sorted(unmatched)}")
    with no_grad():
        for name, tensor in others.items():
            tensor.copy_(checkpoint["other_tensors"][name])
        for name, tensor in (own | others).items():
            grad = checkpoint["gradients"].get(name)
            tensor.grad = None if grad is None else empty_like(tensor).copy_(grad)
    fit.switches.load_state_dict(checkpoint["switches"])
    run.metrics.load_state_dict(checkpoint["metrics"])
    for name in run.metrics.for_callbacks:  # a checkpoint need not say when they were logged
        run.metrics.moments.setdefault(name, fit.progress.moment())
    for key, callback in _checkpoints.callbacks(trainer).items():
        if key in checkpoint["callbacks"]:
            callback.load_state_dict(checkpoint["callbacks"][key])


def _load_stop(fit: Fit, checkpoint: Checkpoint) -> None:
    """A run that was told to stop stays stopped, unless its user now asks for more."""
    if limits := checkpoint.get("stopped_within"):
        old, new = ([math.inf if n < 0 else n for n in each] for each in (limits, fit.limits()))
        fit.trainer.should_stop = all(a >= b for a, b in zip(old, new, strict=True))


def _load_rest_of_batch(fit: Fit, checkpoint: Checkpoint) -> None:
    if rest := checkpoint.get("batch_end"):
        hooks, names = fit.run.hooks, _checkpoints.hook_owners(fit)
        due = [
            (hook, leading)
            for hook, leading in hooks.first["on_train_batch_end"]
            if names.get(id(getattr(hook, "__self__", None))) in rest["owners"]
        ]
        hooks.rest = due, map_tensors(tuple(rest["args"]), lambda x: x.to(fit.trainer._device))


def _load_changes(fit: Fit, checkpoint: Checkpoint, is_loaded: bool) -> None:
    """Go through what the run did, in its order: the hook, the epoch's batches, and the rest."""
    attributes, strict = fit.attributes, fit.run.module.strict_loading
    learned, start = _present(fit) if is_loaded else checkpoint, attributes.walk()
    calls = checkpoint.get("epoch_starts", {})
    if "groups" not in checkpoint and _groups.lacks_tensors(fit, checkpoint):
        calls = _epoch_start.all_so_far(fit)  # a file that does not name its groups
    made = _epoch_start.repeat(fit, calls, start)
    if "groups" not in checkpoint:
        _groups.add_the_rest(fit, checkpoint)
    if changes := checkpoint.get("changes"):
        if fit.progress.is_within_data and fit.saved_pass is not None:
            fit.open_pass()
        attributes.load(changes, start)  # with the layers that the weights need
    if not is_loaded:
        fit.run.share_state(with_parameters=True, with_buffers=False)
    # The built-in callbacks have sat this out, and have moved on from what they loaded.
    own = {k for k, each in _checkpoints.callbacks(fit.trainer).items() if not each._turn}
    callbacks = {key: each for key, each in learned["callbacks"].items() if key in own}
    _load_learned(fit, {**learned, "callbacks": callbacks}, strict)
    lost = attributes.load(changes, start) if changes else []
    _epoch_start.remove_spent_hooks(fit, made)
    if (lost := [place for each in fit.run.job.gathered(lost) for place in each]) and strict:
        raise ValueError(_lost.message(lost))
