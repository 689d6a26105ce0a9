"""Whether Apple's GPUs can be used."""

from minigrad.cuda import is_available

__all__ = ["is_available", "is_built"]

is_built = is_available
