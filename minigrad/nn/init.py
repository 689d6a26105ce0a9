"""Initial values for parameters. Each function fills a tensor in place, and returns it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import CPU, from_numpy
from minigrad._ops.creation import empty
from minigrad._ops.random import Generator
from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.autograd import no_grad

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {"sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _fill(tensor: Tensor, fill: Callable[[], object]) -> Tensor:
    # A parameter is filled at once inside program_guard; a variable is filled at each run.
    at_once = _recording.is_building() and not _C._recorder_of(tensor)
    with _recording.using(None) if at_once else contextlib.nullcontext(), no_grad():
        fill()
    return tensor


def _draws(like: Tensor) -> Tensor:
    return like.new_empty(like.shape, dtype=_C.float64)


def _require_matrix(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 2:
        raise ValueError(f"{name}: expected a matrix, got shape {tuple(tensor.shape)}")


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """It has PyTorch's name, since many custom layers call it."""
    if tensor.ndim < 2:
        raise ValueError(f"expected a weight of at least 2 dimensions, got {tuple(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the deviation that makes up for this activation."""
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise ValueError(f"calculate_gain: expected a number as the slope, got {param!r}")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if re.fullmatch("linear|conv(_transpose)?[123]d", nonlinearity):
        return 1.0
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: unknown nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value everywhere."""
    return _fill(tensor, lambda: tensor.fill_(val))


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix, cut to size."""
    _require_matrix("eye_", tensor)
    return _fill(tensor, lambda: tensor.copy_(from_numpy(np.eye(*tensor.shape))))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The filters of a convolution that passes on as many channels of each group as it can."""
    if not 3 <= tensor.ndim <= 5 or groups < 1 or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: expected filters in {groups} groups, got {tuple(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    values = np.zeros(tensor.shape)
    centers: tuple[Any, ...] = (..., *(size // 2 for size in window))
    values[centers] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _fill(tensor, lambda: tensor.copy_(from_numpy(values)))


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform draws on [a, b)."""
    return _fill(tensor, lambda: tensor.uniform_(a, b, generator=generator))


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Normal draws."""
    return _fill(tensor, lambda: tensor.normal_(mean, std, generator=generator))


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal draws, given that they lie in [a, b]. The bounds are values, not deviations."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: expected std > 0 and a <= b, got {std}, {a} and {b}")
    least, most = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    if max(least, -most) > 1 - 1e-12:  # float64 cannot resolve so small a tail
        raise ValueError(f"trunc_normal_: [{a}, {b}] is over 7 deviations from the mean {mean}")

    def fill() -> None:
        unit = _draws(tensor).uniform_(least, most, generator=generator).erfinv()
        tensor.copy_((unit * (std * math.sqrt(2)) + mean).clamp(a, b))

    return _fill(tensor, fill)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """A random matrix whose rows or columns are orthogonal, and have the length `gain`.

    The dimensions after the first count as one. The matrix is computed on the host.
    """
    columns, rows = _calculate_fan_in_and_fan_out(tensor)[0], len(tensor)

    def fill() -> None:
        tall = empty(max(rows, columns), min(rows, columns), dtype=_C.float64, device=CPU)
        q, r = np.linalg.qr(tall.normal_(generator=generator).numpy())
        q *= np.where(np.diag(r) < 0, -gain, gain)  # undoes the method's preference for a sign
        tensor.copy_(from_numpy((q.T if rows < columns else q).reshape(tensor.shape)))

    return _fill(tensor, fill)


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal draws, with the share `sparsity` of each column set to zero."""
    _require_matrix("sparse_", tensor)

    def fill() -> None:
        shuffled = _draws(tensor).uniform_(generator=generator).argsort(0)
        dropped = shuffled < math.ceil(sparsity * tensor.shape[0])
        tensor.normal_(0, std, generator=generator).masked_fill_(dropped, 0)

    return _fill(tensor, fill)


def _uniform_with(tensor: Tensor, deviation: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * deviation, math.sqrt(3) * deviation, generator)


def _xavier(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(1, sum(_calculate_fan_in_and_fan_out(tensor))))


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    """It has PyTorch's name, since many custom layers call it."""
    if (mode := mode.lower()) not in ("fan_in", "fan_out"):
        raise ValueError(f"expected a mode of 'fan_in' or 'fan_out', got {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]


def _kaiming(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fan = _calculate_correct_fan(tensor, mode)
    return calculate_gain(nonlinearity, a) / math.sqrt(max(1, fan))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform draws with variance gain² · 2 / (fan_in + fan_out)."""
    return _uniform_with(tensor, _xavier(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal draws with variance gain² · 2 / (fan_in + fan_out)."""
    return normal_(tensor, 0, _xavier(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform draws with variance gain² / fan."""
    return _uniform_with(tensor, _kaiming(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal draws with variance gain² / fan."""
    return normal_(tensor, 0, _kaiming(tensor, a, mode, nonlinearity), generator)


_explain_in_module(__name__)
