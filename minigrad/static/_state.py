"""Finds what a program's runs depend on or change, and gives it the names that a file uses."""

from __future__ import annotations

import copy
import re
from collections import Counter
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from minigrad import _C
from minigrad._C import Tensor
from minigrad._observing import places
from minigrad._ops.random import Generator
from minigrad._recording import tree
from minigrad._tracing.trace import Trace
from minigrad.amp import GradScaler
from minigrad.lr import LearningRateDecay
from minigrad.nn import Module, Parameter
from minigrad.nn._hooks import customizes
from minigrad.nn._state import EXTRA, joined, saved_tensors
from minigrad.optim import Optimizer
from minigrad.optim._scheduler_base import schedulers
from minigrad.static._changes import Changes, tensors_at
from minigrad.static._naming import Place, named_by
from minigrad.static._program import Program


class State(NamedTuple):
    tensors: dict[str, Tensor]
    objects: dict[str, Any]  # each has `state_dict` and `load_state_dict`
    trains: bool
    has_grads: bool
    # By name, for each module, object and other tensor: what the script calls it.
    labels: dict[str, list[str]]
    used: list[str]  # those names in a second order: of first use, or else of the variables
    optimized: dict[str, list[str | None]]  # the names of each optimizer's parameters
    # The places to which a compiled function assigns tensors, with the names of those.
    carried: list[tuple[Place, list[str | None]]]


def changes_of(program: Program) -> Changes:
    return Changes() if (compiled := program._compiled()) is None else compiled._changes


def _carried(trace: Trace, homes: dict[str, Place]) -> list[Place]:
    """The places of the latest trace and these, in an order that no trace decides."""
    found = {(id(place[0]), place[2]): ("", place) for place in trace.carried()}
    whole = {id(place[0]) for _, place in found.values() if place[1] == places.ITEMS}
    found |= {(id(p[0]), p[2]): (label, p) for label, p in homes.items() if id(p[0]) not in whole}

    def rank(entry: tuple[str, Place]) -> tuple[str, str]:
        label, (_, access, key) = entry
        return "<" if access == places.ITEMS else str(key), label

    return [place for _, place in sorted(found.values(), key=rank)]


def renew_carried(state: State) -> None:
    """Give those places copies, since what they hold may also be an argument or a result."""
    for name in {name for _, names in state.carried for name in names if name}:
        if not ((x := state.tensors[name]).requires_grad and x.is_leaf):
            state.tensors[name] = x.detach().clone()
    for place, names in state.carried:
        structure = tree.flatten(places.fetch(*place), old := list[Tensor]())
        new = (state.tensors[name] if name else x for name, x in zip(names, old, strict=True))
        places.write(*place, tree.unflatten(structure, new))


def _other_entries(module: Module) -> dict[str, Any]:
    """Copies of what the user's code adds to its state dict."""
    parts = module.named_modules(remove_duplicate=False)
    own = {joined(path, name) for path, part in parts for name, _ in saved_tensors(part)}
    return copy.deepcopy({k: value for k, value in module.state_dict().items() if k not in own})


def _load_other_entries(module: Module, entries: dict[str, Any]) -> None:
    (state := module.state_dict()).update(entries)
    module.load_state_dict(state, strict=False)


def state_of(program: Program, saved: Changes | None = None) -> State:
    """docs/deploying.md specifies the names and their order.

    Those changes count that a file has `saved`, or else all that the function has made.
    """
    if not isinstance(program, Program):
        raise TypeError(
            f"expected a Program, such as a called function's .program, got {program!r}"
        )
    recording, counts = program._recording, Counter[str]()
    named, assigned, changes = [], [], saved or changes_of(program)
    if isinstance(recording, Trace):
        labelled, homes = search = named_by(recording.function, recording.structure)
        named = [value for _, value in labelled]
        if saved is None:
            traces = compiled._traces if (compiled := program._compiled()) else []
            changes.update(search, [each for each in traces if not each.refusal])
        assigned = _carried(recording, {x: homes[x] for x in homes if x in changes.assigned})
    else:
        labelled = list(program._building.labels.items())
    found = [*named, *recording.owners.values(), *recording.preparations]

    def numbered(kind: str) -> str:
        counts[kind] += 1
        return f"{kind}_{counts[kind] - 1}"

    def all_of(kind: type) -> list[Any]:
        # A compiled module has the very attributes of its original.
        return list({id(vars(each)): each for each in found if isinstance(each, kind)}.values())

    optimizers, scalers = all_of(Optimizer), all_of(GradScaler)
    driving = {id(part) for o in optimizers for each in o._schedules for part in each._parts()}
    used = {*map(id, found)}
    holders = [
        *optimizers,
        *(each for each in all_of(LearningRateDecay) if id(each) not in driving),
        *(s for s in schedulers.values() if used & {id(s), id(getattr(s, "optimizer", s))}),
        *scalers,
    ]
    objects = {numbered(type(each).__name__): each for each in holders}

    tensors: dict[str, Tensor] = {}
    things = dict(objects)
    inner = {id(vars(part)) for module in all_of(Module) for part in [*module.modules()][1:]}
    for module in [each for each in all_of(Module) if id(vars(each)) not in inner]:
        own, extras = dict[str, Tensor](), dict[str, Any]()
        for path, part in module.named_modules():
            own |= {joined(path, n): x for n, x in saved_tensors(part) if not _C._recorder_of(x)}
            if hasattr(part, "get_extra_state") and hasattr(part, "set_extra_state"):
                extras[joined(path, EXTRA)] = SimpleNamespace(
                    state_dict=part.get_extra_state, load_state_dict=part.set_extra_state
                )
            if customizes(part, "_save_to_state_dict") and _other_entries(part):
                extras[joined(path, "_other_entries")] = SimpleNamespace(
                    state_dict=partial(_other_entries, part),
                    load_state_dict=partial(_load_other_entries, part),
                )
        if own or extras:
            things[prefix := numbered("module")] = module
            tensors |= {f"{prefix}.{name}": x for name, x in own.items()}
            objects |= {f"{prefix}.{name}": each for name, each in extras.items()}

    seen = {*tensors.values(), *(rate.tensor for rate in recording.variables.values())}
    carried, known = [], {x: name for name, x in tensors.items()}
    for place in assigned:
        held = [(known.get(x) if x in seen else numbered("carried"), x) for x in tensors_at(place)]
        tensors |= {name: x for name, x in held if name}
        carried.append((place, [name for name, _ in held]))
    seen.update(tensors.values())
    for each in optimizers:  # their state dicts stand for these
        seen.update(*getattr(each, "_tensors", {}).values())
    for each in scalers:
        seen.update(each._state.values(), (check.finite for check in each._checks.values()))

    sources = dict(recording.sources())
    written = {x for x in sources if sources[x]} | {each._state for each in all_of(Generator)}
    written |= {x for label, x in labelled if label in changes.written and isinstance(x, Tensor)}
    if optimizers:  # the loop around it draws too, as to shuffle
        written.add(_C._default_random_state())
    for x in [
        *(each._state if isinstance(each, Generator) else each for each in named),
        *program._globals.values(),
        *sources,
        *(param for each in optimizers for param in each._parameters()),
        _C._default_random_state(),
    ]:
        if not isinstance(x, Tensor) or x in seen or _C._recorder_of(x):
            continue
        seen.add(x)
        if getattr(x, "persistable", False) is True and not isinstance(x, Parameter):
            name = vars(x).get("_name", "tensor_0")
            is_automatic = re.fullmatch(r"tensor_\d+", name)
            tensors[numbered("global") if is_automatic else f"global.{name}"] = x
        elif isinstance(x, Parameter) or (x.requires_grad and x.is_leaf):
            tensors[numbered("parameter")] = x
        elif x in written:
            tensors["random" if x is _C._default_random_state() else numbered("state")] = x
    has_grads = isinstance(recording, Trace) and (bool(optimizers) or not recording.is_pure)
    things |= {name: x for name, x in tensors.items() if not name.startswith("module_")}
    names = {x: name for name, x in reversed(tensors.items())}
    optimized = {
        name: [names.get(param) for param in each._parameters()]
        for name, each in objects.items()
        if isinstance(each, Optimizer)
    }
    order = [value for _, value in labelled]
    if isinstance(recording, Trace):
        order = [*recording.owners.values(), *recording.preparations, *sources]
    name_of = {_identity(each): name for name, each in things.items()}
    ordered = [name_of[each] for each in dict.fromkeys(map(_identity, order)) if each in name_of]
    labels = _labels_of(things, labelled)
    return State(tensors, objects, bool(optimizers), has_grads, labels, ordered, optimized, carried)


def _identity(value: Any) -> int:
    """A compiled module counts as its original, and a generator as its state."""
    if isinstance(value, Module):
        return id(vars(value))
    return id(value._state if isinstance(value, Generator) else value)


def _labels_of(things: dict[str, Any], labelled: list[tuple[str, Any]]) -> dict[str, list[str]]:
    found: dict[int, set[str]] = {_identity(each): set() for each in things.values()}
    for label, value in labelled:
        found.get(_identity(value), set()).add(label)
    return {name: sorted(found[_identity(each)]) for name, each in things.items()}
