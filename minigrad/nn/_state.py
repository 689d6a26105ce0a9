"""Changing all of a module's tensors at once. A change that fails leaves them as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from minigrad._C import Tensor
from minigrad.autograd import no_grad

if TYPE_CHECKING:
    from minigrad.nn._module import Module

EXTRA = "_extra_state"  # the key of what a module's `get_extra_state` returns


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def saved_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """Those of the module's own tensors that a state dict holds."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, parameter
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._unsaved_buffers:
            yield name, buffer


def _with_grads(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    present = [tensor for tensor in tensors if tensor is not None]
    return present + [x.grad for x in present if x.is_leaf and x.grad is not None]


def convert(module: Module, converted: Callable[[Tensor], Tensor], method: str) -> None:
    """Go through `_apply`, which a subclass may override, once all that is registered converts."""
    results = {x: converted(x.data) for x in _with_grads([*module.parameters(), *module.buffers()])}
    if any(old.requires_grad and not new.is_floating_point() for old, new in results.items()):
        raise RuntimeError("a tensor that requires a gradient must keep a floating-point dtype")

    def function(x: Tensor) -> Tensor:
        return results[x] if x in results else converted(x)

    # By this name torchmetrics knows to keep its totals out of 16 bits.
    function.__qualname__ = f"Module.{method}"
    module._apply(function)


def replace_elements(module: Module, function: Callable[[Tensor], Tensor]) -> None:
    """The module's own tensors stay the same objects, so that ties and optimizers still hold."""
    with no_grad():
        for tensor in _with_grads([*module._parameters.values(), *module._buffers.values()]):
            tensor.data = function(tensor)
