"""The computations of the layers and losses, as functions."""

import typing as _typing

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.nn.functional._activations import *
from minigrad.nn.functional._attention import *
from minigrad.nn.functional._distances import *
from minigrad.nn.functional._dropout import *
from minigrad.nn.functional._linear import *
from minigrad.nn.functional._losses import *
from minigrad.nn.functional._normalization import *
from minigrad.nn.functional._pooling import *
from minigrad.nn.functional._resizing import *
from minigrad.nn.functional._sampling import *

if not _typing.TYPE_CHECKING:  # which follows the imports by itself
    __all__ = [name for name in dir() if not name.startswith("_")]


_explain_in_module(__name__)
