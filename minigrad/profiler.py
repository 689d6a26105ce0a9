"""Where the time goes: each kernel's duration and speed, in eager mode and in programs."""

from __future__ import annotations

import contextlib
import enum
import gzip
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from minigrad import _C, _recording
from minigrad._system.files import write_atomically
from minigrad._system.lacking import explain_in_module as _explain_in_module

__all__ = [
    "Average", "Averages", "Event", "ProfilerAction", "ProfilerActivity", "profile",
    "record_function", "schedule", "tensorboard_trace_handler",
]  # fmt: skip


class ProfilerActivity(enum.Enum):
    """The kinds of device whose work `profile` can be asked to time."""

    CPU = 0
    CUDA = 1


class Event(NamedTuple):
    """One run of a kernel, or one `record_function` block. Times are in nanoseconds."""

    name: str
    shapes: str  # of the first operands; a star marks one that is not contiguous
    flops: float
    start: int
    duration: int
    thread: int


@dataclass
class Average:
    """The sums over the events of one name. Times are in microseconds."""

    key: str
    shapes: str = ""
    count: int = 0
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0  # without the events inside them
    flops: float = 0


class Averages(list[Average]):
    """What `key_averages` gives."""

    def table(self, sort_by: str = "self_cpu_time_total", row_limit: int = 30) -> str:
        """The rows with the largest `sort_by`, which names a field of `Average`; -1 gives all."""
        if sort_by not in (fields := list(Average.__annotations__)):
            raise ValueError(f"table: expected one of {fields}, got {sort_by!r}")
        rows = sorted(self, key=lambda row: getattr(row, sort_by), reverse=True)
        total = sum(row.self_cpu_time_total for row in self)
        lines = [
            f"{'self %':>6} {'self ms':>10} {'calls':>7} {'us/call':>10} {'GFLOP/s':>8}  kernel"
        ]
        for row in rows if row_limit < 0 else rows[:row_limit]:
            own, whole = row.self_cpu_time_total, row.cpu_time_total
            speed = f"{row.flops / whole / 1e3:.1f}" if row.flops and whole else ""
            lines.append(
                f"{100 * own / (total or 1):6.1f} {own / 1e3:10.3f} {row.count:7} "
                f"{whole / row.count:10.2f} {speed:>8}  {row.key} {row.shapes}".rstrip()
            )
        return "\n".join([*lines, f"{'':6} {total / 1e3:10.3f} in all"])

    def __str__(self) -> str:
        return self.table()


class ProfilerAction(enum.Enum):
    """What a schedule has a profile do during a step."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


_RECORDS = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE


def schedule(
    *,
    wait: int,
    warmup: int,
    active: int,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps come cycles that skip `wait + warmup` steps and record `active`.

    There are `repeat` cycles, or with 0 no end. With `skip_first_wait`, the first does not wait.
    """
    if min(wait, warmup, repeat, skip_first) < 0 or active < 1:
        raise ValueError("schedule: `active` must be positive, and no count may be negative")

    def action_at(step: int) -> ProfilerAction:
        cycle, place = divmod(step - skip_first + wait * bool(skip_first_wait), length)
        if step < skip_first or place < wait or 0 < repeat <= cycle:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if place < length - 1 else ProfilerAction.RECORD_AND_SAVE

    length = wait + warmup + active
    return action_at


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each cycle to `dir_name/WORKER.TIME.pt.trace.json`."""

    def write(taken: profile) -> None:
        worker = worker_name or f"{os.uname().nodename}_{os.getpid()}"
        os.makedirs(dir_name, exist_ok=True)
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' if use_gzip else ''}"
        taken.export_chrome_trace(Path(dir_name, name))

    return write


_running: list[profile] = []  # at most one
os.register_at_fork(after_in_child=_running.clear)  # a forked child starts without a profile


class profile:
    """Time every kernel that any thread runs inside the `with` block.

    With a `schedule`, only during the steps that it chooses, which `step()` counts. At the end of
    each cycle `on_trace_ready` gets the profile, with that cycle's events, or all if `acc_events`.

    Shapes and arithmetic are always recorded, so `record_shapes` and `with_flops` change nothing.
    A GPU is waited for around each kernel, whose time then includes the launch.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], Any] | None = None,
        record_shapes: bool = False,
        with_flops: bool = False,
        acc_events: bool = False,
        **options: Any,
    ) -> None:
        if lacking := [name for name, value in options.items() if value]:
            raise NotImplementedError(f"profile: the options {lacking} are not supported")
        self.schedule, self.on_trace_ready, self.acc_events = schedule, on_trace_ready, acc_events
        self.step_num, self.current_action = 0, ProfilerAction.NONE
        self._events: list[Event] = []
        self._is_on, self._step_start = False, 0

    def start(self) -> None:
        """Begin, or go on after `stop`."""
        if self._is_on:
            raise RuntimeError("start: this profile is being taken already")
        self._begin_step()
        self._is_on = True

    def step(self) -> None:
        """Say that a step has ended, and the next begins."""
        _recording.refuse_in_trace("count the steps of a profile", "Call step() outside")
        was_on = self._is_on
        self._end_step(self.current_action is ProfilerAction.RECORD_AND_SAVE)
        self.step_num += 1
        if was_on:
            self._begin_step()

    def stop(self) -> None:
        """End, and collect the events."""
        if not self._is_on:
            raise RuntimeError("stop: this profile is not being taken")
        self._is_on = False
        self._end_step(True)

    def _begin_step(self) -> None:
        action = self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD
        if action not in _RECORDS:
            self._end_cycle()
        elif self not in _running:
            _C._start_profile()
            _running.append(self)
            if self.schedule and not self.acc_events:
                self._events = []
        self.current_action, self._step_start = action, _C._profile_clock()

    def _end_step(self, ends_cycle: bool) -> None:
        if self.schedule and self in _running:
            self._events.append(_block(f"ProfilerStep#{self.step_num}", self._step_start))
        if ends_cycle:
            self._end_cycle()

    def _end_cycle(self) -> None:
        if self not in _running:
            return
        _running.clear()
        self._events += map(Event._make, _C._stop_profile())
        self._events.sort(key=lambda event: (event.start, -event.duration))
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_on:
            self.stop()

    def events(self) -> list[Event]:
        """Every event, in the order in which they began."""
        if self in _running:
            raise RuntimeError("profile: the results exist only after the `with` block")
        return list(self._events)

    def key_averages(self, group_by_input_shape: bool = False) -> Averages:
        """The events added up by name, and on request by shapes too."""
        rows: dict[tuple[str, str], Average] = {}
        enclosing: dict[int, list[tuple[int, Average]]] = {}  # by thread, each with its end
        for event in self.events():
            name = "ProfilerStep*" if event.name.startswith("ProfilerStep#") else event.name
            key = name, event.shapes if group_by_input_shape else ""
            row = rows.setdefault(key, Average(*key))
            row.count += 1
            row.flops += event.flops
            row.cpu_time_total += event.duration / 1e3
            row.self_cpu_time_total += event.duration / 1e3
            stack = enclosing.setdefault(event.thread, [])
            while stack and stack[-1][0] <= event.start:
                stack.pop()
            if stack:
                stack[-1][1].self_cpu_time_total -= event.duration / 1e3
            stack.append((event.start + event.duration, row))
        return Averages(rows.values())

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events as JSON that Perfetto and chrome://tracing open, gzipped if `.gz`."""
        events = self.events()
        threads = {ident: i for i, ident in enumerate(dict.fromkeys(e.thread for e in events))}
        entries = [
            {
                "name": event.name,
                "ph": "X",
                "ts": (event.start - events[0].start) / 1e3,
                "dur": event.duration / 1e3,
                "pid": os.getpid(),
                "tid": threads[event.thread],
                "args": {"shapes": event.shapes, "GFLOP/s": event.flops / (event.duration or 1)},
            }
            for event in events
        ]
        data = json.dumps({"traceEvents": entries}).encode()
        write_atomically(Path(path), gzip.compress(data) if Path(path).suffix == ".gz" else data)


def _block(name: str, start: int) -> Event:
    """One that ends now."""
    return Event(name, "", 0, start, _C._profile_clock() - start, threading.get_ident())


@contextlib.contextmanager
def record_function(name: str) -> Iterator[None]:
    """Give a block, or a function, a row of its own, whose self time is what no kernel took.

    Inside a compiled function it marks nothing, since a plan has no blocks.
    """
    if _recording.is_tracing():
        yield
        return
    start = _C._profile_clock()
    try:
        yield
    finally:
        for running in _running:
            running._events.append(_block(str(name), start))


_explain_in_module(__name__)
