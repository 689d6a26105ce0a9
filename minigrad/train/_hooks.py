"""Calling the hooks of the callbacks and the module."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minigrad.train._module_hooks import ModelHooks
from minigrad.train.callbacks._base import Callback

if TYPE_CHECKING:
    from minigrad.train import Trainer, TrainModule
    from minigrad.train._metrics import Metrics

Bound = list[tuple[Callable[..., Any], tuple[Any, ...]]]  # methods, with their first arguments
# A checkpoint may be taken after these, so the loop finishes its own work before `conclude`.
_CONCLUDED = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")


def overrides(owner: object, name: str, base: type) -> bool:
    """Whether the object has something else under this name than `base` gives it."""
    member = getattr(owner, name, None)
    return member is not None and getattr(member, "__func__", None) is not getattr(base, name)


class Hooks:
    """The overridden hooks by name, so that the others cost nothing."""

    def __init__(self, trainer: Trainer, module: TrainModule, metrics: Metrics) -> None:
        self._metrics = metrics
        self.first: dict[str, Bound] = {}
        self.last: dict[str, Bound] = {}
        self.rest: tuple[Bound, tuple[Any, ...]] = [], ()  # of a batch's end, with their arguments
        for name in (name for name in vars(Callback) if name.startswith("on_")):
            first, last = Bound(), Bound()
            for callback in trainer.callbacks:
                if overrides(callback, name, Callback):
                    hook = getattr(callback, name), (trainer, module)
                    (last if callback._turn else first).append(hook)
            if hasattr(ModelHooks, name) and overrides(module, name, ModelHooks):
                first.append((getattr(module, name), ()))
            self.first[name] = first if name in _CONCLUDED else first + last
            self.last[name] = last
        names = "on_train_batch_start", "on_train_batch_end"
        self.at_batches = any(self.first[name] or self.last[name] for name in names)

    def call(self, name: str, *args: Any) -> Any:
        """Call the hooks of this name, and give the last result that is not None."""
        return self._call(hooks, name, args) if (hooks := self.first[name]) else None

    def has_own(self, name: str) -> bool:
        """Whether the user has any. Only for hooks that no checkpoint follows."""
        return len(self.first[name]) > len(self.last[name])

    def call_own(self, name: str) -> None:
        """Call those, without the built-in ones."""
        hooks = self.first[name]
        self._call(hooks[: len(hooks) - len(self.last[name])], name, ())

    def end_batch(self, hooks: Bound, args: tuple[Any, ...]) -> None:
        """Call these `on_train_batch_end`. If one saves the run, a resumed one calls the rest."""
        for count, hook in enumerate(hooks, 1):
            self.rest = hooks[count:], args
            self._call([hook], "on_train_batch_end", args)
        self.rest = [], ()

    def conclude(self, name: str, *args: Any) -> None:
        """Call the callbacks that show the metrics, stop the run and save it."""
        if hooks := self.last[name]:
            self._call(hooks, name, args)

    def _call(self, hooks: Bound, name: str, args: tuple[Any, ...]) -> Any:
        metrics, result = self._metrics, None
        outer, metrics.hook = metrics.hook, name
        try:
            for hook, leading in hooks:
                if (returned := hook(*leading, *args)) is not None:
                    result = returned
        finally:
            metrics.hook = outer
        return result
