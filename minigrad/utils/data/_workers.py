"""The processes that make a loader's batches. Each answers its tasks in order, over one socket."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing
import os
import queue
import random
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._ops.random import manual_seed
from minigrad._system.settings import set_default_device
from minigrad.utils.data import dataloader

_GRACE_SECONDS = 5  # to finish the batch in hand, which may be writing a file
_WATCH_SECONDS = 0.5  # between a worker's looks at whether its parent lives


class Pool:
    """Workers that end when they are closed or forgotten, and when this process ends."""

    def __init__(self, loader: dataloader.DataLoader[Any], seed: int) -> None:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        self.timeout = loader.timeout or None
        self.processes: list[Any] = []
        self.connections: list[Connection] = []
        self.owing: collections.deque[int] = collections.deque()  # a worker for each open task
        # At exit, this runs before multiprocessing sends SIGTERM to the workers and waits for them.
        self.close = Finalize(self, _stop, (self.processes, self.connections), exitpriority=0)
        # A scheduler sends SIGTERM to all processes. A parent that handles it needs its batches.
        outlasts = callable(signal.getsignal(signal.SIGTERM))
        jobs, count, dtype = [], loader.num_workers, _C.get_default_dtype()
        with self._closed_on_error():
            for i in range(count):
                info = dataloader.WorkerInfo(i, count, seed + i, loader.dataset)
                jobs.append(_Job((info, loader._reader(), loader.worker_init_fn, dtype)))
                ours, theirs = context.Pipe()
                self.connections.append(ours)
                with theirs:
                    args = theirs, jobs[i], outlasts
                    process = context.Process(target=_serve, args=args, daemon=True)
                    process.start()
                    self.processes.append(process)
                    if outlasts:  # the parent itself can still end it
                        vars(process)["terminate"] = process.kill
            for connection, job in zip(self.connections, jobs, strict=True):
                _send(connection, job.pickled)

    def run(self, keys: Iterator[Any], depth: int, seed: int | None) -> Iterator[Any]:
        """One pass, with `depth` tasks open per worker. Yields None once those have been sent.

        With a seed, the workers' random streams start again from it.
        """

        def submit(worker: int, is_first: bool = False) -> None:
            for key in keys:
                with self._closed_on_error():
                    _send(self.connections[worker], ForkingPickler.dumps((is_first, seed, key)))
                    self.owing.append(worker)
                return

        while self.owing:  # from a pass that was cut short
            self._receive()
        for turn in range(depth):
            for worker in range(len(self.processes)):
                submit(worker, turn == 0)
        yield None
        while self.owing:
            worker, answers = self._receive()
            for answer in answers:  # none once the worker's stream has ended
                submit(worker)
                yield answer

    def _receive(self) -> tuple[int, list[Any]]:
        with self._closed_on_error():
            worker = self.owing.popleft()
            connection, sentinels = self.connections[worker], [p.sentinel for p in self.processes]
            ready = wait([connection, *sentinels], self.timeout)
            if not ready:
                self.processes[worker].kill()
                raise RuntimeError(f"DataLoader timed out after {self.timeout} seconds")
            if connection in ready:
                with contextlib.suppress(EOFError, OSError):
                    return worker, connection.recv()
            dead = self.processes[worker if connection in ready else sentinels.index(ready[0])]
            dead.join(_GRACE_SECONDS)
            code = dead.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise RuntimeError(f"DataLoader worker (pid {dead.pid}) exited unexpectedly: {cause}")

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C too, which may leave half a message behind
            self.close()
            raise


def _send(connection: Connection, message: Any) -> None:
    with contextlib.suppress(ConnectionError):  # a death is reported where an answer is due
        connection.send_bytes(message)


def _stop(processes: list[Any], connections: list[Connection]) -> None:
    try:
        # Closing would not reach a worker, since forked processes hold copies of our end.
        for connection in connections:
            end = socket.socket(fileno=os.dup(connection.fileno()))
            with connection, end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.join()
            vars(process).pop("terminate", None)  # a cycle, which would keep its pipes open


class _Job:
    """What a worker is to do. Unless a fork passes it on, it follows through the socket.

    `Process.start()` would wait for ever to hand a large one to a process that fails to start.
    """

    def __init__(self, parts: Any = None) -> None:
        self.parts, self.pickled = parts, b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = bytes(ForkingPickler.dumps(self.parts))  # locks pickle only in start()
        return _Job, ()


class _Failure:
    """A worker's exception, in a form that always survives pickling."""

    def __init__(self, error: Exception) -> None:
        self.kinds = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
        self.summary = "".join(traceback.format_exception_only(error)).strip()
        self.traceback = "".join(traceback.format_exception(error))
        self.pickled = b""
        with contextlib.suppress(Exception):
            self.pickled = bytes(ForkingPickler.dumps(error))

    def exception(self) -> Any:
        with contextlib.suppress(Exception):
            return ForkingPickler.loads(self.pickled)
        classes: list[type[Exception]] = [Exception]
        for kind in classes:
            classes += type.__subclasses__(kind)
        known = {(kind.__module__, kind.__qualname__): kind for kind in classes}
        kind = next(known[name] for name in self.kinds if name in known)
        return kind.__new__(kind, self.summary)  # its constructor may take anything


def unwrap(answer: Any) -> Any:
    """The batch in an answer. No frame of the traceback holds the workers, so they can end."""
    if isinstance(answer, _Failure):
        cause = RuntimeError(f"in a DataLoader worker process:\n{answer.traceback}")
        raise answer.exception() from cause
    return answer


# ---- In a worker ----


def _serve(connection: Connection, job: _Job, outlasts_sigterm: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    # Unlike SIG_IGN, a handler does not pass to the programs that a worker starts.
    signal.signal(signal.SIGTERM, (lambda *_: None) if outlasts_sigterm else signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    # Tasks are always taken in, or both sides could be stuck sending.
    tasks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    threading.Thread(target=_take_in, args=(connection, tasks), daemon=True).start()
    if (pickled := tasks.get()) is None:
        return
    answer = None
    with contextlib.suppress(ConnectionError):
        while (task := tasks.get()) is not None:
            try:
                answer = answer or _prepare(*job.parts or ForkingPickler.loads(pickled))
                message = ForkingPickler.dumps(answer(*ForkingPickler.loads(task)))
            except Exception as error:
                message = ForkingPickler.dumps([_Failure(error)])
            connection.send_bytes(message)


def _prepare(
    info: dataloader.WorkerInfo,
    reader: dataloader._Reader,
    init: Callable[[int], None] | None,
    dtype: _C.dtype,
) -> Callable[[bool, int | None, Any], list[Any]]:
    dataloader._worker_info = info
    _C.set_num_threads(1)
    set_default_device("cpu")  # a forked process cannot use its parent's CUDA
    _C.set_default_dtype(dtype)  # which only a fork would inherit
    _seed(info.seed)
    if init is not None:
        dataloader._never_ending(init, info.id)
    stream: Iterator[Any] = iter(())

    def answer(is_first: bool, seed: int | None, key: Any) -> list[Any]:
        nonlocal stream
        if is_first and seed is not None:
            _seed(seed + info.id)
        if not reader.is_stream:
            return [reader.load(key)]
        if is_first:
            stream = reader.stream()
        return list(itertools.islice(stream, 1))

    return answer


def _seed(seed: int) -> None:
    manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


def _take_in(connection: Connection, tasks: queue.SimpleQueue[bytes | None]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            tasks.put(connection.recv_bytes())
    tasks.put(None)


def _end_with_parent(parent_pid: int) -> None:
    # Either sign alone can fail: a fork server is not the parent, and forks keep a sentinel open.
    parent: Any = multiprocessing.parent_process()
    while parent.is_alive() and os.getppid() == parent_pid:
        parent.join(_WATCH_SECONDS)
    os._exit(1)
