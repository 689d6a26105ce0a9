"""A program, and the guard inside which it is written."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from minigrad import _C, _recording, _tensor
from minigrad._C import Tensor
from minigrad._recording import Recording
from minigrad.static._building import Building
from minigrad.static._listing import listing

# The explicit ones, by the id of the builder.
programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()


class Program(_recording.Recorded):
    """A recorded computation. `print` lists it, and an `Executor` runs it."""

    def __init__(
        self, _recorded: Recording | None = None, _compiled: Callable[[], Any] = lambda: None
    ) -> None:
        self._compiled = _compiled  # a weak reference to the function that has traced it
        self._recording = _recorded or Building(_C._ExplicitBuilder())
        self._feeds: dict[str, Tensor] = {}
        self._globals: dict[str, Tensor] = {}
        self._restorers: list[Callable[[], object]] = []  # of a startup program
        self._restored: list[Tensor] = []  # the tensors among what those restore
        self._evaluates = False  # it was recorded after eval(), so export takes it as it is
        self._jobs: dict[object, Any] = {}  # the Executor's, by fetch list
        self._open = threading.Lock()  # held while a guard writes the program
        self._running = threading.RLock()
        if isinstance(self._recording.builder, _C._ExplicitBuilder):
            _tensor.builders[self._builder.id] = self._builder
            programs[self._builder.id] = self

    @property
    def _building(self) -> Building:
        if not isinstance(self._recording, Building):
            raise TypeError("the program of a compiled function runs by calling that function")
        return self._recording

    @property
    def _builder(self) -> _C._ExplicitBuilder:
        return self._building.builder

    def clone(self, for_test: bool = False) -> Program:
        """A copy over the same parameters, in which this program's variables can be fetched.

        With `for_test` it computes what the model does after `eval()`: it has no updates, changes
        no state, leaves dropout out, and normalizes by the running statistics.
        """
        recording = self._building.clone(for_test)
        twin = Program(recording)
        twin._evaluates = self._evaluates
        twin._feeds, twin._globals = dict(self._feeds), dict(self._globals)
        twin._restorers, twin._restored = list(self._restorers), list(self._restored)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError("a Program shares its parameters, so it has no deep copy; use clone()")

    def to_dot(self) -> str:
        """The program as a graph, in Graphviz's language."""
        return listing(self._recording, as_dot=True)

    def __str__(self) -> str:
        restores = [f"restore {len(self._restorers)} initial values"] if self._restorers else []
        return "\n".join(filter(None, [*restores, listing(self._recording, as_dot=False)]))

    def __repr__(self) -> str:
        return f"<Program of {len(self._recording.builder)} operations>"


class _Guarded(threading.local):
    programs: tuple[Program, Program] | None = None


_guarded = _Guarded()


def _restorer(item: Any) -> Callable[[], object]:
    if not isinstance(item, Tensor):
        restore: Callable[[], object] = item._snapshot()
        return restore
    values = item.detach().clone()
    return lambda: item.detach().copy_(values)


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Record this thread's operations into `main_program`, after any that it has.

    Modules are built at once, even here. `startup_program` keeps the values that all that is
    created inside has at the end, and running it restores them.
    """
    startup = Program() if startup_program is None else startup_program
    if not isinstance(main_program, Program) or not isinstance(startup, Program):
        raise TypeError("program_guard: expected Program objects")
    if _recording.is_tracing() or _C._in_body():
        _recording.refuse("a program cannot be built inside a compiled function or control flow")
    state, builder, created = _recording.state, main_program._builder, list[object]()
    outer = _guarded.programs, state.builder, state.created
    reentered = builder is state.builder
    if not reentered and not main_program._open.acquire(blocking=False):
        raise RuntimeError("program_guard: another guard is already writing this program")
    _guarded.programs, state.builder, state.created = (main_program, startup), builder, created
    try:
        with _recording.using(main_program._recording):
            yield
    finally:
        _guarded.programs, state.builder, state.created = outer
        if not reentered:
            main_program._open.release()
    with _recording.using(None):
        if not reentered:
            main_program._building.close()
        items = {id(item): item for item in created}.values()
        for item in items:
            main_program._recording.watch(item)
        main_program._building.note_labels()
        startup._restorers += map(_restorer, items)
        startup._restored += [item for item in items if isinstance(item, Tensor)]


def guarded_programs(caller: str) -> tuple[Program, Program]:
    if _guarded.programs is None or _recording.is_tracing():
        raise RuntimeError(
            f"{caller} needs a program; call it inside `with static.program_guard(main, startup):`"
        )
    return _guarded.programs


def default_main_program() -> Program:
    """The main program of the enclosing `program_guard`."""
    return guarded_programs("default_main_program()")[0]


def default_startup_program() -> Program:
    """The startup program of the enclosing `program_guard`."""
    return guarded_programs("default_startup_program()")[1]
