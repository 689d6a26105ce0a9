"""Which vector instructions the CPU's kernels use."""

from minigrad import _C

__all__ = ["get_cpu_capability"]


def get_cpu_capability() -> str:
    """PyTorch's name for the instruction set: "AVX2", "AVX512" or "DEFAULT"."""
    return {"avx2": "AVX2", "avx512": "AVX512"}.get(_C._active_isa(), "DEFAULT")
