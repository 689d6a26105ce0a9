"""Copies of a model on several devices of one process, which train as one.

The model has the only weights and gradients that count. A copy takes its weights before it is used,
and gives up its gradients at the end of each backward pass.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from minigrad import _C, _data, _recording
from minigrad._C import Tensor, _Stamp
from minigrad._ops.checks import checked
from minigrad._system.validation import POSITIVE, Rule, check, one_of
from minigrad.amp._scaler import GradScaler, scaler_of_pass
from minigrad.autograd import _marks, backward, no_grad
from minigrad.distributed._attributes import Attributes
from minigrad.distributed._following import take_settings
from minigrad.nn import Module
from minigrad.nn._registry import REGISTRIES
from minigrad.optim.optimizer import Optimizer

_Sums = tuple[dict[Tensor, Tensor], int]  # as a pass has left them, and the trace's length then
_KIND, _LEARNS = operator.attrgetter("shape", "dtype"), operator.attrgetter("requires_grad")
_NOT_SUMS = (
    "Replicas.step: the gradients were changed, as by clipping, before their division by "
    "batch_size. Divide each copy's loss by it, and call step() without it"
)


class Replicas:
    """A copy of `model` for each of `devices`: `replicas[i]`. They follow changes to `model`.

    A backward pass through them adds to the `.grad` of the model's parameters. Either value of
    `update_on_store` gives the same weights, and makes the one update on the model.
    """

    _number = -1  # among the models that a pass has reached, it precedes any that average

    @_recording.acts_at_once
    def __init__(
        self, model: Module, devices: Iterable[_C.device | str | int], update_on_store: bool = True
    ) -> None:
        _recording.refuse_in_trace("create Replicas", "Create them before the first call")
        if not isinstance(model, Module) or isinstance(devices, str):
            raise TypeError("Replicas: expected a module and a list of devices")
        self._devices = [_data.checked_device(_data.named_device(each)) for each in devices]
        check(self, "devices", self._devices, Rule("a list of at least one", bool))
        check(self, "update_on_store", update_on_store, one_of(True, False))
        self._params = list[Tensor](model.parameters())
        self._copies = [copy.deepcopy(model).to(device) for device in self._devices]
        self._places: list[dict[Tensor, Tensor]] = [
            dict(zip(self._params, each.parameters(), strict=True)) for each in self._copies
        ]
        self._twins = [twin for own in self._places for twin in own.values()]
        # Each module of the model, and then its copies.
        self._rows = list(zip(*(each.modules() for each in (model, *self._copies)), strict=True))
        self._attributes = Attributes(self._rows)
        self._own_attributes = [vars(each) for row in self._rows for each in row[1:]]
        self._taken: list[Any] | None = None  # their settings, while those are the model's
        self._holders: list[dict[Any, Any]] = []  # the dicts that say what the model is made of
        self._held: list[Any] | None = None
        self._writes = WeakKeyDictionary[_recording.Recording, list[int]]()
        self._scaler: GradScaler | None = None  # that of the latest pass
        self._are_sums: Callable[[], bool] | None = None  # whether `.grad` is as that left it
        self._traced_sums = WeakKeyDictionary[_recording.Recording, _Sums]()
        self._first_parts, self._kinds = self._parts(), list(map(_KIND, self._params))
        self._homes: list[_C.device] | None = None  # where the model's parameters are
        self._send()
        self._catch_up()
        for index, each in enumerate(self._copies):
            in_use = threading.Lock()
            for part in each.modules():
                part._call_hooks = part._call_hooks or OrderedDict()
                part._call_block = self._entrance(index, in_use, part is each)
        _marks.copies[id(self)] = {p: [own[p] for own in self._places] for p in self._params}
        weakref.finalize(self, _marks.copies.pop, id(self))
        owner = weakref.ref(self)  # the garbage collector cannot see what a mark holds
        for twin in self._twins:
            _marks.mark(twin, lambda: None if (alive := owner()) is None else alive._reached())

    def __len__(self) -> int:
        return len(self._copies)

    def __getitem__(self, index: int) -> Module:
        self._follow([index] if isinstance(index, int) else None)
        return self._copies[index]

    def __iter__(self) -> Iterator[Module]:
        self._follow()
        return iter(self._copies)

    def step(
        self, optimizer: Optimizer, batch_size: float = 1, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Make one update by the gradients over `batch_size`, and clear them.

        If a `GradScaler` has scaled the loss, this is its `step`. `closure`, as for L-BFGS, goes
        backward through the copies and returns their summed loss.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Replicas.step: expected an optimizer, got {type(optimizer).__name__}")
        check("Replicas.step", "batch_size", batch_size, POSITIVE)
        params, result = optimizer._parameters(), None
        if not all(param in self._places[0] for param in params):
            raise ValueError("Replicas.step: build the optimizer on the model's own parameters")
        if recording := _recording.state.recording:
            self._follow()
            if recording not in self._traced_sums:  # the pass precedes the call
                recording.depend_on(self, "_scaler")

        def evaluate(closure: Callable[[], Any]) -> Any:
            _C._zero_grad(params, True)
            loss = closure()
            if self._scaler is not None:
                raise RuntimeError("Replicas.step: a GradScaler does not support a closure")
            self._divide(params, batch_size)
            return None if loss is None else loss / batch_size

        sums = _C._grads_of(params)
        try:
            if closure is not None:
                result = optimizer.step(functools.partial(evaluate, closure))
            else:
                self._divide(params, batch_size)
                self._scaler.step(optimizer) if self._scaler else optimizer.step()
        except BaseException:
            _C._set_grads(params, *sums)
            raise
        _C._zero_grad(params, True)
        self._take_buffers()
        self._send()
        return result

    def broadcast(self) -> None:
        """Give the copies the model's weights and buffers now, and not at their next use."""
        self._follow([])
        self._send()

    # ---- From the copies to the model ----

    def _reached(self) -> Replicas:
        self._scaler = scaler_of_pass()
        return self

    def _after_backward(self) -> None:
        found = [[own[param].grad for own in self._places] for param in self._params]
        _C._zero_grad(self._twins, True)
        if _recording.state.recording:
            self._follow()
        elif any(self._apart) and not self._sent.holds(self._params):
            raise RuntimeError(
                "Replicas: the model has changed since its copies were last indexed or called, so "
                "these gradients are of old weights. Take replicas[i] anew after each update"
            )
        sums = {}
        for param, grads in zip(self._params, found, strict=True):
            parts = [_C._transfer(grad, param.device) for grad in grads if grad is not None]
            if parts and param.requires_grad:
                sums[param] = functools.reduce(_C.add, parts)
        if sums:  # as a pass, so that the hooks of the parameters run
            has_history = any(grad.requires_grad for grad in sums.values())
            backward([*sums], [*sums.values()], create_graph=has_history)
        self._take_buffers()
        self._note_sums()

    def _after_gradients(self, *_: object) -> None:
        raise RuntimeError(_marks.THROUGH_COPIES)

    def _note_sums(self) -> None:
        if not (recording := _recording.state.recording):
            grads = _C._existing_grads(self._params)
            self._are_sums = functools.partial(_Stamp(grads).holds, grads)
            return
        # A trace has no stamps. A plan drops these clones unless `_divide` compares with them.
        pairs = zip(self._params, _C._grads_of(self._params)[0], strict=True)
        sums, scaler = {p: x.detach().clone() for p, x in pairs if x is not None}, self._scaler
        recording.defer(lambda _: vars(self).update(_scaler=scaler, _are_sums=None))
        self._traced_sums[recording] = sums, len(recording.builder)

    @no_grad()
    def _divide(self, params: list[Tensor], batch_size: float) -> None:
        if isinstance(batch_size, int) and batch_size == 1:
            return
        values, flags = _C._grads_of(params)
        grads = {param: x for param, x in zip(params, values, strict=True) if x is not None}
        if not (recording := _recording.state.recording):
            if self._are_sums and not self._are_sums():
                raise RuntimeError(_NOT_SUMS)
        elif recording in self._traced_sums:
            sums, length = self._traced_sums[recording]
            for param in [p for p in grads if p in sums and len(recording.builder) > length]:
                is_same = (grads[param] == sums[param]) | sums[param].isnan()
                grads[param] = checked(grads[param], is_same, RuntimeError, _NOT_SUMS)
        means = [grads[param] / batch_size if param in grads else None for param in params]
        _C._set_grads(params, means, flags)

    def _take_buffers(self) -> None:
        """The other copies get these only after the update, so that all start a step alike."""
        rows = [row for row in self._rows if row[1]._buffers]
        if rows and (_recording.state.recording or self._has_the_buffers_seen()):
            with no_grad():
                for module, first, *_ in rows:
                    _copy_buffers(first, module, self._params[0].device)
            self._note_buffers()

    # ---- From the model to the copies ----

    def _entrance(self, index: int, in_use: threading.Lock, is_root: bool) -> Callable[[], Any]:
        """Any part of a copy may be kept and called. Only the outermost call follows the model."""

        def enter() -> threading.Lock | None:
            if recording := _recording.state.recording:
                if is_root or recording not in self._writes:
                    self._follow()
                return None
            if in_use.locked():
                return None
            self._catch_up([index])
            return in_use

        return enter

    def _follow(self, indices: list[int] | None = None) -> None:
        """Precedes any use of these copies, by default of all."""
        if not (recording := _recording.state.recording):
            return self._catch_up(indices)
        if recording not in self._writes:
            for module, *copies in self._rows:
                for each in module, *copies:
                    recording.watch(each)
                for registry in REGISTRIES:
                    recording.depend_on(module, registry)
            recording.require(self._follow_tensors, None, is_first=True)
            if _recording.is_building():
                recording.preparations[self] = self._catch_up
        buffers = [buffer for each in self._rows[0] for buffer in each.buffers()]
        with _recording.using(None):  # a buffer that the trace assigns has no values yet
            self._follow_tensors(sends=not any(map(_C._recorder_of, buffers)))
        for row in self._rows:
            take_settings(*row)
        self._follow_freezing()
        writes = list(map(_C._times_written, self._tensors()))
        if writes != self._writes.setdefault(recording, [0] * len(writes)):
            self._send()

    def _catch_up(self, indices: list[int] | None = None) -> None:
        self._follow_tensors(indices)
        taken = list(map(dict.get, self._own_attributes, itertools.repeat("_taken")))
        if not _are_same(taken, self._taken):  # a replay may also assign those
            for row in self._rows:
                take_settings(*row)
            self._taken = [own["_taken"] for own in self._own_attributes]

    def _follow_tensors(self, indices: list[int] | None = None, sends: bool = True) -> None:
        held = list(itertools.chain.from_iterable(map(dict.values, self._holders)))
        is_assigned = not _are_same(held, self._held)
        kinds = list(map(_KIND, self._params))
        if kinds != self._kinds or (is_assigned and self._parts() != self._first_parts):
            raise RuntimeError(
                "Replicas: the model's parts, dtypes or hooks changed; make new Replicas"
            )
        if _marks._state.reached is None:  # Ctrl-C may have come before the end of a pass
            _C._zero_grad(self._twins, True)
        self._follow_freezing()
        if is_assigned:
            self._taken = None
        if not sends:
            return
        self._attributes.follow(is_assigned)
        if is_assigned:
            own = [vars(row[0]) for row in self._rows]
            self._holders = [*own, *(x["_call_hooks"] for x in own if "_call_hooks" in x)]
            self._held = [value for holder in self._holders for value in dict.values(holder)]
        if not (self._sent.holds(self._params) and self._has_the_buffers_seen()):
            return self._send()
        if self._sent.is_exposed():  # no stamp sees a write through NumPy
            for index in range(len(self)) if indices is None else indices:
                for param, twin in self._apart[index]:
                    twin.data.copy_(param.detach())

    def _follow_freezing(self) -> None:
        flags = list(map(_LEARNS, self._params)) * len(self._copies)
        if flags != list(map(_LEARNS, self._twins)):
            for twin, flag in zip(self._twins, flags, strict=True):
                if twin.requires_grad != flag:
                    twin.requires_grad = flag

    @no_grad()
    def _send(self) -> None:
        recording = _recording.state.recording
        if not recording:
            self._share()
        for param, twin in itertools.chain(*self._apart):
            twin.copy_(param)
        for module, *copies in self._rows:
            for each, device in zip(copies, self._devices, strict=True) if module._buffers else ():
                _copy_buffers(module, each, device)
        self._note_buffers()
        if not recording:
            self._sent = _Stamp(self._params)

    def _note_buffers(self) -> None:
        if recording := _recording.state.recording:  # no stamp: the call may go on to write more
            self._writes[recording] = list(map(_C._times_written, self._tensors()))
        else:
            self._seen, self._unwritten = _joined(buffers := self._buffers()), _Stamp(buffers)

    def _has_the_buffers_seen(self) -> bool:
        """By value, which shows any write. To send them regardless would undo a copy's own."""
        if self._unwritten.holds(buffers := self._buffers()) and not self._unwritten.is_exposed():
            return True
        now = _joined(buffers)
        return len(now) == len(self._seen) and all(map(_are_alike, now, self._seen))

    def _share(self) -> None:
        """A copy on the model's device uses its memory. `_apart` has the others' parameters."""
        if (homes := [param.device for param in self._params]) != self._homes:
            self._homes, pairs = homes, [own.items() for own in self._places]
            self._sharing = [pair for own in pairs for pair in own if _can_share(*pair)]
            self._apart = [[pair for pair in own if not _can_share(*pair)] for own in pairs]
        for param, twin in self._sharing:
            twin.data = param

    def _buffers(self) -> list[Tensor]:
        return [x for row in self._rows for x in row[0]._buffers.values() if x is not None]

    def _tensors(self) -> list[Tensor]:
        return [*self._params, *self._buffers()]

    def _parts(self) -> list[object]:
        modules = [row[0] for row in self._rows]
        parts = (x for m in modules for x in (*m._modules.values(), *m._parameters.values()))
        hooks = (tuple(module._call_hooks or ()) for module in modules)
        return [*map(id, parts), *hooks]


def _are_same(now: list[Any], before: list[Any] | None) -> bool:
    return before is not None and len(now) == len(before) and all(map(operator.is_, now, before))


def _joined(tensors: list[Tensor]) -> list[Tensor]:
    """A copy of their elements, in one vector for each dtype and device."""
    groups: dict[object, list[Tensor]] = {}
    for x in tensors:
        groups.setdefault((x.dtype, x.device), []).append(x if x.ndim == 1 else x.reshape(-1))
    return [_C.cat(group).detach() for group in groups.values()]


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.equal(b) or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _can_share(param: Tensor, twin: Tensor) -> bool:
    return param.device == twin.device


def _copy_buffers(source: Module, target: Module, device: _C.device) -> None:
    for name, new in source._buffers.items():
        old = target._buffers.get(name)
        if new is not None and old is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
            old.data.copy_(new)  # a pass that is yet to come may have saved it
        else:  # a cache that the forward pass has made or grown
            place = device if old is None else old.device
            target._buffers[name] = None if new is None else new.to(place, copy=True)
