"""The connection to the other ranks. It is the only code that calls MPI.

Every collective starts with an exchange of headers, which say in words what each rank is doing. So
ranks that disagree find out before any data moves, and small data travels in the header itself.
Leaving the job is announced in the same way.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import math
import os
import struct
import sys
import time
import zlib
from typing import Any

import numpy as np

from minigrad._system import launch

INSTALL = (
    "minigrad.distributed needs mpi4py and an MPI library. Run `pip install mpi4py mpich`, or only "
    "`pip install mpi4py` where the system has an MPI of its own"
)

INLINE_BYTES = 384
_HEADER = struct.Struct(f"116sIq{INLINE_BYTES}s")  # the call, its checksum, a length, small data
_EXIT = "exit"
# MPI counts in ints before version 4 of the standard, so a message must stay below 2 GiB.
PIECE_BYTES = 1 << 30
# Ranks in step arrive within this time, and a sleep would take longer than the collective.
_SPIN_SECONDS = 1e-3
_LONGEST_NAP = 2e-3
# How long a rank that has failed waits for the others to end by themselves.
_GRACE_SECONDS = 2.0


class Channel:
    """All ranks of the job. Data is given as flat buffers of bytes."""

    def __init__(self, mpi: Any, finalizes: bool) -> None:
        self.mpi, self.finalizes, self.pid = mpi, finalizes, os.getpid()
        self.world = mpi.COMM_WORLD.Dup()  # apart from the program's own messages
        self.rank: int = self.world.rank
        self.size: int = self.world.size
        self.timeout = math.inf
        self.pending: Any = None  # a request, which stays here if the wait for it is cut short

    def _wait(self, call: str, request: Any, spin: float = math.inf) -> None:
        """MPI's own waits hold a core and ignore signals."""
        self.pending, start = request, time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise RuntimeError(f"{call}: the other ranks took more than {self.timeout:g} s")
            if waited < spin:
                os.sched_yield()
            else:
                time.sleep(min(waited / 32, _LONGEST_NAP))
        self.pending = None

    def _exchange(self, call: str, data: bytes | memoryview) -> list[tuple[bytes, int, int, bytes]]:
        if self.pending is not None:
            raise RuntimeError(f"{call}: another collective is running, or was interrupted")
        if os.getpid() != self.pid:
            raise RuntimeError(f"{call}: only a rank can take part, not a process that it forked")
        words, headers = call.encode(), bytearray(_HEADER.size * self.size)
        mine = _HEADER.pack(words, zlib.crc32(words), len(data), bytes(data[:INLINE_BYTES]))
        self._wait(call, self.world.Iallgather(mine, headers), _SPIN_SECONDS)
        return list(_HEADER.iter_unpack(headers))

    def meet(self, call: str, data: bytes | memoryview = b"") -> list[tuple[int, bytes]]:
        """Wait until all ranks make this call. Gives the length and start of the data of each."""
        headers = self._exchange(call, data)
        for rank, (words, checksum, length, start) in enumerate(headers):
            if checksum == headers[self.rank][1]:
                continue
            other = words.rstrip(b"\0").decode()
            if other == _EXIT:
                cause = f" with {start[:length].decode(errors='replace')}" if length else ""
                raise RuntimeError(f"rank {self.rank} called {call}, but rank {rank} exited{cause}")
            raise RuntimeError(
                f"rank {self.rank} called {call}, but rank {rank} called {other}. All ranks must "
                "call the same collectives in the same order, with the same shapes and dtypes"
            )
        return [(length, start[:length]) for _, _, length, start in headers]

    def gather(self, call: str, data: bytes | memoryview, target: memoryview | None = None) -> Any:
        """Each rank's data, of any length. They lie one after another in `target`, if given."""
        lengths, starts = zip(*self.meet(call, data), strict=True)
        if max(lengths) <= INLINE_BYTES:
            if target is not None:
                target[:] = b"".join(starts)
            return starts
        target = memoryview(bytearray(sum(lengths))) if target is None else target
        parts = [target[end - n : end] for n, end in zip(lengths, np.cumsum(lengths), strict=True)]
        if len(target) <= PIECE_BYTES:
            self._wait(call, self.world.Iallgatherv(data, [target, list(lengths)]))
            return parts
        parts[self.rank][:] = data  # the offsets are ints too, so each rank sends by itself
        for root, part in enumerate(parts):
            self._spread(call, root, part)
        return parts

    def broadcast(self, call: str, root: int, data: bytes | memoryview) -> bytes | memoryview:
        """The data of rank `root`."""
        length, start = self.meet(call, data if self.rank == root else b"")[root]
        if length <= INLINE_BYTES:
            return start
        data = data if self.rank == root else memoryview(bytearray(length))
        self._spread(call, root, memoryview(data))
        return data

    def _spread(self, call: str, root: int, data: memoryview) -> None:
        for piece in _pieces(len(data), 1):
            self._wait(call, self.world.Ibcast(data[piece], root))

    def reduce(self, call: str, how: np.ufunc, dtype: Any, data: memoryview, target: Any) -> None:
        """Combine the ranks' elements into `target`, with the same bits on each."""
        values, result = np.frombuffer(data, dtype), np.frombuffer(target, dtype)
        # MPI's minimum and maximum may drop a NaN, and its sums of short integers may saturate.
        if how is np.add and dtype.itemsize >= 4 and len(data) > INLINE_BYTES:
            self.meet(call)
            for piece in _pieces(len(values), dtype.itemsize):
                self._wait(call, self.world.Iallreduce(values[piece], result[piece]))
            return
        parts = [np.frombuffer(part, dtype) for part in self.gather(call, data)]
        with np.errstate(all="ignore"):
            result[:] = functools.reduce(how, parts)

    def _all_exit_by(self, deadline: float, cause: str) -> bool:
        """Each collective that the others call meanwhile raises there."""
        with contextlib.suppress(RuntimeError, KeyboardInterrupt):
            while (left := deadline - time.monotonic()) > 0:
                self.timeout = left
                headers = self._exchange(_EXIT, cause.encode(errors="replace"))
                if len({checksum for _, checksum, _, _ in headers}) == 1:
                    return True
        return False

    def leave(self) -> None:
        """Wait for the others to exit too. After a failure, end them if they do not do so soon."""
        if os.getpid() != self.pid or self.mpi.Is_finalized():
            return
        status, cause = launch.exit_status()
        launch.flush_output()
        # Nothing can follow a collective that was cut short, not even the news of the exit.
        failed = status or self.pending is not None
        deadline = time.monotonic() + (_GRACE_SECONDS if failed else math.inf)
        if not self._all_exit_by(deadline, cause):
            with contextlib.suppress(Exception, KeyboardInterrupt):
                time.sleep(max(0, deadline - time.monotonic()) if failed else 0)
                cause = cause or "a collective unfinished"
                print(f"Rank {self.rank} exited with {cause}; ending the job", file=sys.stderr)
                time.sleep(0.1)  # a launcher drops the output that it has not yet passed on
            self.mpi.COMM_WORLD.Abort(status or 1)
        if self.finalizes:
            self.mpi.Finalize()


def _pieces(count: int, item_bytes: int) -> list[slice]:
    size = PIECE_BYTES // item_bytes
    return [slice(start, start + size) for start in range(0, count, size)]


def load_mpi(initialize: bool) -> Any:
    """mpi4py's module, or an error that says what to install."""
    try:
        settings = importlib.import_module("mpi4py").rc
        # Its own exit handler would run in forked processes too.
        settings.initialize, settings.finalize = initialize, False
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the latter if it finds no library
        raise RuntimeError(INSTALL) from error


@functools.cache
def connect() -> Channel:
    """The process's one channel, since MPI can start only once."""
    is_ours = "mpi4py.MPI" not in sys.modules
    mpi = load_mpi(initialize=True)
    if not mpi.Is_initialized():
        mpi.Init_thread()
        is_ours = True
    channel = Channel(mpi, finalizes=is_ours)
    atexit.register(channel.leave)
    if channel.size > 1:
        os.environ[launch.JOINED] = str(channel.pid)
        launch.watch_exit()
    return channel
