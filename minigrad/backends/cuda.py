"""Flags for CUDA, which this build does not use."""

from types import SimpleNamespace

from minigrad.cuda import is_available as is_built

__all__ = ["is_built", "matmul"]

matmul = SimpleNamespace(allow_tf32=False, fp32_precision="none")
