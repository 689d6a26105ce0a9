"""Activations."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

from minigrad import _C
from minigrad._C import Tensor, sigmoid, tanh, where
from minigrad._ops.arithmetic import _as_float
from minigrad._ops.definition import is_half
from minigrad._ops.random import rand
from minigrad._ops.shapes import differ
from minigrad.nn.functional._arguments import composed, delivered, function

__all__ = [
    "celu", "elu", "gelu", "glu", "gumbel_softmax", "hardsigmoid", "hardswish", "hardtanh",
    "leaky_relu", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid",
    "silu", "softmax", "softplus", "softsign", "tanh",
]  # fmt: skip

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _parameter(x: Tensor, number: float) -> Tensor:
    """In float32 beside a 16-bit tensor, which might not hold it."""
    return _C._full((), number, _C.promote_types(x.dtype, _C.float32), x.device)


def primitive(name: str, x: Tensor, *parameters: Tensor | float) -> Tensor:
    """Apply an elementwise primitive of floats."""
    others = (p if isinstance(p, Tensor) else _parameter(x, p) for p in parameters)
    return _C._apply(name, [x, *others])[0]


def _source(input: Tensor, inplace: bool) -> Tensor:
    """The backward pass needs the elements that are about to be overwritten."""
    return input.clone() if inplace and input.requires_grad else input


def _activate(name: str, input: Tensor, inplace: bool, *parameters: float) -> Tensor:
    return delivered(primitive(name, _source(input, inplace), *parameters), input, inplace)


def _compose(
    name: str, formula: Callable[[Tensor], Tensor], input: Tensor, inplace: bool = False
) -> Tensor:
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"{name}: not defined for {input.dtype} tensors")
    result = (
        formula(input.float()).to(input.dtype)
        if is_half(input)
        else formula(_source(input, inplace))
    )
    return delivered(result, input, inplace)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element, or zero if it is negative."""
    return input.relu_() if inplace else _C.relu(input)


@function
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """As `clamp`, but without a gradient at the bounds themselves."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val={min_val} exceeds max_val={max_val}")
    if input.dtype.is_floating_point and min_val == -max_val:
        return _activate("hardtanh", input, inplace, max_val)
    if input.dtype.is_floating_point and (min_val, max_val) == (0, 6):
        return relu6(input, inplace)
    low, high = (_C._full((), bound, input.dtype, input.device) for bound in (min_val, max_val))
    result = where(input <= low, low, where(input >= high, high, input))
    return delivered(result, input, inplace)


@function
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element, moved into the range from 0 to 6."""
    if not input.dtype.is_floating_point:
        return hardtanh(input, 0, 6, inplace)
    return delivered(primitive("relu6_in_place" if inplace else "relu6", input), input, inplace)


@function
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """A straight line from 0 at -3 to 1 at 3, and flat beyond."""
    return _activate("hardsigmoid", input, inplace)


@function
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _activate("hardswish", input, inplace)


@function
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Each element, times `negative_slope` if it is negative."""
    if inplace and negative_slope > 0 and input.dtype.is_floating_point:
        _C._overwrite("leaky_relu_in_place", input, _parameter(input, negative_slope))
        return input
    return _activate("leaky_relu", input, inplace, negative_slope)


@function
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """As `leaky_relu`, with one learned slope, or one for each channel."""
    shape = input.shape[1:2]
    if weight.dtype is not input.dtype or all(differ(weight.shape, s) for s in ((), (1,), shape)):
        raise RuntimeError(
            f"prelu: expected one {input.dtype} slope, or one per channel of {tuple(input.shape)}, "
            f"got {weight.dtype} of shape {tuple(weight.shape)}"
        )
    slopes = weight.reshape((-1, *[1] * (input.ndim - 2)) if shape else ())
    return primitive("leaky_relu", input, slopes)


@function
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Each element, or `alpha * (exp(x) - 1)` if it is negative."""
    return _activate("elu", input, inplace, alpha)


@function
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Each element, or `alpha * (exp(x / alpha) - 1)` if it is negative."""
    if alpha == 0:
        raise RuntimeError("celu: alpha cannot be 0")
    return _activate("celu", input, inplace, alpha)


@function
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return _compose(
        "selu", lambda x: primitive("elu", x, _SELU_ALPHA) * _SELU_SCALE, input, inplace
    )


@function
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, or its approximation by "tanh"."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: expected approximate 'none' or 'tanh', got {approximate!r}")
    return _C._apply("gelu" if approximate == "none" else "gelu_tanh", [input])[0]


@function
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return _activate("silu", input, inplace)


@function
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` exceeds the threshold."""

    def formula(x: Tensor) -> Tensor:
        if beta == 1:
            return primitive("softplus", x, threshold)
        scaled = x * beta
        return where(scaled > threshold, x, primitive("softplus", scaled, threshold) / beta)

    return _compose("softplus", formula, input)


@function
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _compose("mish", lambda x: x * softplus(x).tanh(), input, inplace)


@function
def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, computed stably."""
    return _compose("logsigmoid", lambda x: -primitive("softplus", -x, math.inf), input)


@composed
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return input / (input.abs() + 1)


@composed
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if input.ndim == 0 or differ([input.size(dim) % 2], [0]):
        raise RuntimeError(f"glu: cannot halve dimension {dim} of shape {tuple(input.shape)}")
    half = input.size(dim) // 2
    x = _as_float(input)
    return primitive("gate", x.narrow(dim, 0, half), x.narrow(dim, half, x.size(dim) - half))


def _implied_dim(name: str, input: Tensor, stacklevel: int) -> int:
    dim = 0 if input.ndim in (0, 1, 3) else 1
    warnings.warn(f"{name}: no dim was given, so it is {dim}; pass one", stacklevel=stacklevel)
    return dim


@function
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _C.dtype | None = None
) -> Tensor:
    """Exponentiate, and scale to a sum of 1 along `dim`."""
    dim = _implied_dim("softmax", input, _stacklevel) if dim is None else dim
    return _C.softmax(input if dtype is None else input.to(dtype), dim)


@function
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _C.dtype | None = None
) -> Tensor:
    """The logarithm of `softmax`, computed stably."""
    dim = _implied_dim("log_softmax", input, _stacklevel) if dim is None else dim
    return _C.log_softmax(input if dtype is None else input.to(dtype), dim)


@composed
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A relaxed draw of a class. With `hard` it is one-hot, and has the relaxed one's gradient."""
    uniform = rand(logits.shape, dtype=logits.dtype, device=logits.device).clamp_min(1e-20)
    soft = _C.softmax((logits - (-uniform.log()).log()) / tau, dim)
    if not hard:
        return soft
    return (soft * 0).detach().scatter(dim, soft.argmax(dim, True), 1) + (soft - soft.detach())
