"""PyTorch's choice among kernels for attention. It only tunes speed, and minigrad has one."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from minigrad._system.lacking import explain_in_module as _explain_in_module

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    """The names of PyTorch's kernels."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(
    backends: SDPBackend | list[SDPBackend], set_priority: bool = False
) -> Iterator[None]:
    """A `with` block or a decorator, which has no effect."""
    for each in backends if isinstance(backends, list) else [backends]:
        if not isinstance(each, SDPBackend):
            raise AssertionError(f"sdpa_kernel: expected an SDPBackend or a list, got {each!r}")
    yield


_explain_in_module(__name__)
