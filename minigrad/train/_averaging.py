"""Gradients as means over samples: those of a window of batches, and those of all ranks."""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from minigrad import _C, distributed
from minigrad._C import Tensor
from minigrad._data import CPU
from minigrad._tensor.interop import as_array
from minigrad.autograd import _marks, no_grad
from minigrad.distributed._gradients import average, average_lists
from minigrad.train._job import Job

Count = Any  # of samples: a number, a `LiveNumber`, or a 0-d tensor of float64
_Maybes = list[Tensor | None]


def nonzero(count: Count) -> Count:
    """The count, or 1 for none."""
    return _C.where(count == 0, 1, count) if isinstance(count, Tensor) else count or 1


def mean_over_ranks(count: Count) -> Tensor:
    own: Tensor = _C._full((), 0, _C.float64, CPU)
    own = own + (count.to(CPU) if isinstance(count, Tensor) else count)
    distributed.all_reduce(own, distributed.ReduceOp.AVG)
    return own


def scale_gradients(parameters: list[Tensor], factor: Count) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        with no_grad():
            for grad in _C._existing_grads(parameters):
                grad.mul_(factor)


class Passes:
    """Under manual optimization, averages the backward passes of a step, however they are made.

    The marks on the tape tell it of each pass, as they tell `DistributedDataParallel`. What earlier
    passes have left in `.grad` is equal on all ranks, so that any weights leave it as it is.
    """

    _number = -1  # its place among the data-parallel models

    def __init__(self, learning: Callable[[], list[Tensor]], count: Callable[[], Count]) -> None:
        self._learning, self._count = learning, count
        self.is_watching = self.has_averaged = False

    def watch(self, parameters: list[Tensor]) -> None:
        find = functools.partial(_if_watching, weakref.ref(self))
        for parameter in (each for each in parameters if each.is_floating_point()):
            learns, parameter.requires_grad = parameter.requires_grad, True  # it may thaw later
            _marks.mark(parameter, find)
            parameter.requires_grad = learns

    def average(self, count: Count) -> None:
        """This rank's new gradients are the mean over `count` samples."""
        learning = self._learning()
        scale_gradients(learning, _share(count))
        average(learning)
        self.has_averaged = True

    def _after_backward(self) -> None:
        self.average(self._count())

    def _after_gradients(self, parameters: list[Tensor], values: _Maybes, flags: _Maybes) -> None:
        share = _share(self._count())
        values[:] = [None if value is None else (value * share).to(value.dtype) for value in values]
        average_lists(parameters, values, flags)


def _share(count: Count) -> Tensor:
    share: Tensor = count / nonzero(mean_over_ranks(count))
    return share


def _if_watching(reference: weakref.ref[Passes]) -> Any:
    passes = reference()
    return passes if passes is not None and passes.is_watching else None


def require_same_shares(counts: list[tuple[Count, Count]], job: Job) -> None:
    """Raise on all ranks if a size that came after its backward pass would have changed that."""
    own = [(float(weighed), float(stated)) for weighed, stated in counts]
    for ranks in zip(*job.gathered(own), strict=False):
        weighed, stated = map(sum, zip(*ranks, strict=True))
        if not all(math.isclose(a * stated, b * weighed) for a, b in ranks):
            raise RuntimeError(
                f"fit: the ranks have logged the batch_size {[b for _, b in ranks]} after going "
                "backward, too late to weigh their gradients. Log the loss before the backward pass"
            )


def require_equal(parameters: dict[str, Tensor], job: Job) -> None:
    """Raise on all ranks if their weights differ."""
    own = [
        zlib.crc32(as_array(each.detach().cpu().contiguous(), "fit").ravel().data)
        for each in parameters.values()
    ]
    for name, *sums in zip(parameters, *job.gathered(own), strict=False):
        if len(set(sums)) > 1:
            raise RuntimeError(
                f"fit: the ranks have drifted apart in '{name}'. Update it from gradients that "
                "backward() has made, or through self.optimizers(), or all_reduce the change"
            )
