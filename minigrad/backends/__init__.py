"""The flags that scripts set for GPU libraries. Only those of `cuda.matmul` have an effect."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.backends import cpu, cuda, cudnn, mps

__all__ = ["cpu", "cuda", "cudnn", "mps"]


_explain_in_module(__name__)
