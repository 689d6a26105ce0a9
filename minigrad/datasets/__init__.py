"""Ready-made data sets."""

from minigrad.datasets._mnist import MNIST

__all__ = ["MNIST"]
