"""Brings the graph of a saved model from version 1 to version 2.

Version 1 listed attributes by position, as `ints`, `scalars` and a `dtype`.
"""

from __future__ import annotations

from typing import Any

from minigrad.static._inference import Graph, instructions

# Version 1 also stored these, which exist for speed. Saving such a model again decomposes them.
ONLY_IN_VERSION_1 = frozenset(
    ["frac", "gate", "huber", "leak", "leaky_relu_in_place", "relu6_in_place", "rsqrt", "square"]
)

# The ints, and after a slash the scalars. A name ends with how many it takes, if that is not 1.
_CONVOLUTION = "stride:2 padding:2 dilation:2 groups"
_ORDERS = {
    "view reshape expand": "shape:*",
    "permute flip": "dims:*",
    "contiguous": "order:*",
    "cast": "order:* dtype",
    "slice": "dim start length step",
    "select": "dim index",
    "diagonal": "dim1 dim2 offset",
    "unfold": "dim size step",
    "detach": "silent",
    "requires_grad_": "wanted",
    "copy_": "from_target:*",
    "full": "shape:* dtype / value",
    "arange": "shape:* dtype / start step",
    "cat softmax log_softmax": "dim",
    "gather": "dim whole_slices",
    "scatter": "dim accumulate",
    "wrap_index": "size dim allow_negative",
    "matmul": "transpose_a transpose_b",
    "conv2d": _CONVOLUTION,
    "conv2d_input_grad": _CONVOLUTION + " shape:*",
    "max_pool2d": "kernel_size:2 stride:2 padding:2 dilation:2 ceil_mode",
    "avg_pool": "dim kernel_size stride padding ceil_mode divisor",
    "resize": "dim size method align_corners / scale_factor",
    "batch_norm": "training / eps",
    "layer_norm": "centred normalized_shape:* / eps",
    "attention": "is_causal / scale",
    "nll_loss": "reduction ignore_index",
    "sum amax amin argmax argmin prod": "keepdim dims:*",
    "scan": "dim reverse start",
    "argsort": "dim descending first count",
    "searchsorted": "right",
    "uniform randint": "shape:* dtype / low high",
    "normal": "shape:* dtype / mean std",
    "randperm": "shape:* dtype",
    "dropout": "/ p",
    "gradients": "targets",
}
_CHOICES = {
    "divisor": ("without_padding", "with_padding", "one"),
    "method": ("area", "nearest", "nearest-exact", "linear", "cubic"),
    "reduction": ("none", "mean", "sum"),
}


def _named(order: str, items: list[Any], dtype: str) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for name, _, count in (word.partition(":") for word in order.split()):
        if name == "dtype":
            attrs[name] = dtype
        elif count:
            end = len(items) if count == "*" else int(count)
            attrs[name], items = items[:end], items[end:]
        else:
            item, *items = items
            attrs[name] = dict(enumerate(_CHOICES[name]))[item] if name in _CHOICES else item
    if items:
        raise ValueError(f"the attributes {items!r:.100} are too many")
    return attrs


def migrate_model(graph: Graph) -> None:
    orders = {name: order for names, order in _ORDERS.items() for name in names.split()}
    for at in instructions(graph):
        ints, _, scalars = orders.get(at["op"], "").partition("/")
        dtype = at.pop("dtype")
        attrs = _named(ints, at.pop("ints"), dtype) | _named(scalars, at.pop("scalars"), dtype)
        at["attrs"] = attrs
        if at["op"] == "flip":  # it had a flag for each dimension
            attrs["dims"] = [dim for dim, flag in enumerate(attrs["dims"]) if flag]
        if at["op"] == "sum":
            attrs["divisor"] = 1
        if at["op"] == "leaky_relu":  # only the form that overwrites its input had that name
            at["op"] = "leaky_relu_in_place"
