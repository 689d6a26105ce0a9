"""What scripts ask about any kind of GPU. Here that means CUDA."""

from minigrad._C import _cuda_version, device
from minigrad.cuda import current_device as current_device_index
from minigrad.cuda import device_count, empty_cache, is_available, synchronize
from minigrad.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator", "current_device_index", "device_count", "empty_cache", "is_available",
    "set_device_index", "synchronize",
]  # fmt: skip


def current_accelerator(check_available: bool = False) -> device | None:
    """The device "cuda", if this build has it. `check_available` also asks for a GPU."""
    return device("cuda") if (is_available() if check_available else _cuda_version()) else None
