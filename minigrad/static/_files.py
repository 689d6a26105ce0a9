"""The two files of static mode: the state of a program, and a model for inference.

Each is a dict that `minigrad.save` writes. docs/deploying.md specifies them.
"""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minigrad import _C, _recording, _serialization
from minigrad._C import Tensor
from minigrad._data import CPU, dtype_name
from minigrad._ops.creation import zeros_like
from minigrad._recording.tree import as_list
from minigrad._serialization import _refusing, container
from minigrad._system.files import File
from minigrad.autograd import inference_mode
from minigrad.static._changes import Changes
from minigrad.static._executor import Executor
from minigrad.static._inference import Axes, Graph, describe, instructions, record
from minigrad.static._program import Program
from minigrad.static._state import State, changes_of, renew_carried, state_of

_STATE, _MODEL = "minigrad.static.state", "minigrad.static.inference_model"
_STATE_VERSION = 1
STORED = frozenset(name for name, record in _C._operations().items() if record["stored"])
_Lists = dict[str, list[Any]]


def _read_state(path: File) -> dict[str, Any]:
    content = _serialization.load(path, map_location="cpu")
    found = content.get("format") if isinstance(content, dict) else None
    cannot = f"static.load: cannot read {getattr(path, 'name', path)}"
    if not isinstance(found, str) or found != _STATE:
        reader = "static.load_inference_model" if str(found) == _MODEL else "minigrad.load"
        raise ValueError(f"{cannot}; {reader} reads this file")
    if type(version := content.get("version")) is not int or version != _STATE_VERSION:
        raise ValueError(f"{cannot}: format version {version!r:.20} needs a newer minigrad")
    return dict(content)


# ---- State ----


def _outline(tensors: dict[str, Any], objects: dict[str, Any]) -> dict[str, str]:
    return dict.fromkeys(objects, "a state_dict") | {
        name: f"{dtype_name(x.dtype)} {tuple(x.shape)}" if isinstance(x, Tensor) else "no tensor"
        for name, x in tensors.items()
    }


def _checksum(program: Program) -> int:
    """Of the operations outside updates, without shapes, names or lines of source."""
    numbered = program._recording.builder.listing([], lambda source, argument: "", False)
    calls = re.findall(r"^ *%.*? = (.*)", numbered, re.MULTILINE)
    return zlib.crc32(re.sub(r"\b[^\W\d]\w*(?=[,)]|\.shape)", "", "\n".join(calls)).encode())


@_recording.acts_at_once
def save(program: Program, path: File) -> None:
    """Write what a program's runs depend on or change, so that `static.load` can resume them.

    That is its parameters, buffers, global variables, optimizers, schedules, schedulers and random
    state. `program` may also be the `.program` of a compiled function.
    """
    tensors, objects, _, has_grads, labels, used, optimized, _ = state_of(program)
    if not tensors and not objects:
        raise ValueError("static.save: this program has no state; pass the main program")
    with program._running:
        grads = {name: x.grad for name, x in tensors.items() if has_grads and x.is_leaf}
        state = {
            "tensors": {name: x.detach() for name, x in tensors.items()},
            "grads": {name: grad.detach() for name, grad in grads.items() if grad is not None},
            "objects": {name: each.state_dict() for name, each in objects.items()},
            "labels": labels,
            "used": used,
            "optimized": optimized,
            "assigned": sorted(changes_of(program).assigned),
            "code": _checksum(program),
        }
        _serialization.save_safetensors(
            {"format": _STATE, "version": _STATE_VERSION, **state}, path
        )


def _misfits(state: State, found: dict[str, str]) -> list[str]:
    own = _outline(state.tensors, state.objects)
    faults = [
        f"'{name}' is {found[name]} in the file, but {text} in the program"
        if name in found
        else f"the file lacks '{name}'"
        for name, text in own.items()
        if found.get(name) != text
    ]
    return faults + [
        f"the program lacks '{name}'"
        for name in found
        if name not in own and (state.trains or str(name).startswith(("module_", "parameter_")))
    ]


def _look_alikes(outline: dict[str, str], names: Iterable[str]) -> list[list[str]]:
    """The groups of those names which only their numbers tell apart."""
    groups: dict[object, list[str]] = {}
    for name in names:
        parts = {k[len(name) :]: v for k, v in outline.items() if f"{k}.".startswith(f"{name}.")}
        groups.setdefault((name.rstrip("0123456789"), *sorted(parts.items())), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _swaps(
    state: State, found: dict[str, str], labels: _Lists, used: list[str] | None, optimized: _Lists
) -> list[str]:
    """Where an entry of the file fits, but may belong to another thing of the same shapes.

    `used` is None if the file's program computed something else, so that its order says nothing.
    """
    faults = []
    for group in _look_alikes(found, labels):
        own = {name: set(state.labels[name]) for name in group if name in state.labels}
        owners = {label: name for name in group for label in labels[name]}
        for name, called in own.items():
            for label in sorted(called.difference(labels[name]) & owners.keys())[:1]:
                faults.append(f"{label} is '{owners[label]}' in the file, but '{name}' here")
        renamed = [name for name, called in own.items() if called.isdisjoint(labels[name])]
        if len(renamed) > 1 and any(map(own.get, renamed)):
            before, now = ([x for x in order if x in renamed] for order in (used or [], state.used))
            if before != now or len(now) < len(renamed) - 1:
                old = sorted(label for name in renamed for label in labels[name][:1])
                faults.append(f"the file's {old} have other names here, and another order or use")
    return faults + [
        f"'{name}' has its parameters in another order"
        for name, params in state.optimized.items()
        if optimized.get(name, params) != params
    ]


@_recording.acts_at_once
def load(program: Program, path: File, executor: Executor | None = None) -> None:
    """Restore what `static.save` wrote. If it does not fit, raise ValueError and change nothing.

    A program without an optimizer, such as a test program, takes its part of a training program's
    file. Tensors stay on their devices, so PaddlePaddle's `executor` is not needed.
    """
    content, label = _read_state(path), getattr(path, "name", path)
    with _refusing(label):
        saved, grads, states = (dict(content[key]) for key in ("tensors", "grads", "objects"))
        found = _outline(saved, states)
        if saved.keys() & states.keys() or not _outline(grads, {}).items() <= found.items():
            raise ValueError("its tensors, gradients and objects contradict each other")
        labels, optimized = (
            {str(name): [*items] for name, items in content.get(key, {}).items()}
            for key in ("labels", "optimized")
        )
        used = list(content.get("used") or ())
        labels = {name: list(map(str, items)) for name, items in labels.items()}
        changes = Changes()
        changes.written = {x for name in labels if name.startswith("state_") for x in labels[name]}
        changes.assigned = set(map(str, content.get("assigned", ())))
        code = int(content.get("code", -1))
    state = state_of(program, changes)
    order = used if code == _checksum(program) else None
    misfit = f"static.load: {label} does not fit this program"
    faults = _misfits(state, found)
    if not faults and (faults := _swaps(state, found, labels, order, optimized)):
        misfit += ", which must name and use things of one shape as the saving script did"
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise ValueError(f"{misfit}: {'; '.join(faults[:8])}{more}")

    with program._running:
        before = {name: each.state_dict() for name, each in state.objects.items()}
        try:
            for name in state.tensors:
                x = state.tensors[name].detach()
                x.copy_(x.clone())  # raises if it is read-only or overlaps itself
            for name, each in state.objects.items():
                each.load_state_dict(states[name])
        except Exception as error:
            for key, each in state.objects.items():
                each.load_state_dict(before[key])
            raise ValueError(f"{misfit}: '{name}': {error}") from error
        renew_carried(state)
        changes_of(program).written |= changes.written  # so that the next file has them too
        changes_of(program).assigned |= changes.assigned
        for name, x in state.tensors.items():
            x.detach().copy_(saved[name].detach())
            if state.has_grads and x.is_leaf:
                x.grad = zeros_like(x).copy_(grads[name].detach()) if name in grads else None


# ---- Models ----


@_recording.acts_at_once
def _write_model(path: File, graph: Graph, tensors: dict[int, Tensor]) -> None:
    differentiates = False
    for at in instructions(graph):
        line, differentiates = at.pop("line"), differentiates or at["op"] == "gradients"
        if at["op"] not in STORED:
            what = f"a gradient through {at['name']}" if "name" in at else f"'{at['op']}'"
            raise NotImplementedError(f"{line}: a saved model cannot hold {what}")
    stored = {}
    for number, x in tensors.items():
        # In the order of its memory, since which views are possible depends on that.
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        graph["values"][number]["order"] = list(range(x.ndim)) if x.is_contiguous() else order
        stored[number] = x.detach().permute(graph["values"][number]["order"])
        stored[number].requires_grad_(differentiates and x.requires_grad)
    text = json.dumps(graph, separators=(",", ":"))
    try:
        _C._check_model(text, stored)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"save_inference_model: the file would not load: {error}") from None
    content = {"format": _MODEL, "version": _C._MODEL_VERSION, "graph": text.encode()}
    _serialization.save_safetensors({**content, "tensors": stored}, path)


def save_inference_model(
    path: File,
    feed_vars: Any,
    fetch_vars: Tensor | str | Sequence[Tensor | str] | Callable[..., Any] | Program,
    executor: Executor | None = None,
    *,
    program: Program | None = None,
    dynamic_axes: Axes | None = None,
) -> None:
    """Write the evaluation form of what computes `fetch_vars` from `feed_vars`, with its weights.

    They are variables or names, of `program` if it is given. Or `fetch_vars` is a module, a
    function or a traced `.program`, and `feed_vars` are example arguments, for which a traced
    program needs only None. Their first axes stay free, or those in `dynamic_axes={name: axes}`.
    """
    _recording.refuse_in_trace("save a model", "Save it outside the function")
    if program is not None and isinstance(program._recording.builder, _C._Trace):
        raise TypeError("save_inference_model: a traced program has no variables; it is fetch_vars")
    if callable(fetch_vars) or isinstance(fetch_vars, Program):
        args = None if feed_vars is None else tuple(as_list(feed_vars))
        program, feed_vars, fetch_vars = record(fetch_vars, args, dynamic_axes=dynamic_axes)
    elif dynamic_axes:
        raise TypeError("save_inference_model: static.data() decides the free axes of a Program")
    fetches = as_list(fetch_vars)
    if not any(isinstance(x, str) or _C._recorder_of(x) for x in fetches) and program is None:
        raise ValueError(
            "save_inference_model: fetch_vars has no variable of a program. To save a module or a "
            "function, pass that itself"
        )
    graph, tensors = describe(program, fetches, as_list(feed_vars), lambda op, _: op in STORED)
    with inference_mode(False):
        _write_model(path, graph, tensors)


@_recording.acts_at_once
def load_inference_model(
    path: File, executor: Executor | None = None
) -> tuple[Program, list[str], list[Tensor]]:
    """The program that `save_inference_model` wrote, the names of its feeds, and its results.

    Its weights are on the executor's place. A file that fails any check raises ValueError.
    """
    _recording.refuse_in_trace("load a file", "Load it before the call")
    program, place = Program(), CPU if executor is None else executor.place or CPU
    program._evaluates = True

    def keep(assertion: Tensor) -> None:
        program._recording.defer(lambda _: None, [assertion])

    with _serialization.reading(path, "static.load_inference_model") as (file, label):
        origin, size = file.tell(), file.seek(0, 2)
        file.seek(origin)
        try:
            fill = functools.partial(container.fill, file)
            feeds, fetches = _C._load_model(fill, size - origin, program._builder, place, keep)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            if isinstance(error, MemoryError | OSError):  # which some of those are too
                raise
            raise ValueError(f"static.load_inference_model: cannot read {label}: {error}") from None
    program._feeds.update(feeds)
    return program, list(feeds), fetches
