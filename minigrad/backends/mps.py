"""Whether Apple's GPUs can be used."""

from minigrad.mps import is_available

__all__ = ["is_available", "is_built"]

is_built = is_available
