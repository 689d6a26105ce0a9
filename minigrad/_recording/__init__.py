"""What the Python side knows of recording: which program is open, and the host's part in a run."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from minigrad import _C
from minigrad._C import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")

# (dict, key, value, whether it is added to what is there), for `_C._count_update`.
Count = tuple[dict[str, Any], str, Any, bool]
# The effect of an update: its counts, and what follows. Native code makes those first of all, so
# that no signal comes between. With tensors, it does so only if one of them is true.
Counting = tuple[list[Count], Callable[[], None]]
Effect = Callable[[list[Tensor]], None] | Counting


class HostValues:
    """A float64 tensor that the host writes before a run: a rate, or an optimizer's settings."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.array = np.zeros(shape)
        # The same elements. Once a step, NumPy's code would be out of the cache.
        self.items = self.array.reshape(-1).data
        with using(None):
            self.tensor = _C._share_array(self.array, _C.float64)


class Recording:
    """A program under construction, and what the host does before and after each run of it.

    This is all that recorded code sees. The layers above plug in through `preparations`, `defer`,
    `variable` and `notes`, and tell it what they depend on. A trace and an explicit program each
    override what matters to them.
    """

    def __init__(self, builder: _C._Builder) -> None:
        self.builder = builder
        self.preparations: dict[object, Callable[[], None]] = {}  # by owner; they precede each run
        self.training_only: set[object] = set()  # owners whose preparations a test program drops
        self.effects: list[Effect] = []
        self.variables: dict[object, HostValues] = {}  # by owner
        self.owners: dict[int, Any] = {}  # what it uses that has a `state_dict`, by id
        # By topic: what a layer needs to remember of the code so far.
        self.notes: defaultdict[object, set[Any]] = defaultdict(set)

    def defer(self, effect: Effect, tensors: Sequence[Tensor] = ()) -> None:
        """Call `effect` with these tensors after each run that gets as far as this point."""
        if _C._in_body():
            refuse("the body of cond() or while_loop() cannot change anything outside it")
        self.builder.emit(len(self.effects), list(tensors))
        self.effects.append(effect)

    def variable(self, owner: object, read: Callable[[], float]) -> Tensor:
        """This program's one variable for `owner`, which holds `read()` during a run."""
        if (values := self.variables.get(owner)) is None:
            values = HostValues()
            values.tensor.persistable = True  # type: ignore[attr-defined]

        def write() -> None:
            values.items[0] = read()  # type: ignore[call-overload]

        with using(None):  # each run calls it, so what it reads needs no guard
            write()
        self.variables[owner], self.preparations[owner] = values, write
        return values.tensor

    def ahead(self, read: Callable[[], _R]) -> Callable[[], _R]:
        """`read` belongs here, but precedes the run. It raises at what is written so far."""
        written = [x for x, is_written in self.builder.sources([]) if is_written]
        return functools.partial(_C._without, written, read) if written else read

    def watch(self, value: object) -> None:
        """Note that the recorded code uses this module, schedule or other owner of state."""
        if hasattr(type(value), "state_dict"):
            self.owners.setdefault(id(value), value)

    def read_flag(self, owner: object) -> None:
        """Note that the caller's caller has found `owner` in training mode."""

    def take_flag(self) -> None:
        """Note a call of a function whose mode is an argument, which a test program can switch."""

    def restart_stream(self) -> None:
        """Note that the recorded code makes a random generator, or sets the position of one."""

    def enter(self, module: object) -> Callable[..., Any] | None:
        """Note a call of a module. Gives a function through which to make it, if it needs one."""
        self.watch(module)
        return None

    def assigning(self, module: Any, name: str, value: Any) -> None:
        """Note that the recorded code is about to set this attribute of a module."""

    def depend_on(self, value: object, part: str | None = None) -> None:
        """Note that trusted code reads all of this list or array, or calls this hook.

        It is older than the recorded code, and the tensors in it count by their identity. With a
        `part`, that holds for this entry of a dict, or attribute of any other object.
        """

    def require(self, read: Callable[[], Any], expected: Any, is_first: bool = False) -> None:
        """Note that the recorded code holds only while `read()` gives `expected`.

        One that `is_first` may change what the guards look at.
        """

    def note_refusal(self, error: BaseException, is_here: bool) -> None:
        """Note a TraceError, which the user's code may yet catch."""

    def record_body(self, code: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Record a branch or a loop's body, which may run any number of times."""
        raise NotImplementedError

    def record_rule(self, code: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Record a hook or a backward() ahead of the pass that will need it."""
        return self.record_body(code, args)

    def may_copy(self, array: Any) -> bool:
        """Whether the recorded code may keep these elements, or else has to share the array."""
        return True

    def shared(self, array: Any, share: Callable[[Any], Tensor]) -> Tensor:
        """A tensor over the array, as `share` makes one."""
        return share(array)

    def sources(self) -> list[tuple[Tensor, bool]]:
        """The tensors from outside that a run uses, and whether it writes each."""
        return self.builder.sources([])

    def made(self, module: object) -> None:
        """Note that the recorded code has created this module."""

    def run(self, start: Callable[[Any, list[Any]], list[Tensor]], inputs: object) -> list[Tensor]:
        """Do one run with its host work, and return the tensors of its last event."""
        for prepare in self.preparations.values():
            prepare()
        return start(inputs, self.effects)


class Recorded:
    """What the layers below `static.Program` know of one."""

    _recording: Recording


class _State(threading.local):
    recording: Recording | None = None
    # While a program_guard is open, even if paused: its builder, and what was created inside it.
    builder: _C._ExplicitBuilder | None = None
    created: list[Any] | None = None


state = _State()
# Empty unless some thread is recording. Hot paths test this first, as it is cheaper than `state`.
active: list[Recording] = []


class using:
    """Record this thread's operations into `recording`, or with None run them.

    It is no generator, since one that Ctrl-C has left suspended would switch back at any time.
    """

    def __init__(self, recording: Recording | None) -> None:
        self._recording = recording

    def __enter__(self) -> None:
        recording = self._recording
        self._previous, state.recording = state.recording, recording
        self._native = _C._set_recorder(None if recording is None else recording.builder)
        if recording is not None:
            active.append(recording)

    def __exit__(self, *error: object) -> None:
        state.recording = self._previous
        _C._restore_recorder(*self._native)
        if self._recording is not None:
            active.remove(self._recording)


def isolated(recording: Recording, function: Callable[[], _R]) -> _R:
    """Call a function as `using` would. No exception, not even Ctrl-C, leaves a mode switched."""
    previous = state.recording
    try:
        state.recording = recording
        active.append(recording)
        return _C._isolated(recording.builder, function)
    finally:
        state.recording = previous
        active.remove(recording)


def note_refusal(error: BaseException, is_here: bool = True) -> None:
    """The binding calls this with each TraceError that it raises under a recorder."""
    if state.recording is not None:
        state.recording.note_refusal(error, is_here)


_C._callbacks["note_refusal"] = note_refusal


def is_tracing() -> bool:
    """Whether this thread is inside a trace of `compile`."""
    return state.recording is not None and isinstance(state.recording.builder, _C._Trace)


def is_building() -> bool:
    """Whether this thread records into an explicit program."""
    return state.recording is not None and not is_tracing()


def acts_at_once(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function run even inside `program_guard`. A trace records it like any other code."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not active or not is_building() or _C._in_body():
            return function(*args, **kwargs)
        call: Callable[..., _R] = function
        with using(None):
            return call(*map(settled, args), **{k: settled(v) for k, v in kwargs.items()})

    return wrapper


def settled(value: Any) -> Any:
    """The value itself, or for a variable of the open program, what it is if computed now."""
    if (
        isinstance(value, Tensor)
        and _C._recorder_of(value)
        and not is_tracing()
        and state.builder is not None
    ):
        return state.builder.evaluate(value)
    return value


def enter(module: object) -> Callable[..., Any] | None:
    return None if state.recording is None else state.recording.enter(module)


def note_assignment(module: Any, name: str, value: Any, is_parameter: bool) -> None:
    if state.recording is not None:
        state.recording.watch(module)
        state.recording.assigning(module, name, value)
    is_real = isinstance(value, Tensor) and not _C._recorder_of(value)
    if is_real and not is_parameter and value is not vars(module).get(name):
        note_created(value)


def note_created(item: object) -> None:
    """Let the startup program keep this tensor, or this object that has a `_snapshot` method."""
    if active and state.created is not None:
        state.created.append(item)
        if isinstance(item, Tensor) and item.requires_grad and state.builder is not None:
            state.builder.note_parameter(item)


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """Mark what is recorded as part of an update, which a test program drops."""
    previous = _C._set_updating(state.recording is not None)
    try:
        yield
    finally:
        _C._set_updating(previous)


def refuse(reason: str) -> NoReturn:
    """Raise a TraceError that names the user's line."""
    _C._refuse(reason)


def refuse_in_trace(what: str, remedy: str) -> None:
    """Refuse host state that changes between calls, since a trace would freeze it."""
    if active and is_tracing():
        refuse(f"a replay cannot {what}. {remedy}")
