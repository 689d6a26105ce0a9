"""Variances, norms and normalizations, scaled so that no square leaves the range of floats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minigrad.onnx._graph import Call, Graph, Rule, Value, times

# With an epsilon from here on, a variance that underflows in float32 does not matter.
_LEAST_EPSILON = 1e-24


def _over(g: Graph, kind: str, x: Value, axes: list[int]) -> Value:
    return g.node("Reduce" + kind, x, axes=axes) if axes else x


def _unit_for(g: Graph, size: Value) -> Value:
    """A power of two that brings it near 1, and that rounds nothing."""
    limits: Any = np.finfo(size.dtype)
    inside = g.Min(g.Max(size, float(limits.tiny)), float(1 / limits.tiny))
    return g.Pow(2, -g.Round(g.Log(inside) / math.log(2)))


def _centred(g: Graph, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """The deviations and the mean. The second mean is what rounding took from the first."""
    rough = _over(g, "Mean", x, axes)
    rest = _over(g, "Mean", x - rough, axes)
    return x - rough - rest, g.Where(g.IsNaN(rest), rough, rough + rest)


def _norm(g: Graph, x: Value, axes: list[int], order: float) -> list[Value]:
    sizes = g.Abs(x)
    if order == 0:
        size = _over(g, "Sum", (~g.Equal(x, 0)).to(x.dtype), axes)
        return [size, size * 0 + 1]
    limits: Any = np.finfo(x.dtype)
    extreme = _over(g, "Max" if order > 0 else "Min", sizes, axes)
    scale = g.Min(g.Max(extreme, float(limits.tiny * limits.eps)), float(limits.max))
    if math.isinf(order):
        root = extreme / scale
    elif order in (1, 2):
        root = _over(g, f"L{order:.0f}", sizes / scale, axes)
    else:
        root = g.Pow(_over(g, "Sum", g.Pow(sizes / scale, order), axes), 1 / order)
    factor = g.Where(root * scale > float(limits.max), 2.0**-32, g.constant(1, x.dtype))
    return [root * factor * scale, factor]


def _spread(g: Graph, x: Value, axes: list[int], kind: str, freedom: Value) -> list[Value]:
    unit = _unit_for(g, _over(g, "Max", g.Abs(x), axes))
    deviations, mean = _centred(g, x * unit, axes)
    if kind == "mean":
        return [mean / unit] * 2
    variance = _over(g, "Sum", deviations * deviations, axes) / g.Max(freedom, 0)
    return [(g.Sqrt(variance) if kind == "std" else variance / unit) / unit, mean / unit]


def _statistic(g: Graph, at: Call, x: Value) -> list[Value]:
    axes, kind, parameter = at["dims"], at["kind"], at["parameter"]
    count, x = g.scalar(times(*(x.shape[d] for d in axes)), at.dtype), x.to(at.dtype)
    if kind in ("sum", "nansum"):
        results = [_over(g, "Sum", x if kind == "sum" else g.Where(g.IsNaN(x), 0, x), axes)] * 2
    elif kind == "nanmean":
        count, numbers = _over(g, "Sum", (~g.IsNaN(x)).to(x.dtype), axes), g.Where(g.IsNaN(x), 0, x)
        unit = _unit_for(g, _over(g, "Max", g.Abs(numbers), axes))
        results = [_over(g, "Sum", numbers * unit, axes) / count / unit, count]
    elif kind == "norm":
        results = _norm(g, x, axes, parameter)
    else:
        results = _spread(g, x, axes, kind, count - parameter)
    return [g.Squeeze(y, axes=axes) if axes and not at["keepdim"] else y for y in results]


def _normalized(g: Graph, x: Value, axes: list[int], centres: bool, epsilon: float) -> list[Value]:
    """The result, the mean and the standard deviation."""
    floor = math.sqrt(epsilon)
    unit = _unit_for(g, g.Max(g.ReduceMax(g.Abs(x), axes=axes), floor))
    y, mean = _centred(g, x * unit, axes) if centres else (x * unit, unit * 0)
    variance, least = g.ReduceMean(y * y, axes=axes), unit * floor
    divisor = g.Sqrt(variance + least * least)
    if epsilon:  # beside large and equal values it may have underflowed
        divisor = g.Max(divisor, float(np.finfo(x.dtype).tiny))
    return [y / divisor, mean / unit, g.Sqrt(variance) / unit]


def _batch_norm(g: Graph, at: Call, x: Value, *state: Value | None) -> list[Value]:
    weight, bias, mean, variance = (
        part or g.full([x.shape[1]], default, x.dtype)
        for part, default in zip(state, (1, 0, 0, 1), strict=True)
    )
    epsilon, axes = float(at["eps"]), [0, *range(2, len(x.shape))]
    if not at["training"]:
        y = g.BatchNormalization(x, weight, bias, mean, variance, epsilon=epsilon)
        return [y, mean, variance]
    y, *measured = _normalized(g, x, axes, True, epsilon)
    weight, bias = (g.Unsqueeze(part, axes=axes) for part in (weight, bias))
    return [y * weight + bias, *(g.Squeeze(part, axes=axes) for part in measured)]


def _layer_norm(g: Graph, at: Call, x: Value, weight: Value | None, bias: Value | None) -> Value:
    centres, shape, epsilon = at["centred"], at["normalized_shape"], float(at["eps"])
    axes = list(range(len(x.shape) - len(shape), len(x.shape)))
    if epsilon < _LEAST_EPSILON or x.dtype != "float32":
        y = _normalized(g, x, axes, centres, epsilon)[0]
    else:
        # Ordinary rows are multiplied by 1. The others stay so large that epsilon does not count.
        y = x * g.Min(2.0**40 / g.ReduceMax(g.Abs(x), axes=axes), 1)
        if centres and g.opset >= 17:
            operands = y, weight or g.full(shape, 1, x.dtype), *([bias] if bias else [])
            return g.LayerNormalization(*operands, axis=axes[0], epsilon=epsilon)
        y = y - g.ReduceMean(y, axes=axes) if centres else y
        y = y / g.Sqrt(g.ReduceMean(y * y, axes=axes) + epsilon)
    y = y * weight if weight else y
    return y + bias if bias else y


RULES: dict[str, Rule] = {
    "statistic": _statistic,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
}
