"""Derivatives of functions. A whole Jacobian costs a backward pass per element of the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.autograd._gradients import grad
from minigrad.autograd.function import _as_tuple
from minigrad.autograd.grad_mode import enable_grad

__all__ = ["hessian", "jacobian", "jvp", "vjp"]


def _leaves(name: str, inputs: Any, create_graph: bool, strict: bool) -> list[Tensor]:
    """A tensor of its own for each input, even if they are one and the same."""
    if strict:
        raise NotImplementedError(f"{name}: strict is not supported")
    return [
        x.view(x.shape) if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _tensors(name, inputs)
    ]


def _tensors(name: str, values: Any) -> tuple[Tensor, ...]:
    if not all(isinstance(x, Tensor) for x in _as_tuple(values)):
        raise TypeError(f"{name}: expected a tensor or a tuple of tensors, got {values!r:.60}")
    return _as_tuple(values)


def _vectors(name: str, v: Any, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if v is None:
        if len(like) != 1 or like[0].numel() != 1:
            raise RuntimeError(f"{name}: v can be left out only where it would have one element")
        return (like[0].new_ones(like[0].shape),)
    given, wanted = ([tuple(x.shape) for x in each] for each in (_tensors(name, v), like))
    if given != wanted:
        raise RuntimeError(f"{name}: expected v to have the shapes {wanted}, got {given}")
    return _as_tuple(v)


def _pulled_back(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], v: Sequence[Tensor], create_graph: bool
) -> tuple[Tensor, ...]:
    """The gradients, with zeros where nothing depends on an input."""
    if not (used := [(y, each) for y, each in zip(outputs, v, strict=True) if y.requires_grad]):
        return tuple(x.new_zeros(x.shape) for x in inputs)
    results, vectors = zip(*used, strict=True)
    return grad(results, inputs, vectors, None, create_graph, materialize_grads=True)


def _shaped(values: Sequence[Tensor], like: Any, create_graph: bool) -> Any:
    found = tuple(x if create_graph else x.detach() for x in values)
    return found if isinstance(like, tuple) else found[0]


@enable_grad()
def vjp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and the product of `v`, which has the results' shapes, with its Jacobian."""
    leaves = _leaves("vjp", inputs, create_graph, strict)
    results = _tensors("vjp", outputs := func(*leaves))
    products = _pulled_back(results, leaves, _vectors("vjp", v, results), create_graph)
    return _shaped(results, outputs, create_graph), _shaped(products, inputs, create_graph)


@enable_grad()
def jvp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and the product of its Jacobian with `v`, which has the inputs' shapes."""
    leaves = _leaves("jvp", inputs, create_graph, strict)
    vectors = _vectors("jvp", v, leaves)
    results = _tensors("jvp", outputs := func(*leaves))
    # The backward pass is linear in what it starts from, so its own backward pass is the product.
    starts = [y.new_zeros(y.shape).requires_grad_() for y in results]
    gradients = _pulled_back(results, leaves, starts, create_graph=True)
    products = _pulled_back(gradients, starts, vectors, create_graph)
    return _shaped(results, outputs, create_graph), _shaped(products, outputs, create_graph)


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
    leaves = _leaves("jacobian", inputs, create_graph, strict)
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
