"""Optimizers."""

from minigrad.optim._first_order import SGD, Adam
from minigrad.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "Optimizer"]
