"""Where the time goes: each kernel's duration and speed, in eager mode and in programs."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from minigrad import _C, _recording
from minigrad._system.files import write_atomically
from minigrad._system.lacking import explain_in_module as _explain_in_module

__all__ = ["Average", "Averages", "Event", "ProfilerActivity", "profile", "record_function"]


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


_running: list[profile] = []  # at most one
os.register_at_fork(after_in_child=_running.clear)  # a forked child starts without a profile


class profile:
    """Time every kernel that any thread runs inside the `with` block.

    Shapes and arithmetic are always recorded, so `record_shapes` and `with_flops` change nothing.
    A GPU is waited for around each kernel, whose time then includes the launch.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        record_shapes: bool = False,
        with_flops: bool = False,
        **options: Any,
    ) -> None:
        if lacking := [name for name, value in options.items() if value]:
            raise NotImplementedError(f"profile: the options {lacking} are not supported")
        self._events: list[Event] = []

    def start(self) -> None:
        """Begin, or go on after `stop`."""
        _C._start_profile()
        _running.append(self)

    def stop(self) -> None:
        """End, and collect the events."""
        if self not in _running:
            raise RuntimeError("stop: this profile is not being taken")
        _running.clear()
        self._events += map(Event._make, _C._stop_profile())
        self._events.sort(key=lambda event: (event.start, -event.duration))

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self in _running:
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
            key = event.name, event.shapes if group_by_input_shape else ""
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
        """Write the events as JSON that Perfetto and chrome://tracing open."""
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
        write_atomically(Path(path), json.dumps({"traceEvents": entries}).encode())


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
        duration = _C._profile_clock() - start
        for running in _running:
            running._events.append(Event(str(name), "", 0, start, duration, threading.get_ident()))


_explain_in_module(__name__)
