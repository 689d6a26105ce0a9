"""The wrapper that averages a model's gradients over the ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import DeviceLike, named_gpu
from minigrad._observing import trust
from minigrad._recording import tree
from minigrad.autograd import _marks
from minigrad.distributed import _gradients
from minigrad.distributed._group import get_world_size
from minigrad.nn._module import Module

_numbers = itertools.count()


class DistributedDataParallel(Module):
    """Gives all ranks rank 0's `module`, and averages its gradients after each backward pass.

    `device_ids` may name the module's GPU, to which arguments then move. With `broadcast_buffers`
    all ranks get rank 0's buffers whenever they average. Parameters may go unused on any rank, so
    `find_unused_parameters` changes nothing, like the other arguments that tune PyTorch.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        _recording.refuse_in_trace(f"create a {name}", "Create it before the first call")
        if not isinstance(module, Module):
            raise TypeError(f"{name}: expected a module, got {type(module).__name__}")
        if device_ids and len(device_ids) > 1:
            raise ValueError(f"{name}: a rank has one device, got device_ids={device_ids}")
        get_world_size(process_group)  # raises unless this is the group that was joined
        self.module, self.device_ids, self.output_device = module, device_ids, output_device
        self.broadcast_buffers, self.require_backward_grad_sync = broadcast_buffers, True
        places = {parameter.device for parameter in module.parameters()}
        # On the CPU they mean nothing, so that one script serves with and without GPUs.
        on_gpu = device_ids and any(place.type == "cuda" for place in places)
        self._device = named_gpu(device_ids[0]) if device_ids and on_gpu else None
        if self._device is not None and places != {self._device}:
            raise ValueError(f"{name}: device_ids={device_ids}, but the module is on {places}")
        if init_sync:
            _gradients.broadcast_state([*module.parameters(), *module.buffers()])
        self._mark_parameters()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module. A pass back through this call averages, unless it is in `no_sync()`."""
        if self._device is not None:
            tensors: list[Tensor] = []
            structure = tree.flatten((args, kwargs), tensors)
            args, kwargs = tree.unflatten(structure, (x.to(self._device) for x in tensors))
        result, syncs = self.module(*args, **kwargs), self.require_backward_grad_sync
        if not _C.is_grad_enabled():
            return result
        if (recording := _recording.state.recording) is not None and _recording.is_building():
            if not syncs:
                _recording.refuse("no_sync() needs .grad, which a Program lacks. Use compile()")
            recording.notes[_marks.CALLED].add(self)
            return result
        if recording is not None and _C._in_body():
            _recording.refuse(
                "call cond() or while_loop() inside a data-parallel model, not around"
            )
        self._is_due = syncs
        if syncs:
            for output in tree.tensors_in(result):
                if not output.is_leaf:
                    _marks.mark(output, lambda: self)
                    _C._add_hook(output, _marks._MARK, type(self).__name__, self._note_graph)
        return result

    def _note_graph(self, *_: object) -> list[Tensor | None]:
        """A loss on a gradient from `create_graph` bypasses the results, at any later time."""
        if _C.is_grad_enabled():
            self._is_due = self._stays_due = True
        return []

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of calls inside stay on this rank, until a later pass averages the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        """A loss may bypass the results of a call, as one on features that a hook has kept does."""
        self._number = next(_numbers)
        self._is_due = False  # whether the latest call still awaits its averaging
        self._stays_due = False
        find = functools.partial(_if_due, weakref.ref(self))
        for parameter in self.parameters():
            _marks.mark(parameter, find)

    def _after_backward(self) -> None:
        parameters = list(self.parameters())
        _gradients.average(parameters, terms=_frozen(parameters))
        self._finish()

    def _after_gradients(
        self, parameters: list[Tensor], values: list[Tensor | None], flags: list[Tensor | None]
    ) -> None:
        """For `minimize`: average, in these lists, the gradients of this model's parameters."""
        own = set(self.parameters())
        if chosen := [i for i, parameter in enumerate(parameters) if parameter in own]:
            means, exist = [values[i] for i in chosen], [flags[i] for i in chosen]
            learning = [parameters[i] for i in chosen]
            _gradients.average_lists(learning, means, exist, terms=_frozen(self.parameters()))
            for i, mean, flag in zip(chosen, means, exist, strict=True):
                values[i], flags[i] = mean, flag
            self._finish()

    def _finish(self) -> None:
        self._is_due = self._stays_due
        if self.broadcast_buffers:
            _gradients.broadcast_values(list(self.buffers()))


def _if_due(reference: weakref.ref[DistributedDataParallel]) -> DistributedDataParallel | None:
    if (model := reference()) is None or _recording.is_building():
        return None
    if recording := _recording.state.recording:
        recording.watch(model)
    return model if model._is_due else None


def _frozen(parameters: Iterable[Tensor]) -> str:
    """The size of what is sent would not show that ranks have frozen different layers."""
    numbers = [i for i, parameter in enumerate(parameters) if not parameter.requires_grad]
    return f" without the frozen parameters {numbers}" if numbers else ""


trust.declare(__name__, trust.OBSERVED)
