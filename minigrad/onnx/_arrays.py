"""The primitives that view, create, index, reduce and order arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, cast

from minigrad.onnx._graph import Call, Dim, Graph, Rule, Value, element_type, is_fixed, plus, times

_END = 2**63 - 1


def _reshape(g: Graph, at: Call, x: Value) -> Value:
    if list(x.shape) == at.shape:
        return x
    # A constant target needs no arithmetic on shapes, which some runtimes cannot do.
    free = [[dim for dim in shape if not is_fixed(dim)] for shape in (x.shape, at.shape)]
    if len(free[0]) == len(free[1]) == 1 and 0 not in at.shape:
        return g.reshaped(x, [dim if is_fixed(dim) else -1 for dim in at.shape])
    return g.reshaped(x, at.shape)


def _slice(g: Graph, at: Call, x: Value) -> Value:
    start, step = at["start"], at["step"]
    return g.Slice(x, [start], [plus(start, times(at["length"], step))], [at["dim"]], [step])


def _diagonal(g: Graph, at: Call, x: Value) -> Value:
    first, second = at["dim1"], at["dim2"]
    others = [d for d in range(len(x.shape)) if d not in (first, second)]
    rows, columns = x.shape[first], x.shape[second]
    planes = g.Transpose(x, perm=[*others, first, second])
    flat = g.reshaped(planes, [*at.shape[:-1], times(rows, columns)])
    shift, width = g.scalar(at["offset"]), g.scalar(columns)
    start = g.Where(shift < 0, -shift * width, shift)
    return g.Gather(flat, g.positions(at.shape[-1]) * (width + 1) + start, axis=len(others))


def _unfold(g: Graph, at: Call, x: Value) -> Value:
    dim, size, step = at["dim"], at["size"], at["step"]
    starts = g.Unsqueeze(g.positions(at.shape[dim]) * g.scalar(step), axes=[1])
    windows = g.Gather(x, starts + g.positions(size), axis=dim)
    return g.Transpose(windows, perm=[*(d for d in range(len(at.shape)) if d != dim + 1), dim + 1])


def _same(g: Graph, at: Call, x: Value, *others: Value) -> Value:
    return x


# These only pick elements of their first operand, so a write can be traced back through them.
VIEWS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("identity", "detach", "checked", "contiguous", "arranged_like"), _same),
    "view": _reshape,
    "reshape": _reshape,
    "permute": lambda g, at, x: (
        x if at["dims"] == sorted(at["dims"]) else g.Transpose(x, perm=at["dims"])
    ),
    "expand": lambda g, at, x: g.expanded(x, at.shape),
    "slice": _slice,
    "select": lambda g, at, x: g.Gather(x, g.scalar(at["index"]), axis=at["dim"]),
    "diagonal": _diagonal,
    "unfold": _unfold,
}


def _arange(g: Graph, at: Call) -> Value:
    numbers = [at["start"], at["step"]]
    is_real = "float" in at.dtype and any(isinstance(number, float) for number in numbers)
    dtype = "float64" if is_real else "int64"
    start, step = (g.scalar(number, dtype) for number in numbers)
    positions = g.positions(at.shape[0])
    return positions if numbers == [0, 1] else positions.to(dtype) * step + start


def from_start(g: Graph, index: Value) -> Value:
    """ONNX would count a negative index from the end, so that is put out of range."""
    return g.Where(index < 0, 2**62, index)


def _gather(g: Graph, at: Call, x: Value, index: Value) -> Value:
    return g.GatherElements(x, from_start(g, index), axis=at["dim"])


def _index_select(g: Graph, at: Call, x: Value, index: Value) -> Value:
    return g.Gather(x, from_start(g, g.reshaped(index, [-1])), axis=at["dim"])


def _wrap_index(g: Graph, at: Call, index: Value) -> Value:
    """Unlike an addition, a look-up also fails for an index that is out of range."""
    return g.Gather(
        g.positions(at["size"]), index if at["allow_negative"] else from_start(g, index)
    )


def _scatter(g: Graph, at: Call, x: Value, index: Value, source: Value) -> Value:
    adding = {"reduction": "add"} if at["accumulate"] else {}
    index = from_start(g, index)
    return g.ScatterElements(x.wide(), index, source.wide(), axis=at["dim"], **adding)


def _flip(g: Graph, at: Call, x: Value) -> Value:
    count = len(axes := at["dims"])
    return g.Slice(x, [-1] * count, [-_END] * count, axes, [-1] * count) if axes else x


def _reduction(kind: str) -> Rule:
    def rule(g: Graph, at: Call, x: Value) -> Value:
        keepdims, axes = int(at["keepdim"]), at["dims"]
        along = {"axis": axes[0]} if kind.startswith("Arg") else {"axes": axes}
        x = (x.to(at.dtype) if kind in ("ReduceSum", "ReduceProd") else x).wide()
        y = g.node(kind, x, keepdims=keepdims, **along) if axes else x
        divisor = at.attrs.get("divisor", 1)
        return y if divisor == 1 else y / g.scalar(divisor, at.dtype)

    return rule


def _extreme(kind: str) -> Rule:
    """ONNX leaves it to the runtime whether NaN prevails."""

    def rule(g: Graph, at: Call, x: Value) -> Value | list[Value]:
        result = _reduction(kind)(g, at, x)
        if not x.is_float:
            return result
        nans = g.IsNaN(x.wide()).to("int32")
        first = _reduction("ArgMax")(g, at, nans) if kind.startswith("Arg") else math.nan
        return g.Where(cast(Value, _reduction("ReduceMax")(g, at, nans)) > 0, first, result)

    return rule


def _scan(g: Graph, at: Call, factors: Value | None, terms: Value) -> Value:
    """Only gradients go backwards, or have both factors and terms."""
    dim = at["dim"]
    if factors is None:
        return g.CumSum(terms, g.scalar(dim))

    def products() -> list[Value]:
        ones = g.full(at.shape[:dim] + at.shape[dim + 1 :], 1, at.dtype)
        body = g.subgraph(lambda product, x: [product * x] * 2, at.dtype, at.dtype)
        axes = {"scan_input_axes": [dim], "scan_output_axes": [dim]}
        return g.nodes("Scan", 2, ones, factors, body=body, num_scan_inputs=1, **axes)[1:]

    has_elements = g.scalar(times(*at.shape)) > 0  # an empty Scan crashes onnxruntime
    y = g.If(
        has_elements, then_branch=g.subgraph(products), else_branch=g.subgraph(lambda: [factors])
    )
    return Value(g, y.name, at.dtype)


def _ranked(g: Graph, x: Value, count: Dim, **settings: Any) -> Value:
    return Value(g, g.nodes("TopK", 2, x, [count], **settings)[1].name, "int64")


def _argsort(g: Graph, at: Call, x: Value) -> Value:
    dim, first = at["dim"], at["first"]
    if x.is_float:  # NaN goes above infinity
        x, top = x.to("float64"), sys.float_info.max
        x = g.Where(g.IsNaN(x), math.inf, g.Where(x > top, top, x))
    order = _ranked(g, x.wide(), plus(first, at["count"]), axis=dim, largest=int(at["descending"]))
    return order if first == 0 else g.Slice(order, [first], [_END], [dim])


def _searchsorted(g: Graph, at: Call, rows: Value, values: Value) -> Value:
    rank = len(at.shape)
    rows = g.Unsqueeze(rows.wide(), axes=[rank - 1])
    values = g.Unsqueeze(values.wide(), axes=[rank])
    is_before = ~(rows > values) if at["right"] else ~((rows > values) | g.Equal(rows, values))
    return g.ReduceSum(is_before.to("int64"), axes=[rank], keepdims=0)


def _tick(g: Graph, at: Call, state: Value | None) -> Value:
    if state is not None:
        raise NotImplementedError("a runtime cannot draw from a Generator")
    return g.scalar(0)


def _draw(g: Graph, kind: str, shape: list[Dim], dtype: str) -> Value:
    return g.node(f"Random{kind}Like", g.full(shape, 0, dtype), dtype=element_type(dtype))


def _uniform(g: Graph, at: Call, key: Value) -> Value:
    low, high = g.scalar(at["low"], at.dtype), g.scalar(at["high"], at.dtype)
    return _draw(g, "Uniform", at.shape, at.dtype) * (high - low) + low


def _normal(g: Graph, at: Call, key: Value) -> Value:
    mean, deviation = g.scalar(at["mean"], at.dtype), g.scalar(at["std"], at.dtype)
    return _draw(g, "Normal", at.shape, at.dtype) * deviation + mean


def _randint(g: Graph, at: Call, key: Value) -> Value:
    low, high = g.scalar(at["low"]), g.scalar(at["high"])
    return (_draw(g, "Uniform", at.shape, "float64") * (high - low).to("float64")).to("int64") + low


def _dropout(g: Graph, at: Call, x: Value, key: Value) -> Value:
    p = float(at["p"])
    is_kept = ~(_draw(g, "Uniform", at.shape, "float64") < p)
    return x * is_kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0)


RULES: dict[str, Rule] = {
    "full": lambda g, at: g.full(at.shape, at["value"], at.dtype),
    "arange": _arange,
    "cat": lambda g, at, *parts: g.Concat(*parts, axis=at["dim"]),
    "flip": _flip,
    "gather": _gather,
    "index_select": _index_select,
    "scatter": _scatter,
    "wrap_index": _wrap_index,
    "sum": _reduction("ReduceSum"),
    "prod": _reduction("ReduceProd"),
    "amax": _extreme("ReduceMax"),
    "amin": _extreme("ReduceMin"),
    "argmax": _extreme("ArgMax"),
    "argmin": _extreme("ArgMin"),
    "scan": _scan,
    "argsort": _argsort,
    "searchsorted": _searchsorted,
    "random_tick": _tick,
    "uniform": _uniform,
    "normal": _normal,
    "randint": _randint,
    "randperm": lambda g, at, key: _ranked(
        g, _draw(g, "Uniform", at.shape, "float64"), at.shape[0]
    ),
    "dropout": _dropout,
}
