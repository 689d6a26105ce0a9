"""How cuBLAS and NVRTC are found, with stand-ins for the packages that bring them."""

import sys
from types import SimpleNamespace

import pytest

from minigrad import _C
from minigrad._system import libraries


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """The folder of NVIDIA's wheels, alone on the path, and the files that have been loaded."""
    folder, loaded = tmp_path / "nvidia/cu13/lib", []
    folder.mkdir(parents=True)
    for name in "libnvrtc.so.13", "libnvrtc-builtins.so.13.0", "libnvrtc-builtins.alt.so.13.0":
        (folder / name).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(_C, "_cuda_version", lambda: 13000)
    monkeypatch.setattr(libraries.ctypes, "CDLL", loaded.append)
    return folder, loaded


def pathfinder(name):
    if name != "cublasLt":
        raise RuntimeError("not found")
    return SimpleNamespace(abs_path="/found/libcublasLt.so.13")


@pytest.mark.parametrize("installed", [False, True])
def test_pathfinder_comes_before_the_wheels_folder(wheel, monkeypatch, installed):
    module = SimpleNamespace(load_nvidia_dynamic_lib=pathfinder) if installed else None
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", module)
    folder, loaded = wheel
    assert libraries.find("cublasLt") == ("/found/libcublasLt.so.13" if installed else "")
    assert libraries.find("nvrtc") == str(folder / "libnvrtc.so.13")
    assert loaded == [str(folder / "libnvrtc-builtins.so.13.0")]
