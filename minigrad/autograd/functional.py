"""Whole Jacobians and Hessians, at the cost of a backward pass per element of the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.autograd._gradients import grad
from minigrad.autograd.function import _as_tuple
from minigrad.autograd.grad_mode import enable_grad

__all__ = ["hessian", "jacobian"]


def _blocks(output: Tensor, inputs: Any, create_graph: bool = False) -> tuple[Tensor, ...]:
    """For each input, the derivatives of `output`, in the shape of both."""
    if not output.requires_grad or not output.numel():
        return tuple(x.new_zeros((*output.shape, *x.shape)) for x in inputs)
    rows = [
        grad(element, inputs, None, True, create_graph, materialize_grads=True)
        for element in output.reshape(-1)
    ]
    return tuple(
        _C.stack(parts).reshape((*output.shape, *x.shape))
        for x, parts in zip(inputs, zip(*rows, strict=True), strict=True)
    )


@enable_grad()
def jacobian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The derivatives of `func(*inputs)`, by result and then by input where those are tuples."""
    if strict:
        raise NotImplementedError("jacobian: strict is not supported")
    leaves = [
        x.view(x.shape) if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _as_tuple(inputs)
    ]
    outputs = func(*leaves)
    blocks = [_blocks(output, leaves, create_graph) for output in _as_tuple(outputs)]
    found = tuple(row if isinstance(inputs, tuple) else row[0] for row in blocks)
    return found if isinstance(outputs, tuple) else found[0]


def hessian(
    func: Callable[..., Tensor],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of `func(*inputs)`, which has one element."""

    def gradient(*leaves: Tensor) -> Any:
        return jacobian(
            lambda *xs: func(*xs).reshape(()),
            leaves if isinstance(inputs, tuple) else leaves[0],
            create_graph=True,
        )

    return jacobian(gradient, inputs, create_graph, strict)


_explain_in_module(__name__)
