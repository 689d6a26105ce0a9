"""Optimizers, and in `lr_scheduler` PyTorch's schedulers for them."""

import typing as _typing

from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad.optim._first_order import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from minigrad.optim.optimizer import Optimizer

if _typing.TYPE_CHECKING:
    from minigrad.optim import lr_scheduler
    from minigrad.optim._lbfgs import LBFGS

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]

_load_lazily(__name__, "lr_scheduler", LBFGS="_lbfgs")
