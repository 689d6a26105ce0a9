"""Flags for cuDNN, which minigrad does not use."""

from types import SimpleNamespace

__all__ = ["allow_tf32", "benchmark", "conv", "deterministic", "enabled", "is_available", "version"]

enabled = allow_tf32 = True
benchmark = deterministic = False
conv = SimpleNamespace(fp32_precision="tf32")


def is_available() -> bool:
    """False: convolutions on a GPU use minigrad's own kernels."""
    return False


def version() -> int | None:
    """None, since cuDNN is not used."""
    return None
