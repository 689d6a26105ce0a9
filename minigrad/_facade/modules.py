"""The modules under `torch`: each shows minigrad's module of that path, and the extra names."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from minigrad import _recording
from minigrad._facade import SITE, extras
from minigrad._system import lacking


def _ours(name: str) -> ModuleType | None:
    """minigrad's private modules have nothing to do with PyTorch's."""
    if "._" in name:
        return None
    parent, _, _ = name.rpartition(".")
    if parent and not hasattr(_ours(parent), "__path__"):
        return None
    path = "minigrad" + name.removeprefix("torch")
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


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
            raise lacking.error(name, member, dir(ours) if ours else ())
        return members.setdefault(member, value)

    # What is there already needs no search, and so costs what it does under minigrad's own name.
    for member, value in vars(ours).items() if ours else ():
        if member in ("__all__", "__doc__") or not (
            member[:2] == "__" or isinstance(value, ModuleType)
        ):
            members[member] = value
    members.update(extras.members(name, dir(ours)), __getattr__=find, __path__=[])
    members["__dir__"] = lambda: sorted({*members, *dir(ours or module.__class__)})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("torch.") and _exists(name):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _fill(module)


def install() -> None:
    spec = ModuleSpec(
        "torch", finder := _Finder(), origin=os.path.join(SITE, "torch.py"), is_package=True
    )
    spec.has_location = True
    sys.meta_path.insert(0, finder)
    _fill(sys.modules.setdefault("torch", importlib.util.module_from_spec(spec)))
