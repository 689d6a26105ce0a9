"""Writing ONNX nodes as formulas, for one version of the operator set."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# A size or an integer attribute: an int, or a list such as ["add", 1, ["size", feed, axis]].
Dim = Any

_RENAMED = {"float32": "float", "float64": "double"}
_RESULT_DTYPES = dict.fromkeys(("Equal", "Less", "Greater", "LessOrEqual", "IsNaN"), "bool")
_RESULT_DTYPES |= dict.fromkeys(("Shape", "ArgMax", "ArgMin"), "int64")


def element_type(dtype: str) -> int:
    return int(getattr(onnx.TensorProto, _RENAMED.get(dtype, dtype).upper()))


def is_fixed(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def plus(*dims: Dim) -> Dim:
    return sum(dims) if is_fixed(*dims) else ["add", *dims]


def times(*dims: Dim) -> Dim:
    return math.prod(dims) if is_fixed(*dims) else ["mul", *dims]


def _operator(kind: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: a.graph.node(kind, *((b, a) if swapped else (a, b)))


@dataclasses.dataclass(frozen=True)
class Value:
    """An edge of the graph. Only the operands that a rule is given know their shapes."""

    graph: Graph
    name: str
    dtype: str
    shape: Sequence[Dim] = ()
    number: Any = None  # of a 0-d constant

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __neg__(self) -> Value:
        return self.graph.node("Neg", self)

    def __invert__(self) -> Value:
        return self.graph.node("Not", self)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def to(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        cast = self.graph.node("Cast", self, to=element_type(dtype))
        return dataclasses.replace(cast, dtype=dtype, shape=self.shape)

    def wide(self) -> Value:
        """As int32 or float32 if it is narrower, since runtimes have few kernels for such types."""
        if self.dtype in ("float16", "bfloat16"):
            return self.to("float32")
        return self.to("int32") if self.dtype in ("bool", "uint8", "int8", "int16") else self


@functools.cache
def _signature(kind: str, opset: int) -> tuple[list[str], list[set[str]], set[str]]:
    """The names of an operator's inputs, the types that each takes, and its attributes."""
    if not onnx.defs.has(kind, opset):
        raise NotImplementedError(f"opset {opset} has no {kind}; raise opset_version")
    schema = onnx.defs.get_schema(kind, opset)
    return [x.name for x in schema.inputs], [x.types for x in schema.inputs], {*schema.attributes}


class Graph:
    """`g.Relu(x)` appends a node, unless the same one is there already.

    A Python number stands for a constant of the last operand's dtype, and a list for a vector of
    sizes. A keyword is an attribute or an input, whichever it is in this version of the operator.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.feeds: dict[str, Value] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._known: collections.ChainMap[object, list[str]] = collections.ChainMap()
        self._count = 0

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return functools.partial(self.node, kind)

    def node(self, kind: str, *operands: Any, **settings: Any) -> Value:
        return self.nodes(kind, 1, *operands, **settings)[0]

    def nodes(self, kind: str, count: int, *operands: Any, **settings: Any) -> list[Value]:
        """The `count` results of one node. A runtime's errors show a `label=` in its name."""
        names, types, attributes = _signature(kind, self.opset)
        given, label = list(operands), settings.pop("label", "")
        for name in sorted(settings.keys() - attributes):
            if name not in names:
                raise NotImplementedError(f"{kind} has no {name} in opset {self.opset}")
            given += [None] * (names.index(name) - len(given)) + [settings.pop(name)]
        dtypes = [x.dtype for x in given if isinstance(x, Value)] or ["int64"]
        inputs = [self._operand(x, dtypes[-1]) for x in given]
        for x, allowed in zip(inputs, types, strict=False):
            if x and f"tensor({_RENAMED.get(x.dtype, x.dtype)})" not in allowed:
                raise NotImplementedError(f"{kind} takes no {x.dtype} in opset {self.opset}")

        used = [x.name if x else "" for x in inputs]
        is_unique = kind.startswith("Random") or kind in ("If", "Loop", "Scan")
        key = object() if is_unique else (kind, count, *used, repr(settings))
        if key not in self._known:
            self._known[key] = outputs = [self.fresh(kind) for _ in range(count)]
            name = f"{outputs[0]} {label}".strip()
            self._nodes.append(helper.make_node(kind, used, outputs, name, **settings))
        dtype = _RESULT_DTYPES.get(kind, dtypes[-1 if kind == "Where" else 0])
        return [Value(self, name, dtype) for name in self._known[key]]

    def _operand(self, x: Any, dtype: str) -> Value | None:
        if isinstance(x, list):
            return self.sizes(x)
        return x if x is None or isinstance(x, Value) else self.constant(x, dtype)

    def fresh(self, hint: str) -> str:
        self._count += 1
        return f"/{hint}_{self._count}"

    def constant(self, data: Any, dtype: str) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(data).astype(dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = outputs = [self.fresh("Constant")]
            value = numpy_helper.from_array(array)
            self._nodes.append(helper.make_node("Constant", [], outputs, outputs[0], value=value))
        number = None if array.ndim else array.item()
        return Value(self, self._known[key][0], dtype, array.shape, number)

    def scalar(self, number: Dim | float, dtype: str = "int64") -> Value:
        """A number, or a size that depends on the feeds, as a 0-d value."""
        if not isinstance(number, list):
            return self.constant(number, dtype)
        function, *arguments = number
        if function == "size":
            return self.Gather(self.Shape(self.feeds[arguments[0]]), arguments[1]).to(dtype)
        formula = functools.partial(_SIZE_FUNCTIONS[function], self)
        return functools.reduce(formula, map(self.scalar, arguments)).to(dtype)

    def sizes(self, dims: Sequence[Dim]) -> Value:
        if is_fixed(*dims):
            return self.constant(dims, "int64")
        parts = ([d] if is_fixed(d) else self.Unsqueeze(self.scalar(d), axes=[0]) for d in dims)
        return self.Concat(*parts, axis=0)

    def reshaped(self, x: Value, shape: Sequence[Dim]) -> Value:
        literal = {"allowzero": 1} if self.opset >= 14 and -1 not in shape else {}
        return self.Reshape(x, list(shape), **literal)

    def full(self, shape: Sequence[Dim], number: Dim | float, dtype: str) -> Value:
        x = self.scalar(number, dtype)
        return self._expand(x, shape) if shape else x

    def expanded(self, x: Value, shape: Sequence[Dim]) -> Value:
        if 0 in shape:  # onnxruntime's optimizer drops an Expand from 1 to 0
            return self.full(shape, 0, x.dtype)
        return x if list(x.shape) == shape else self._expand(x, shape)

    def _expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        """onnxruntime cannot expand bfloat16."""
        wide = x.to("float32") if x.dtype == "bfloat16" else x
        return self.Expand(wide, list(shape)).to(x.dtype)

    def positions(self, count: Dim) -> Value:
        return self.Range(0, self.scalar(count), 1)

    def finish(self, name: str, inputs: list[Any], outputs: list[Any]) -> onnx.GraphProto:
        """A graph of the nodes so far that the outputs depend on."""
        needed, kept = {output.name for output in outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed |= names_read([node])
                kept.append(node)
        return helper.make_graph(kept[::-1], name, inputs, outputs)

    def output(self, x: Value, name: str, shape: Sequence[Any] | None = None) -> Any:
        self._nodes.append(helper.make_node("Identity", [x.name], [name], self.fresh("Output")))
        return declared(name, x.dtype, shape)

    def subgraph(self, write: Callable[..., list[Value]], *dtypes: str, scalars: int = 0) -> Any:
        """The body that `write` makes of inputs of these dtypes, the first `scalars` being 0-d."""
        outer = self._nodes, self._known
        self._nodes, self._known = [], self._known.new_child()
        inputs = [Value(self, self.fresh("Input"), dtype) for dtype in dtypes]
        outputs = [self.output(x, self.fresh("Result")) for x in write(*inputs)]
        infos = [
            declared(x.name, x.dtype, [] if i < scalars else None) for i, x in enumerate(inputs)
        ]
        body = self.finish(self.fresh("Body"), infos, outputs)
        self._nodes, self._known = outer
        return body


def declared(name: str, dtype: str, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def names_read(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """By these nodes and their bodies."""
    bodies = [a.g.node for node in nodes for a in node.attribute if a.HasField("g")]
    return {name for node in nodes for name in node.input}.union(*map(names_read, bodies))


def _bound(g: Graph, index: Value, size: Value) -> Value:
    index = g.Where(index < 0, index + size, index)
    return g.Where(index < 0, 0, g.Where(index > size, size, index))


_SIZE_FUNCTIONS: dict[str, Callable[[Graph, Value, Value], Value]] = {
    "add": lambda g, a, b: a + b,
    "mul": lambda g, a, b: a * b,
    "floordiv": lambda g, a, b: (a - g.Mod(a, b)) / b,
    "max": lambda g, a, b: g.Where(a < b, b, a),
    "broadcast": lambda g, a, b: g.Where(g.Equal(a, 1), b, a),
    "bound": _bound,
}


@dataclasses.dataclass(frozen=True)
class Call:
    """What a rule knows of an instruction, besides its operands."""

    attrs: dict[str, Any]  # by the names in the operation's schema
    shape: list[Dim]  # of the first result
    dtype: str

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name]


# Takes the Graph, the Call and the operands. Gives the results, which are then cast as declared.
Rule = Callable[..., Value | list[Value]]
