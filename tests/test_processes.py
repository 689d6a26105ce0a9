"""Forks, threads, the environment and memory. csrc/tests covers the quotas of cgroups."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import minigrad as m


def run(code, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MINIGRAD_")}
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(m.__file__).parent.parent,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_a_forked_child_repeats_a_threaded_sum():
    code = """
import os, minigrad
x = minigrad.ones(4_000_000)
assert x.sum() == 4_000_000
if os.fork() == 0:
    os._exit(0 if x.sum() == 4_000_000 else 1)
print(os.wait()[1], x.sum().item())
"""
    assert run(code, MINIGRAD_NUM_THREADS="3").stdout == "0 4000000.0\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has affinities")
def test_the_thread_count_follows_the_affinity():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import minigrad
print(minigrad.get_num_threads())
"""
    assert run(code).stdout == "1\n"


@pytest.mark.parametrize("variable", ["MINIGRAD_NUM_THREADS", "MINIGRAD_CPU_ISA"])
def test_a_bad_setting_is_named_at_import(variable):
    done = run("import minigrad", **{variable: "many"})
    assert done.returncode == 1 and variable in done.stderr and "'many'" in done.stderr


def test_exit_is_clean_while_tensors_are_alive():
    code = """
import numpy, minigrad
x = minigrad.from_numpy(numpy.ones(100_000)).requires_grad_()
(x * x).sum().backward(create_graph=True)
x.me = x
"""
    done = run(code)
    assert (done.returncode, done.stderr) == (0, "")


def test_python_threads_compute_side_by_side():
    def work(i):
        x = m.full((300, 300), float(i), requires_grad=True)
        (x @ x).sum().backward()
        return x.grad[0, 0].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == [600 * i for i in range(16)]


def test_a_tensor_that_is_too_large_gives_its_size():
    with pytest.raises(m.OutOfMemoryError, match="4000000000000 bytes"):
        m.zeros(10**6, 10**6)
    with pytest.raises(RuntimeError, match=r"\(4294967296, 4294967296\) is too large"):
        m.zeros(2**32, 2**32)
