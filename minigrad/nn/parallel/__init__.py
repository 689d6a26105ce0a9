"""One model, trained by several processes or GPUs."""

import typing as _typing

from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad.nn.parallel.data_parallel import DataParallel

if _typing.TYPE_CHECKING:
    from minigrad.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]

_load_lazily(__name__, "distributed", DistributedDataParallel="distributed")
