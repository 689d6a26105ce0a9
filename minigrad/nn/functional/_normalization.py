"""Normalization by a mean and a variance."""

from __future__ import annotations

import math

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import widened
from minigrad._ops.shapes import differ
from minigrad.autograd import no_grad
from minigrad.nn.functional._arguments import (
    Sizes,
    function,
    repeated,
    takes_training_flag,
)

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


@function
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel: by the batch's statistics in training, else by the running ones."""
    takes_training_flag()
    if input.ndim == 1 and input.shape[0] == 0:  # PyTorch lets this one pass
        return input.clone()
    return _C._batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@function
def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions, which have this shape, a mean of 0 and a variance of 1."""
    operands, shape = [input, weight, bias], repeated(normalized_shape, 1)
    return _C._apply("layer_norm", operands, centred=True, normalized_shape=shape, eps=eps)[0]


@function
def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `layer_norm`, without subtracting the mean. `eps` defaults to the rounding unit."""
    if eps is None:
        eps = 2.0**-52 if input.dtype is _C.float64 else 2.0**-23
    shape = repeated(normalized_shape, 1)
    return _C._apply("layer_norm", [input, weight, None], normalized_shape=shape, eps=eps)[0]


def _per_channel(name: str, x: Tensor, values: Tensor) -> Tensor:
    values = widened(values)
    if values.dtype is not x.dtype or differ(values.shape, x.shape[1:2]):
        raise RuntimeError(
            f"{name}: expected a {x.dtype} value per channel of {tuple(x.shape)}, "
            f"got {values.dtype} of shape {tuple(values.shape)}"
        )
    return values


def _scaled(name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Batch normalization by a mean of 0 and a variance of 1 does this in one pass each way."""
    if weight is None and bias is None:
        return x
    weight, bias = (None if t is None else _per_channel(name, x, t) for t in (weight, bias))
    mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
    return _C._batch_norm(x, mean, variance, weight, bias, False, 0.0, 0.0)


@function
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each group of channels in each sample of an (N, C, ...) batch."""
    if input.ndim < 2 or num_groups < 1 or differ([input.shape[1] % num_groups], [0]):
        raise RuntimeError(
            f"group_norm: cannot split the channels of {tuple(input.shape)} in {num_groups} groups"
        )
    group = input.shape[1] // num_groups, *input.shape[2:]
    y = layer_norm(widened(input).reshape(input.shape[0], num_groups, *group), group, eps=eps)
    return _scaled("group_norm", _C._as_new(y.view(input.shape)), weight, bias).to(input.dtype)


@function
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each sample by its own statistics, or else by the running ones."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    count = math.prod(input.shape[2:])
    if isinstance(count, int) and count == 1:
        raise ValueError(f"instance_norm: needs more than 1 value per channel, got {input.shape}")
    if running_mean is None and running_var is None:
        return group_norm(input, input.shape[1], weight, bias, eps)
    if running_mean is None or running_var is None:
        raise ValueError("instance_norm: expected both running_mean and running_var")

    # As one sample of N * C channels, this is a batch normalization, which a test program switches.
    takes_training_flag()
    x, (n, c) = widened(input), input.shape[:2]
    states = [_per_channel("instance_norm", x, t) for t in (running_mean, running_var)]
    operands = [x.reshape(1, n * c, count), None, None, *(t.expand(n, c).flatten() for t in states)]
    y, means, deviations = _C._apply("batch_norm", operands, training=True, eps=eps)
    result = _scaled("instance_norm", _C._as_new(y.view(input.shape)), weight, bias)
    with no_grad(), _recording.updating():
        samples = x.new_full((), n)
        share, divisor = samples.clamp_max(1) * momentum, samples.clamp_min(1)
        mean = (means.view(n, c) / divisor).sum(0)
        deviation = (deviations.view(n, c) / divisor.sqrt()).norm(2, 0)
    _C._update_running_statistics(running_mean, running_var, mean, deviation, count, share)
    return result.to(input.dtype)
