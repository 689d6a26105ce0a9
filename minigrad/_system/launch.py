"""This process's place in a job, and how it exits from one. Nothing here loads MPI."""

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import Any, NamedTuple, NoReturn

# Holds the process id of a rank that has joined. Its children inherit the launcher's variables too.
JOINED = "MINIGRAD_RANK_PID"

_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_MPICH = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
# A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun describes a step.
_SLURM = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"]


class Place(NamedTuple):
    """Each field is named after the variable that torchrun sets."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def _tasks_on_this_node() -> int:
    counts: list[int] = []
    for run in os.environ["SLURM_STEP_TASKS_PER_NODE"].split(","):  # as in "2(x3),1"
        tasks, _, nodes = run.rstrip(")").partition("(x")
        counts += [int(tasks)] * int(nodes or 1)
    return counts[int(os.environ["SLURM_NODEID"])]


def place() -> Place | None:
    """None unless mpiexec or srun has started this process. mpiexec may itself run under srun."""
    for names in _OPEN_MPI, _MPICH, _SLURM:
        try:
            numbers = [int(os.environ[name]) for name in names]
            return Place(*numbers, *([_tasks_on_this_node()] if names is _SLURM else []))
        except (LookupError, ValueError):
            continue
    return None


group: tuple[int, int] | None = None  # this rank and the number of ranks, while it is in a group


def joined() -> tuple[int, int]:
    if group is None:
        raise ValueError("there is no process group; call init_process_group() first")
    return group


def is_lone_task() -> bool:
    """Whether srun has started this process alone, as it does an interactive shell."""
    is_under_mpiexec = _OPEN_MPI[-1] in os.environ or _MPICH[-1] in os.environ
    return os.environ.get(_SLURM[1]) == "1" and not is_under_mpiexec


def is_child_of_rank() -> bool:
    """Whether this is a process, such as a DataLoader's worker, that a rank has started."""
    return JOINED in os.environ and os.environ[JOINED] != str(os.getpid())


class _Exit(SystemExit):
    """What `sys.exit` raises on a rank, since Python tells exit handlers nothing of the status."""

    uncaught: Any = None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:  # the interpreter itself asks
            _Exit.uncaught = value
        return value


def _exit(status: Any = None, /) -> NoReturn:
    kind = _Exit if threading.current_thread() is threading.main_thread() else SystemExit
    raise kind() if status is None else kind(status)


def watch_exit() -> None:
    """Let `exit_status` see calls of `sys.exit`."""
    sys.exit = _exit


def exit_status() -> tuple[int, str]:
    """For an exit handler: the status, and in words the cause of a failure."""
    if isinstance(code := _Exit.uncaught, int):
        return code % 256, f"status {code}" if code else ""
    if code is not None:
        return 1, repr(code)
    error = getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
    return (0, "") if error is None else (1, repr(error))


def flush_output() -> None:
    """Save what has been printed, before the process is ended or replaced."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()


def _report_early_failure(pid: int, launcher: int, identity: os.stat_result) -> None:
    """MPICH's mpiexec would let the others wait for ever for a rank that fails before it joins."""
    status, _ = exit_status()
    if status and os.getpid() == pid and JOINED not in os.environ:
        flush_output()
        time.sleep(0.5)  # the others may be about to report the same
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(launcher), identity):
                os.write(launcher, b"cmd=abort exitcode=%d\n" % status)  # PMI's word for MPI_Abort


if _place := place():
    # A process that a rank has started inherits RANK.
    if _place.world_size > 1 and "RANK" not in os.environ and _MPICH[-1] in os.environ:
        with contextlib.suppress(LookupError, ValueError, OSError):
            _socket = int(os.environ["PMI_FD"])
            atexit.register(_report_early_failure, os.getpid(), _socket, os.fstat(_socket))
            watch_exit()
    for _name, _number in _place._asdict().items():
        os.environ.setdefault(_name.upper(), str(_number))
