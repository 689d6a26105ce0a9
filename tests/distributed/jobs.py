"""Running MPI jobs from tests. A job costs about a second, so one job makes many checks.

A file of tests can be its own script:

    def check_ranks_are_numbered():
        assert dist.get_rank() < dist.get_world_size()

    @pytest.mark.parametrize("name", jobs.checks_in(globals()))
    def test_on_two_ranks(name):
        jobs.results(__file__, 2, name)

    if __name__ == "__main__":
        jobs.serve(globals())
"""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import minigrad
import minigrad.distributed as dist
from minigrad.distributed import _starting

PATHS = [Path(minigrad.__file__).parent.parent, Path(__file__).parent.parent]


@functools.cache
def mpiexec():
    """Asked of another process, since this one's tests need MPI to be unloaded."""
    code = f"import {_starting.__name__} as starting; print(*starting.launcher(), sep='\\n')"
    child = run(None, "-c", code, cwd=PATHS[0])  # the checkout may have no module built
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines()


def environment_with_paths():
    """An environment in which a script finds this build and the tests, and all that we find."""
    paths = [*map(str, PATHS), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def start(ranks, *arguments, cwd=None, **environment):
    """Start Python with these arguments on each rank, or with `ranks=None` without a launcher."""
    launcher = [] if ranks is None else [*mpiexec(), "-n", str(ranks)]
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment_with_paths() | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(job, timeout=120):
    """The job's CompletedProcess. One that hangs is ended, and fails the test."""
    with job:
        try:
            output = job.communicate(timeout=timeout)
        except BaseException:
            job.terminate()  # the launcher then kills the ranks
            raise
    return subprocess.CompletedProcess(job.args, job.returncode, *output)


def run(ranks, *arguments, timeout=120, **options):
    return finish(start(ranks, *arguments, **options), timeout)


def checks_in(namespace):
    return [name for name in namespace if name.startswith("check_")]


def serve(namespace):
    """On each rank: join the group, call every `check_*` function, and save what came of it."""
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # as in pyproject.toml
    dist.init_process_group()
    rank, outcomes = dist.get_rank(), {}
    for name in checks_in(namespace):
        try:
            outcomes[name] = namespace[name](), None
        except BaseException:  # pytest's own failures are no Exceptions
            outcomes[name] = None, f"on rank {rank}:\n{traceback.format_exc()}"
        # After a failure on one rank, this makes the others fail too, until all are in step again.
        while not _all_have_finished(name):
            pass
    Path(sys.argv[1], str(rank)).write_bytes(pickle.dumps(outcomes))


def _all_have_finished(name):
    if not dist.is_initialized():
        dist.init_process_group()
    try:
        dist._group.channel_of().meet(f"the end of {name}")
    except RuntimeError as error:
        if "All ranks must" not in str(error):
            raise
        return False
    return True


@functools.cache
def _outcomes(script, ranks):
    with tempfile.TemporaryDirectory() as folder:
        done = run(ranks, script, folder)
        return done, [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())]


def results(script, ranks, name):
    """What that check returned on each rank; fails if it raised. The script's job runs once."""
    done, outcomes = _outcomes(script, ranks)
    assert done.returncode == 0, done.stdout + done.stderr
    values, errors = zip(*(outcome[name] for outcome in outcomes), strict=True)
    assert not any(errors), "\n".join(filter(None, errors))
    return list(values)
