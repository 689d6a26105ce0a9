"""What `self.log` collects: the latest values, and their reductions over an epoch."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import CPU, tensor
from minigrad._observing import trust
from minigrad._recording import tree
from minigrad._recording.live import live, reader_of
from minigrad.nn import Module
from minigrad.train._batches import shape_of, size_of
from minigrad.train._idling import is_metric, keep_metrics
from minigrad.train._job import Job
from minigrad.train._progress import Moment

# A value on a GPU stays a tensor until it is shown, since reading it waits for the device.
_Value = Any
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}
IN_UPDATE = ("on_before_zero_grad", "on_before_backward", "on_after_backward",
              "on_before_optimizer_step")  # fmt: skip
# By hook: whether it belongs to a batch, and whether its values are per step unless it says.
_HOOKS = {
    **dict.fromkeys(["training_step", "on_train_batch_start", "on_train_batch_end"], (True, True)),
    **dict.fromkeys(IN_UPDATE, (True, True)),
    **{f"{stage}_step": (True, False) for stage in ("validation", "test")},
    **{
        f"on_{stage}_batch_{end}": (True, False)
        for stage in ("validation", "test")
        for end in ("start", "end")
    },
    **{
        f"on_{stage}_{point}": (False, False)
        for stage in ("train", "validation", "test")
        for point in ("start", "epoch_start", "epoch_end")
    },
}


class _Series(NamedTuple):
    """What the options mean in one hook."""

    name: str
    step_name: str | None
    epoch_name: str | None
    reduction: str
    prog_bar: bool
    logger: bool
    in_batch: bool
    in_training: bool


@dataclasses.dataclass
class _Meter:
    """The reduction of one series so far."""

    series: _Series
    total: _Value
    weight: float

    def add(self, total: _Value, weight: float) -> None:
        reduction = self.series.reduction
        if reduction in ("mean", "sum"):
            self.total = self.total + total
        elif math.isnan(total) or (
            total > self.total if reduction == "max" else total < self.total
        ):
            self.total = total
        self.weight += weight

    def value(self) -> float:
        return float(self.total) / (self.weight if self.series.reduction == "mean" else 1)


def _merge(
    meters: dict[str, _Meter], name: str, series: _Series, total: _Value, weight: float
) -> None:
    if meter := meters.get(name):
        meter.add(total, weight)
    else:
        meters[name] = _Meter(series, total, weight)


class Metrics:
    def __init__(self, job: Job, uses_gpu: bool) -> None:
        self._job, self._uses_gpu = job, uses_gpu
        # Where the run is. The loops set these.
        self.hook: str | None = None
        self.batch: Any = None
        self.now = Moment()
        self.loader_index: int | None = None  # if there are several
        # While this rank has no samples of its own in the batch, what restores the metric objects.
        self._idling: Callable[[], None] | None = None

        self.for_callbacks: dict[str, _Value] = {}
        self.moments: dict[str, Moment] = {}  # of those, so that nobody judges by an old value
        self.logged: dict[str, _Value] = {}
        self.shown: dict[str, _Value] = {}
        self.unwritten: dict[str, _Value] = {}  # of this batch, for the loggers
        self._single: set[str] = set()  # the names whose values came in float32 or less
        self._series: dict[Any, _Series] = {}
        self._meters: tuple[dict[str, _Meter], ...] = {}, {}  # of evaluation, and of training
        # Likewise the series of metric objects, with the paths of those in the module.
        self._objects: tuple[dict[_Series, str], ...] = {}, {}
        self._modules = [Module(), Module()]
        self._computed: set[_Series] = set()  # those that have not been logged again since
        self._of_step: dict[str, _Meter] = {}  # in a job, what the other ranks have yet to see
        # While a training step's size is wanted: its batch, and each name, value and `batch_size`.
        self._stated: tuple[Any, list[tuple[str, Any, Any]]] | None = None
        self._is_size_stated = False

    def log(self, value: Any, batch_size: int | None, *options: Any) -> None:
        """`options` are the name and the arguments that stay the same from call to call."""
        key = self.hook, self.loader_index, options
        series = self._series.get(key) or self._series.setdefault(key, self._new(*options))
        self._log(series, value, batch_size)

    def log_object(self, metric: Module, value: Any, batch_size: int | None, *options: Any) -> None:
        """For a module with `compute` and `reset`. `value` is that of its latest batch, or None."""
        series = self._new(*options)._replace(reduction="mean")
        if not is_metric(metric):
            _check_number(series.name, metric)
        if series.step_name and value is not None:
            self._log(series._replace(epoch_name=None), value, batch_size)
        if _recording.active and (recording := _recording.state.recording):
            return recording.defer(lambda _: self._note_object(series, metric))
        self._note_object(series, metric)

    def _note_object(self, series: _Series, metric: Any) -> None:
        paths, module = self._objects[series.in_training], self._modules[series.in_training]
        self._computed.discard(series)
        if series not in paths or module.get_submodule(paths[series]) is not metric:
            found = (path for path, part in module.named_modules() if part is metric)
            if (path := next(found, None)) is None:
                raise ValueError(
                    f"log: the metric for '{series.name}' must be an attribute of the module, or "
                    "in a ModuleList or a ModuleDict of it"
                )
            paths[series] = path

    def _compute_objects(self, training: bool) -> None:
        """`compute` is a collective, so all ranks call it for what any of them has logged."""
        paths = self._objects[training]
        due = {series: path for series, path in paths.items() if series not in self._computed}
        due = {series: path for each in self._job.gathered(due) for series, path in each.items()}
        paths.update(due)
        self._computed.update(due)
        for series, path in due.items():
            if series.epoch_name:
                metric: Any = self._modules[training].get_submodule(path)
                _check_number(series.name, value := metric.compute())
                if isinstance(value, Tensor) and value.dtype is not _C.float64:
                    self._single.update(filter(None, series[:3]))
                self._meters[training][series.epoch_name] = _Meter(series, float(value), 1)

    def start_idling(self) -> None:
        """Until `end_idling`, nothing counts: neither logged values nor calls of metric objects."""
        self._idling = keep_metrics(self._modules[True])

    def end_idling(self) -> None:
        if self._idling:
            self._idling()
            self._idling = None

    def attach(self, module: Module, training: bool) -> None:
        if module is not self._modules[training]:
            self.reset_objects(training)
        self._modules[False] = self._modules[training] = module

    def reset_objects(self, training: bool) -> None:
        for path in self._objects[training].values():
            metric: Any = self._modules[training].get_submodule(path)
            metric.reset()
        self._objects[training].clear()

    def _log(self, series: _Series, value: Any, batch_size: int | None) -> None:
        if type(value) is not Tensor or value.ndim:
            _check_number(series.name, value)
        if batch_size is not None:
            _check_size(batch_size)
            self._is_size_stated = True
        if self._stated is not None:
            self._stated[1].append((series.name, value, batch_size))
        if not (_recording.active and (recording := _recording.state.recording)):
            return self._add(series, value, batch_size)
        tensors: list[Tensor] = []
        structure = tree.flatten((value, batch_size), tensors)
        copies = [each.detach().clone() for each in tensors]  # the step may go on to change them
        if isinstance(value, Tensor) and batch_size is None:
            return recording.defer(lambda now: self._add(series, now[0], None), copies)
        recording.defer(
            lambda now: self._add(series, *tree.unflatten(structure, iter(now))), copies
        )

    def await_sizes(self, batch: Any) -> None:
        """Until `forget_sizes`, note what the step says of its size. Both come in the same call."""
        self._stated, self._is_size_stated = (batch, []), False

    def forget_sizes(self) -> None:
        self._stated = None

    def stated_size(self, loss: Tensor | None, result: Any = None) -> Any:
        """The number of samples that the step has given for its loss so far, or None."""
        batch, logged = self._stated or (None, [])
        if not (self._is_size_stated or isinstance(result, dict)):
            return None
        of_loss = [size for _, value, size in logged if value is loss]
        of_loss += [size for name, _, size in logged if "loss" in name.lower()]
        if isinstance(result, dict) and result.get("batch_size") is not None:
            of_loss.append(_check_size(result["batch_size"]))
        sizes = [size for size in of_loss if size is not None]
        if not sizes:
            sizes = [size for _, _, size in logged if size is not None]
            if of_loss:  # then another metric's may as well count a part of the batch
                lengths = shape_of(batch)
                sizes = [n for n in sizes if not isinstance(n, Tensor) and n in lengths]
        if not sizes:
            return None
        if isinstance(size := sizes[0], Tensor):
            return size.detach().to(_C.float64, copy=True).view(())
        return live(reader_of(size.item() if isinstance(size, np.generic | np.ndarray) else size))

    def _new(
        self,
        name: str,
        prog_bar: bool,
        logger: bool | None,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: Any,
        add_dataloader_idx: bool,
    ) -> _Series:
        if not isinstance(name, str):
            raise TypeError(f"log: expected a string as the name, got {name!r}")
        if self.hook not in _HOOKS:
            raise RuntimeError(
                f"log: '{name}' cannot be logged {f'in {self.hook}' if self.hook else 'here'}. Log "
                "in a step or in a batch's or an epoch's hook, or use logger.log_metrics()"
            )
        in_batch, per_step = _HOOKS[self.hook]
        on_step = per_step if on_step is None else on_step
        on_epoch = not per_step if on_epoch is None else on_epoch
        if (on_step and not in_batch) or not (on_step or on_epoch):
            raise ValueError(
                f"log: '{name}' cannot have on_step={on_step} and on_epoch={on_epoch} "
                f"in {self.hook}"
            )
        reduction = getattr(reduce_fx, "__name__", reduce_fx)
        if reduction not in _REDUCTIONS:
            raise NotImplementedError(f"log: reduce_fx is mean, sum, max or min, not {reduction!r}")
        several = add_dataloader_idx and self.loader_index is not None
        suffix = f"/dataloader_idx_{self.loader_index}" if several else ""
        step, epoch = ("_step", "_epoch") if on_step and on_epoch else ("", "")
        return _Series(
            name + suffix,
            name + step + suffix if on_step else None,
            name + epoch + suffix if on_epoch else None,
            _REDUCTIONS[reduction],
            bool(prog_bar),
            logger is None or logger,
            in_batch,
            "train" in self.hook or self.hook in IN_UPDATE,
        )

    def _add(self, series: _Series, value: Any, batch_size: int | None) -> None:
        if self._idling:
            return
        if isinstance(value, Tensor):
            if series.name not in self._single and value.dtype is not _C.float64:
                self._single.update(filter(None, series[:3]))
            on_gpu = self._uses_gpu and value.is_cuda
            value = value.detach().to(_C.float64, copy=True).view(()) if on_gpu else value.item()
        else:
            value = value.item() if isinstance(value, np.ndarray) else value
        if series.step_name:
            self._publish(series, series.step_name, value, self.unwritten)
        if not series.epoch_name and self._job.size == 1:
            return
        if batch_size is None:
            batch_size = size_of(self.batch) if series.in_batch else 1
        if not (weight := float(batch_size)) and series.reduction == "mean":
            return  # a mean of nothing is often NaN
        total = value * weight if series.reduction == "mean" else value
        if series.step_name and self._job.size > 1:
            self._of_step[series.step_name] = _Meter(series, total, weight)
        if series.epoch_name:
            _merge(self._meters[series.in_training], series.epoch_name, series, total, weight)

    def _of_all_ranks(self, meters: dict[str, _Meter]) -> dict[str, _Meter]:
        merged: dict[str, _Meter] = {}
        own = [(name, m.series, float(m.total), m.weight) for name, m in meters.items()]
        single = self._single & {name for meter in meters.values() for name in meter.series[:3]}
        for entries, names in self._job.gathered((own, single)):
            self._single |= names
            for entry in entries:
                _merge(merged, *entry)
        return merged

    def publish_step(self) -> None:
        """In a job, replace this rank's values of the batch by those of all."""
        for name, meter in self._of_all_ranks(self._of_step).items():
            self._publish(meter.series, name, meter.value(), self.unwritten)
        self._of_step.clear()

    def _publish(
        self, series: _Series, name: str, value: _Value, for_loggers: dict[str, _Value]
    ) -> None:
        self.for_callbacks[series.name] = self.for_callbacks[name] = value
        self.moments[series.name] = self.moments[name] = self.now
        if series.prog_bar:
            self.shown[name] = value
        if series.logger:
            self.logged[name] = for_loggers[name] = value

    def publish_epoch(self, training: bool) -> dict[str, float]:
        """Show the reductions so far, and give those that are for the loggers."""
        for_loggers: dict[str, float] = {}
        self._compute_objects(training)
        for name, meter in self._of_all_ranks(self._meters[training]).items():
            self._publish(meter.series, name, meter.value(), for_loggers)
        return for_loggers

    def start_epoch(self, training: bool) -> None:
        self._meters[training].clear()
        self.reset_objects(training)  # of an epoch that was cut short

    def moment_of(self, name: str | None) -> Moment:
        return self.moments.get(name or "", Moment())

    def not_logged(self, watcher: object, monitor: str | None) -> str:
        """What to tell the user of a callback or scheduler whose metric is missing."""
        return (
            f"{type(watcher).__name__} monitors '{monitor}', but only "
            f"{sorted(self.for_callbacks)} have been logged"
        )

    def as_tensors(self, values: dict[str, _Value]) -> dict[str, Tensor]:
        return {
            name: tensor(float(value), _C.float32 if name in self._single else _C.float64, CPU)
            for name, value in values.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """The latest values, and the reductions of the training epoch."""
        meters = self._meters[True].values()
        return {
            "latest": [floats(values) for values in (self.for_callbacks, self.logged, self.shown)],
            "moments": {name: tuple(moment) for name, moment in self.moments.items()},
            "single": sorted(self._single),
            "meters": [(tuple(m.series), float(m.total), m.weight) for m in meters],
            "objects": [(tuple(series), path) for series, path in self._objects[True].items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        meters: dict[str, _Meter] = {}
        for fields, total, weight in state["meters"]:  # maybe of several ranks
            series = _Series(*fields)
            _merge(meters, str(series.epoch_name), series, total, weight)
        self.for_callbacks, self.logged, self.shown = map(dict, state["latest"])
        self.moments = {name: Moment(*each) for name, each in state.get("moments", {}).items()}
        self._single = set(state["single"])
        self._meters = {}, meters
        self._objects = {}, {_Series(*fields): path for fields, path in state.get("objects", ())}
        self._computed = set()


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, Tensor | np.ndarray):
        if math.prod(value.shape) != 1:
            shape = tuple(value.shape)
            raise ValueError(f"log: '{name}' must be one number, got shape {shape}; log its mean()")
    elif not isinstance(value, int | float | numbers.Real | np.bool_):
        raise ValueError(f"log: '{name}' must be a number, got a {type(value).__name__}")


def _check_size(size: Any) -> Any:
    if isinstance(size, Tensor | np.ndarray):
        is_count = math.prod(size.shape) == 1
    else:
        is_count = type(size) is _C._FreeDim or (isinstance(size, numbers.Real) and not size < 0)
    if not is_count:
        raise ValueError(f"batch_size must be one number that is not negative, got {size!r}")
    return size


def floats(values: dict[str, _Value]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


trust.declare(__name__, trust.TRUSTED)
