"""Marks on the tape, by which a layer above learns that a backward pass has reached a tensor."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from minigrad import _C, _recording
from minigrad._C import Tensor

_R = TypeVar("_R")
_MARK = 4  # Rule::Kind
CALLED = object()  # a recording's note of the watchers that an explicit program has called


class Watcher(Protocol):
    """What finishes the gradients of a pass, as a data-parallel model does by averaging them."""

    _number: int  # several take their turns in this order

    def _after_backward(self) -> None: ...

    def _after_gradients(
        self, parameters: list[Tensor], values: list[Tensor | None], flags: list[Tensor | None], /
    ) -> None: ...


class _State(threading.local):
    reached: set[Watcher] | None = None


_state = _State()
in_use = False  # spares all other scripts the cost of looking
# For each living Replicas, by its id: the copies of each parameter.
copies: dict[int, dict[Tensor, list[Tensor]]] = {}
THROUGH_COPIES = "Replicas: only backward() takes gradients from the copies to the model"


def mark(tensor: Tensor, find: Callable[[], Watcher | None]) -> None:
    """A pass that gives `tensor` a gradient has reached the watcher, if any, that `find` gives."""
    global in_use
    in_use = True

    def note(*_: object) -> list[Tensor | None]:
        if _state.reached is not None and (watcher := find()) is not None:
            _state.reached.add(watcher)
        return []

    _C._add_hook(tensor, _MARK, "DistributedDataParallel", note)


def watched(go_backward: Callable[..., _R], *args: Any) -> tuple[_R, list[Watcher]]:
    """The result of a pass, and the watchers that it has reached, in the same order on all ranks.

    A pass within a pass leaves them to the outer one.
    """
    if _state.reached is not None:
        return go_backward(*args), []
    # A program goes backward only when it is run, so it counts all the watchers that it has called.
    recording = _recording.state.recording
    reached = set() if recording is None else set(recording.notes[CALLED])
    try:
        _state.reached = reached
        result = go_backward(*args)
    finally:
        _state.reached = None
    return result, sorted(reached, key=lambda watcher: watcher._number)
