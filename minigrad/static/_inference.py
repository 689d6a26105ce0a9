"""What export starts from: a model recorded with free sizes, and a program as plain data."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import dtype_name
from minigrad._observing.observer import Observer
from minigrad._ops.random import Generator, get_rng_state, set_rng_state
from minigrad._recording import tree
from minigrad._tracing.trace import Trace
from minigrad.nn import Module
from minigrad.static._building import Building
from minigrad.static._executor import _resolve
from minigrad.static._listing import parameter_names
from minigrad.static._program import Program, default_main_program, program_guard, programs
from minigrad.static._variables import data

Graph = dict[str, Any]  # docs/deploying.md specifies it
Variables = Sequence[Tensor | str]
Axes = Mapping[str, Iterable[int]]
Keeps = Callable[[str, str], bool]  # takes the name of an operation, and the dtype of its result


def instructions(block: Graph) -> Iterator[Graph]:
    for at in block["code"]:
        yield at
        for body in at.get("bodies", ()):
            yield from instructions(body)


def describe(
    program: Program | None, fetches: Variables, feeds: Variables | None, keeps: Keeps
) -> tuple[Graph, dict[int, Tensor]]:
    """What the fetches need of the program's evaluation form, and its outside tensors by value.

    Without a `program`, it is the one that has the variables. Without `feeds`, it takes those that
    it needs. An operation that can be decomposed is, unless `keeps` wants it whole.
    """
    if program is None:
        ids = [_C._recorder_of(x) for x in (*fetches, *(feeds or ())) if isinstance(x, Tensor)]
        program = programs.get(max(ids)) if any(ids) else default_main_program()
        if program is None:
            raise ValueError("the Program that these variables belong to no longer exists")
    with _recording.using(None):
        twin = program.clone(for_test=not program._evaluates)
        for rate in twin._recording.variables:
            twin._recording.preparations[rate]()
    with program_guard(twin):
        found = [_resolve(twin, fetch) for fetch in fetches]
        found = [x if _C._recorder_of(x) else x.detach() for x in found]
    graph, tensors = twin._builder.make_job(found).describe(keeps)
    if feeds is None:
        return graph, tensors

    needed, graph["feeds"] = graph["feeds"], {}
    for feed in feeds:
        name = feed.name if isinstance(feed, Tensor) else feed
        if name not in twin._feeds or name in graph["feeds"]:
            raise ValueError(f"expected each feed once, from {list(twin._feeds)}, got {name!r}")
        graph["feeds"][name] = needed.get(name, len(graph["values"]))
        if needed.pop(name, None) is None:
            variable = twin._feeds[name]
            shape = [
                n if type(n) is int else ["size", name, d] for d, n in enumerate(variable.shape)
            ]
            graph["values"].append({"dtype": dtype_name(variable.dtype), "shape": shape})
    if needed:
        raise ValueError(f"the fetches also need the feeds {list(needed)}")
    return graph, tensors


class _InTraining(BaseException):
    """Ends a recording that has met a module in training mode."""


class _Evaluation(Building):
    """Stops at any module that has yet to be put into eval(), and notes what the code assigns."""

    def __init__(self, modes: dict[Module, bool]) -> None:
        super().__init__(_C._ExplicitBuilder())
        self.observer, self._settled = Observer(lenient=True), set(modes)
        self._new: set[int] = set()

    def made(self, module: Any) -> None:
        self._settled.add(module)
        self._new.add(id(module))

    def watch(self, value: object) -> None:
        super().watch(value)
        if isinstance(value, Module):
            if value not in self._settled and any(each._training for each in value.modules()):
                raise _InTraining(value)
            if id(value) not in self._new:
                self.observer.state.constant(value)

    def read_flag(self, owner: object) -> None:
        self.watch(owner)

    def restart_stream(self) -> None:
        _recording.refuse(
            "an exported model cannot make or seed a random generator at each call. Do that before "
            "the call, or keep the draws in a buffer"
        )

    def may_replace(self, old: Tensor) -> bool:
        return all(source is not old for source, _ in self.sources())  # it carries nothing


def record(
    model: Callable[..., Any] | Program,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    input_names: Sequence[str] | None = None,
    dynamic_axes: Axes | None = None,
    resized: Callable[[str, Sequence[int]], list[int | None]] | None = None,
) -> tuple[Program, list[Tensor], list[Tensor]]:
    """Record a call as it would go after `eval()`, and give the program, its feeds and its results.

    Each tensor or array among the arguments becomes a feed, whose first axis is free unless
    `dynamic_axes` lists its free axes, or `resized(name, shape)` gives all its sizes. A traced
    program stands for its function, and without `args` for its arguments too. The model and the
    random state stay as they are.
    """
    given = args if isinstance(args, tuple) else () if args is None else (args,)
    with _recording.using(None):
        structure, tensors = tree.flatten_call(given, dict(kwargs or {}))
    examples = [(x.shape, x.dtype, x.requires_grad) for x in tensors]
    if isinstance(model, Program) and isinstance(trace := model._recording, Trace):
        model = trace.function
        if args is None and not kwargs:
            structure, examples = trace.structure, trace.examples
    _refuse_hidden_tensors(structure, "an argument")
    if not callable(model):
        raise TypeError(f"expected a module, a function or its traced program, got {model!r}")
    names, axes = _input_names(model, structure), dynamic_axes or {}
    if len(input_names := list(input_names or ())) > len(names):
        raise ValueError(f"got the names {input_names} for {len(names)} input tensors")
    names[: len(input_names)] = input_names
    if unknown := axes.keys() - set(names):
        raise ValueError(f"dynamic_axes: there is no input {sorted(unknown)}, only {names}")

    def declare(name: str, shape: Sequence[int], dtype: _C.dtype, requires_grad: bool) -> Tensor:
        free = list(axes.get(name, [0] if shape else []))
        if not all(-len(shape) <= axis < len(shape) for axis in free):
            raise ValueError(f"dynamic_axes: '{name}' has {len(shape)} axes, got {free}")
        sizes = [None if d in free or d - len(shape) in free else n for d, n in enumerate(shape)]
        feed = data(name, resized(name, shape) if resized else sizes, dtype)
        return feed.requires_grad_() if requires_grad else feed

    def call(observer: Observer) -> tuple[list[Tensor], list[Tensor]]:
        feeds = [declare(name, *example) for name, example in zip(names, examples, strict=True)]
        positional, named = tree.unflatten(structure, iter(feeds))
        results: list[Tensor] = []
        observer.state.constant(model)
        result = observer.run(model, positional, named)
        _refuse_hidden_tensors(tree.flatten(result, results), "a result")
        if not results:
            raise TypeError(f"expected tensors, or tuples, lists or dicts of them, got {result!r}")
        return feeds, results

    try:
        return _in_evaluation(call)
    except _C.TraceError as error:  # the caller has declared no feeds
        error.args = (str(error).replace("in static.data()", "with dynamic_axes"),)
        raise


def _refuse_hidden_tensors(structure: tree.Structure, role: str) -> None:
    """Those of an argument would become constants, and those of a result would be lost."""

    def holds_one(value: object, depth: int = 4) -> bool:
        if isinstance(value, Tensor) or callable(value) or not depth:  # a module is no data
            return isinstance(value, Tensor)
        return any(holds_one(part, depth - 1) for part in gc.get_referents(value))

    for leaf in tree.leaves(structure):
        if holds_one(leaf.value) and not isinstance(leaf.value, Generator):
            raise TypeError(
                f"{role} has tensors inside a {type(leaf.value).__name__}. Wrap the model in a "
                "function that takes and returns them in tuples, lists or dicts"
            )


def _in_evaluation(
    call: Callable[[Observer], tuple[list[Tensor], list[Tensor]]],
) -> tuple[Program, list[Tensor], list[Tensor]]:
    """Only running a function shows its modules, so it starts again after finding each."""
    modes: dict[Module, bool] = {}
    with _recording.using(None), contextlib.ExitStack() as undo:
        undo.callback(set_rng_state, get_rng_state())
        while True:
            program = Program(recording := _Evaluation(modes))
            program._evaluates = True
            try:
                try:
                    with program_guard(program):
                        return program, *call(recording.observer)
                finally:
                    recording.observer.state.undo()
            except _InTraining as stop:
                module = stop.args[0]
                modes.update(before := {each: each._training for each in module.modules()})
                undo.callback(_restore_modes, module, before)
                module.eval()


def _restore_modes(root: Module, modes: dict[Module, bool]) -> None:
    root.train(modes[root])  # a subclass may do more there than set the flags
    for module, mode in modes.items():
        if module._training != mode:
            module.train(mode)


def _input_names(model: Callable[..., Any], structure: tree.Structure) -> list[str]:
    (_, _, positional), (_, keywords, named) = structure[2]
    labels = parameter_names(model)[: len(positional)]
    labels += [f"input_{i}" for i in range(len(labels), len(positional))]
    names: list[str] = []
    for label, part in zip([*labels, *keywords], [*positional, *named], strict=True):
        names += [label] if part is None else [f"{label}_{i}" for i in range(_count(part))]
    return names


def _count(structure: tree.Structure) -> int:
    return sum(map(_count, structure[2])) if isinstance(structure, tuple) else structure is None
