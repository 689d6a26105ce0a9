"""The elementwise primitives, as formulas over ONNX's operators."""

from __future__ import annotations

import math
from collections.abc import Callable

from minigrad.onnx._graph import Call, Graph, Rule, Value

_Formula = Callable[..., Value]


def _expm1(g: Graph, x: Value) -> Value:
    return g.Tanh(x / 2) * (g.Exp(x) + 1)  # exp(x) - 1 would cancel near zero


def _log1p(g: Graph, x: Value) -> Value:
    rounded = x + 1
    return g.Log(rounded) - g.Where(g.Abs(x) < 0.5, (rounded - 1 - x) / rounded, 0)


def _trunc(g: Graph, x: Value) -> Value:
    return g.Where(x < 0, g.Ceil(x), g.Floor(x))


def _fmod(g: Graph, a: Value, b: Value) -> Value:
    return g.Mod(a, b, fmod=1) if a.is_float else a - a / b * b


def _rounds_up(g: Graph, a: Value, b: Value) -> Value:
    """Where a truncated quotient is one more than a floored one."""
    return ~g.Equal(_fmod(g, a, b), 0) & ((a < 0) ^ (b < 0))


def _floor_divide(g: Graph, a: Value, b: Value) -> Value:
    truncated = a / b
    if a.is_float:  # floor(a / b) would be off by one where the quotient rounds up to an integer
        truncated = g.Where(g.Equal(b, 0), truncated, g.Round((a - _fmod(g, a, b)) / b))
    return truncated - _rounds_up(g, a, b).to(a.dtype)


def _remainder(g: Graph, a: Value, b: Value) -> Value:
    return _fmod(g, a, b) + g.Where(_rounds_up(g, a, b), b, 0) if a.is_float else g.Mod(a, b)


def _pow(g: Graph, x: Value, y: Value) -> Value:
    """Runtimes raise integers through float64, which is not exact, so this squares repeatedly."""
    if x.is_float:
        return g.Pow(x, y)
    result, square, rest = g.constant(1, x.dtype), x, y
    for _ in range(6):  # from the power 64 on, all but -1, 0 and 1 overflow
        result = result * g.Where(g.Equal(g.Mod(rest, 2), 1), square, 1)
        square, rest = square * square, rest / 2
    return g.Where(((y < 0) | (y > 63)) & ~g.Equal(g.Abs(x), 1), 0, result)


def _atan2(g: Graph, y: Value, x: Value) -> Value:
    def is_negative(v: Value) -> Value:
        return (v < 0) | (1 / v < 0)

    slope = g.Where(g.Equal(g.Abs(y), g.Abs(x)), 1, g.Abs(y / x))  # both may be infinite
    angle = g.Where(g.Equal(y, 0), 0, g.Atan(slope))
    angle = g.Where(is_negative(x), math.pi - angle, angle)
    return g.Where(is_negative(y), -angle, angle)


def extremum(g: Graph, kind: str, a: Value, b: Value) -> Value:
    """Max or Min. For int64, onnxruntime 1.23 gets those wrong from 2^31 on."""
    if a.dtype != "int64":
        return g.node(kind, a, b)
    return g.Where(a < b if kind == "Min" else b < a, a, b)


def _clamp(g: Graph, x: Value, low: Value, high: Value) -> Value:
    if low.number is not None and high.number is not None and low.number <= high.number:
        return g.Clip(x, low, high)
    return g.Min(g.Max(x, low), high)


def _leaky_relu(g: Graph, x: Value, slope: Value) -> Value:
    return g.PRelu(x, slope) if slope.number is None else g.LeakyRelu(x, alpha=slope.number)


def _elu(g: Graph, x: Value, alpha: Value) -> Value:
    if alpha.number is None:
        raise NotImplementedError("alpha has to be a constant")
    return g.Elu(x, alpha=alpha.number)


def _gelu(g: Graph, x: Value) -> Value:
    return g.Gelu(x) if g.opset >= 20 else x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5


def _gelu_tanh(g: Graph, x: Value) -> Value:
    if g.opset >= 20:
        return g.Gelu(x, approximate="tanh")
    return x * (g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5


def _plain(kind: str) -> _Formula:
    return lambda g, *operands: g.node(kind, *operands)


def _bitwise(kind: str) -> Rule:
    return lambda g, at, a, b: g.node(kind if a.dtype == "bool" else "Bitwise" + kind, a, b)


def _widening(formula: _Formula) -> Rule:
    def rule(g: Graph, at: Call, *operands: Value) -> Value:
        return formula(g, *(x.wide() for x in operands))

    return rule


_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log Mul Neg
Round Sigmoid Sin Sinh Sqrt Sub Tan Tanh"""

_FORMULAS: dict[str, _Formula] = {
    **{kind.lower(): _plain(kind) for kind in _SAME_NAME.split()},
    "maximum": lambda g, a, b: extremum(g, "Max", a, b),
    "minimum": lambda g, a, b: extremum(g, "Min", a, b),
    "sign": lambda g, x: g.Sign(x if x.is_float else x.to("float32")),  # as for `extremum`
    "eq": _plain("Equal"),
    "ne": lambda g, a, b: ~g.Equal(a, b),
    "lt": _plain("Less"),
    "le": lambda g, a, b: g.LessOrEqual(a, b) if g.opset >= 12 else (a < b) | g.Equal(a, b),
    "pow": _pow,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "trunc": _trunc,
    "exp2": lambda g, x: g.Pow(2, x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda g, x: g.Log(x) / math.log(2),
    "log10": lambda g, x: g.Log(x) / math.log(10),
    "erfc": lambda g, x: 1 - g.Erf(x),
    "atan2": _atan2,
    "relu": lambda g, x: g.Relu(x) if x.is_float else g.Where(x < 0, 0, x),
    # These have decompositions, but runtimes are faster with their own operators.
    "relu6": lambda g, x: g.Clip(x, 0, 6),
    "hardtanh": lambda g, x, limit: g.Clip(x, -limit, limit),
    "hardsigmoid": lambda g, x: g.HardSigmoid(x, alpha=1 / 6),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "clamp": _clamp,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": lambda g, x, threshold: g.Where(x > threshold, x, g.Softplus(x)),
}
ONLY_IN_FLOAT32 = "leaky_relu", "elu"  # as runtimes have them

RULES: dict[str, Rule] = {
    **{name: _widening(formula) for name, formula in _FORMULAS.items()},
    **{f"bitwise_{kind.lower()}": _bitwise(kind) for kind in ("And", "Or", "Xor")},
    "where": lambda g, at, condition, a, b: g.Where(condition, a.wide(), b.wide()),
    "cast": lambda g, at, x: x,
}
