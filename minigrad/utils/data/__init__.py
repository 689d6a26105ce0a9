"""Data sets, the orders in which to visit them, and the loader that makes batches of them."""

import typing as _typing

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.utils.data import dataloader, dataset, distributed, sampler
from minigrad.utils.data.dataloader import *
from minigrad.utils.data.dataset import *
from minigrad.utils.data.distributed import *
from minigrad.utils.data.sampler import *

if not _typing.TYPE_CHECKING:  # which follows the imports by itself
    __all__ = [*dataloader.__all__, *dataset.__all__, *distributed.__all__, *sampler.__all__]


_explain_in_module(__name__)
