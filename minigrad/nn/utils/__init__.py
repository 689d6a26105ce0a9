"""Tools for gradients, parameters, weights and sequences."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.nn.utils import fusion as fusion
from minigrad.nn.utils import rnn as rnn
from minigrad.nn.utils._clipping import *
from minigrad.nn.utils._vectors import *
from minigrad.nn.utils._weight_norms import *

_explain_in_module(__name__)
