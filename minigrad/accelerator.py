"""What scripts ask about any kind of GPU, answered as on a machine without one."""

from minigrad._C import device
from minigrad.cuda import current_device as current_device_index
from minigrad.cuda import device_count, empty_cache, is_available, synchronize
from minigrad.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator", "current_device_index", "device_count", "empty_cache", "is_available",
    "set_device_index", "synchronize",
]  # fmt: skip


def current_accelerator(check_available: bool = False) -> device | None:
    """None, since this build has only the CPU."""
    return None
