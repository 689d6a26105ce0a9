"""Static programs: written down once inside `program_guard`, and then run by an `Executor`."""

from minigrad.static import nn
from minigrad.static._executor import Executor
from minigrad.static._program import (
    Program,
    default_main_program,
    default_startup_program,
    program_guard,
)
from minigrad.static._variables import append_backward, create_global_var, data, gradients

__all__ = [
    "Executor",
    "Program",
    "append_backward",
    "create_global_var",
    "data",
    "default_main_program",
    "default_startup_program",
    "gradients",
    "nn",
    "program_guard",
]
