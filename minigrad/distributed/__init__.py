"""Training on several processes, through MPI, and on several devices of one process."""

import typing as _typing

from minigrad._observing import trust as _trust
from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad.distributed._collectives import ReduceOp as ReduceOp
from minigrad.distributed._collectives import Work as Work
from minigrad.distributed._collectives import all_gather as all_gather
from minigrad.distributed._collectives import all_gather_into_tensor as all_gather_into_tensor
from minigrad.distributed._collectives import all_gather_object as all_gather_object
from minigrad.distributed._collectives import all_reduce as all_reduce
from minigrad.distributed._collectives import barrier as barrier
from minigrad.distributed._collectives import broadcast as broadcast
from minigrad.distributed._collectives import broadcast_object_list as broadcast_object_list
from minigrad.distributed._collectives import reduce as reduce
from minigrad.distributed._group import destroy_process_group as destroy_process_group
from minigrad.distributed._group import get_backend as get_backend
from minigrad.distributed._group import get_rank as get_rank
from minigrad.distributed._group import get_world_size as get_world_size
from minigrad.distributed._group import group as group
from minigrad.distributed._group import init_process_group as init_process_group
from minigrad.distributed._group import is_available as is_available
from minigrad.distributed._group import is_initialized as is_initialized
from minigrad.distributed._group import new_group as new_group

if _typing.TYPE_CHECKING:
    from minigrad.distributed._replicas import Replicas as Replicas
else:
    __all__ = _load_lazily(__name__, "", Replicas="_replicas")

_trust.declare(__name__, _trust.TRUSTED)
