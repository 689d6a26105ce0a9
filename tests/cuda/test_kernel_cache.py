"""What NVRTC has compiled is kept on disk."""

import os
import subprocess
import sys

from distributed.jobs import environment_with_paths

SCRIPT = """
import minigrad
x = minigrad.arange(4.0, device="cuda")
assert minigrad.compile(lambda x: (x * x - 1).relu())(x).tolist() == [0, 0, 3, 8]
"""


def run_with(folder):
    """Gives each file of the cache with its number, which every compilation replaces."""
    settings = {"MINIGRAD_CUDA_KERNELS": str(folder), "MINIGRAD_CUDA_NVRTC": "1"}
    command = [sys.executable, "-P", "-c", SCRIPT]
    subprocess.run(command, env=environment_with_paths() | settings, check=True)
    return {path: path.stat().st_ino for path in folder.glob("*")}


def test_a_second_process_compiles_nothing_unless_the_file_is_damaged(tmp_path):
    first = run_with(tmp_path / "new/folder")
    (path,) = first
    assert run_with(path.parent) == first
    whole = path.read_bytes()
    for damaged in whole[:-1], whole.replace(b"relu(", b"sign("):
        path.write_bytes(damaged)
        assert list(run_with(path.parent)) == [path]
        assert path.read_bytes() == whole


def test_a_folder_that_cannot_be_made_only_costs_the_compiling(tmp_path):
    (tmp_path / "file").touch()
    run_with(tmp_path / "file/kernels")
    assert os.listdir(tmp_path) == ["file"]
