"""Static programs: written down once inside `program_guard`, and then run by an `Executor`."""

import typing as _typing

from minigrad._observing import trust as _trust
from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad.static import nn as nn
from minigrad.static._executor import Executor as Executor
from minigrad.static._program import Program as Program
from minigrad.static._program import default_main_program as default_main_program
from minigrad.static._program import default_startup_program as default_startup_program
from minigrad.static._program import program_guard as program_guard
from minigrad.static._variables import append_backward as append_backward
from minigrad.static._variables import create_global_var as create_global_var
from minigrad.static._variables import data as data
from minigrad.static._variables import gradients as gradients

if _typing.TYPE_CHECKING:
    from minigrad.static._files import load as load
    from minigrad.static._files import load_inference_model as load_inference_model
    from minigrad.static._files import save as save
    from minigrad.static._files import save_inference_model as save_inference_model
else:
    __all__ = _load_lazily(
        __name__,
        "",
        load="_files",
        load_inference_model="_files",
        save="_files",
        save_inference_model="_files",
    )

_trust.declare(__name__, _trust.TRUSTED)
