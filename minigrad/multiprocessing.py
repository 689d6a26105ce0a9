"""Python's `multiprocessing` with all its names, and `spawn`, which starts and watches a group."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import *  # noqa: F403
from typing import Any

from minigrad import _C
from minigrad._recording import tree
from minigrad._system.lacking import explain_in_module
from minigrad._tensor.sharing import share
from minigrad.nn import Module

__all__ = [
    "ProcessContext", "ProcessException", "ProcessExitedException", "ProcessRaisedException",
    "SpawnContext", "get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy",
    "spawn", "start_processes",
]  # fmt: skip
__all__ += multiprocessing.__all__

_GRACE_SECONDS = 30  # between SIGTERM and SIGKILL
_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    """The names that `set_sharing_strategy` takes."""
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    """The name that was last set."""
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """It changes nothing. Scripts call it to save file descriptors, and batches here take none."""
    global _strategy
    if new_strategy not in get_all_sharing_strategies():
        raise ValueError(f"set_sharing_strategy: unknown strategy {new_strategy!r}")
    _strategy = new_strategy


class ProcessException(Exception):
    """The process with number `error_index` of a group has failed."""

    def __init__(self, msg: str, error_index: int, pid: int, *details: Any) -> None:
        super().__init__(msg, error_index, pid, *details)
        self.msg, self.error_index, self.pid, self.error_pid = msg, error_index, pid, pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """It has raised an exception, whose traceback is in the message."""


class ProcessExitedException(ProcessException):
    """It has exited with a status other than 0, or a signal has ended it."""

    def __init__(
        self, msg: str, error_index: int, pid: int, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, pid, exit_code, signal_name)
        self.exit_code, self.signal_name = exit_code, signal_name


class ProcessContext:
    """The processes that `spawn` has started."""

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.sentinels: dict[int, int] = {}  # the index of each process that is yet to be joined
        self._reports: dict[Any, int] = {}  # each open pipe, through which a traceback may come
        self._tracebacks: dict[int, str] = {}

    def pids(self) -> list[int]:
        """Their process ids."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until one more has ended, and tell whether all have.

        If one has failed, the others get `grace_period` seconds, are ended, and this raises.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.sentinels:
            left = None if deadline is None else deadline - time.monotonic()
            ready = multiprocessing.connection.wait([*self._reports, *self.sentinels], left)
            for pipe in [each for each in self._reports if each in ready]:
                index = self._reports.pop(pipe)
                with pipe, contextlib.suppress(EOFError, OSError):
                    self._tracebacks[index] = pipe.recv()
            ended = [self.sentinels.pop(each) for each in list(self.sentinels) if each in ready]
            for index in ended:
                self.processes[index].join()
            if failed := [index for index in ended if self.processes[index].exitcode]:
                self._stop(grace_period or 0)
                raise self._failure(failed[0])
            if ended or not ready:
                break
        return not self.sentinels

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))

    def _stop(self, grace_period: float) -> None:
        self._wait(grace_period)
        for process in self.processes:
            process.terminate()
        self._wait(_GRACE_SECONDS)
        for process in self.processes:
            process.kill()
            process.join()
        while self._reports:
            self._reports.popitem()[0].close()

    def _failure(self, index: int) -> ProcessException:
        pid, code = self.processes[index].pid, self.processes[index].exitcode
        if text := self._tracebacks.get(index):
            message = f"\n\n-- Process {index} terminated with the following error:\n{text}"
            return ProcessRaisedException(message, index, pid)
        name = {each.value: each.name for each in signal.Signals}.get(-code)
        cause = f"signal {name or -code}" if code < 0 else f"exit code {code}"
        message = f"process {index} terminated with {cause}"
        return ProcessExitedException(message, index, pid, code, name)


SpawnContext = ProcessContext


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(fn: Callable[..., Any], index: int, args: tuple[Any, ...], report: Any) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        fn(index, *args)
    except KeyboardInterrupt:
        pass  # the parent has got it too
    except Exception:
        report.send(traceback.format_exc())
        sys.exit(1)


def _share_arguments(args: tuple[Any, ...]) -> None:
    """As in PyTorch, where pickling does it, so that a script may leave out `share_memory`."""
    structure = tree.flatten(args, tensors := list[_C.Tensor]())
    for leaf in tree.leaves(structure):
        if isinstance(leaf.value, Module):
            tensors += [*leaf.value.parameters(), *leaf.value.buffers()]
    share(x for x in tensors if x.is_cpu)


def start_processes(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(i, *args)` in each of `nprocs` processes, which end if this one does.

    If one fails, the others are ended and this raises. Without `join`, it returns their context.
    """
    context: Any = multiprocessing.get_context(start_method)
    group, args = ProcessContext(), tuple(args)
    if start_method != "fork":
        _share_arguments(args)
    try:
        for index in range(nprocs):
            ours, theirs = context.Pipe(duplex=False)
            group._reports[ours] = index
            with theirs:
                process = context.Process(
                    target=_serve, args=(fn, index, args, theirs), daemon=daemon
                )
                process.start()
            group.processes.append(process)
            group.sentinels[process.sentinel] = index
        while join and not group.join():
            pass
    except BaseException as error:
        group._stop(_GRACE_SECONDS / 6 if isinstance(error, KeyboardInterrupt) else 0)
        raise
    return None if join else group


def spawn(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """`start_processes`, always by the method "spawn". So `fn` must be importable."""
    if start_method != "spawn":
        raise ValueError(f"spawn: for the start method {start_method!r}, use start_processes()")
    return start_processes(fn, args, nprocs, join, daemon)


explain_in_module(__name__)
