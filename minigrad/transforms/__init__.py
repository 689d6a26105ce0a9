"""Torchvision's everyday transforms, for a data set's `transform` and `target_transform`."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.transforms import v2
from minigrad.transforms._transforms import Compose, Lambda, Normalize, ToTensor

__all__ = ["Compose", "Lambda", "Normalize", "ToTensor", "v2"]


_explain_in_module(__name__)
