"""The versions of minigrad and of the GPU libraries that it was built with, which are none."""

from minigrad._version import __version__

__all__ = ["__version__", "cuda", "hip"]

cuda: str | None = None
hip: str | None = None
