"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable

from minigrad import _C
from minigrad._C import Tensor
from minigrad._creation import zeros
from minigrad.autograd import no_grad

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _grads_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return _C._existing_grads([parameters] if isinstance(parameters, Tensor) else list(parameters))


def _norm(values: Tensor, order: float) -> Tensor:
    if order == math.inf:
        return _C.cat([values.abs().flatten(), values.new_zeros(1)]).amax()
    if order == 2:
        return (values * values).sum().sqrt()
    return (values.abs() ** order).sum() ** (1 / order)


@no_grad()
def _clip_norm(
    grads: list[Tensor], max_norm: float, order: float, must_be_finite: bool = False
) -> Tensor:
    if not order > 0:
        raise ValueError(f"clip_grad_norm_: expected a positive norm_type, got {order}")
    if not grads:
        return zeros(())
    total = _norm(_C.stack([_norm(grad, order) for grad in grads]), order)
    if must_be_finite and not total.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {total.item()}")
    scale = _C.minimum(max_norm / (total + 1e-6), 1.0)
    for grad in grads:
        grad.mul_(scale)
    return total


@no_grad()
def _clip_value(grads: list[Tensor], low: float, high: float) -> None:
    for grad in grads:
        grad.copy_(_C.minimum(_C.maximum(grad, low), high))


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns it as it was."""
    return _clip_norm(_grads_of(parameters), max_norm, float(norm_type), error_if_nonfinite)


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Move each element of the gradients into the range ±`clip_value`."""
    _clip_value(_grads_of(parameters), -clip_value, clip_value)
