"""The primitives of layers: products, windows, normalizations and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._data import from_numpy
from minigrad.onnx._arrays import from_start
from minigrad.onnx._elementwise import extremum
from minigrad.onnx._graph import Call, Dim, Graph, Rule, Value, is_fixed, times


def _exchanged(g: Graph, x: Value, rank: int, dim: int = -2) -> Value:
    """With `dim` and the last dimension in each other's place."""
    order = list(range(rank))
    order[dim], order[-1] = order[-1], order[dim]
    return x if order == sorted(order) else g.Transpose(x, perm=order)


def _matmul(g: Graph, at: Call, a: Value, b: Value, bias: Value | None) -> Value:
    flags = int(at["transpose_a"]), int(at["transpose_b"])
    if len(at.shape) == 2 and a.is_float:
        return g.Gemm(a, b, *([bias] if bias else []), transA=flags[0], transB=flags[1])
    a, b = (
        _exchanged(g, x.wide(), len(x.shape)) if is_transposed else x.wide()
        for x, is_transposed in zip((a, b), flags, strict=True)
    )
    return g.MatMul(a, b) + bias.wide() if bias else g.MatMul(a, b)


def _convolution_settings(at: Call) -> dict[str, Any]:
    window = {"strides": at["stride"], "pads": at["padding"] * 2, "dilations": at["dilation"]}
    return window | {"group": at["groups"]}


def _conv2d(g: Graph, at: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    return g.Conv(x, weight, *([bias] if bias else []), **_convolution_settings(at))


def _conv_transpose(g: Graph, at: Call, x: Value, weight: Value) -> Value:
    """The sizes of the result and of the input tell the output_padding, even if both are free."""
    extra = []
    for side in 0, 1:
        stride, padding, dilation = (at[name][side] for name in ("stride", "padding", "dilation"))
        outputs, inputs, window = (_sample(s[2 + side]) for s in (at.shape, x.shape, weight.shape))
        extra.append(outputs - (inputs - 1) * stride + 2 * padding - dilation * (window - 1) - 1)
    return g.ConvTranspose(x, weight, output_padding=extra, **_convolution_settings(at))


def _sample(dim: Dim) -> int:
    """A polynomial's value where all that is free in it is zero."""
    if is_fixed(dim):
        return int(dim)
    function, *terms = dim
    if function == "add":
        return sum(map(_sample, terms))
    return math.prod(map(_sample, terms)) if function == "mul" else 0


def _overhang(inputs: int, outputs: int, size: int, stride: int, padding: int, gap: int = 1) -> int:
    """How far the last window reaches past the input."""
    return (outputs - 1) * stride + gap * (size - 1) + 1 - inputs - padding


def _max_pool2d(g: Graph, at: Call, x: Value) -> list[Value]:
    plane, kernel = x.shape[2:], at["kernel_size"]
    window = dict(kernel_shape=kernel, strides=at["stride"], dilations=at["dilation"])
    pads, ceil_mode = at["padding"] * 2, int(at["ceil_mode"])
    # Opsets differ on a last window that starts in the padding, so padding is the safer way.
    if ceil_mode and is_fixed(*plane):
        settings = kernel, at["stride"], at["padding"], at["dilation"]
        ends = list(map(_overhang, plane, at.shape[2:], *settings))
        if ends[0] < kernel[0] and ends[1] < kernel[1]:  # onnxruntime takes no more
            pads[2:], ceil_mode = [max(end, 0) for end in ends], 0
        elif ends[0] < pads[0] or ends[1] < pads[1]:
            raise NotImplementedError("ceil_mode does not go with this dilation and stride")
    # The node with indices is slower, and is left out unless they are used.
    places = g.nodes("MaxPool", 2, x, pads=pads, ceil_mode=ceil_mode, **window)[1]
    within = g.Mod(Value(g, places.name, "int64"), g.scalar(times(*plane)))
    return [g.MaxPool(x, pads=pads, ceil_mode=ceil_mode, **window), within]


def _averaged(g: Graph, at: Call, x: Value) -> Value:
    dim, size, stride, padding = at["dim"], at["kernel_size"], at["stride"], at["padding"]
    ceil, counts_padding = int(at["ceil_mode"]), at["divisor"] != "without_padding"
    added = max(0, 2 - dim, 3 - len(x.shape))  # ONNX wants a batch and channels in front
    if ceil and is_fixed(x.shape[dim]):  # as for max pooling
        ceil = int(_overhang(x.shape[dim], at.shape[dim], size, stride, padding) > padding)

    def along(value: int, elsewhere: int) -> list[int]:
        return [value if d == dim else elsewhere for d in range(2 - added, len(x.shape))]

    # onnxruntime 1.23 would also count what `ceil` adds past the padding, so we do the counting.
    recounts = ceil and counts_padding
    y = g.AveragePool(
        g.Unsqueeze(x, axes=list(range(added))) if added else x,
        kernel_shape=along(size, 1),
        strides=along(stride, 1),
        pads=along(padding, 0) * 2,
        ceil_mode=ceil,
        count_include_pad=int(counts_padding and not recounts),
    )
    if recounts and padding:
        first, length = g.positions(at.shape[dim]) * stride - padding, g.scalar(x.shape[dim])
        end = extremum(g, "Min", first + size, length + padding)
        inside = extremum(g, "Min", end, length) - g.Where(first < 0, 0, first)
        share = inside.to(x.dtype) / (end - first).to(x.dtype)
        y = y * g.reshaped(share, along(-1, 1))
    return g.Squeeze(y, axes=list(range(added))) if added else y


def _as_product(g: Graph, at: Call, x: Value, name: str) -> Value:
    """For a resampling that ONNX lacks. It is linear, so its kernel can tell its matrix."""
    dim, rank = at["dim"], len(x.shape)
    if not is_fixed(x.shape[dim], at.shape[dim]):
        raise NotImplementedError(f"with these settings, dimension {dim} needs a fixed size")
    identity = from_numpy(np.eye(x.shape[dim], dtype=x.dtype))
    (matrix,) = _C._apply(name, [identity], **at.attrs | {"dim": 1})
    product = g.MatMul(_exchanged(g, x, rank, dim), g.constant(matrix.numpy(), x.dtype))
    return _exchanged(g, product, rank, dim)


def _avg_pool(g: Graph, at: Call, x: Value) -> Value:
    if at["divisor"] != "one":
        return _averaged(g, at, x)
    if at["ceil_mode"]:
        return _as_product(g, at, x, "avg_pool")
    return _averaged(g, at, x) * int(at["kernel_size"])


def _resize(g: Graph, at: Call, x: Value) -> Value:
    dim, method, aligned, scale = at["dim"], at["method"], at["align_corners"], at["scale_factor"]
    inputs, outputs = x.shape[dim], at["size"]
    if method == "area" and is_fixed(inputs, outputs) and outputs and inputs % outputs == 0:
        window = dict.fromkeys(("kernel_size", "stride"), inputs // outputs)
        pool = {"dim": dim, **window, "padding": 0, "ceil_mode": False, "divisor": "with_padding"}
        return _averaged(g, Call(pool, at.shape, at.dtype), x)
    if method.startswith("nearest") and scale not in (1, 2, 4, 8):
        # Resize rounds its positions otherwise, which now and then picks another element.
        ratio = g.scalar(inputs, x.dtype) / g.scalar(outputs, x.dtype)
        centres = g.positions(outputs).to(x.dtype) + (0.5 if method == "nearest-exact" else 0)
        places = (centres * (1 / scale if scale else ratio)).to("float32").to("int64")
        last = g.scalar(inputs) - 1
        return g.Gather(x, g.Where(places > last, last, places), axis=dim)
    if method in ("area", "smooth-linear", "smooth-cubic") or (scale % 1 and not aligned):
        return _as_product(g, at, x, "resize")
    if method.startswith("nearest"):
        mode, places_by = {"mode": "nearest", "nearest_mode": "floor"}, "asymmetric"
    else:
        mode = {"mode": method}
        places_by = "align_corners" if aligned else "half_pixel"
    unused = None if g.opset >= 13 else g.constant([], "float32")
    return g.Resize(x, unused, unused, at.shape, coordinate_transformation_mode=places_by, **mode)


def _softmax(kind: str) -> Rule:
    def rule(g: Graph, at: Call, x: Value) -> Value:
        dim, rank = at["dim"], len(x.shape)
        x = g.Min(x, float(np.finfo(x.dtype).max))  # infinite scores share all the probability
        if g.opset >= 13:
            return g.node(kind, x, axis=dim)
        # Earlier ones run over all the dimensions from `axis` on.
        return _exchanged(g, g.node(kind, _exchanged(g, x, rank, dim), axis=rank - 1), rank, dim)

    return rule


def _nll_loss(g: Graph, at: Call, x: Value, target: Value, weight: Value | None) -> list[Value]:
    counts = ~g.Equal(target, at["ignore_index"])
    classes = from_start(g, g.Where(counts, target, 0))
    weights = g.Where(counts, g.Gather(weight, classes), 0) if weight else counts.to(x.dtype)
    picked = g.Squeeze(g.GatherElements(x, g.Unsqueeze(classes, axes=[1]), axis=1), axes=[1])
    losses, total = (
        g.Where(g.Equal(weights, 0), 0, weights * -picked),
        g.ReduceSum(weights, keepdims=0),
    )
    summed = g.ReduceSum(losses, keepdims=0)
    return [{"none": losses, "mean": summed / total, "sum": summed}[at["reduction"]], total]


def _attention(g: Graph, at: Call, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
    scores = g.MatMul(q, _exchanged(g, k, 4)) * at["scale"]
    scores = scores + bias if bias else scores
    if at["is_causal"]:
        is_later = g.Unsqueeze(g.positions(q.shape[2]), axes=[1]) < g.positions(k.shape[2])
        scores = g.Where(is_later, -math.inf, scores)
    mixed = g.MatMul(g.Softmax(scores, axis=3), v)
    # A query that sees no key gives zeros.
    return g.Where(g.Equal(g.ReduceMax(scores, axes=[3]), -math.inf), 0, mixed) if bias else mixed


def _lstm_cell(g: Graph, at: Call, x: Value, hidden: Value, cell: Value) -> Value:
    count = {"num_outputs": 4} if g.opset >= 18 else {}
    admit, keep, news, emit = g.nodes("Split", 4, x + hidden, axis=1, **count)
    cell = g.Sigmoid(keep) * cell + g.Sigmoid(admit) * g.Tanh(news)
    states = g.Sigmoid(emit) * g.Tanh(cell), cell
    return g.Concat(*(g.Unsqueeze(state, axes=[0]) for state in states), axis=0)


RULES: dict[str, Rule] = {
    "matmul": _matmul,
    "conv2d": _conv2d,
    "conv2d_input_grad": _conv_transpose,
    "max_pool2d": _max_pool2d,
    "avg_pool": _avg_pool,
    "resize": _resize,
    "softmax": _softmax("Softmax"),
    "log_softmax": _softmax("LogSoftmax"),
    "nll_loss": _nll_loss,
    "attention": _attention,
    "lstm_cell": _lstm_cell,
}
