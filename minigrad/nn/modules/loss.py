"""The base class of the losses."""

from minigrad.nn._layers._losses import _Loss as _Loss
