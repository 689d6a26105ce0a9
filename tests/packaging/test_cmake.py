"""The C++ package, built from the sdist without Python, and then moved."""

import os
import re
import shutil
import sys

import numpy as np
import pytest


@pytest.fixture(scope="module")
def built(place, sdist):
    source = place.unpack(sdist)
    build = source / "build/core"
    werror = f"-DMINIGRAD_WERROR={os.environ.get('MINIGRAD_WERROR', 'OFF')}"
    place.cmake("-S", source, "-B", build, "-DMINIGRAD_PYTHON=OFF", "-DMINIGRAD_CUDA=OFF", werror)
    place.cmake("--build", build)
    place.cmake("--test-dir", build, "--no-tests=error", "-R", "core_baseline", tool="ctest")
    place.cmake("--install", build, "--prefix", "first")
    shutil.copytree(source / "examples/cpp", place.folder / "example")
    shutil.rmtree(source)
    (place.folder / "first").rename(place.folder / "second home")
    return place


def configure(place, project, status=0):
    options = (
        f"-DCMAKE_PREFIX_PATH={place.folder / 'second home'}",
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror",
    )
    return place.cmake("-S", project, "-B", f"{project}/build", *options, status=status)


def variant(place, name, file, old, new):
    """A copy of the example with one change."""
    folder = place.folder / name
    shutil.copytree(place.folder / "example", folder, ignore=shutil.ignore_patterns("build"))
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    return name


def test_the_example_trains(built):
    configure(built, "example")
    built.cmake("--build", "example/build")
    report = built.run("example/build/spirals")
    assert float(re.search(r"test accuracy: (.+)", report)[1]) > 0.95
    assert "no CUDA back end" in built.run("example/build/spirals", "cuda", status=1)


def test_only_the_name_minigrad_comes_onto_the_include_path(built):
    home = built.folder / "second home"
    assert os.listdir(home / "include") == ["minigrad"]
    (targets,) = home.glob("**/minigrad-targets.cmake")
    assert 'INTERFACE_INCLUDE_DIRECTORIES "${_IMPORT_PREFIX}/include"\n' in targets.read_text()


def test_another_version_is_refused(built):
    project = variant(built, "older", "CMakeLists.txt", "minigrad 0.1", "minigrad 0.0")
    assert "compatible with requested version" in " ".join(configure(built, project, 1).split())


def test_a_program_that_does_not_initialize_is_told_so(built):
    project = variant(built, "hasty", "spirals.cpp", "mg::initialize();", "")
    configure(built, project)
    built.cmake("--build", "hasty/build")
    assert "call mg::initialize()" in built.run("hasty/build/spirals", status=1)


def test_the_example_reads_digits_with_no_python(built, root):
    """Digit n is a bright row n here, which a model soon learns."""
    labels = np.random.default_rng(0).integers(0, 10, 2000, np.uint8)
    images = np.zeros((len(labels), 28, 28), np.uint8)
    images[range(len(labels)), 4 + 2 * labels] = 255
    for part in "train", "t10k":
        for name, x in ("images-idx3", images), ("labels-idx1", labels):
            header = bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes()
            (built.folder / f"{part}-{name}-ubyte").write_bytes(header + x.tobytes())
    built.run(sys.executable, root / "examples/mnist.py", "--data", ".", "--save", "model")
    configure(built, "example")
    built.cmake("--build", "example/build")
    digits = built.folder / "example/build/digits"
    assert built.run(digits, "model", "t10k-images-idx3-ubyte").strip() == "".join(map(str, labels))
    assert "not a safetensors" in built.run(digits, *["t10k-images-idx3-ubyte"] * 2, status=1)
    assert digits.stat().st_size < 10e6 and b"libpython" not in digits.read_bytes()
