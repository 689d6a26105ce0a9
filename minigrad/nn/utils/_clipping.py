"""Clipping of the gradients in `.grad`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator

from minigrad import _C
from minigrad._C import Tensor
from minigrad._system.validation import NOT_NEGATIVE, check
from minigrad.autograd import no_grad
from minigrad.nn._clip import limited, wide_norm

__all__ = ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]


def _grads_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, Iterator):  # a filter may rightly leave none
        text = "nothing is clipped: the generator of parameters is empty, or was used up before"
        warnings.warn(text, stacklevel=5)
    return _C._existing_grads(listed)


def _total(name: str, tensors: list[Tensor], order: float | str, must_be_finite: bool) -> Tensor:
    if not float(order) > 0:
        raise ValueError(f"{name}: expected a positive norm_type, got {order}")
    total = wide_norm(tensors, float(order))
    if must_be_finite and not total.isfinite():
        raise RuntimeError(f"{name}: the norm of the gradients is {total.item()}")
    return total


def _rounded(total: Tensor, tensors: list[Tensor]) -> Tensor:
    return total if any(x.dtype is _C.float64 for x in tensors) else total.float()


def _scale(name: str, grads: list[Tensor], max_norm: float | Tensor, total: Tensor) -> None:
    if not isinstance(max_norm, Tensor):
        check(name, "max_norm", max_norm, NOT_NEGATIVE)
    scale = _C.minimum(max_norm / (total + 1e-6), 1.0)
    for grad in grads:
        grad.mul_(_C._transfer(scale, grad.device))


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns it as it was."""
    grads = _grads_of(parameters)
    total = _total("clip_grad_norm_", grads, norm_type, error_if_nonfinite)
    _scale("clip_grad_norm_", grads, max_norm, total)
    return _rounded(total, grads)


@no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all their elements together: the first half of `clip_grad_norm_`."""
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    return _rounded(_total("get_total_norm", listed, norm_type, error_if_nonfinite), listed)


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Scale the gradients by `max_norm / total_norm`, if that is below 1."""
    _scale("clip_grads_with_norm_", _grads_of(parameters), max_norm, total_norm)


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor, foreach: bool | None = None
) -> None:
    """Move each element of the gradients into the range ±`clip_value`."""
    if not isinstance(clip_value, Tensor):
        check("clip_grad_value_", "clip_value", clip_value, NOT_NEGATIVE)
    for grad in _grads_of(parameters):
        grad.copy_(limited(grad, -clip_value, clip_value))
