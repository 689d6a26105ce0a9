"""Initial values for parameters. Each function fills a tensor in place, and returns it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.random import Generator
from minigrad.autograd import no_grad

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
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


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(f"expected a weight of at least 2 dimensions, got {tuple(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the deviation that makes up for this activation."""
    if nonlinearity == "leaky_relu":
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


def _uniform_with(tensor: Tensor, deviation: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * deviation, math.sqrt(3) * deviation, generator)


def _xavier(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(1, sum(_fans(tensor).values())))


def _kaiming(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if (mode := mode.lower()) not in ("fan_in", "fan_out"):
        raise ValueError(f"expected a mode of 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(1, _fans(tensor)[mode]))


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
