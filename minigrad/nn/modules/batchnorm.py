"""Batch normalization, with its base class."""

from minigrad.nn._layers._normalization import BatchNorm1d as BatchNorm1d
from minigrad.nn._layers._normalization import BatchNorm2d as BatchNorm2d
from minigrad.nn._layers._normalization import _BatchNorm as _BatchNorm
