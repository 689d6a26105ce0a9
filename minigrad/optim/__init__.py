"""Optimizers, and in `lr_scheduler` PyTorch's schedulers for them."""

from minigrad.optim import lr_scheduler
from minigrad.optim._first_order import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from minigrad.optim._lbfgs import LBFGS
from minigrad.optim.optimizer import Optimizer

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
