"""The flags that scripts set for GPU libraries. Only those of `cuda.matmul` have an effect."""

from minigrad.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
