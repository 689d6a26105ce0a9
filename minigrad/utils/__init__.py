"""Modules that PyTorch keeps under this path."""

from minigrad.utils import data, dlpack, hooks

__all__ = ["data", "dlpack", "hooks"]
