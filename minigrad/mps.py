"""What scripts ask about Apple's GPUs, answered as on a machine without one."""

from minigrad.cuda import device_count, empty_cache, is_available, manual_seed, synchronize

__all__ = ["device_count", "empty_cache", "is_available", "manual_seed", "synchronize"]
