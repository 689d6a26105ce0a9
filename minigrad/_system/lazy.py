"""Modules that load on first use, so that a script pays only for those that it needs."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from minigrad import _recording
from minigrad._system import lacking


def load_lazily(package: str, submodules: str, **homes: str) -> list[str]:
    """Give the package these submodules as attributes, and each keyword from the module named.

    The result is all its public names.
    """
    members, names = vars(sys.modules[package]), submodules.split()

    def find(name: str) -> Any:
        if name not in names and name not in homes:
            raise lacking.error(package, name, dir(sys.modules[package]))
        with _recording.using(None):  # the first use may come in the middle of a trace
            module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        return members.setdefault(name, getattr(module, name) if name in homes else module)

    members.update(__getattr__=find, __dir__=lambda: sorted({*members, *names, *homes}))
    return [name for name in dir(sys.modules[package]) if not name.startswith("_")]


def import_extra(name: str, user: str, extra: str, kind: type[ImportError] = ImportError) -> Any:
    """A module of a package that is optional, or an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise kind(
            f"{user} needs {name.partition('.')[0]}, as in the extra `{extra}`: "
            f"pip install 'minigrad[{extra}]'"
        ) from error
