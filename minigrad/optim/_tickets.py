"""Taking back the count of updates that a GPU has refused.

The host counts an update when it queues it, and learns of a fault only when it next waits. So each
update carries a ticket, and a fault names the first that it stopped. All later ones on that GPU
were stopped too.
"""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, NamedTuple

from minigrad import _C

if TYPE_CHECKING:
    from minigrad.optim._fused import FusedOptimizer

# Before it forgets this many updates, the host waits to learn that they were applied.
_FORGOTTEN_AT_ONCE = 1000


class _Before(NamedTuple):
    """What an optimizer had counted before an update."""

    ticket: int
    optimizer: weakref.ref[FusedOptimizer]
    num_updates: int
    last_lr: float | None
    clocks: list[int]


_tickets = itertools.count(1)
_unconfirmed: list[_Before] = []


def _gpu_of(optimizer: FusedOptimizer | None) -> _C.device | None:
    """The GPU that holds all its parameters. One that updates elsewhere too waits for faults."""
    groups = [] if optimizer is None else optimizer._groups()
    devices = {param.device for group in groups for param in group.data["params"]}
    return devices.pop() if [device.type for device in devices] == ["cuda"] else None


def issue(optimizer: FusedOptimizer) -> int:
    """The ticket for the update that is about to be queued."""
    if len(_unconfirmed) >= 2 * _FORGOTTEN_AT_ONCE:
        owners = {before.optimizer() for before in _unconfirmed[:_FORGOTTEN_AT_ONCE]}
        for gpu in filter(None, set(map(_gpu_of, owners))):
            _C._synchronize(gpu)
        del _unconfirmed[:_FORGOTTEN_AT_ONCE]
    ticket, clocks = next(_tickets), [schedule._clock for schedule in optimizer._schedules]
    counts = optimizer._num_updates, optimizer._last_lr
    _unconfirmed.append(_Before(ticket, weakref.ref(optimizer), *counts, clocks))
    return ticket


def take_back(gpu: _C.device, first_stopped: int) -> None:
    """The back end calls this before it raises a fault. What a user has set since is left alone."""
    stopped = [before for before in _unconfirmed if before.ticket >= first_stopped]
    owners = {
        owner for owner in {before.optimizer() for before in stopped} if _gpu_of(owner) == gpu
    }
    for before in reversed(stopped):
        if (optimizer := before.optimizer()) is None or optimizer not in owners:
            continue
        optimizer._due.clear()
        if optimizer._applied:  # a subclass's step() would count these when it ends
            optimizer._applied.clear()
        if optimizer._num_updates != before.num_updates + 1:
            continue
        optimizer._num_updates, optimizer._last_lr = before.num_updates, before.last_lr
        for schedule, clock in zip(optimizer._schedules, before.clocks, strict=False):
            if schedule._clock == clock + schedule._per_update():
                vars(schedule)["_clock"] = clock


_C._callbacks["take_back"] = take_back
