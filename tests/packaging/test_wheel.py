"""The CPU wheel: what it holds, its types, and the processors that it runs on."""

import platform
import re
import shutil
import sys
import zipfile

import pytest
from packaging.metadata import Metadata

USER_FILE = """\
import minigrad
from minigrad import nn, optim


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x: minigrad.Tensor) -> minigrad.Tensor:
        return minigrad.relu(self.layer(x))


net = Net()
optimizer = optim.Adam(net.parameters(), lr=0.1)
loss = minigrad.nn.functional.mse_loss(net.forward(minigrad.randn(3, 4)), minigrad.ones(3, 2))
loss.backward()
optimizer.step()
rank: str = loss.dim()
minigrad.nn.Linear("four", 2)
columns: int = (2 * loss + 1).clamp_(min=0).flatten(end_dim=-1).squeeze((0,)).size(0)
minigrad.cat((loss, loss), dim=0).to(minigrad.device("cuda", 0))
loss.flatten(1.5)
loss.clamp_(least=0)
loss.exp_(1)
loss + "one"
minigrad.device(1.5)
"""


@pytest.fixture(scope="module")
def installed(place, wheel):
    place.install(wheel, "numpy<2.4")  # later ones need SSE4.2 themselves
    return place


def test_it_installs_and_trains(installed):
    assert "this build has no CUDA back end" in installed.check()


def test_it_is_under_ten_megabytes(wheel):
    assert wheel.stat().st_size < 10_000_000


def test_it_holds_the_package_one_native_module_and_the_licences(root, wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    files = (path for path in root.glob("minigrad/**/*") if path.is_file())
    sources = {str(path.relative_to(root)) for path in files if path.suffix not in (".pyc", ".so")}
    sources.add("minigrad/_C.pyi")  # which the checkout has only after a build
    assert {"minigrad/py.typed"} <= sources <= held
    (module,) = (name for name in held - sources if ".dist-info/" not in name)
    assert re.fullmatch(r"minigrad/_C\.[\w-]+\.so", module)
    licences = {name.partition(".dist-info/licenses/")[2] for name in held} - {""}
    assert licences == {"LICENSE", "minigrad/datasets/sample/README.md"}


def test_its_metadata_is_valid(installed):
    (path,) = installed.package().parent.glob("minigrad-*.dist-info/METADATA")
    metadata = Metadata.from_email(path.read_bytes(), validate=True)
    assert installed.check().startswith(f"minigrad {metadata.version}\n")
    assert metadata.license_expression == "Apache-2.0 AND CC-BY-SA-3.0"
    assert metadata.description.startswith("# minigrad")
    assert platform.python_version() in metadata.requires_python
    assert {needed.name for needed in metadata.requires_dist if not needed.marker} == {
        "numpy",
        "PyYAML",
        "tqdm",
    }


def test_the_sample_of_mnist_loads(installed):
    code = "from minigrad.datasets import MNIST; print(len(MNIST.sample(train=False)))"
    assert installed.run(installed.python, "-c", code) == "1000\n"


def test_mypy_finds_the_mistakes_in_a_users_file_and_no_others(installed):
    (installed.folder / "user.py").write_text(USER_FILE)
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", installed.python
    report = installed.run(*mypy, "user.py", status=1)
    found = re.findall(r"^(\S+): error: .*\[(\S+)\]$", report, re.MULTILINE)
    assert found == [
        ("user.py:19", "assignment"),
        ("user.py:20", "arg-type"),
        ("user.py:23", "arg-type"),
        ("user.py:24", "call-arg"),
        ("user.py:25", "call-arg"),
        ("user.py:26", "operator"),
        ("user.py:27", "arg-type"),
    ], report


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_the_module_needs_only_the_libraries_of_c_and_cpp(installed):
    (module,) = installed.package().glob("_C.*.so")
    dynamic = installed.run("readelf", "--dynamic", module)
    needed = set(re.findall(r"\(NEEDED\).*\[(?!ld-linux)(.+?)\.so", dynamic))
    assert {"libc"} <= needed <= {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}
    assert not re.search(r"\((RPATH|RUNPATH)\)", dynamic)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
@pytest.mark.parametrize(
    ("processor", "isa"),
    [
        ("qemu64", "baseline"),  # SSE3
        ("Nehalem", "baseline"),  # SSE4.2
        ("SandyBridge", "baseline"),  # AVX
        ("Haswell", "avx2"),
    ],
)
def test_it_trains_on_an_older_processor(installed, processor, isa):
    # That variable would make NumPy's BLAS use the instructions of the real processor.
    emulator = "qemu-x86_64", "-cpu", processor, "-U", "OPENBLAS_CORETYPE"
    assert f"instruction set: {isa} " in installed.check(*emulator)
