"""Making `import torch` give minigrad, for scripts and libraries that are written for PyTorch.

The folder `site` has a module `torch` and its package metadata. With that first on the path, and in
PYTHONPATH, every kind of child process finds it too.
"""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
from types import ModuleType
from typing import NoReturn

from minigrad._observing import trust

SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def _pass_to_children() -> None:
    if sys.flags.ignore_environment:
        raise RuntimeError("Python's options -E and -I would keep minigrad from child processes")
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([SITE, *paths]))


def as_torch() -> ModuleType:
    """Make `import torch` give minigrad, here and in child processes, and return that module.

    Call it before anything imports PyTorch itself.
    """
    if (torch := sys.modules.get("torch")) and os.path.dirname(torch.__file__ or "") != SITE:
        raise RuntimeError(
            "as_torch: PyTorch has been imported already. Restart Python, and call as_torch() first"
        )
    _pass_to_children()
    sys.path[:] = [SITE, *(path for path in sys.path if path != SITE)]
    return importlib.import_module("torch")


def run(arguments: list[str]) -> NoReturn:
    """Replace this process by Python with these arguments, and with the options that it had."""
    _pass_to_children()
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        options.append("-u")
    os.execv(sys.executable, [sys.executable, *options, *arguments])


trust.declare(__name__, trust.TRUSTED)
