"""The paths under which scripts find PyTorch's base classes, to extend them or to test for them."""

from minigrad.nn._module import Module as Module
from minigrad.nn.modules import batchnorm as batchnorm
from minigrad.nn.modules import loss as loss
from minigrad.nn.modules import module as module
from minigrad.nn.modules import utils as utils
