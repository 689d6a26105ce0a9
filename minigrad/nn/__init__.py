"""Layers, and the `Module` that they and models are made of."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from minigrad._system.lazy import load_lazily as _load_lazily

# Each module lists its public names in its own __all__.
from minigrad.nn import functional as functional
from minigrad.nn import init as init
from minigrad.nn import utils as utils
from minigrad.nn._attention import *
from minigrad.nn._clip import ClipGradByGlobalNorm as ClipGradByGlobalNorm
from minigrad.nn._clip import ClipGradByNorm as ClipGradByNorm
from minigrad.nn._clip import ClipGradByValue as ClipGradByValue
from minigrad.nn._containers import *
from minigrad.nn._layers import *
from minigrad.nn._module import *
from minigrad.nn._recurrent import *
from minigrad.nn._transformer import *
from minigrad.nn.parameter import *

if _TYPE_CHECKING:
    from minigrad.nn import attention as attention
    from minigrad.nn import modules as modules
    from minigrad.nn import parallel as parallel
    from minigrad.nn.parallel import DataParallel as DataParallel
else:
    _load_lazily(__name__, "attention modules parallel", DataParallel="parallel")
