"""Marks on the tape, by which a data-parallel model learns that a pass has gone through it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from minigrad import _C, _recording
from minigrad._C import Tensor

if TYPE_CHECKING:
    from minigrad.nn.parallel import DistributedDataParallel as Model

_R = TypeVar("_R")
_MARK = 4  # Rule::Kind


class _State(threading.local):
    reached: set[Model] | None = None


_state = _State()
in_use = False  # spares all other scripts the cost of looking
# For each living Replicas, by its id: the copies of each parameter.
copies: dict[int, dict[Tensor, list[Tensor]]] = {}
THROUGH_COPIES = "Replicas: only backward() takes gradients from the copies to the model"


def mark(tensor: Tensor, find: Callable[[], Model | None]) -> None:
    """A pass that gives `tensor` a gradient has reached the model, if any, that `find` gives."""
    global in_use
    in_use = True

    def note(*_: object) -> list[Tensor | None]:
        if _state.reached is not None and (model := find()) is not None:
            _state.reached.add(model)
        return []

    _C._add_hook(tensor, _MARK, "DistributedDataParallel", note)


def watched(go_backward: Callable[..., _R], *args: Any) -> tuple[_R, list[Model]]:
    """The result of a pass, and the models that it has reached, in the same order on all ranks.

    A pass within a pass leaves them to the outer one.
    """
    if _state.reached is not None:
        return go_backward(*args), []
    # A program goes backward only when it is run, so it counts all the models that it has called.
    recording = _recording.state.recording
    reached = set() if recording is None else set(recording.parallel_models)
    try:
        _state.reached = reached
        result = go_backward(*args)
    finally:
        _state.reached = None
    return result, sorted(reached, key=lambda model: model._number)
