"""Layers, and the `Module` that they and models are made of."""

# Each module lists its public names in its own __all__.
from minigrad.nn import functional as functional
from minigrad.nn import init as init
from minigrad.nn import modules as modules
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
