"""Training on several processes, through MPI, and on several devices of one process."""

import typing as _typing

from minigrad._observing import trust as _trust
from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad.distributed._collectives import (
    ReduceOp,
    Work,
    all_gather,
    all_gather_into_tensor,
    all_gather_object,
    all_reduce,
    barrier,
    broadcast,
    broadcast_object_list,
    reduce,
)
from minigrad.distributed._group import (
    destroy_process_group,
    get_backend,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_available,
    is_initialized,
    new_group,
)

if _typing.TYPE_CHECKING:
    from minigrad.distributed._replicas import Replicas

__all__ = [
    "ReduceOp",
    "Replicas",
    "Work",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "get_backend",
    "get_rank",
    "get_world_size",
    "group",
    "init_process_group",
    "is_available",
    "is_initialized",
    "new_group",
    "reduce",
]

_load_lazily(__name__, "", Replicas="_replicas")


_trust.declare(__name__, _trust.TRUSTED)
