"""What scripts ask about Apple's GPUs, answered as on a machine without one."""

__all__ = ["device_count", "empty_cache", "is_available", "manual_seed", "synchronize"]


def is_available() -> bool:
    """False, since there is no back end for them."""
    return False


def device_count() -> int:
    """0, since there is no back end for them."""
    return 0


def manual_seed(seed: int) -> None:
    """Does nothing."""


def empty_cache() -> None:
    """Does nothing."""


def synchronize() -> None:
    """Raises RuntimeError."""
    raise RuntimeError("mps: minigrad has no back end for Apple's GPUs; ask is_available() first")
