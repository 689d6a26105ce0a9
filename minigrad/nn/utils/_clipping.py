"""Clipping of the gradients in `.grad`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator

from minigrad import _C
from minigrad._C import Tensor
from minigrad._system.validation import NOT_NEGATIVE, check
from minigrad.autograd import no_grad
from minigrad.nn._clip import limited, wide_norm

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _grads_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, Iterator):  # a filter may rightly leave none
        text = "nothing is clipped: the generator of parameters is empty, or was used up before"
        warnings.warn(text, stacklevel=5)
    return _C._existing_grads(listed)


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns it as it was."""
    if not isinstance(max_norm, Tensor):
        check("clip_grad_norm_", "max_norm", max_norm, NOT_NEGATIVE)
    if not float(norm_type) > 0:
        raise ValueError(f"clip_grad_norm_: expected a positive norm_type, got {norm_type}")
    grads = _grads_of(parameters)
    total = wide_norm(grads, float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {total.item()}")
    scale = _C.minimum(max_norm / (total + 1e-6), 1.0)
    for grad in grads:
        grad.mul_(_C._transfer(scale, grad.device))
    return total if any(grad.dtype is _C.float64 for grad in grads) else total.float()


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor, foreach: bool | None = None
) -> None:
    """Move each element of the gradients into the range ±`clip_value`."""
    if not isinstance(clip_value, Tensor):
        check("clip_grad_value_", "clip_value", clip_value, NOT_NEGATIVE)
    for grad in _grads_of(parameters):
        grad.copy_(limited(grad, -clip_value, clip_value))
