"""The computations of the layers and losses, as functions."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor, linear, log_softmax, sigmoid, softmax, tanh
from minigrad._ops.creation import zeros_like

__all__ = [
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]

_Pair = int | Sequence[int]
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def _pair(value: _Pair) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value, value)


def _reduction_code(reduction: str) -> int:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"expected a reduction of 'none', 'mean' or 'sum', got {reduction!r}")
    return _REDUCTIONS[reduction]


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    _reduction_code(reduction)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _takes_training_flag() -> None:
    """`training=self.training` in this very call is no branch: a test program can switch it."""
    if (recording := _recording.state.recording) and recording.training_reads:
        place, length = recording.training_reads[-1]
        (file, _, line), (here, _, start) = place.rpartition(":"), _C._user_line().rpartition(":")
        if length == len(recording.builder) and file == here and int(line) >= int(start):
            recording.training_reads.pop()


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element, or zero if it is negative."""
    return input.relu_() if inplace else _C.relu(input)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p`, and scale the rest to make up."""
    if _recording.active:
        _takes_training_flag()
    result = _C._dropout(input, p, training)
    return input.copy_(result) if inplace and result is not input else result


def embedding(input: Tensor, weight: Tensor) -> Tensor:
    """The row of `weight` for each index in `input`."""
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: expected a matrix of weights, got {tuple(weight.shape)}")
    return _C._as_new(weight.index_select(0, input.flatten()).view(*input.shape, weight.shape[1]))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Pair = 1,
    padding: _Pair | str = 0,
    dilation: _Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Slide the (out, in / groups, height, width) filters over (N, in, H, W) images.

    `padding` is a number of zeros on each side, or "valid" for none, or "same" to keep the size.
    """
    if isinstance(padding, str):
        input, padding = _named_padding(input, weight, padding, stride, dilation)
    return _C._conv2d(input, weight, bias, stride, padding, dilation, groups)


def _named_padding(
    input: Tensor, weight: Tensor, name: str, stride: _Pair, dilation: _Pair
) -> tuple[Tensor, _Pair]:
    if name == "valid" or weight.ndim != 4:
        return input, 0
    if name != "same" or set(_pair(stride)) != {1}:
        raise RuntimeError(
            f"conv2d: expected padding 'valid', or 'same' with stride 1, got {name!r}"
        )
    spacing = _pair(dilation)
    totals = spacing[0] * (weight.shape[2] - 1), spacing[-1] * (weight.shape[3] - 1)
    for dim, total in zip((-2, -1), totals, strict=True):
        if total % 2:  # the odd zero goes at the end
            input = _C._arranged_like(
                _C.cat([input, zeros_like(input.narrow(dim, 0, 1))], dim), input
            )
    return input, [total // 2 for total in totals]


def max_pool2d(
    input: Tensor,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window, and on request its position within the plane."""
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel_size
    values, indices = _C._max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode)
    return (values, indices.long()) if return_indices else values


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
    if _recording.active:
        _takes_training_flag()
    return _C._batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability, in (N, C, ...) `input`, of each class in (N, ...) `target`."""
    return _C._nll_loss(input, target, weight, _reduction_code(reduction), ignore_index)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of (N, C, ...) scores against (N, ...) class indices."""
    if label_smoothing:
        raise NotImplementedError("cross_entropy: label_smoothing is not supported")
    if target.ndim == input.ndim and target.dtype.is_floating_point:
        raise NotImplementedError("cross_entropy: probabilities as a target are not supported")
    log_probabilities = log_softmax(input, 1 if input.ndim > 1 else 0)
    return _C._nll_loss(log_probabilities, target, weight, _reduction_code(reduction), ignore_index)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared difference."""
    pairs = zip(input.shape, target.shape, strict=False)
    if input.ndim != target.ndim or any(type(a) is type(b) is int and a != b for a, b in pairs):
        warnings.warn(
            f"mse_loss: the shapes {tuple(input.shape)} and {tuple(target.shape)} are broadcast, "
            "which is rarely what is meant",
            stacklevel=2,
        )
    return _reduced((input - target) ** 2, reduction)
