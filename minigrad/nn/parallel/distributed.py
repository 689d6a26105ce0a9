"""PyTorch's path to a class of the `distributed` layer."""

from minigrad.distributed._parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
