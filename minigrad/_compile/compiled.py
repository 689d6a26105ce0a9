"""A function or a module with a cache of traces, which runs eagerly where none can serve."""

from __future__ import annotations

import copy
import functools
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, cast

from minigrad import _C, _recording
from minigrad._C import _attempt
from minigrad._observing.refusal import Refusal
from minigrad._recording import tree
from minigrad._tracing.sizes import Sizes
from minigrad._tracing.trace import MISFIT, OUTCOMES, UNDONE, UNFIT, Args, Keywords, Trace
from minigrad._tracing.tracing import Tracing
from minigrad.nn import Module
from minigrad.static._changes import Changes
from minigrad.static._program import Program

_MAX_TRACES = 32
# Training and evaluation, each with a short last batch, and accumulation need fewer than this.
_MOST_CREDIT = 12
# A trace costs about as much as this many replays save, or as this many eager calls hardly notice.
_REPLAYS_PER_TRACE, _EAGER_CALLS_PER_TRACE = 50, 5000
_LONGEST_REST = 100
# Planning for some free sizes costs about as much as this many interpreted calls save.
_PATIENCE = 8


class EagerFallbackWarning(UserWarning):
    """A compiled function has run eagerly, to the same result."""

    __module__ = "minigrad"


class Compiled:
    """What `compile` makes of a function.

    With a `patience` of zero, the rounding of a call does not depend on the calls before it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fullgraph: bool = False,
        dynamic: bool | None = None,
        check: bool = False,
        patience: int = _PATIENCE,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, (fullgraph, dynamic, check, patience)
        self._fullgraph, self._check, self._patience = fullgraph, check, patience
        self._traces: list[Trace] = []  # the latest first, but those with free sizes last
        self._latest: Trace | None = None
        self._favourite: Trace | None = None  # the latest again, if it may be tried before all else
        self._sizes = Sizes(dynamic)
        self._lock = threading.RLock()
        self._credit: float = _MOST_CREDIT  # how many more traces are worth making
        self._replays = self._eager_streak = 0
        self._rest = 0  # calls that run eagerly without a look at the guards
        self._last_refusal: Refusal | None = None
        self._has_warned = False
        self._changes = Changes()  # for static.save
        self.trace_count = 0
        self.replayed = False
        self.eager_reason: str | None = None

    @property
    def program(self) -> Program | None:
        """The program of the latest call that was replayed."""
        return None if self._latest is None else cast(Program, self._latest.program)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return Compiled(copy.deepcopy(self._function, memo), *self._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._rest > 0:
            self._rest -= 1
            return self._function(*args, **kwargs)
        if (trace := self._favourite) is None:
            return self._call(args, kwargs)
        if trace.is_pure:
            result = _attempt(trace.parts, args, kwargs, False)
        else:
            with self._lock:
                result = _attempt(trace.parts, args, kwargs, False)
        if type(result) is object and result in OUTCOMES:
            return self._call(args, kwargs, trace, result)
        self._replays += 1
        return result

    def _call(self, args: Args, kwargs: Keywords, trace: Any = None, result: Any = MISFIT) -> Any:
        """Go on from the result of a first attempt."""
        if (_recording.active and _recording.state.recording) or _C._in_body():
            return self._function(*args, **kwargs)  # it becomes part of what encloses it
        self._favourite = None
        if _C.is_anomaly_enabled() or _C._in_checkpoint():
            what = "recompute a checkpoint" if _C._in_checkpoint() else "detect anomalies"
            self.replayed, self.eager_reason = False, f"only eager mode can {what}"
            self._changes.precede_eager_call(self._function, args, kwargs)
            return self._function(*args, **kwargs)
        while result is MISFIT or result is UNFIT:
            with self._lock:
                if result is UNFIT:
                    self._discard(trace)
                if not isinstance(trace := self._find(args, kwargs), Trace):
                    break
                if not trace.is_pure:
                    result = _attempt(trace.parts, args, kwargs, False)
            if trace.is_pure:
                result = _attempt(trace.parts, args, kwargs, False)
        if result is MISFIT or result is UNFIT or result is UNDONE:
            return self._call_eagerly(trace, args, kwargs)
        return result

    # ---- Traces ----

    def _find(self, args: Args, kwargs: Keywords) -> Trace | Refusal | str:
        """A trace that fits, or a refusal, or the words of an error in tracing."""
        for trace in self._traces:
            if trace.fits(args, kwargs):
                trace.has_been_reused = True
                if trace is not self._latest and trace.refusal is None:
                    self._keep(trace)
                if self._check and trace.refusal is None:
                    self._verify(trace, args, kwargs)
                break
        else:
            if not self._may_trace():
                return self._give_up(args, kwargs)
            try:
                trace = self._trace(args, kwargs)
            except Exception as error:
                self._credit += 1  # a function that raises has no need of a program
                if self._fullgraph:
                    raise
                return f"tracing it raised {error!r}"
            self._keep(trace)
            if trace.refusal is None and not trace.fits(args, kwargs):
                reason = f"{trace.misfit(args, kwargs)} while it is traced. Change that outside"
                return Refusal.of(self._function, reason)
        if trace.refusal is not None:
            return trace.refusal
        self._replays += 1
        self._latest, self.replayed, self.eager_reason, self._eager_streak = trace, True, None, 0
        # One with free sizes must not take over the calls of a trace that was made for them.
        is_rival = (other.sized == trace.sized and not other.free_axes for other in self._traces)
        if trace.has_been_reused and not self._check and not (trace.free_axes and any(is_rival)):
            self._favourite = trace
        return trace

    def _keep(self, trace: Trace) -> None:
        others = [other for other in self._traces if other is not trace][: _MAX_TRACES - 1]
        self._traces = sorted([trace, *others], key=lambda each: bool(each.free_axes))

    def _discard(self, trace: Trace) -> None:
        self._traces = [other for other in self._traces if other is not trace]
        reason = "a replay cannot do what its trace has assumed"
        self._last_refusal = Refusal.of(self._function, reason)
        if trace.free_axes:
            self._sizes.fix(trace.free_axes, reason)

    def _may_trace(self) -> bool:
        self._credit = min(self._credit + self._replays / _REPLAYS_PER_TRACE, _MOST_CREDIT)
        self._replays = 0
        if self._credit < 1:
            return False
        self._credit -= 1
        return True

    def _trace(self, args: Args, kwargs: Keywords) -> Trace:
        """With free sizes where some have changed, unless the code cannot do without them."""
        alike = [
            (old, shapes) for old in self._traces[::-1] if (shapes := old.shapes_in(args, kwargs))
        ]
        for old, shapes in alike:
            self._sizes.compare(old.shapes, shapes)
        count = len(tree.flatten_call(args, kwargs)[1])
        if self._traces and all(0 < len(old.examples) < count for old in self._traces):
            self._sizes.expect_growth(place for old in self._traces for place in old.shapes)
        trace, axes, obstacle = None, [], None
        if self._sizes.are_varying():
            tracing = Tracing(self._function, self._sizes)
            try:
                trace = tracing.trace(args, kwargs)
                obstacle = trace.refusal or tracing.obstacle()
            except Exception as error:
                obstacle = f"tracing it so raised {error!r}"
            axes = list(tracing.free_axes)
        if trace is None or obstacle or not axes:
            trace = Tracing(self._function).trace(args, kwargs)
        is_known = trace.refusal and any(old.refusal == trace.refusal for old in self._traces)
        trace.assemble(self._patience, ignores_tensors=bool(is_known))
        if trace.refusal is not None:
            return trace
        trace.program = Program(trace, weakref.ref(self))
        self.trace_count += 1
        if obstacle:
            self._sizes.fix(axes, str(obstacle))
        elif axes:  # it serves their sizes too
            spare = [old for old, _ in alike if not old.has_been_reused and not old.refusal]
            self._traces = [old for old in self._traces if old not in spare or old.free_axes]
        return trace

    def _verify(self, cached: Trace, args: Args, kwargs: Keywords) -> None:
        if cached.free_axes:
            return
        fresh = Tracing(self._function).trace(args, kwargs)
        self.trace_count += 1
        if difference := fresh.refusal or cached.difference(fresh):
            raise _C.TraceError(
                f"compile(check=True): the function has changed since it was traced: {difference}. "
                "It depends on state that no guard sees; pass that as an argument"
            )

    # ---- Eager calls ----

    def _give_up(self, args: Args, kwargs: Keywords) -> Refusal:
        if self._traces:
            latest = self._traces[0]
            remedy = "Keep what changes in a tensor"
            if self._sizes.obstacle and latest.shapes_in(args, kwargs):
                remedy = f"Its sizes cannot be left free: {self._sizes.obstacle}"
            reason = f"it keeps being traced, because {latest.misfit(args, kwargs)}. {remedy}"
            self._last_refusal = latest.refusal or Refusal.of(self._function, reason)
        if self._eager_streak > _MAX_TRACES:
            self._traces = [trace for trace in self._traces if trace.has_been_reused]
        assert self._last_refusal is not None
        return self._last_refusal

    def _call_eagerly(self, cause: Refusal | Trace | str, args: Args, kwargs: Keywords) -> Any:
        self.replayed, self._favourite = False, None
        self._changes.precede_eager_call(self._function, args, kwargs)
        if isinstance(cause, Trace):
            self.eager_reason = "an operation failed"
            return self._function(*args, **kwargs)
        if isinstance(cause, str):  # if eager mode fails too, its error says it all
            self.eager_reason = cause
            result = self._function(*args, **kwargs)
            self._credit -= 1
            self._last_refusal = Refusal.of(self._function, cause)
            self._warn(self._last_refusal)
            return result
        if self._fullgraph:
            cause.throw()
        self.eager_reason = str(cause)
        self._warn(cause)
        self._eager_streak += 1
        if self._eager_streak > _LONGEST_REST or all(trace.refusal for trace in self._traces):
            self._rest = min(self._eager_streak // 4, _LONGEST_REST)
            self._eager_streak += self._rest
        self._credit += (1 + self._rest) / _EAGER_CALLS_PER_TRACE
        return self._function(*args, **kwargs)

    def _warn(self, refusal: Refusal) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self, "__name__", type(self._function).__name__)
            text = f"compile: {name} runs eagerly here, since {refusal.reason}"
            warnings.warn_explicit(text, EagerFallbackWarning, refusal.path, refusal.line)


class _Twin:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """The module's class does not hear of this subclass."""


# Pickles name this function, so it keeps its place.
def _compile_module(module: Module, *options: Any) -> Module:
    """An object of a subclass of the module's own class, with the very same attributes."""
    compiled = Compiled(module, *options)
    members: dict[str, Any] = {
        "__call__": staticmethod(compiled.__call__),
        "__reduce_ex__": lambda self, protocol: (_compile_module, (module, *options)),
        "__copy__": lambda self: _compile_module(copy.copy(module), *options),
        "__new__": lambda cls, *args, **kwargs: type(module)(*args, **kwargs),  # type(self)(...)
        "__module__": type(module).__module__,
    }
    for name in "trace_count", "program", "replayed", "eager_reason":
        members[name] = property(lambda self, n=name: vars(self).get(n, getattr(compiled, n)))  # type: ignore[misc]
    bases = (type(module),) if isinstance(module, _Twin) else (_Twin, type(module))
    twin: Module = object.__new__(type(type(module).__name__, bases, members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    check: bool = False,
    **tuning: Any,
) -> Any:
    """A function or module that does what `model` does, by replaying a trace of it where it can.

    A call that no replay can repeat runs eagerly, with one `EagerFallbackWarning`, or with
    `fullgraph` raises `TraceError`. A size is left free once it has changed; `dynamic=True` frees
    those of the arguments at once, and `dynamic=False` none. `check` traces at every call, and
    raises if the trace differs. PyTorch's `backend`, `mode` and `options` have no effect.

    The result has `replayed` and `eager_reason`, for its latest call, `trace_count` and `program`.
    """
    if unknown := tuning.keys() - {"backend", "mode", "options"}:
        raise NotImplementedError(f"compile: the options {sorted(unknown)} are not supported")
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, check=check)
    if not callable(model):
        raise TypeError(f"compile: expected a function or a module, got {type(model).__name__}")
    make = _compile_module if isinstance(model, Module) else Compiled
    return make(model, fullgraph, dynamic, check)
