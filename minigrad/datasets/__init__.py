"""Ready-made data sets."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.datasets._mnist import MNIST, FashionMNIST

__all__ = ["MNIST", "FashionMNIST"]


_explain_in_module(__name__)
