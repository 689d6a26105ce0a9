"""The modules under `torch`: each shows minigrad's module of that path, and the extra names."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from minigrad import _recording
from minigrad._facade import extras
from minigrad._system import lacking

_FILES = {f"{home}.{file}" for home, files in extras.FILES.items() for file in files.split()}


def _ours(name: str) -> ModuleType | None:
    """minigrad's private modules have nothing to do with PyTorch's, apart from one."""
    if "._" in name and name != "torch.utils._pytree":
        return None
    parent, _, _ = name.rpartition(".")
    if name in _FILES:
        return _ours(parent)
    if parent and (parent in _FILES or not hasattr(_ours(parent), "__path__")):
        return None
    path = "minigrad" + name.removeprefix("torch")
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


def _known(name: str) -> list[str]:
    return dir(ours) if (ours := _ours(name)) else []


def _exists(name: str) -> bool:
    return name in extras.MODULES or _ours(name) is not None


def _fill(module: ModuleType) -> None:
    name, ours, members = module.__name__, _ours(module.__name__), vars(module)

    def find(member: str) -> Any:
        with _recording.using(None):  # the first use may come in the middle of a trace
            if member.isidentifier() and _exists(path := f"{name}.{member}"):
                return importlib.import_module(path)
            value = getattr(ours, member, module) if not member.startswith("__") else module
        if isinstance(value, ModuleType):
            raise lacking.error(name, member, _known(name))
        return members.setdefault(member, value)

    # What is there already needs no search, and so costs what it does under minigrad's own name.
    for member, value in vars(ours).items() if ours else ():
        if member in ("__all__", "__doc__") or not (
            member[:2] == "__" or isinstance(value, ModuleType)
        ):
            members[member] = value
    members.update(extras.members(name, _known(name)), __getattr__=find, __path__=[])
    members["__dir__"] = lambda: sorted({*members, *_known(name)})
    # Importing such a file later would put it in place of the function that has its name.
    for file in members.keys() & extras.FILES.get(name, "").split():
        path = f"{name}.{file}"
        _fill(sys.modules.setdefault(path, importlib.util.module_from_spec(ModuleSpec(path, None))))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("torch."):
            return None
        if _exists(name):
            return ModuleSpec(name, self, is_package=True)
        if sys._getframe(2).f_globals["__name__"] != "importlib.util":  # which only asks
            parent, _, member = name.rpartition(".")
            raise ModuleNotFoundError(lacking.message(parent, member, _known(parent)), name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _fill(module)


def install(torch: ModuleType) -> None:
    sys.meta_path.insert(0, _Finder())
    _fill(torch)
