"""The examples on a GPU, run as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import minigrad

pytestmark = pytest.mark.hardware


def last_line_of(name, *args):
    run = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples" / name, *args],
        env={**os.environ, "PYTHONPATH": str(Path(minigrad.__file__).parents[1])},
        capture_output=True,
        encoding="utf-8",
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()[-1]


@pytest.mark.parametrize("mode", ["eager", "static", "compile"])
def test_mnist_learns_the_sample(mode):
    line = last_line_of("mnist.py", "--device", "cuda", "--mode", mode)
    assert float(line.removeprefix("test accuracy: ").removesuffix("%")) >= 95


def test_the_cupy_kernels_agree_with_the_composed_form():
    assert "agree" in last_line_of("cupy_kernel.py")
