"""Sharing memory with other libraries through DLPack."""

from minigrad._tensor.interop import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
