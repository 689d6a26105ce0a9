"""Checking gradients against central differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import tensor
from minigrad._recording.tree import as_list
from minigrad.autograd._gradients import grad
from minigrad.autograd.function import _is_float
from minigrad.autograd.functional import _blocks
from minigrad.autograd.grad_mode import enable_grad


class GradcheckError(RuntimeError):
    """A gradient differs from its estimate."""


def _needing_grad(values: Any) -> list[Tensor]:
    return [x for x in as_list(values) if isinstance(x, Tensor) and x.requires_grad]


def _estimate(evaluate: Callable[[], Any], x: Tensor, eps: float) -> Any:
    """A column of the Jacobian for each element of `x`, which is moved in place and put back."""
    values, columns = x.data, []
    for index in np.ndindex(*x.shape):
        original, ends = values[index].clone(), []
        try:
            for step in eps, -eps:
                values[index] = original + step
                ends.append(evaluate())
        finally:
            values[index] = original
        columns.append((ends[0] - ends[1]) / (2 * eps))
    return np.stack(columns, axis=1)


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
    **checks: bool,
) -> bool:
    """Whether the gradients of `func`, for the float64 inputs that require one, are right."""
    if wanted := [name for name, value in checks.items() if value]:
        raise NotImplementedError(f"gradcheck: {wanted[0]} is not supported")
    args, goals = as_list(inputs), _needing_grad(inputs)
    if not goals:
        raise ValueError("gradcheck: expected at least one input that requires a gradient")
    if any(x.dtype is not _C.float64 for x in goals):
        warnings.warn("gradcheck: an input is not float64, so the check may fail", stacklevel=3)
    results = as_list(func(*args))
    # If no result has a history, all of them should be constant.
    checked = [i for i, y in enumerate(results) if _is_float(y) and y.requires_grad]
    checked = checked or [i for i, y in enumerate(results) if _is_float(y)]
    blocks = [_blocks(results[i], goals) for i in checked]

    def evaluate() -> Any:
        now = as_list(func(*args))
        return np.concatenate([now[i].detach().cpu().double().numpy().ravel() for i in checked])

    for position, x in enumerate(goals):
        if not x.numel() or not checked:
            continue
        estimate = _estimate(evaluate, x, eps)
        found = np.concatenate(
            [b[position].cpu().double().numpy().reshape(-1, x.numel()) for b in blocks]
        )
        if np.allclose(found, estimate, rtol, atol):
            continue
        if not raise_exception:
            return False
        raise GradcheckError(
            f"gradcheck: Jacobian mismatch for input {position}, with a row for each element of "
            f"the results:\nnumerical:\n{estimate}\nanalytical:\n{found}"
        )
    return True


@enable_grad()
def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> bool:
    """`gradcheck` for the gradients of the gradients, with random `grad_outputs` by default."""
    args = as_list(inputs)
    if grad_outputs is None:
        draw = np.random.default_rng(0).uniform
        grad_outputs = [
            tensor(draw(-1, 1, y.shape), y.dtype, y.device, requires_grad=True)
            for y in _needing_grad(func(*args))
        ]

    def gradients(*both: Any) -> tuple[Tensor, ...]:
        own, seeds = both[: len(args)], both[len(args) :]
        outputs = _needing_grad(func(*own))
        return grad(outputs, _needing_grad(own), seeds, create_graph=True, materialize_grads=True)

    return gradcheck(gradients, (*args, *as_list(grad_outputs)), **options)
