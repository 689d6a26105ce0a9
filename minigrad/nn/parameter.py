"""The tensors that a module registers: those that it learns, and those that it only keeps."""

from __future__ import annotations

from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.creation import empty
from minigrad._tensor.overrides import without_override
from minigrad._tensor.printing import describe

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A leaf over the elements of `data`, which a `Module` registers when it is assigned."""

    @_recording.acts_at_once
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Parameter:
        _recording.refuse_in_trace("create a Parameter", "Build the model before the first call")
        if not isinstance(data, Tensor | None):
            raise TypeError(f"Parameter: expected a tensor, got {type(data).__name__}")
        self = _C._subclass(cls, empty(0) if data is None else without_override(data, cls))
        self.requires_grad = requires_grad
        _recording.note_created(self)
        return self

    def __repr__(self) -> str:
        return f"Parameter containing:\n{describe(self, 'tensor')}"

    def _copy_elements(self, memo: dict[Any, Any]) -> Tensor:
        """As in PyTorch, the deep copy of a parameter shares memory with no other tensor."""
        return self.detach().clone()


class Buffer(Tensor):
    """A tensor over the elements of `data`, which becomes a buffer when assigned to a `Module`."""

    persistent: bool

    @_recording.acts_at_once
    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Buffer:
        self = _C._subclass(cls, Tensor() if data is None else without_override(data, cls))
        self.requires_grad = data is not None and data.requires_grad
        self.persistent = persistent
        return self
