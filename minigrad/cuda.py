"""What scripts ask about CUDA, answered as on a machine without it. There is no back end yet."""

from __future__ import annotations

from typing import Any, NoReturn

from minigrad._C import OutOfMemoryError

__all__ = [
    "OutOfMemoryError", "current_device", "device_count", "empty_cache", "get_device_capability",
    "get_device_name", "get_device_properties", "get_rng_state_all", "is_available",
    "is_bf16_supported", "is_initialized", "manual_seed", "manual_seed_all", "max_memory_allocated",
    "max_memory_reserved", "memory_allocated", "memory_reserved", "reset_peak_memory_stats",
    "set_device", "synchronize",
]  # fmt: skip


def is_available() -> bool:
    """False, since this build has only the CPU."""
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """False, since this build has only the CPU."""
    return False


def device_count() -> int:
    """0, since this build has only the CPU."""
    return 0


def memory_allocated(device: Any = None) -> int:
    """0 bytes, since this build has only the CPU."""
    return 0


def manual_seed(seed: int) -> None:
    """Does nothing. `minigrad.manual_seed` seeds the CPU."""


def get_rng_state_all() -> list[Any]:
    """The random state of each GPU: an empty list."""
    return []


def empty_cache() -> None:
    """Does nothing, since this build has only the CPU."""


def _needs_a_device(device: Any = None) -> NoReturn:
    """Raises RuntimeError, since this build has only the CPU."""
    raise RuntimeError("no GPU is available: this build has only the CPU; ask is_available() first")


def set_device(device: Any) -> None:
    """Raises RuntimeError, except for a negative index, which stands for no GPU."""
    if not isinstance(device, int) or device >= 0:
        _needs_a_device()


is_initialized = is_available
manual_seed_all = manual_seed
max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated
current_device = synchronize = reset_peak_memory_stats = _needs_a_device
get_device_name = get_device_capability = get_device_properties = _needs_a_device
