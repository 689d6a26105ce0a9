"""Code that backward calls with the gradient of a tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import attribute, method
from minigrad.autograd._handles import RemovableHandle

_HOOK, _RETAIN, _ACCUMULATED = 1, 2, 3  # Rule::Kind


def call_rule(code: Callable[..., Any], *args: Any) -> Any:
    """Call a hook or a backward(). One that is recorded ahead of time counts as a body."""
    if not (_C._in_body() and (recording := _recording.state.recording)):
        return code(*args)
    return recording.record_rule(code, args)


class _Handle(RemovableHandle):
    def __init__(self, hooks: dict[int, Any], unlink: Callable[[], None]) -> None:
        super().__init__(hooks)
        self._unlink = unlink

    def remove(self) -> None:
        self._unlink()
        super().remove()


def _register(tensor: Tensor, kind: int, hook: Callable[[Tensor], Any]) -> RemovableHandle:
    if not callable(hook):
        raise TypeError(f"expected a function as the hook, got {type(hook).__name__}")
    if not tensor.requires_grad:
        raise RuntimeError("a tensor that does not require a gradient cannot have a hook")
    name, hooks = getattr(hook, "__name__", type(hook).__name__), dict[int, Any]()
    # The tape holds this code, so it must not hold the tensor.
    owner = weakref.ref(tensor)
    home = _recording.state.recording and _recording.state.recording.builder.id

    def run(_: list[Tensor], given: list[Tensor]) -> list[Tensor | None]:
        result, recording = None, _recording.state.recording
        # In a trace the engine has only a stand-in for the leaf.
        argument = owner() if kind == _ACCUMULATED and owner() is not None else given[0]
        for function in tuple(hooks.values()):
            if recording is not None and recording.builder.id != home:
                recording.depend_on(function)
            result = call_rule(function, argument)
        if result is not None and kind == _ACCUMULATED:
            raise RuntimeError(f"the hook {name} must return None, and change .grad in place")
        if not isinstance(result, Tensor | None):
            raise TypeError(f"the hook {name} must return a tensor or None, got {result!r}")
        return [result]

    handle = _Handle(hooks, _C._add_hook(tensor, kind, name, run))
    hooks[handle.id] = hook
    return handle


@method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with each gradient of the tensor's present value; a result replaces it."""
    return _register(self, _HOOK, hook)


@method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook` with this leaf whenever backward has added to its `.grad`."""
    if not self.is_leaf:
        raise RuntimeError("only a leaf can have a hook for its accumulated gradient")
    return _register(self, _ACCUMULATED, hook)


@method
def retain_grad(self: Tensor) -> None:
    """Make backward fill the `.grad` of a tensor that is not a leaf."""
    owner = weakref.ref(self)

    def retain_grad(grad: Tensor) -> None:
        if (tensor := owner()) is not None:
            tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad

    # An explicit program has no .grad to fill, and says so to whoever reads it.
    if not self.requires_grad or not (self.is_leaf or _recording.is_building()):
        _register(self, _RETAIN, retain_grad)


@attribute
def retains_grad(self: Tensor) -> bool:
    """Whether `retain_grad()` is in effect."""
    return _C._retains_grad(self)
