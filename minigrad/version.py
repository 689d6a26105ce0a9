"""The versions of minigrad and of the GPU libraries that it was built with."""

from minigrad._C import _cuda_version
from minigrad._version import __version__

__all__ = ["__version__", "cuda", "hip"]

_major, _minor = divmod(_cuda_version() // 10, 100)
cuda: str | None = f"{_major}.{_minor}" if _major else None
hip: str | None = None
