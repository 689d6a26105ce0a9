"""Static programs: written down once inside `program_guard`, and then run by an `Executor`."""

import typing as _typing

from minigrad._observing import trust as _trust
from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad.static import nn
from minigrad.static._executor import Executor
from minigrad.static._program import (
    Program,
    default_main_program,
    default_startup_program,
    program_guard,
)
from minigrad.static._variables import append_backward, create_global_var, data, gradients

if _typing.TYPE_CHECKING:
    from minigrad.static._files import load, load_inference_model, save, save_inference_model

_load_lazily(
    __name__,
    "",
    load="_files",
    load_inference_model="_files",
    save="_files",
    save_inference_model="_files",
)

__all__ = [
    "Executor",
    "Program",
    "append_backward",
    "create_global_var",
    "data",
    "default_main_program",
    "default_startup_program",
    "gradients",
    "load",
    "load_inference_model",
    "nn",
    "program_guard",
    "save",
    "save_inference_model",
]


_trust.declare(__name__, _trust.TRUSTED)
