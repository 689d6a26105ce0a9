"""Libraries for PyTorch give the same values and gradients under `python -m minigrad run`."""

import functools
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).with_name("libraries")
CASES = [
    pytest.param(file, name, id=f"{file.stem.removeprefix('with_')}-{name.removeprefix('case_')}")
    for file in sorted(FOLDER.glob("with_*.py"))
    for name in re.findall(r"^def (case_\w+)", file.read_text(), re.MULTILINE)
]


@functools.cache
def results(file, is_minigrad):
    launcher = ["-m", "minigrad", "run"] if is_minigrad else []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, FOLDER / "sides.py", file, "results"]
        child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        was_minigrad, found = pickle.loads(Path(folder, "results").read_bytes())
    assert was_minigrad == is_minigrad
    return found


def assert_same(ours, theirs, limits, path):
    if isinstance(theirs, dict | list):
        keys = list(theirs) if isinstance(theirs, dict) else range(len(theirs))
        assert type(ours) is type(theirs) and len(ours) == len(theirs), path
        for key in keys:
            assert_same(ours[key], theirs[key], limits, f"{path}[{key!r}]")
    elif isinstance(theirs, np.ndarray | np.floating | float):
        np.testing.assert_allclose(ours, theirs, **limits, err_msg=path, strict=True)
    else:
        assert ours == theirs, path


@pytest.mark.parametrize(("file", "name"), CASES)
def test_it_agrees_with_pytorch(file, name):
    (theirs, limits, their_error), (ours, _, error) = (
        results(file, x)[name] for x in (False, True)
    )
    assert their_error is None, their_error
    assert error is None, error
    assert pickle.loads(theirs) is not None
    assert_same(pickle.loads(ours), pickle.loads(theirs), limits, name)
