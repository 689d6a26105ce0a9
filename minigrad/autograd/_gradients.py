"""Gradients on request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.creation import zeros_like
from minigrad._ops.definition import method
from minigrad.autograd import _marks
from minigrad.autograd.grad_mode import set_grad_enabled


def tensor_list(tensors: Any, count: int = 0) -> list[Any]:
    if tensors is None:
        return [None] * count
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _goals(caller: str, inputs: Any) -> list[Tensor]:
    goals = tensor_list(inputs)
    if not goals or not all(isinstance(goal, Tensor) for goal in goals):
        raise RuntimeError(f"{caller}: expected one or more tensors as inputs")
    if not all(goal.requires_grad for goal in goals):
        raise RuntimeError(f"{caller}: one of the inputs does not require a gradient")
    return goals


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of `inputs`, by default of every leaf."""
    roots = tensor_list(tensors)
    retain = create_graph if retain_graph is None else retain_graph
    goals = () if inputs is None else _goals("backward", inputs)
    seeds = tensor_list(grad_tensors, len(roots))
    _, models = _marks.watched(_C._backward, roots, seeds, retain, create_graph, goals)
    for model in models:
        model._after_backward()


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` changes."""
    if is_grads_batched:
        raise NotImplementedError("grad: is_grads_batched is not supported")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True contradicts allow_unused=False")
    roots, goals = tensor_list(outputs), _goals("grad", inputs)
    seeds = tensor_list(grad_outputs, len(roots))
    grads, flags = differentiate(roots, seeds, goals, retain_graph, create_graph)
    if materialize_grads:
        return tuple(
            zeros_like(goal, requires_grad=create_graph) if grad is None else grad
            for goal, grad in zip(goals, grads, strict=True)
        )
    if allow_unused and any(flag is not None for flag in flags):
        _recording.refuse(
            "grad(allow_unused=True) cannot tell here which gradients are None, since that is "
            "known only in a run. Pass materialize_grads=True, and get zeros for those"
        )
    if not allow_unused and any(grad is None for grad in grads):
        raise RuntimeError(
            "grad: the outputs do not depend on one of the inputs; pass allow_unused=True for None"
        )
    return tuple(grads)


def differentiate(
    roots: list[Tensor],
    seeds: list[Tensor | None],
    goals: list[Tensor],
    retain_graph: bool | None,
    create_graph: bool,
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Gradients in any mode, and for each a flag if only a run can tell whether it exists."""
    count, builder = len(goals), _recording.state.builder
    for copies in [*_marks.copies.values()]:
        goals = goals + [twin for goal in goals[:count] for twin in copies.get(goal, ())]
    if builder is not None and _recording.is_building() and not _C._in_body():
        with set_grad_enabled(create_graph):
            grads, flags = builder.differentiate(roots, seeds, goals)
    else:
        retain = create_graph if retain_graph is None else retain_graph
        grads, flags = _C._gradients(roots, seeds, goals, retain, create_graph)
    if len(goals) > count and any(grad is not None for grad in grads[count:]):
        raise RuntimeError(_marks.THROUGH_COPIES)
    return grads[:count], flags[:count]


def _tensor_backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add the gradient of this tensor to the `.grad` of `inputs`, by default of every leaf."""
    if _marks.in_use:
        return backward([self], [gradient], retain_graph, create_graph, inputs=inputs)
    retain = create_graph if retain_graph is None else retain_graph
    goals = () if inputs is None else _goals("backward", inputs)
    _C._backward([self], [gradient], retain, create_graph, goals)


@method
def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set `requires_grad`, and return the tensor."""
    self.requires_grad = requires_grad
    return self


@method
def detach_(self: Tensor) -> Tensor:
    """Drop the history, which makes the tensor a leaf that requires no gradient."""
    _C._detach_(self)
    return self


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """For old scripts: makes a leaf over the same elements."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable: expected a tensor, got {type(data).__name__}")
        return data.detach().requires_grad_() if requires_grad else data.detach()


Tensor.backward = _tensor_backward  # type: ignore[method-assign]
