"""The modules that hold the weights and settings of the functions in `nn.functional`."""

import typing as _typing

from minigrad.nn._layers._activations import *
from minigrad.nn._layers._linear import *
from minigrad.nn._layers._losses import *
from minigrad.nn._layers._normalization import *
from minigrad.nn._layers._pooling import *
from minigrad.nn._layers._shapes import *

if not _typing.TYPE_CHECKING:  # which follows the imports by itself
    __all__ = [name for name in dir() if not name.startswith("_")]
