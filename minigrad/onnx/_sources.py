"""What to export: a program as plain data, with its names and its free axes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from minigrad import _C
from minigrad._C import Tensor
from minigrad.nn import Module
from minigrad.onnx._translation import has_rule
from minigrad.static import Program
from minigrad.static._inference import Graph, describe, record

_Axis = tuple[str, int]  # of a feed
_Axes = tuple[_Axis, ...]
_Shapes = dict[str, tuple[int, ...]]
_MAX_GUESSES = 32  # recordings to spend on finding which axes of the other inputs go with one


@dataclasses.dataclass
class Source:
    graph: Graph
    tensors: dict[int, Tensor]  # by value
    modules: list[Module]  # those that the code has called
    labels: dict[_Axis, str] = dataclasses.field(default_factory=dict)
    inputs: Sequence[str] = ()  # new names for the first feeds
    outputs: dict[int, str] = dataclasses.field(default_factory=dict)  # of the named fetches


def _described(program: Program, fetches: Any, feeds: Any = None, model: Any = None) -> Source:
    owners = getattr(model, "__self__", model), *program._recording.owners.values()
    return Source(
        *describe(program, fetches, feeds, has_rule), [m for m in owners if isinstance(m, Module)]
    )


def of_program(program: Program, fetches: Sequence[Tensor | str], inputs: Sequence[str]) -> Source:
    names = [x if isinstance(x, str) else x.name if _C._recorder_of(x) else "%" for x in fetches]
    outputs = {i: name for i, name in enumerate(names) if name and not name.startswith("%")}
    return dataclasses.replace(_described(program, fetches), inputs=inputs, outputs=outputs)


def of_model(
    model: Any, args: Any, kwargs: Any, names: Any, dynamic_axes: Mapping[str, Any] | None
) -> Source:
    if isinstance(args, tuple) and args and type(args[-1]) is dict and kwargs is None:
        args, kwargs = args[:-1], args[-1]  # as in PyTorch
    shapes: _Shapes = {}

    @functools.cache
    def recorded(free: _Axes, grown: _Axes) -> Source:
        """Each mention in `grown` adds the example's size to an axis once more."""

        def resized(name: str, shape: Sequence[int]) -> list[int | None]:
            shapes[name] = tuple(shape)
            sizes = [n + n * grown.count((name, d)) for d, n in enumerate(shape)]
            return [None if (name, d) in free else n for d, n in enumerate(sizes)]

        program, feeds, fetches = record(model, args, kwargs, input_names=names, resized=resized)
        return _described(program, fetches, feeds, model)

    recorded((), ())  # a mistake shows here, with the example's own sizes
    if dynamic_axes is None:
        labels = _batch_axes(shapes, recorded)
    else:  # the other names are those of outputs
        labels = {
            (name, axis): label
            for name, shape in shapes.items()
            for axis, label in labelled(dynamic_axes, name, len(shape)).items()
        }
    return dataclasses.replace(recorded(tuple(labels), ()), labels=labels)


def labelled(dynamic_axes: Mapping[str, Any], name: str, rank: int) -> dict[int, str]:
    axes = dynamic_axes.get(name, ())
    if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
        raise ValueError(f"onnx.export: '{name}' has {rank} axes, but dynamic_axes has {axes}")
    return {a % rank: axes[a] if isinstance(axes, Mapping) else f"{name}_{a % rank}" for a in axes}


# ---- Finding the batch ----


def _batch_axes(shapes: _Shapes, recorded: Callable[..., Source]) -> dict[_Axis, str]:
    """An input's batch is its first axis, or its second where the first is not like a batch.

    The model tells what an axis is by how its program changes when that axis is doubled.
    """
    labels: dict[_Axis, str] = {}
    refusals: dict[str, Exception] = {}  # why an input's first axis cannot be free
    misfits: dict[str, Exception] = {}  # why it cannot even be doubled
    example, is_certain = recorded((), ()).graph, False
    for name in sorted(shapes, key=lambda name: len(shapes[name]) < 2):  # a vector may be weights
        settled = {feed for feed, _ in labels}
        others = {feed: shapes[feed] for feed in shapes if feed != name and feed not in settled}
        follows_sequence = False
        for axis, size in enumerate(() if name in settled else shapes[name][:2]):
            if not (group := _group(recorded, (name, axis), _companions(size, others))):
                if axis == 0 and (error := _failure(recorded, (), ((name, 0),))):
                    misfits[name] = error
                continue
            larger = recorded((), group).graph
            loops = len(larger["code"]) > len(example["code"])
            is_sequence = loops or _key_counts(larger) != _key_counts(example)
            reaches_result = _result_shapes(larger) != _result_shapes(example)
            is_batch = not is_sequence and (reaches_result or follows_sequence)
            if axis == 1 and not is_batch:
                break
            follows_sequence = is_sequence
            # After a fixed first axis, this might be a length, unless attention would have told.
            is_certain = is_certain or axis == 0 or bool(_key_counts(example))
            if error := _failure(recorded, (*labels, *group)):
                refusals.setdefault(name, error)
            elif not loops:  # a recurrent layer runs faster unrolled
                label = "batch" if is_batch else "sequence" if is_sequence else f"{name}_{axis}"
                label = f"{name}_{label}" if label in labels.values() else label
                labels |= {(x, d): label if shapes[x][d] == size else f"{x}_{d}" for x, d in group}
            if is_batch:
                break
    for name, error in (refusals if is_certain else misfits | refusals).items():
        shape = [labels.get((name, d), n) for d, n in enumerate(shapes[name])]
        why = "With a free batch" if name in refusals else "With its first axis doubled"
        warnings.warn(
            f"onnx.export: '{name}' gets the shape {shape}; pass dynamic_axes to choose the free "
            f"axes, or {{}} for none. {why}: {error}",
            stacklevel=4,
        )
    return labels


def _group(recorded: Callable[..., Source], lead: _Axis, guesses: Iterable[_Axes]) -> _Axes:
    """The axes that must grow with `lead`, itself among them, or none if it cannot grow."""
    rest = next((each for each in guesses if not _failure(recorded, (), (lead, *each))), None)
    if rest is None:
        return ()
    # A runtime trusts that equal labels are equal sizes, so leave out those that may differ. They
    # stay doubled meanwhile, since a size of 1 would broadcast.
    parts = (part for n in range(len(rest)) for part in itertools.combinations(rest, n))
    for part in itertools.islice(parts, _MAX_GUESSES):
        if not _failure(recorded, (), (lead, *rest, lead, *part)):
            return lead, *part
    return lead, *rest


def _companions(size: int, shapes: _Shapes) -> Iterable[_Axes]:
    """The axes that may grow with a batch of this size, the likeliest first."""
    choices = []
    for name, shape in shapes.items():
        equal = [(name, d) for d, n in enumerate(shape) if n == size]
        # A first axis may merge the batch with something else, such as the heads of a mask.
        merged = [(name, 0) for n in shape[:1] if n > size > 0 and n % size == 0]
        choices.append([*equal, *merged, None])
    alike = ([axes[min(i, len(axes) - 1)] for axes in choices] for i in range(2))
    guesses = itertools.islice(itertools.chain(alike, itertools.product(*choices)), _MAX_GUESSES)
    return dict.fromkeys(tuple(filter(None, guess)) for guess in guesses)


def _failure(recorded: Callable[..., Source], free: _Axes, grown: _Axes = ()) -> Exception | None:
    try:
        recorded(free, grown)
    except Exception as error:  # the model's own checks may raise anything
        return error
    return None


def _result_shapes(graph: Graph) -> list[list[int]]:
    return [graph["values"][value]["shape"] for value in graph["outputs"]]


def _key_counts(graph: Graph) -> list[int]:
    """How many keys each attention has, whether it is the primitive or composed."""
    counts = []
    for at in graph["code"]:
        if at["op"] == "attention":
            counts.append(graph["values"][at["inputs"][1]]["shape"][2])
        elif at["op"] == "softmax" and at["attrs"]["dim"] == 3:
            counts.append(graph["values"][at["inputs"][0]]["shape"][3])
    return counts
