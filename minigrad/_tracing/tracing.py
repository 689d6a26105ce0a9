"""Making a trace. Nothing runs or changes meanwhile."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._observing import places, trust
from minigrad._observing.bodies import record_body
from minigrad._observing.observer import Observer
from minigrad._observing.places import CONTAINER, INSTANCE, LENGTH, TENSOR
from minigrad._observing.refusal import Refusal
from minigrad._observing.state import IDENTICAL, TYPE, TooLarge
from minigrad._recording import tree
from minigrad._tracing.recipes import Recipes, Unrepeatable
from minigrad._tracing.sizes import Axis, Sizes
from minigrad._tracing.trace import Args, Keywords, Trace
from minigrad.lr._deferral import MOVED_RATES
from minigrad.nn import Module, Parameter
from minigrad.optim import Optimizer
from minigrad.optim._groups import is_group


def _modes() -> tuple[Any, ...]:
    of_tape = _C.is_grad_enabled(), _C.is_inference_mode_enabled()
    of_tensors = _C.get_default_dtype(), _data.default.device, _C._current_gpu()
    return *of_tape, *of_tensors, _C._autocast(False), _C._autocast(True)


def _has_users_code(owner: Any) -> bool:
    """For a schedule or a scheduler. False for any other owner of state."""
    if isinstance(owner, Module | Optimizer):
        return False
    values = [x for v in vars(owner).values() for x in tree.as_list(v)]
    return not trust.is_ours(type(owner).__module__) or any(map(inspect.isroutine, values))


class Tracing(_recording.Recording):
    """The recording of one call. With `sizes`, it leaves free those that that names."""

    builder: _C._Trace

    def __init__(self, function: Callable[..., Any], sizes: Sizes | None = None) -> None:
        super().__init__(_C._Trace(sizes is not None))
        self._trace = Trace(self, function)
        self._sizes = sizes
        self.free_axes: dict[Axis, int] = {}  # with their symbols
        self._symbols: dict[object, int] = {}
        self._new_modules: dict[int, object] = {}
        self._shared: dict[int, Tensor] = {}  # by step, the tensors over arrays from outside
        self._borrowed: list[Tensor] = []  # those over other arrays
        self._wanted: list[int] = []  # the steps whose values a replay needs
        self._undone_from: int | None = None
        self._rule_is_stale = False
        self._read_by_rules: list[Any] = []
        self._reads_numbers = False
        self._observer = Observer()
        self._state = self._observer.state
        self._state.clock, self._state.on_tensor = self.builder.__len__, self._meet_tensor

    def trace(self, args: Args, kwargs: Keywords) -> Trace:
        """An error of the function's own is raised."""
        trace, outer_devices = self._trace, _data.default.outer
        trace.structure, tensors = tree.flatten_call(args, kwargs)
        trace.examples = [(x.shape, x.dtype, x.requires_grad) for x in tensors]
        try:
            _recording.isolated(self, lambda: self._record(args, kwargs))
        finally:
            self._state.undo()
            _data.default.device, _data.default.outer = trace.device, outer_devices
        self._finish()
        # They hold the arguments.
        del self._observer, self._state, self._shared, self._borrowed, self._read_by_rules
        return trace

    def obstacle(self) -> str | None:
        """Why the trace serves no other sizes than these, though they are free."""
        lines = [self.builder.pinned_at(symbol) for symbol in self._symbols.values()]
        if lines and None not in lines:
            return f"{lines[0]} needs their very values, as range() and an index into a list do"
        return None

    def _record(self, args: Args, kwargs: Keywords) -> None:
        observer, state, function = self._observer, self._state, self._trace.function
        modes = _modes()
        try:
            if not _C._overrides_enabled():  # a replay could come where they are on again
                _recording.refuse("it is called where __torch_function__ is switched off")
            state.arguments(args, kwargs)
            state.constant(function, getattr(function, "__name__", None))
            result = observer.run(function, args, kwargs)
            if observer.refusal is None and _modes() != modes:
                self._refuse("it switches a mode, such as the grad mode, for good. Use `with`")
            self._declare_tensors()
            if observer.refusal is None:
                self._describe_outcome(result)
        except _C.TraceError as error:
            observer.refusal = observer.refusal or Refusal.from_error(error)
        except TooLarge as error:
            self._refuse(str(error))
        except Unrepeatable as error:
            self._refuse(
                f"it returns or keeps {error}, which a replay cannot make. Use tensors and plain "
                "values, in containers or dataclasses"
            )

    def _refuse(self, reason: str) -> None:
        self._observer.refusal = self._observer.refusal or Refusal.of(self._trace.function, reason)

    def _meet_tensor(self, step: int, tensor: Tensor) -> None:
        """The code has just found it, and has not used it yet."""
        if isinstance(tensor, Parameter):
            return
        place = self._state.label(step)
        with _recording.using(None):
            shape = self._trace.shapes[place] = tuple(tensor.shape)
            self._trace.sized[place] = step
            if self._sizes is None:
                return
            kinds = self._sizes.kinds(place, shape, self._state.is_in_arguments(step))
            symbols = [self._symbols.setdefault(k, len(self._symbols)) if k else -1 for k in kinds]
            if any(kinds):
                self.builder.free(tensor, symbols)
                self.free_axes |= {(place, dim): n for dim, n in enumerate(symbols) if n >= 0}

    def _declare_tensors(self) -> None:
        """Each call finds its own tensors where this one found these, unless one is pinned."""
        state, trace = self._state, self._trace
        found = [
            (index, value)
            for index, value in enumerate(state.values)
            if places.sort_of(value) == TENSOR and state.step_of(value) == index
        ]
        varying = [(i, x) for i, x in found if state.steps[i].check == TYPE]
        fixed = [x for i, x in found if state.steps[i].check == IDENTICAL]
        varying += self._shared.items()
        modules = [x for x in state.values if issubclass(type(x), Module)]
        buffers = {id(x) for module in modules for x in vars(module).get("_buffers", {}).values()}
        weights = [
            x
            for i, x in found
            if (isinstance(x, Parameter) or id(x) in buffers) and not state.is_in_arguments(i)
        ]
        with _recording.using(None):
            self.builder.declare([tensor for _, tensor in varying], fixed, weights)
        trace.inputs = [index for index, _ in varying]
        trace.arrays = range(len(varying) - len(self._shared), len(varying))
        self._wanted = list(trace.inputs)

    def _describe_outcome(self, result: Any) -> None:
        state, trace = self._state, self._trace
        recipes = Recipes(state, self._wanted)
        trace.result = recipes.of(result)
        trace.returns_a_tensor = len(recipes.tensors) == 1 and recipes.tensors[0] is result
        for step, access, key, value in state.differences():
            trace.writes.append((recipes.position_of(step), access, key, recipes.of(value)))
            if access != LENGTH and tree.tensors_in(value):
                trace.assigns.append((step, access, key))
        moments = [change.moment for change in state.changes.values()]
        self._undone_from = 0 if self._observer.handles_errors else min(moments, default=None)
        trace.plain, self._reads_numbers = recipes.plain, recipes.reads_numbers
        # The next run overwrites the rates, and each eager call would make its own arrays.
        reused = {id(x.tensor) for x in self.variables.values()} | set(map(id, self._borrowed))
        self.defer(lambda _: None, [x.clone() if id(x) in reused else x for x in recipes.tensors])
        self._check_arrays()
        self._observer.run(self.builder.settle)
        self._check_rules(recipes)
        self._check_rates()

    def _check_arrays(self) -> None:
        """NumPy reads and writes at once, but a program only when it runs."""
        if self._state.has_written_array():
            self._refuse("it writes to an array that a tensor shares. Use minigrad.tensor(array)")
        arrays = [array for array, _ in self._state.arrays]
        written = [x for x, is_written in self.builder.sources([]) if is_written] if arrays else []
        with _recording.using(None):
            views = [x.detach().numpy() for x in written if x.is_cpu and x.dtype is not _C.bfloat16]
        if any(np.may_share_memory(view, array) for view in views for array in arrays):
            self._refuse("it reads an array whose memory it changes as a tensor. Read the tensor")

    def _finish(self) -> None:
        trace = self._trace
        trace.refusal, trace.steps = self._observer.refusal, self._state.steps
        positions = {step: position for position, step in enumerate(trace.inputs)}
        trace.sized = {place: positions[i] for place, i in trace.sized.items() if i in positions}
        trace.guards = self._state.guards(trace.inputs if trace.refusal else self._wanted)
        self.builder.finish(None if trace.refusal else self._undone_from)
        if trace.refusal is not None:
            trace.effects.clear()
            trace.preparations.clear()
            trace.writes.clear()
            return
        trace.free_axes = list(self.free_axes)
        changes = trace.writes or self.preparations or self.builder.writes()
        trace.is_pure = len(self.effects) == 1 and not changes and not self._reads_numbers

    # ---- What trusted code tells it ----

    def watch(self, value: object) -> None:
        super().watch(value)
        if isinstance(value, Module) and id(value) not in self._new_modules:
            self._state.constant(value)

    def depend_on(self, value: object, part: str | None = None) -> None:
        self._state.constant(value)
        if part is None:
            self._observer.use(value, may_call=True)
            for item in self._state.read_all(value) if isinstance(value, list | dict) else ():
                self._state.pin(item)
        elif isinstance(value, dict):
            self.depend_on(self._state.read(value, places.ITEM, part))
        else:
            self._observer.attribute(value, part)
            if not places.is_plain(held := getattr(value, part)):
                self.depend_on(held)

    def made(self, module: object) -> None:
        self._new_modules[id(module)] = module

    def require(self, read: Callable[[], Any], expected: Any, is_first: bool = False) -> None:
        if _recording.state.recording is self:
            trace = self._trace
            (trace.first_conditions if is_first else trace.conditions).append((read, expected))

    def note_refusal(self, error: BaseException, is_here: bool) -> None:
        self._observer.refusal = self._observer.refusal or Refusal.from_error(error, is_here)

    def record_body(self, code: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return record_body(code, args)

    def record_rule(self, code: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        state, observer = self._state, Observer()
        for ctx in args[:1]:
            observer.state.constant(ctx, "ctx")
        before = state.data_reads = state.data_reads or 0
        result = record_body(code, args, observer)
        self._rule_is_stale |= state.data_reads != before
        kept = (x for x in observer.state.values if places.sort_of(x) in (CONTAINER, INSTANCE))
        self._read_by_rules += [x for x in kept if not isinstance(x, tuple)]
        return result

    def _check_rules(self, recipes: Recipes) -> None:
        is_stale = self._rule_is_stale or any(map(recipes.makes, self._read_by_rules))
        if is_stale and (self._sizes is not None or self.builder.is_live()):
            self._refuse(
                "a hook or a Function's backward() reads Python state, which may change before it "
                "is called. Save the value in forward(), or go backward inside the function"
            )

    def _check_rates(self) -> None:
        """Rates are read before a replay has assigned anything, and are moved after its kernels."""
        state = self._state
        written = [change.holder for change in state.changes.values()]
        named = [x for x in state.steps if x.access == places.ITEM and type(x.key) is str]
        read = [state.values[step.holder] for step in named if step.key != "params"]
        updates = any(isinstance(owner, Optimizer) for owner in self.preparations)
        used = written + read if self.notes[MOVED_RATES] else written if updates else []
        if any(map(is_group, used)):
            self._refuse("it uses the dict of a parameter group. Use that between calls")
        writes = [access for _, access, *_ in self._trace.writes if access != LENGTH]
        assigns = len(writes) > len(self._trace.assigns)
        if assigns and any(map(_has_users_code, self.owners.values())):
            self._refuse("it assigns Python state, which its schedule may read. Assign it outside")

    def shared(self, array: Any, share: Callable[[Any], Tensor]) -> Tensor:
        if (step := self._state.step_of(array)) is None or type(array) is not np.ndarray:
            for other, _ in self._state.arrays:  # the program keeps this very memory
                if np.may_share_memory(array, other):
                    self._state.pin(other)
            self._state.lent.append((array, np.array(array)))
            self._borrowed.append(tensor := share(array))
            return tensor
        if step not in self._shared:
            with _recording.using(None):
                self._shared[step] = share(array)
            self._meet_tensor(step, self._shared[step])
        return self._shared[step].detach()

    def may_copy(self, array: Any) -> bool:
        is_found = type(array) is np.ndarray and self._state.step_of(array) is not None
        if is_found and _data.can_share(array):
            return False  # each run finds an array of its own there
        try:
            self._state.read_contents(array)
        except TooLarge as error:
            _recording.refuse(str(error))
        return True
