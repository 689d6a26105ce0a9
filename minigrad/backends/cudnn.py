"""Flags for cuDNN, which this build does not use."""

from types import SimpleNamespace

from minigrad.cuda import is_available

__all__ = ["allow_tf32", "benchmark", "conv", "deterministic", "enabled", "is_available", "version"]

enabled = allow_tf32 = True
benchmark = deterministic = False
conv = SimpleNamespace(fp32_precision="tf32")


def version() -> int | None:
    """None, since this build has only the CPU."""
    return None
