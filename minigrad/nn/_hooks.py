"""A module's hooks, and the call of a module that has some."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad.autograd import Function
from minigrad.autograd._handles import RemovableHandle

if TYPE_CHECKING:
    from minigrad.nn._module import Module

_Values = tuple[Any, ...]


class Hook(NamedTuple):
    kind: Literal[
        "forward_pre", "forward", "backward_pre", "backward", "save_pre", "save", "load_pre", "load"
    ]
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


def without_module(hook: Callable[..., Any], module: Module, *args: Any) -> Any:
    return hook(*args)


def in_place(hook: Callable[..., Any], *args: Any) -> None:
    """It must change its arguments, since its result would be lost for a submodule."""
    if hook(*args) is not None:
        raise RuntimeError("a state_dict post-hook must return None")


def add(module: Module, hook: Hook, prepend: bool = False) -> RemovableHandle:
    if not callable(hook.function):
        raise TypeError(f"expected a function as a hook, got {type(hook.function).__name__}")
    table = "_state_hooks" if hook.kind.startswith(("save", "load")) else "_call_hooks"
    if (hooks := getattr(module, table)) is None:
        setattr(module, table, hooks := OrderedDict())
    handle = RemovableHandle(hooks)
    while handle.id in hooks:  # a pickled module brings the numbers of another process
        handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    return handle


def _hooks_of(module: Module, *kinds: str) -> list[Hook]:
    return [hook for hook in (module._call_hooks or {}).values() if hook.kind in kinds]


def state_hooks(module: Module, *kinds: str) -> list[Hook]:
    return [hook for hook in (module._state_hooks or {}).values() if hook.kind in kinds]


def customizes(module: Module, method: str) -> bool:
    """Whether the user's code takes part in `_save_to_state_dict` or `_load_from_state_dict`."""
    if getattr(getattr(module, method), "__module__", "") != "minigrad.nn._module":
        return True
    kind = method.split("_")[1]
    return bool(module._state_hooks and state_hooks(module, kind, f"{kind}_pre"))


def call(module: Module, args: _Values, kwargs: dict[str, Any]) -> Any:
    result, done = None, 0

    def after(hook: Hook) -> Any:
        changed = hook.function(module, args, *([kwargs] if hook.with_kwargs else []), result)
        return result if changed is None else changed

    try:
        for hook in _hooks_of(module, "forward_pre"):
            args, kwargs = _before(hook, module, args, kwargs)
        backward = None
        if _C.is_grad_enabled() and _hooks_of(module, "backward_pre", "backward"):
            backward = _Backward(module, args)
            args = _tapped(args, backward.at_inputs) if _hooks_of(module, "backward") else args
        result = module.forward(*args, **kwargs)
        for hook in _hooks_of(module, "forward"):
            done += 1
            result = after(hook)
    except Exception:
        for hook in _hooks_of(module, "forward")[done:]:
            try:
                result = after(hook) if hook.always_call else result
            except Exception as error:
                warnings.warn(f"a hook failed while handling an error: {error!r}", stacklevel=3)
        raise
    if backward is None:
        return result
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_tapped(result, backward.at_outputs))
    if not isinstance(result, Tensor):
        warnings.warn("backward hooks run only if the result is a tensor or a tuple", stacklevel=3)
    return _tapped((result,), backward.at_outputs)[0]


def _before(
    hook: Hook, module: Module, args: _Values, kwargs: dict[str, Any]
) -> tuple[_Values, dict[str, Any]]:
    changed = hook.function(module, args, *([kwargs] if hook.with_kwargs else []))
    if changed is None:
        return args, kwargs
    if not hook.with_kwargs:
        return changed if isinstance(changed, tuple) else (changed,), kwargs
    if not isinstance(changed, tuple) or len(changed) != 2:
        raise RuntimeError("a hook with_kwargs must return None or the pair (args, kwargs)")
    return changed


class _Backward:
    """The backward hooks of one call."""

    def __init__(self, module: Module, args: _Values) -> None:
        self.module, self.hooks = module, _hooks_of(module, "backward_pre", "backward")
        self.input_count, self.reaches_inputs = len(args), any(map(_needs_gradient, args))
        self.grad_output: _Values | None = None

    def at_outputs(self, grads: _Values) -> _Values:
        grads = self._run("backward_pre", grads)
        if self.reaches_inputs:
            self.grad_output = None if _C._in_body() else grads
        else:
            self._run("backward", (None,) * self.input_count, grads)
        return grads

    def at_inputs(self, grads: _Values) -> _Values:
        if _C._in_body():  # each rule is being recorded on its own, so this one lacks grad_output
            _recording.refuse(
                "a full backward hook needs eager mode, or backward() inside the compiled "
                "function. Use register_full_backward_pre_hook() or Tensor.register_hook()"
            )
        # A second derivative can reach the inputs without passing the results.
        grad_output, self.grad_output = self.grad_output, None
        return grads if grad_output is None else self._run("backward", grads, grad_output)

    def _run(self, kind: str, grads: _Values, *more: _Values) -> _Values:
        for hook in self.hooks:
            changed = hook.function(self.module, grads, *more) if hook.kind == kind else None
            if changed is not None and len(changed) != len(grads):
                raise RuntimeError(f"a hook returned {len(changed)} gradients for {len(grads)}")
            grads = grads if changed is None else tuple(changed)
        return grads


def _needs_gradient(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    # Any float variable of an explicit program may turn out to need one.
    return value.is_floating_point() if _recording.is_building() else value.requires_grad


class _Tap(Function):
    """The identity, whose gradients go through a function together."""

    @staticmethod
    def forward(ctx: Any, change: Callable[[_Values], _Values], *tensors: Tensor) -> _Values:
        ctx.change = change
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors)  # they may be changed in place later

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> _Values:
        return None, *ctx.change(grads)


def _tapped(values: _Values, change: Callable[[_Values], _Values]) -> _Values:
    """The same values. `change` gets a gradient or None for each, and returns as many."""
    places, count = [i for i, value in enumerate(values) if _needs_gradient(value)], len(values)
    if not places:
        return values

    def change_some(grads: _Values) -> _Values:
        changed = change(tuple(map(dict(zip(places, grads, strict=True)).get, range(count))))
        return tuple(changed[i] for i in places)

    taps = dict(zip(places, _Tap.apply(change_some, *(values[i] for i in places)), strict=True))
    return tuple(taps.get(i, value) for i, value in enumerate(values))
