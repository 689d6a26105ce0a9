"""The package as a whole: importing it, checking it, and its public surface."""

import ast
import importlib
import inspect
import multiprocessing
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minigrad
from minigrad import _C
from minigrad._observing import trust
from minigrad._system.lacking import present

PACKAGE = Path(minigrad.__file__).parent


def python(*args, folder=PACKAGE.parent, **environment):
    return subprocess.run(
        [sys.executable, *args],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def test_an_unbuilt_checkout_says_what_to_run(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "minigrad", ignore=shutil.ignore_patterns("*.so", "sample"))
    message = python("-c", "import minigrad", folder=tmp_path).stderr.splitlines()[-1]
    assert message.startswith("ImportError: minigrad's native module has not been built")
    assert "`make`" in message
    assert "`pip install .`" in message


@pytest.mark.parametrize("isa", _C._supported_isas())
def test_check_reports_the_installation_and_trains(isa):
    run = python("-m", "minigrad", "check", MINIGRAD_CPU_ISA=isa, MINIGRAD_NUM_THREADS="3")
    assert run.returncode == 0, run.stderr
    version, instruction_set, threads, devices, cuda, eager, static = run.stdout.splitlines()
    assert version == f"minigrad {minigrad.__version__}"
    assert instruction_set.startswith(f"instruction set: {isa} ")
    assert (threads, devices) == ("threads: 3", "devices: cpu")
    assert ("driver" if minigrad.version.cuda else "this build has no CUDA back end") in cuda
    assert eager.endswith("ok")
    assert static == eager.replace("eager", "static")


@pytest.mark.parametrize("variable", ["MINIGRAD_CPU_ISA", "MINIGRAD_NUM_THREADS"])
def test_a_bad_setting_is_named_at_import(variable):
    run = python("-c", "import minigrad", **{variable: "abacus"})
    assert run.returncode == 1
    assert variable in run.stderr.splitlines()[-1]


def public_members(owner):
    names = dir(owner) if inspect.ismodule(owner) else present(owner, vars(owner))
    return {name for name in names if not name.startswith("_")}


def test_no_module_reaches_over_the_layers_through_the_root():
    """import-linter has to allow the root, which is what it takes `_C` for."""
    modules = {module.name for module in pkgutil.iter_modules(minigrad.__path__)}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_check.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(x.name.startswith("minigrad") for x in node.names), path
            elif isinstance(node, ast.ImportFrom) and node.module == "minigrad":
                assert {x.name for x in node.names} <= modules, path


def test_the_modules_that_a_trace_trusts_by_name_exist():
    assert [name for name in trust._OURS if importlib.util.find_spec(name) is None] == []


def public_modules():
    """Each with what it offers: its `__all__`, or else all that has no underscore."""
    found = [module.name for module in pkgutil.walk_packages(minigrad.__path__, "minigrad.")]
    modules = [importlib.import_module(name) for name in ["minigrad", *found] if "._" not in name]
    names = {module: set(getattr(module, "__all__", public_members(module))) for module in modules}
    names[minigrad.multiprocessing] -= set(multiprocessing.__all__)  # those are Python's to list
    return {module: sorted(own) for module, own in names.items()}


def test_no_name_becomes_public_or_goes_by_accident():
    """The list shows a change to reviewers. Users are promised only what the manual shows."""
    text = Path(__file__).with_name("public_names.txt").read_text()
    listed = {f"{path}.{n}" for path, *names in map(str.split, text.split("\n\n")) for n in names}
    offered = {f"{m.__name__}.{name}" for m, names in public_modules().items() for name in names}
    assert offered == listed


def test_every_public_name_has_a_docstring():
    def undocumented(owner, names, path):
        for name in names:
            member = getattr(owner, name)
            is_described = inspect.isclass(member) or isinstance(member, property)
            if (is_described or inspect.isroutine(member)) and not inspect.getdoc(member):
                yield f"{path}.{name}"
            if inspect.isclass(member):
                yield from undocumented(member, public_members(member), f"{path}.{name}")

    for module, names in public_modules().items():
        assert module.__doc__, module
        assert list(undocumented(module, names, module.__name__)) == []


def test_the_larger_submodules_load_on_first_use_even_in_a_trace():
    code = """
import sys, minigrad as m
assert not {"minigrad.nn", "minigrad.optim", "minigrad.utils.data"} & sys.modules.keys()
assert "nn" in dir(m) and not hasattr(m, "abacus")
print(m.compile(lambda x: m.distributions.Normal(x, 1).mean + m.linalg.norm(x))(m.ones(1)).item())
"""
    run = python("-c", code)
    assert run.stdout == "2.0\n", run.stderr


@pytest.mark.parametrize("name", ["compile", "lr", "nn", "optim.LBFGS", "static", "utils.data"])
def test_any_submodule_can_be_the_first(name):
    assert python("-c", f"import minigrad; minigrad.{name}").stderr == ""
