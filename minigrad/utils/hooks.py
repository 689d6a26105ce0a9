"""PyTorch's path to the handle of a hook."""

from minigrad.autograd._handles import RemovableHandle

__all__ = ["RemovableHandle"]
