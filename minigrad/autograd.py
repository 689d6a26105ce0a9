"""Gradients on request, and the switches of the tape."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._C import is_grad_enabled as is_grad_enabled
from minigrad._ops.definition import attribute, method

__all__ = ["backward", "enable_grad", "grad", "no_grad", "set_grad_enabled"]

_F = TypeVar("_F", bound=Callable[..., Any])


class _GradMode:
    """A context manager, and a decorator with or without parentheses."""

    _enabled: bool

    def __new__(cls, function: Any = None) -> Any:
        return super().__new__(cls)(function) if callable(function) else super().__new__(cls)

    def __init__(self) -> None:
        self._previous: list[bool] = []

    def __enter__(self) -> None:
        self._previous.append(_C._set_grad_enabled(self._enabled))

    def __exit__(self, *exception: object) -> None:
        _C._set_grad_enabled(self._previous.pop())

    def __call__(self, function: _F) -> _F:
        def in_mode(action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            previous = _C._set_grad_enabled(self._enabled)
            try:
                return action(*args, **kwargs)
            finally:
                _C._set_grad_enabled(previous)

        def call(*args: Any, **kwargs: Any) -> Any:
            return in_mode(function, *args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            generator, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield in_mode(generator.send, sent)
            except StopIteration as end:
                return end.value
            finally:
                in_mode(generator.close)

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(_F, functools.wraps(function)(wrapper))


class no_grad(_GradMode):
    """Within it, results have no history, and leaves may be changed in place."""

    _enabled = False


class enable_grad(_GradMode):
    """Within it, operations extend the tape, also inside `no_grad`."""

    _enabled = True


class set_grad_enabled(_GradMode):
    """Turn the tape on or off: at once, or for a `with` block or a decorated function."""

    def __new__(cls, mode: bool) -> Any:
        return super().__new__(cls)

    def __init__(self, mode: bool) -> None:
        self._enabled = bool(mode)
        self._previous = [_C._set_grad_enabled(self._enabled)]

    def __enter__(self) -> None:
        if not self._previous:
            super().__enter__()

    def __call__(self, function: _F) -> _F:
        self.__exit__()
        return super().__call__(function)


def _as_list(tensors: Any, count: int = 0) -> list[Any]:
    if tensors is None:
        return [None] * count
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf that they depend on."""
    roots = _as_list(tensors)
    retain = create_graph if retain_graph is None else retain_graph
    _C._backward(roots, _as_list(grad_tensors, len(roots)), retain, create_graph)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` changes."""
    roots, goals = _as_list(outputs), _as_list(inputs)
    seeds = _as_list(grad_outputs, len(roots))
    if not goals or not all(isinstance(goal, Tensor) for goal in goals):
        raise RuntimeError("grad: expected one or more tensors as inputs")
    if not all(goal.requires_grad for goal in goals):
        raise RuntimeError("grad: one of the inputs does not require a gradient")
    grads, flags = _differentiate(roots, seeds, goals, retain_graph, create_graph)
    if allow_unused and any(flag is not None for flag in flags):
        _recording.refuse(
            "grad(allow_unused=True) cannot tell here which gradients are None, since that is "
            "known only in a run. Leave the option out, and get zeros for those"
        )
    if not allow_unused and any(grad is None for grad in grads):
        raise RuntimeError(
            "grad: the outputs do not depend on one of the inputs; pass allow_unused=True for None"
        )
    return tuple(grads)


def _differentiate(
    roots: list[Tensor],
    seeds: list[Tensor | None],
    goals: list[Tensor],
    retain_graph: bool | None,
    create_graph: bool,
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Gradients in any mode, and for each a flag if only a run can tell whether it exists."""
    builder = _recording.state.builder
    if builder is not None and _recording.is_building() and not _C._in_body():
        with set_grad_enabled(create_graph):
            return builder.differentiate(roots, seeds, goals)
    retain = create_graph if retain_graph is None else retain_graph
    return _C._gradients(roots, seeds, goals, retain, create_graph)


def _tensor_backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """Add the gradient of this tensor to the `.grad` of every leaf that it depends on."""
    retain = create_graph if retain_graph is None else retain_graph
    _C._backward([self], [gradient], retain, create_graph)


@method
def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set `requires_grad`, and return the tensor."""
    self.requires_grad = requires_grad
    return self


@attribute
def grad_fn(self: Tensor) -> str | None:
    """The name of the operation that made the tensor, or None for a leaf."""
    return None if self._history is None else f"<{self._history}>"


Tensor.backward = _tensor_backward  # type: ignore[method-assign]
