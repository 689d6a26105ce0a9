"""Joining the job's one group of processes."""

from __future__ import annotations

import importlib.util
import math
import os
from datetime import timedelta
from typing import Any, NoReturn

from minigrad._observing import trust
from minigrad._system import launch
from minigrad.distributed import _channel

_backend: str | None = None  # set while the group exists


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether this process has joined a group."""
    return _backend is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Join the job that mpiexec or srun started. Without a launcher, it is a group of one.

    Every `backend` means MPI, which finds the other ranks by itself. So `world_size` and `rank` are
    only checked, and the arguments that say where to meet are ignored. A collective raises if it
    waits for longer than `timeout`; by default it waits as long as the others live.
    """
    global _backend
    if _backend is not None:
        raise RuntimeError("init_process_group: a group exists; call destroy_process_group() first")
    name = "mpi" if backend is None else str(backend).lower()
    if any(part.split(":")[-1] not in ("mpi", "gloo", "nccl") for part in name.split(",")):
        raise ValueError(f"init_process_group: expected 'mpi', 'gloo' or 'nccl', got {backend!r}")
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"init_process_group: expected a timedelta as timeout, got {timeout!r}")
    if launch.is_child_of_rank():
        raise RuntimeError(
            "init_process_group: a process that a rank has started cannot join the job. If this is "
            "a DataLoader's worker, put the script's work under `if __name__ == '__main__':`"
        )
    size = launched_size()
    if size > 1 and ("TORCHELASTIC_RUN_ID" in os.environ or not launch.place()):
        raise RuntimeError(
            f"init_process_group: WORLD_SIZE is {size}, but MPI cannot join processes that "
            f"torchrun or a script has started. Use `mpiexec -n {size} python ...`"
        )
    channel = _channel.connect()
    if channel.size < size:
        raise RuntimeError(
            f"init_process_group: {size} ranks were launched, but MPI sees {channel.size}. Use the "
            "mpiexec of the MPI library that mpi4py loads, or give srun --mpi=pmix or --mpi=pmi2"
        )
    for what, given, real in ("world_size", world_size, channel.size), ("rank", rank, channel.rank):
        if given not in (-1, None, real):
            raise ValueError(
                f"init_process_group: got {what}={given!r}, but this is rank {channel.rank} of "
                f"{channel.size}. Ranks are started by `mpiexec -n COUNT python ...`"
            )
    channel.timeout = math.inf if timeout is None else timeout.total_seconds()
    _backend, launch.group = name, (channel.rank, channel.size)


def destroy_process_group(group: None = None) -> None:
    """Leave the group. It can be joined again."""
    global _backend
    channel_of(group)
    _backend = launch.group = None


def new_group(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise NotImplementedError: the only group is that of all ranks."""
    raise NotImplementedError("subgroups are not supported: the only group is that of all ranks")


class group:
    """`group.WORLD` stands for all ranks, as None does."""

    WORLD = None


def channel_of(group: None = None) -> _channel.Channel:
    if group is not None:
        new_group()
    launch.joined()
    return _channel.connect()


def get_rank(group: None = None) -> int:
    """This process's number, from 0."""
    return channel_of(group).rank


def get_world_size(group: None = None) -> int:
    """The number of ranks."""
    return channel_of(group).size


def get_backend(group: None = None) -> str:
    """The name that `init_process_group` was given, or "mpi"."""
    channel_of(group)
    return str(_backend)


def launched_size() -> int:
    """The number of ranks that a launcher has started, without loading MPI; 1 if there is none."""
    if launch.is_child_of_rank():
        return 1
    if "TORCHELASTIC_RUN_ID" not in os.environ and (place := launch.place()):
        return place.world_size
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and "RANK" in os.environ else 1


def local_rank() -> int:
    """This rank's number among those on its machine."""
    return place.local_rank if (place := launch.place()) else 0


trust.declare(__name__, trust.OBSERVED)
