"""From a program, which has views and writes, to ONNX's nodes, which have neither."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from minigrad.onnx import _arrays, _elementwise, _layers, _statistics
from minigrad.onnx._arrays import VIEWS
from minigrad.onnx._graph import Call, Graph, Value, times

RULES = _elementwise.RULES | _arrays.RULES | _layers.RULES | _statistics.RULES

_Instruction = dict[str, Any]  # as minigrad.static._inference.describe gives it
# Views that keep every element, in order. The first three copy instead if the strides demand it.
_MAY_COPY = "reshape", "contiguous", "arranged_like"
_IN_ORDER = (*_MAY_COPY, "view", "detach", "identity", "checked")
_ONLY_MOVE = "cast", "gather", "index_select", "flip"


def _wide(dtype: str) -> str:
    return "float32" if dtype.endswith("float16") else dtype


def has_rule(name: str, dtype: str) -> bool:
    """An operation without one is decomposed."""
    return name in RULES and (_wide(dtype) == "float32" or name not in _elementwise.ONLY_IN_FLOAT32)


@dataclasses.dataclass(eq=False)
class _Memory:
    """The elements of one value and of all its views, as they are after the writes so far."""

    owner: int
    content: Value
    is_state: bool = False
    # Those that eager mode may or may not share with this one, and a write that has made it matter.
    relatives: list[_Memory] = dataclasses.field(default_factory=list)
    doubt: str | None = None


class Translation:
    """A view is computed from its memory whenever it is read, so it sees all earlier writes."""

    def __init__(self, g: Graph, values: list[dict[str, Any]]) -> None:
        self._g, self._values = g, values
        self._places: dict[int, tuple[_Memory, list[_Instruction]]] = {}  # with the views between
        self._contiguous: set[int] = set()  # in eager mode, for certain
        self.changes: dict[int, str] = {}  # for each owner of a memory, a line that may write to it
        self._checks: list[Value] = []  # of the present block: zeros, each of which may fail

    def define(self, value: int, x: Value, contiguous: bool = True, is_state: bool = False) -> None:
        memory = _Memory(value, x.to(self._values[value]["dtype"]), is_state)
        memory.relatives.append(memory)
        self._places[value] = memory, []
        if contiguous:
            self._contiguous.add(value)

    def run(self, block: dict[str, Any], *inputs: Value) -> list[Value]:
        """Translate a program or a body, and return its outputs."""
        for value, x in zip(block.get("inputs", ()), inputs, strict=True):
            self.define(value, x)
        outer, self._checks = self._checks, []
        # A gradient is refused first, rather than what prepares the tape for it.
        for at in sorted(block["code"], key=lambda at: at["op"] != "gradients"):
            with _naming(at["op"], at["line"]):
                self._translate(at)
        with _naming("the result", ""):
            results = [self._after_checks(self._read(value)) for value in block["outputs"]]
        self._checks = outer
        return results

    def _translate(self, at: _Instruction) -> None:
        name, inputs = at["op"], at["inputs"]
        if name == "checked":
            self._check(self._read(inputs[1]), ": ".join(at["error"]))
        if name in VIEWS:
            return self._view(at)
        if name == "copy_":
            return self._write(at)
        # Such an index repeats a vector, which Gather takes.
        if name == "gather" and at["attrs"]["whole_slices"]:
            name, inputs = "index_select", [inputs[0], self._places[inputs[1]][1][-1]["inputs"][0]]
        if name not in RULES and "bodies" not in at:
            raise NotImplementedError("ONNX has no such operator")
        operands: list[Any] = [None if value is None else self._read(value) for value in inputs]
        if name in RULES:
            call = self._call(at)
            if name not in _ONLY_MOVE:  # as our kernels do; runtimes lack most for 16-bit floats
                operands = [x and x.to(_wide(x.dtype)) for x in operands]
                call = Call(call.attrs, call.shape, _wide(call.dtype))
            made = RULES[name](self._g, call, *operands)
        else:
            made = (self._cond if name == "cond" else self._while_loop)(at, *operands)
        for value, x in zip(at["outputs"], made if isinstance(made, list) else [made], strict=True):
            self.define(value, x, self._gives_contiguous(at))

    def _call(self, at: _Instruction) -> Call:
        result = self._values[at["outputs"][0]]
        return Call(at["attrs"], result["shape"], result["dtype"])

    # ---- Checks ----

    def _check(self, condition: Value, message: str) -> None:
        """ONNX has no operator that raises, but an index out of range is an error in it."""
        g = self._g
        failures = g.reshaped((~condition.to("bool")).to("int64"), [-1])
        self._checks.append(g.Gather([0], g.ReduceSum(failures, keepdims=0), label=message))

    def _after_checks(self, x: Value) -> Value:
        """The same, by way of the checks, so that no tool takes those for dead code."""
        if not self._checks:
            return x
        same = self._g.Reshape(x, sum(self._checks, self._g.Shape(x)))
        return dataclasses.replace(same, shape=x.shape)

    # ---- Views and writes ----

    def _shaped(self, x: Value, value: int) -> Value:
        return dataclasses.replace(x, shape=self._values[value]["shape"])

    def _through(self, views: list[_Instruction], x: Value) -> Value:
        for at in views:
            x = VIEWS[at["op"]](self._g, self._call(at), self._shaped(x, at["inputs"][0]))
        return x

    def _read(self, value: int) -> Value:
        memory, views = self._places[value]
        if memory.doubt is not None:
            raise NotImplementedError(
                f"whether it sees the in-place change at {memory.doubt} depends on whether "
                "reshape() or contiguous() has copied. Use view() to share, or clone() to copy"
            )
        return self._shaped(self._through(views, memory.content), value)

    def _gives_contiguous(self, at: _Instruction) -> bool:
        name, attrs = at["op"], at["attrs"]
        if name in ("cast", "contiguous") and attrs["order"]:
            return bool(attrs["order"] == sorted(attrs["order"], reverse=True))
        if name in VIEWS and name not in _IN_ORDER:
            keeps_rows = name == "select" or (name == "slice" and attrs["step"] == 1)
            return keeps_rows and attrs["dim"] == 0 and at["inputs"][0] in self._contiguous
        return name in ("matmul", "gather", "scatter") or all(
            value is None or value in self._contiguous for value in at["inputs"]
        )

    def _view(self, at: _Instruction) -> None:
        source, (value,) = at["inputs"][0], at["outputs"]
        memory, views = self._places[source]
        is_contiguous = self._gives_contiguous(at)
        if at["op"] in _MAY_COPY and not (is_contiguous and source in self._contiguous):
            self.define(value, self._through([at], self._read(source)), is_contiguous)
            twin = self._places[value][0]
            twin.relatives = memory.relatives
            twin.relatives.append(twin)
            return
        self._places[value] = memory, [*views, at]
        if is_contiguous:
            self._contiguous.add(value)

    def _write(self, at: _Instruction) -> None:
        g, (memory, views) = self._g, self._places[at["inputs"][0]]
        if any(relative.is_state for relative in memory.relatives):
            raise NotImplementedError(
                "it may change a tensor that outlives the call, and an ONNX model has no state. "
                "Change a clone(), or pass that tensor as an argument and return its new value"
            )
        target, x = map(self._read, at["inputs"])
        x = g.expanded(x.to(target.dtype), target.shape)
        whole = self._values[memory.owner]["shape"]
        if not all(view["op"] in _IN_ORDER for view in views):
            # The same views of each element's number tell where the new values go.
            places = self._through(views, g.reshaped(g.positions(times(*whole)), whole))
            x = g.ScatterElements(*(g.reshaped(y, [-1]) for y in (memory.content, places, x)))
            x = g.reshaped(x, whole)
        elif target.shape != whole:
            x = g.reshaped(x, whole)
        for relative in memory.relatives:
            relative.doubt = self.changes[relative.owner] = at["line"]
        memory.content, memory.doubt = x, None

    # ---- Control flow ----

    def _truth(self, x: Value) -> Value:
        return (self._g.reshaped(x, []) if x.shape else x).to("bool")

    def _typed(self, at: _Instruction, results: list[Value]) -> list[Value]:
        pairs = zip(results, at["outputs"], strict=True)
        return [Value(self._g, x.name, self._values[value]["dtype"]) for x, value in pairs]

    def _cond(self, at: _Instruction, predicate: Value) -> list[Value]:
        g, (if_true, if_false) = self._g, at["bodies"]
        branches = {
            "then_branch": g.subgraph(lambda: self.run(if_true)),
            "else_branch": g.subgraph(lambda: self.run(if_false)),
        }
        return self._typed(
            at, g.nodes("If", len(at["outputs"]), self._truth(predicate), **branches)
        )

    def _while_loop(self, at: _Instruction, *start: Value) -> list[Value]:
        """ONNX tests the condition once outside the loop, and then at the end of each round."""
        g, (condition, step) = self._g, at["bodies"]

        def tested(variables: list[Value]) -> list[Value]:
            return [self._truth(self.run(condition, *variables)[0]), *variables]

        def advance(count: Value, holds: Value, *variables: Value) -> list[Value]:
            return tested(self.run(step, *variables))

        body = g.subgraph(advance, "int64", "bool", *(x.dtype for x in start), scalars=2)
        return self._typed(at, g.nodes("Loop", len(start), None, *tested([*start]), body=body))


@contextlib.contextmanager
def _naming(operation: str, line: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        if " to ONNX: " in str(error):  # an operation in a body has been named already
            raise
        where = f"{line}: " if line else ""
        raise NotImplementedError(f"{where}cannot export {operation} to ONNX: {error}") from None
