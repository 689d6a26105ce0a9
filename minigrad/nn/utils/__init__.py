"""Tools for gradients, parameters, weights and sequences."""

from minigrad.nn.utils import rnn as rnn
from minigrad.nn.utils._clipping import *
from minigrad.nn.utils._vectors import *
from minigrad.nn.utils._weight_norms import *
