"""How jobs start and end. A rank that would hang sleeps for longer than a test waits."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import jobs

import minigrad.distributed as dist
from minigrad._system import launch
from minigrad.distributed import _group, _starting

IMPORTS = """
import datetime, os, signal, sys, time
import minigrad, minigrad.distributed as dist
rank = int(os.environ["RANK"])
"""
JOIN = "dist.init_process_group(); dist.barrier()\n"

SCRIPTS = {
    "raises": JOIN + "time.sleep(999) if rank == 0 else {}['lost key']",
    "exits": JOIN + "time.sleep(999) if rank == 0 else sys.exit(3)",
    "is killed": JOIN + "dist.barrier() if rank == 0 else os.kill(os.getpid(), signal.SIGKILL)",
    "raises before joining": "dist.init_process_group() if rank == 0 else {}['lost key']",
    "leaves": JOIN + "if rank == 0: minigrad.compile(dist.all_reduce)(minigrad.ones(999))",
    "all exit": JOIN + "print(rank, end=''); sys.exit(143)",
    "times out": """
dist.init_process_group(timeout=datetime.timedelta(seconds=0.1))
dist.barrier() if rank == 0 else time.sleep(999)
""",
    "outlives": JOIN
    + """
try:
    sys.exit(2)
except SystemExit as error:
    assert error.code == 2
import warnings; warnings.filterwarnings("ignore", ".*use of fork")
if os.fork() == 0:
    sys.exit(5)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 5
dist.barrier()
if rank == 0:
    time.sleep(dist._channel._GRACE_SECONDS + 0.5)
    print("finished")
""",
}


@pytest.fixture(scope="module")
def ended():
    """The jobs mostly wait, so several run at a time."""
    with ThreadPoolExecutor(4) as pool:
        futures = {k: pool.submit(jobs.run, 2, "-c", IMPORTS + v) for k, v in SCRIPTS.items()}
        yield lambda name: futures[name].result()


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("raises", 1, "KeyError: 'lost key'"),
        ("raises before joining", 1, "KeyError: 'lost key'"),
        ("exits", 3, "Rank 1 exited with status 3"),
        ("leaves", 1, "with shape (999,), but rank 1 exited"),
        ("times out", 1, "barrier(): the other ranks took more than 0.1 s"),
    ],
)
def test_one_rank_ends_the_job_with_its_error(ended, name, status, words):
    assert words in ended(name).stderr and ended(name).returncode == status


def test_a_killed_rank_ends_the_job(ended):
    assert ended("is killed").returncode != 0


def test_ranks_that_fail_together_end_tidily(ended):
    done = ended("all exit")
    ours = re.sub(r"(?s)-{70,}\n.*?-{70,}\n", "", done.stderr)  # Open MPI frames its own reports
    assert (done.returncode, ours) == (143, "")
    assert sorted(done.stdout) == ["0", "1"]


def test_a_rank_may_outlive_the_others_and_neither_a_fork_nor_a_caught_exit_ends_the_job(ended):
    done = ended("outlives")
    assert (done.returncode, done.stdout, done.stderr) == (0, "finished\n", "")


STARTS_ITSELF = """
import os, sys, minigrad.distributed as dist
from minigrad.distributed._starting import start
if dist._group.launched_size() == 1:
    start(2)
assert "mpi4py" not in sys.modules
dist.init_process_group()
assert [os.environ["RANK"], os.environ["WORLD_SIZE"]] == [str(dist.get_rank()), "2"]
sys.stdout.write(f"{dist.get_rank()}/{dist.get_world_size()}:{eval(sys.argv[1])} ")
"""


def test_a_script_can_start_its_own_ranks_and_each_may_use_all_its_cores():
    cores = "len(os.sched_getaffinity(0))" if hasattr(os, "sched_getaffinity") else "os.cpu_count()"
    done = jobs.run(None, "-c", STARTS_ITSELF, cores)
    assert sorted(done.stdout.split()) == [f"{rank}/2:{eval(cores)}" for rank in (0, 1)]


@pytest.mark.parametrize("is_step", [True, False], ids=["srun", "sbatch"])
def test_the_one_task_of_a_slurm_job_starts_ranks_on_its_own_machine(tmp_path, is_step):
    (tmp_path / "srun").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "srun").chmod(0o755)
    slurm = {"JOBID": "77", "JOB_ID": "77", "NODELIST": "localhost", "JOB_NODELIST": "localhost"}
    slurm |= dict.fromkeys(["NTASKS", "NNODES", "TASKS_PER_NODE"], "1")
    slurm |= dict.fromkeys(["PROCID", "LOCALID", "NODEID"], "0")
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    if is_step:
        slurm |= {"STEP_NUM_TASKS": "1", "STEP_TASKS_PER_NODE": "1", "STEP_ID": "0", "STEPID": "0"}
        variables |= {"PMI_RANK": "0", "PMI_SIZE": "1", "PMI_FD": "99", "PMIX_RANK": "0"}
    variables |= {f"SLURM_{name}": value for name, value in slurm.items()}
    done = jobs.run(None, "-c", STARTS_ITSELF, "os.environ['SLURM_JOB_ID']", **variables)
    assert sorted(done.stdout.split()) == ["0/2:77", "1/2:77"], done.stderr


def test_an_interactive_session_cannot_start_ranks(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with pytest.raises(RuntimeError, match=r"interactive session.*mpiexec -n 2"):
        _starting.start(2)


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


BATCH = {"SLURM_PROCID": "4", "SLURM_NTASKS": "9", "SLURM_LOCALID": "0", "SLURM_NODEID": "2"}
STEP = BATCH | {"SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_TASKS_PER_NODE": "2(x2),3"}
OPEN_MPI = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (BATCH, None),
        (STEP, (4, 7, 0, 3)),
        (STEP | {"PMI_RANK": "4", "PMI_SIZE": "7"}, (4, 7, 0, 3)),
        (STEP | {f"OMPI_COMM_WORLD_{k}": v for k, v in OPEN_MPI.items()}, (3, 4, 1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_place(environment, variables, place):
    environment.update(variables)
    assert launch.place() == place and _group.launched_size() == (place[1] if place else 1)


@pytest.mark.parametrize(
    "variables",
    [STEP, {"SLURM_STEP_NUM_TASKS": "1"} | {f"OMPI_COMM_WORLD_{k}": "1" for k in OPEN_MPI}],
)
def test_a_rank_cannot_start_ranks(environment, monkeypatch, variables):
    environment.update(variables)
    monkeypatch.setattr(sys, "argv", ["-c"])
    with pytest.raises(RuntimeError, match="part of a job"):
        _starting.start(2)


def test_root_is_told_what_open_mpi_needs(environment, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["-c"])
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(_starting, "launcher", lambda: ["/no/mpiexec", "--oversubscribe"])
    with pytest.raises(RuntimeError, match="AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"):
        _starting.start(2)


def test_a_child_of_a_rank_is_no_rank(environment):
    environment.update(STEP | {launch.JOINED: str(os.getppid())})
    assert _group.launched_size() == 1
    with pytest.raises(RuntimeError, match="that a rank has started"):
        dist.init_process_group()


def test_torchrun_is_pointed_to_mpiexec(environment):
    environment.update(RANK="0", WORLD_SIZE="4", TORCHELASTIC_RUN_ID="none")
    with pytest.raises(RuntimeError, match="mpiexec -n 4"):
        dist.init_process_group("nccl")


def test_without_mpi_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert not dist.is_available()
    with pytest.raises(RuntimeError, match="pip install mpi4py mpich"):
        dist._channel.connect.__wrapped__()
