"""Activation checkpoints, which save memory by computing a part of the forward pass twice."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from minigrad import _C, _recording
from minigrad._recording import tree

__all__ = ["checkpoint", "checkpoint_sequential", "noop_context_fn"]

_R = TypeVar("_R")
_Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


def noop_context_fn() -> _Contexts:
    """The default `context_fn` of `checkpoint`."""
    return contextlib.nullcontext(), contextlib.nullcontext()


def checkpoint(
    function: Callable[..., _R],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], _Contexts] = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> _R:
    """`function(*args, **kwargs)`, without keeping its activations: backward calls it again.

    Results, gradients, random draws and running statistics are those of the plain call, whatever
    the options say. `context_fn` gives a context manager for each of the two calls.
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(
            f"checkpoint: determinism_check must be 'default' or 'none', got {determinism_check!r}"
        )
    contexts = None if context_fn is noop_context_fn else context_fn()
    if _recording.is_tracing() or _recording.is_building() or not _C.is_grad_enabled():
        return _within(contexts and contexts[0], function, args, kwargs)
    # The function or its caller may go on to change a list among the arguments.
    structure = tree.flatten((args, kwargs), tensors := list[_C.Tensor]())
    casts = _C._autocast(False), _C._autocast(True)

    def again(*_: object) -> list[_C.Tensor]:
        outer = _C._autocast(False), _C._autocast(True)
        try:
            _set_autocast(casts)
            _within(contexts and contexts[1], function, *tree.unflatten(structure, iter(tensors)))
        finally:
            _set_autocast(outer)
        return []

    return _C._checkpoint(lambda: _within(contexts and contexts[0], function, args, kwargs), again)


def _within(context: Any, function: Callable[..., _R], args: Any, kwargs: Any) -> _R:
    if context is None:
        return function(*args, **kwargs)
    with context:
        return function(*args, **kwargs)


def _set_autocast(states: tuple[Any, Any]) -> None:
    for is_cuda, state in zip((False, True), states, strict=True):
        _C._set_autocast(is_cuda, state)


def _in_turn(functions: list[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Call a `Sequential` or a list in equal segments, each but the last as a checkpoint."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(
            f"checkpoint_sequential: expected from 1 to {len(steps)} segments, got {segments}"
        )
    size = len(steps) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(functools.partial(_in_turn, steps[start : start + size]), input)
    return _in_turn(steps[size * (segments - 1) :], input)
