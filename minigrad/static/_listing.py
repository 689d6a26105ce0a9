"""What a listing calls the tensors that a program takes from outside."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad._observing.state import label_of
from minigrad._recording import Recording
from minigrad._tracing.trace import Trace
from minigrad.nn import Module
from minigrad.optim._fused import FusedOptimizer


def state_paths(modules: list[Module]) -> dict[int, str]:
    """By id, for the parameters and buffers. Several separate modules get a prefix each."""
    inner = {id(part) for module in modules for part in list(module.modules())[1:]}
    paths: dict[int, str] = {}
    states = []
    for module in modules:
        state = [*module.named_parameters(), *module.named_buffers()]
        if id(module) not in inner and any(id(x) not in paths for _, x in state):
            paths |= {id(x): name for name, x in state}
            states.append(state)
    if len(states) > 1:
        paths = {id(x): f"module_{i}.{name}" for i, state in enumerate(states) for name, x in state}
    return paths


def _known_names(recording: Recording) -> dict[int, str]:
    names = state_paths([each for each in recording.owners.values() if isinstance(each, Module)])
    for optimizer in recording.preparations:
        if isinstance(optimizer, FusedOptimizer):
            names |= {id(group.settings.tensor): "settings" for group in optimizer._inputs}
            for param, tensors in optimizer._tensors.items():
                slots = zip(("step", *optimizer._slots), tensors, strict=True)
                names |= {id(x): f"{names.get(id(param), 'parameter')}.{n}" for n, x in slots}
    names |= {id(rate.tensor): "lr" for rate in recording.variables.values()}
    return names | {id(_C._default_random_state()): "random_state"}


def parameter_names(model: Callable[..., Any]) -> list[str]:
    """Those that take an argument by position."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, Module) else model)
    except ValueError:
        return []
    return [name for name, each in signature.parameters.items() if each.kind < each.VAR_POSITIONAL]


def listing(recording: Recording, as_dot: bool) -> str:
    names, counts = _known_names(recording), Counter[str]()
    arguments, labels = [], []
    if isinstance(recording, Trace):
        arguments, parameters = recording.found_inputs(), parameter_names(recording.function)
        labels = [label_of(recording.steps, step, parameters) for step in recording.inputs]

    def name_of(source: Tensor | None, argument: int) -> str:
        name = names.get(id(source)) or (labels[argument] if argument >= 0 else "")
        counts[name] += 1
        return f"{name}_{counts[name] - 1}" if name and counts[name] > 1 else name

    return recording.builder.listing(arguments, name_of, as_dot)
