"""The home of `minigrad.utils.data`, under the path that PyTorch uses."""

from minigrad.utils import data

__all__ = ["data"]
