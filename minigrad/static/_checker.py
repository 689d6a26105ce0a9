"""Turns an untrusted graph into a program, by checking each instruction and recording it anew.

Recording checks each call against its schema and runs the shape rule, but no kernel, and allocates
no tensor.
"""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Container, Mapping
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import dtype_name
from minigrad.autograd import inference_mode, set_grad_enabled
from minigrad.static._inference import Graph
from minigrad.static._program import Program, program_guard
from minigrad.static._variables import data

MAX_NESTING = 16
STORED = frozenset(name for name, record in _C._operations().items() if record["stored"])
_DTYPES = {dtype_name(x): x for x in vars(_C).values() if isinstance(x, _C.dtype)}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "max": _C._max_size,
    "broadcast": _C._broadcast_size,
    "bound": _C._slice_bound,
}
_Scope = ChainMap[int, Tensor]


def checked_program(
    graph: Graph, tensors: Mapping[int, Tensor], allowed: Container[str]
) -> tuple[Program, list[Tensor]]:
    """The program and its results. A malformed graph may raise any ordinary exception."""
    program, checker = Program(), _Checker(graph, allowed)
    program._evaluates = True
    with inference_mode(False), set_grad_enabled(False), program_guard(program):
        scope = _Scope()
        for name, number in graph["feeds"].items():
            value = graph["values"][number]
            shape = [None if n == ["size", name, d] else n for d, n in enumerate(value["shape"])]
            checker.feeds[name] = data(name, shape, _DTYPES[value["dtype"]])
        checker.define(scope, list(graph["feeds"].values()), list(checker.feeds.values()))
        checker.define(scope, list(tensors), list(tensors.values()))
        # A fetch has to be a variable, since an Executor would not run a program for a tensor.
        return program, [x if _C._recorder_of(x) else x.detach() for x in checker.run(graph, scope)]


class _Checker:
    def __init__(self, graph: Graph, allowed: Container[str]) -> None:
        self._allowed = allowed
        self.feeds: dict[str, Tensor] = {}
        self._undefined = dict(enumerate(graph["values"]))

    def size(self, node: Any) -> Any:
        match node:
            case int() if type(node) is int:
                return node
            case ["size", str(name), int(axis)] if axis >= 0:
                return self.feeds[name].shape[axis]
            case [str(name), _, _, *rest] if name in (("add", "mul") if rest else _FUNCTIONS):
                sizes = [self.size(part) for part in node[1:]]
                if sum(type(n) is int for n in sizes) <= 1:  # so the core's limits apply
                    return functools.reduce(_FUNCTIONS[name], sizes)
        raise ValueError(f"{node!r:.100} is not a size")

    def _attribute(self, name: str, node: Any) -> Any:
        match node:
            case str() if name == "dtype":
                return _DTYPES[node]
            case bool() | float() | str():
                return node
            case int() | [str(), *_]:
                return self.size(node)
        return [self.size(item) for item in node]

    def define(self, scope: _Scope, numbers: list[int], results: list[Tensor]) -> None:
        if len(numbers) != len(results):
            raise ValueError(f"it declares {len(numbers)} values where there are {len(results)}")
        for number, x in zip(numbers, results, strict=True):
            if (value := self._undefined.pop(number, None)) is None:
                raise ValueError(f"the value {number} is defined twice, or not declared")
            # A later version may find a simpler formula for a free size.
            shape = [self.size(n) for n in value["shape"]]
            pairs = zip(shape, x.shape, strict=False)
            differs = any(type(a) is type(b) is int and a != b for a, b in pairs)
            if differs or len(shape) != x.ndim or value["dtype"] != dtype_name(x.dtype):
                raise ValueError(
                    f"the value {number} is declared as {value['dtype']!s:.20} {shape!s:.200}, "
                    f"but is {dtype_name(x.dtype)} {list(x.shape)}"
                )
            scope[number] = x

    def run(self, block: Graph, scope: _Scope) -> list[Tensor]:
        for position, at in enumerate(block["code"]):
            try:
                if at["op"] not in self._allowed:
                    raise ValueError("there is no such operation in this minigrad's saved models")
                inputs = [None if n is None else _find(scope, n) for n in at["inputs"]]
                self.define(scope, at["outputs"], self._apply(at, inputs, scope))
            except (ValueError, RuntimeError, IndexError, TypeError) as error:
                raise ValueError(f"instruction {position}, {at['op']!r:.40}: {error}") from None
        return [_find(scope, number) for number in block["outputs"]]

    def _apply(self, at: Graph, inputs: list[Any], scope: _Scope) -> list[Tensor]:
        op, attrs = at["op"], {name: self._attribute(name, x) for name, x in at["attrs"].items()}
        with set_grad_enabled(at["grad"] is True):
            match op:
                case "detach_":
                    _C._detach_(*inputs)
                    return []
                case "random_tick" if len(inputs) == 1 and inputs[0] is None:
                    return [_C._random_tick()]
                case "checked":
                    return [_checked(*inputs, *at["error"])]
                case "cond" | "while_loop":
                    if len(scope.maps) > MAX_NESTING:
                        raise ValueError(f"control flow nests more than {MAX_NESTING} deep")
                    first, second = (functools.partial(self._body, b, scope) for b in at["bodies"])
                    if op == "cond":
                        return _C._cond(inputs[0], first, second)
                    return _C._while_loop(first, second, inputs)
                case "gradients" if _C._in_body():
                    raise ValueError("it cannot be inside control flow")
            results = _C._apply(op, inputs, **attrs)
            if op == "max_pool2d":  # its gradient trusts the positions, so nothing may write them
                results[1] = results[1].clone()
            return results

    def _body(self, body: Graph, outer: _Scope, variables: list[Tensor]) -> list[Tensor]:
        self.define(scope := outer.new_child(), body["inputs"], variables)
        return self.run(body, scope)


def _find(scope: _Scope, number: int) -> Tensor:
    if number not in scope:
        raise ValueError(f"the value {number!r:.20} is not defined here")
    return scope[number]


def _checked(value: Tensor, condition: Tensor, kind: str, message: str) -> Tensor:
    result = _C._checked(value, condition, kind, message)
    if kind == "AssertionError" and not _C._in_body() and (recording := _recording.state.recording):
        recording.defer(lambda _: None, [result])  # as in `_assert`, whose result nothing uses
    return result
