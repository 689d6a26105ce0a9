"""The flags that scripts set for GPU libraries. They can be assigned, and change nothing."""

from minigrad.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
