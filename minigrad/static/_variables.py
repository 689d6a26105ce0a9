"""The variables that only explicit programs have: feeds, global variables and gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import NUMPY_DTYPES
from minigrad._ops.creation import full, ones_like
from minigrad.autograd import _marks
from minigrad.autograd._gradients import differentiate, tensor_list
from minigrad.static._program import Program, guarded_programs


def _dtype(name: Any) -> _C.dtype:
    if isinstance(name, _C.dtype):
        return name
    for ours, numpy in NUMPY_DTYPES.items():
        if name == numpy.name if isinstance(name, str) else np.dtype(name) == numpy:
            return ours
    names = ", ".join(numpy.name for numpy in NUMPY_DTYPES.values())
    raise TypeError(f"expected one of the dtypes {names}, got {name!r}")


def _main_program(caller: str) -> Program:
    program = guarded_programs(caller)[0]
    if _C._in_body():
        _recording.refuse(f"{caller} cannot be called in the body of cond() or while_loop()")
    return program


def data(name: str, shape: Sequence[int | None], dtype: Any = "float32") -> Tensor:
    """Declare an input, which each run takes from `feed[name]`. A size of None or -1 is free."""
    program = _main_program("static.data()")
    if not isinstance(name, str) or not name or name.startswith("%"):
        raise ValueError(f"static.data: expected a name that does not begin with '%', got {name!r}")
    sizes = [-1 if size is None else operator.index(size) for size in shape]
    program._feeds[name] = program._builder.add_feed(name, sizes, _dtype(dtype))
    return program._feeds[name]


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: Any,
    persistable: bool = True,
    name: str | None = None,
) -> Tensor:
    """A tensor filled with `value`, which programs may change in place.

    If `persistable`, it is an ordinary tensor that keeps its value between runs, and the startup
    program resets it. Otherwise each run starts with `value`.
    """
    program = _main_program("static.create_global_var()")
    make = _recording.acts_at_once(full) if persistable else full
    variable = make(shape, value, dtype=_dtype(dtype))
    variable.persistable = persistable  # type: ignore[attr-defined]
    if name is not None:
        program._builder.set_name(variable, name)
    if persistable:
        if name is not None:
            vars(variable)["_name"] = name
        program._globals[str(variable.name)] = variable
        _recording.note_created(variable)
    return variable


def gradients(
    targets: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    target_gradients: Tensor | Sequence[Tensor | None] | None = None,
) -> list[Any]:
    """The gradient of the sum of `targets` for each input, or None if they do not depend on it.

    An input is a parameter, a feed, or a variable that requires a gradient. The results can be
    fetched, computed with, and differentiated again.
    """
    program = _main_program("static.gradients()")
    roots, goals = tensor_list(targets), tensor_list(inputs)
    for goal in goals:
        if not goal.requires_grad and program._feeds.get(str(goal.name)) is not goal:
            raise RuntimeError(
                f"static.gradients: the input {goal.name} does not require a gradient; call "
                "requires_grad_() on it before it is used"
            )
    given = tensor_list(target_gradients, len(roots))
    seeds = [ones_like(r) if seed is None else seed for r, seed in zip(roots, given, strict=True)]
    return differentiate(roots, list(seeds), goals, True, True)[0]


def append_backward(
    loss: Tensor, parameter_list: Sequence[Tensor] | None = None
) -> list[tuple[Tensor, Tensor]]:
    """Record the gradients of `loss`, as (parameter, gradient) for each that it depends on."""
    program = _main_program("static.append_backward()")
    if program._recording.notes[_marks.CALLED]:
        _recording.refuse(
            "append_backward() does not average over the ranks, as DistributedDataParallel needs. "
            "Use minimize(), or static.gradients() for this rank's own gradients"
        )
    builder = program._builder
    parameters = list(builder.parameters_behind(loss) if parameter_list is None else parameter_list)
    grads = differentiate([loss], [None], parameters, True, True)[0]
    return [(p, grad) for p, grad in zip(parameters, grads, strict=True) if grad is not None]
