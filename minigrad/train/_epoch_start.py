"""Calling `on_train_epoch_start`, and calling it again for what no checkpoint can hold."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad.autograd._handles import RemovableHandle
from minigrad.train._lost import is_outlet
from minigrad.train._metrics import floats
from minigrad.train._parts import Graph

if TYPE_CHECKING:
    from minigrad.train._fit import Fit

HOOK = "on_train_epoch_start"
# By epoch: what the hook found, and the opaque objects that it made.
Calls = dict[int, tuple[dict[str, Any], list[Any]]]


def call(fit: Fit) -> None:
    hooks, attributes = fit.run.hooks, fit.attributes
    if not hooks.has_own(HOOK):
        hooks.call(HOOK)
        return
    before, weights = attributes.present(), fit.run.module.state_dict()
    tensors = {name: x for name, x in weights.items() if isinstance(x, Tensor)}
    found = {
        "step": fit.progress.global_step,
        "changes": attributes.state_dict(),
        "random": fit.before_hooks["random"],
        "metrics": floats(fit.run.metrics.for_callbacks),
        # The first rank's weights serve all.
        "weights": {n: x.to("cpu", copy=True) for n, x in tensors.items() if not fit.run.job.rank},
    }
    hooks.call(HOOK)
    after = attributes.walk(reads=False)
    if all(map(is_outlet, made := _opaque(fit, before, after))):
        found["weights"] = {}
    fit.epoch_starts = {**_in_use(fit, after), fit.progress.epoch: (found, made)}


def _opaque(fit: Fit, before: Graph, after: Graph) -> list[Any]:
    new = (node.value for key, node in after.items() if key not in before and not node.parts.recipe)
    return [each for each in new if not fit.attributes.parts_of(each).recipe]


def _in_use(fit: Fit, graph: Graph) -> Calls:
    """A file that is closed by now, or a hook that is removed, has a recipe."""
    opaque = {key for key, node in graph.items() if not node.parts.recipe}
    return {n: each for n, each in fit.epoch_starts.items() if opaque & set(map(id, each[1]))}


def due(fit: Fit) -> dict[int, dict[str, Any]]:
    """The calls that a resumed run repeats. That of an open epoch may have set a global too."""
    calls, progress = fit.epoch_starts, fit.progress
    needed = set(_in_use(fit, fit.attributes.present())) if calls else set()
    if progress.epoch_started and not progress.epoch_ended:
        needed.add(progress.epoch)
    return {epoch: found for epoch, (found, _) in calls.items() if epoch in needed}


def all_so_far(fit: Fit) -> dict[int, dict[str, Any]]:
    """Calls for a checkpoint that has no record of them."""
    progress = fit.progress
    count, metrics = progress.epoch + progress.epoch_started, fit.run.metrics.for_callbacks
    per_epoch = progress.step_at_epoch_start // max(progress.epoch, 1)
    found = {"changes": None, "random": {}, "metrics": metrics, "weights": {}}
    return {epoch: {**found, "step": epoch * per_epoch} for epoch in range(count)}


def repeat(fit: Fit, calls: dict[int, dict[str, Any]], start: Graph) -> list[Any]:
    """Give the opaque objects that they make. The caller puts back all else that they change."""
    progress, trainer, metrics = fit.progress, fit.trainer, fit.run.metrics
    place, should_stop = dict(vars(progress)), trainer.should_stop
    try:
        for epoch, found in sorted(calls.items()):
            progress.epoch, progress.global_step, progress.batch = epoch, found["step"], 0
            if found["changes"]:
                fit.attributes.load(found["changes"], start)
            fit.streams().load_state_dict(found["random"])
            metrics.for_callbacks = dict(found["metrics"])
            for name, own in fit.run.module.state_dict().items():
                if (old := found["weights"].get(name)) is not None and old.shape == own.shape:
                    own.copy_(old)
            before = fit.attributes.walk()
            with files_kept():
                fit.run.hooks.call_own(HOOK)
            fit.epoch_starts[epoch] = found, _opaque(fit, before, fit.attributes.walk())
    finally:
        vars(progress).update(place)
        trainer.should_stop = should_stop
    return [each for epoch in calls for each in fit.epoch_starts[epoch][1]]


def remove_spent_hooks(fit: Fit, made: list[Any]) -> None:
    """Those that a repeated call has registered, but that the run had removed again."""
    handles = [each for each in made if isinstance(each, RemovableHandle)]
    graph = fit.attributes.walk() if handles else {}
    for handle in (each for each in handles if id(each) not in graph):
        handle.remove()


@contextlib.contextmanager
def files_kept(names: Collection[str] | None = None) -> Iterator[None]:
    """The run has written to these files, or to any, since the block first opened them.

    So now they are opened at their end, and what the block writes once more is cut off again.
    """
    real, thread = io.open, threading.get_ident()
    opened: list[tuple[Any, str, int]] = []

    def at_the_end(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = os.fspath(file) if isinstance(file, str | Path) else ""
        is_kept = (names is None or path in names) and threading.get_ident() == thread
        if not (is_kept and set(mode) & set("wxa") and os.path.isfile(path)):
            return real(file, mode, *args, **kwargs)
        made = real(file, mode.replace("w", "a").replace("x", "a"), *args, **kwargs)
        if names is None or "a" not in mode:
            opened.append((made, os.path.abspath(path), os.path.getsize(path)))
        return made

    def method(path: Path, *args: Any, **kwargs: Any) -> Any:
        return at_the_end(path, *args, **kwargs)

    owners: list[Any] = [builtins, io, Path]
    originals = [(owner, owner.open) for owner in owners]
    try:
        for owner, _ in originals if names is None or names else ():
            owner.open = method if owner is Path else at_the_end
        yield
    finally:
        for owner, original in originals:
            owner.open = original
        for file, path, size in reversed(opened):
            if not file.closed:
                file.flush()
            if os.path.isfile(path):
                os.truncate(path, size)
