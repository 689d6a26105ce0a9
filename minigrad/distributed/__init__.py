"""What scripts ask to learn that they run as a single process."""

__all__ = ["is_available", "is_initialized"]


def is_available() -> bool:
    """Whether processes can train together, which they cannot yet."""
    return False


def is_initialized() -> bool:
    """Whether this process has joined a group."""
    return False
