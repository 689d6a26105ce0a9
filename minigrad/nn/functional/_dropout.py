"""The dropouts. Each is the identity once its `dropout` primitive is, as in a test program."""

from __future__ import annotations

from minigrad import _C
from minigrad._C import Tensor
from minigrad.nn.functional._activations import _SELU_ALPHA, _SELU_SCALE
from minigrad.nn.functional._arguments import delivered, function, spatial_dims, takes_training_flag

__all__ = ["alpha_dropout", "dropout", "dropout1d", "dropout2d"]


def _factors(input: Tensor, dims: int, p: float, training: bool) -> Tensor | None:
    """What dropout multiplies by, if it draws for the first `dims` dimensions, or None if off."""
    takes_training_flag()
    shape = (*input.shape[:dims], *[1] * (input.ndim - dims))
    ones = _C._full((), 1, input.dtype, input.device).expand(shape)
    factors = _C._dropout(ones, p, training)
    return factors if training and p else None


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p`, and scale the rest to make up."""
    takes_training_flag()
    return delivered(_C._dropout(input, p, training), input, inplace)


@function
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """As `dropout`, for whole channels of an (N, C, L) or (C, L) input."""
    factors = _factors(input, spatial_dims("dropout1d", input, 1).start, p, training)
    return input if factors is None else delivered(input * factors, input, inplace)


@function
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """As `dropout`, for whole channels of an (N, C, ...) input."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d: expected shape (N, C, ...), got {tuple(input.shape)}")
    factors = _factors(input, 2, p, training)
    return input if factors is None else delivered(input * factors, input, inplace)


@function
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout for `selu`, which keeps a mean of 0 and a variance of 1."""
    factors = _factors(input, input.ndim, p, training)
    if factors is None:
        return input
    floor = -_SELU_ALPHA * _SELU_SCALE
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5 if p < 1 else 0
    result = (_C.where(factors == 0, floor, input) - p * floor) * scale
    return delivered(_C.where(factors == 1, input, result), input, inplace)
