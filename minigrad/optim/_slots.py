"""The tensors in which a fused optimizer keeps counts and moments, and their view in `state`.

Programs hold the kernel's tensors, so those stay the same objects for good. `state` holds others
over the same memory. If a user replaces or removes one, the kernel's tensor gets other memory.

A compiled call chooses its plan before it prepares the optimizer. So a slot keeps its layout once
it has one, and gets it as soon as a setting calls for the slot.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.creation import full_like, zeros_like
from minigrad._system.validation import COUNT, check

if TYPE_CHECKING:
    from minigrad.optim._fused import FusedOptimizer
    from minigrad.optim._groups import ParamGroup

_ABSENT = object()


def _is_on(setting: Any) -> bool:
    return isinstance(setting, Tensor) or bool(setting)  # a tensor may be changed in place


def _dtype_for(param: Tensor) -> _C.dtype:
    """In 16 bits, the square of a usual gradient would underflow, and small terms would be lost."""
    return _C.float32 if param.dtype.itemsize == 2 else param.dtype


def widened(x: Tensor) -> Tensor:
    return x.to(_dtype_for(x))


def _count(param: Tensor, value: int) -> Tensor:
    return _C._full((), value, _C.int64, param.device)


def _is_beside(x: Tensor, param: Tensor) -> bool:
    return x.get_device() == param.get_device()


def _is_count(x: Tensor, param: Tensor) -> bool:
    return x.dtype is _C.int64 and x.ndim == 0 and _is_beside(x, param)


class Slots(dict[Tensor, list[Tensor]]):
    """Maps a parameter to its step count and slots, which are made on first use.

    A slot is empty until the settings need it.
    """

    def __init__(self, kind: type[FusedOptimizer], state: dict[Tensor, dict[str, Any]]) -> None:
        self.kind, self.state = kind, state
        self.stale = True  # the tensors have to follow `state` before the next update
        self.exposed = False  # a user may have kept `state` or an entry, to change it at any time
        self.guards: list[tuple[Any, Any, Any]] = []  # what it held when they last did
        # Fresh tensors by name, which `state` shows once their parameter has been updated.
        self.unshown: dict[Tensor, dict[str, Tensor]] = {}
        # By parameter, a step count that processes share, in a form that the kernel cannot use.
        self.shared_steps: dict[Tensor, Tensor] = {}

    def bound(self, param: Tensor, settings: Mapping[str, Any]) -> list[Tensor]:
        """An update asks for this when a parameter is new, or has gone to another device."""
        was_stale, self.stale = self.stale, True  # in case of Ctrl-C
        with _recording.using(None):
            self._bind(param, settings)
        self.stale = was_stale
        return self[param]

    def was_edited(self) -> bool:
        return _C._first_changed(self.guards, _ABSENT) is not None

    def follow_state(self, groups: Iterable[ParamGroup]) -> bool:
        """Take up all edits, and say if a layout changed. A missing entry starts again."""
        self.stale = True
        self.show_updated()
        changes = [
            self._bind(param, group.data)
            for group in groups
            for param in group.data["params"]
            if param in self or self.state.get(param)
        ]
        self.show_updated()
        self._guard()
        self.stale = False
        return any(changes)

    def follow_setting(self, group: ParamGroup, name: str, before: Any) -> None:
        if name in self.kind._slots.values() and not _is_on(before) and _is_on(group.data[name]):
            with _recording.using(None):
                self.follow_state([group])
            self.stale = True  # for the other groups

    def show_updated(self) -> None:
        if not self.unshown:
            return
        for param in [param for param in self.unshown if self[param][0].item() > 0]:
            self.stale |= self.exposed
            self.state.setdefault(param, {}).update(self.unshown[param])
            del self.unshown[param]

    def check_entry(self, param: Tensor, entry: dict[str, Any]) -> None:
        """Raise if the entry does not fit the parameter, and convert what the kernel cannot use."""
        name = self.kind.__name__
        if (step := entry.get("step")) is not None:
            check(name, "a parameter's step", step, COUNT)
            if not (isinstance(step, Tensor) and (_is_count(step, param) or step.is_shared())):
                entry["step"] = _count(param, int(step))
        for slot in self.kind._slots:
            if (given := entry.get(slot)) is None:
                continue
            if not isinstance(given, Tensor) or given.shape != param.shape:
                got = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
                raise ValueError(
                    f"{name}: '{slot}' must be a tensor of its parameter's shape "
                    f"{tuple(param.shape)}, got {got}"
                )
            if given.dtype is not _dtype_for(param) or not _is_beside(given, param):
                self._replace(entry, slot, given.detach().to(param.device, _dtype_for(param)))

    def _replace(self, entry: dict[str, Any], slot: str, converted: Tensor) -> None:
        if entry[slot].is_shared():
            raise ValueError(
                f"{self.kind.__name__}: processes can share '{slot}' only as a {converted.dtype} "
                f"tensor on {converted.device} with the strides {converted.stride()}"
            )
        entry[slot] = converted

    @contextlib.contextmanager
    def counting_in_shared_steps(self) -> Iterator[None]:
        """An update within it starts from those counts, and adds to them."""
        counts = [(self[param][0], step, int(step)) for param, step in self.shared_steps.items()]
        for own, _, before in counts:
            own.fill_(before)
        yield
        for own, step, before in counts:
            step.add_(int(own) - before)  # another process may have added meanwhile

    def _bind(self, param: Tensor, settings: Mapping[str, Any]) -> bool:
        """Point the parameter's tensors at its entry, or at fresh memory. True if one grew."""
        entry, kind = self.state.get(param) or {}, self.kind
        self.check_entry(param, entry)
        if param not in self:
            self[param] = [param.new_zeros(0) for _ in range(1 + len(kind._slots))]
        step, *slots = self[param]
        fresh: dict[str, Tensor] = {}
        grew = False
        for (name, switch), slot in zip(kind._slots.items(), slots, strict=True):
            if moved := not _is_beside(slot, param):
                slot.data = zeros_like(slot, device=param.device)
            grew |= moved
            fits = slot.shape == param.shape and slot.dtype is _dtype_for(param)
            if not (fits or slot.numel() or switch is None or _is_on(settings[switch])):
                continue
            grew |= not fits
            model = slot if fits else widened(param.detach())
            if entry.get(name) is None:
                fresh[name] = full_like(model, settings.get(kind._filled_with, 0))
            elif entry[name].stride() != model.stride():
                self._replace(entry, name, zeros_like(model).copy_(entry[name].detach()))
            slot.data = fresh[name] if name in fresh else entry[name]

        self.shared_steps.pop(param, None)
        if not kind._shows_step:  # the kernel only asks whether the slot has been filled
            is_filled = all(entry.get(name) is not None for name in kind._slots)
            step.data = _count(param, int(is_filled))
        else:
            if entry.get("step") is None:
                fresh = {"step": _count(param, 0), **fresh}
            count = fresh["step"] if "step" in fresh else entry["step"]
            if not _is_count(count, param):
                self.shared_steps[param], count = count, _count(param, int(count))
            step.data = count
        self.unshown.pop(param, None)
        if fresh:
            self.unshown[param] = fresh
        return grew

    def _guard(self) -> None:
        self.guards = []
        for holder in [self.state, *self.state.values()] if self.exposed else []:
            if isinstance(holder, dict):
                self.guards.append((holder, ..., len(holder)))
                self.guards += [(holder, key, value) for key, value in holder.items()]
