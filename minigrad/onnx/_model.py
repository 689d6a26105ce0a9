"""The whole ONNX model: its inputs, weights and outputs, and their names."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from minigrad import _C
from minigrad._C import Tensor
from minigrad._version import __version__
from minigrad.onnx._graph import Dim, Graph, Value, declared, element_type, is_fixed, names_read
from minigrad.onnx._sources import Source, labelled
from minigrad.onnx._translation import Translation
from minigrad.static._listing import state_paths

_OLDEST_OPSET = 11
_MAX_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the nodes


def checked_opset(version: int) -> int:
    if version not in range(_OLDEST_OPSET, (newest := onnx.defs.onnx_opset_version()) + 1):
        raise NotImplementedError(
            f"onnx.export: opset_version={version!r} is not supported, only {_OLDEST_OPSET} to "
            f"{newest}"
        )
    return int(version)


def _renamed(kind: str, own: Sequence[str], given: Sequence[str]) -> list[str]:
    if len(given) > len(own):
        raise ValueError(f"onnx.export: got the {kind}_names {list(given)} for {len(own)} {kind}s")
    return [*given, *own[len(given) :]]


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _state_names(source: Source) -> dict[int, str]:
    """By value, for the parameters and buffers."""
    paths = state_paths(source.modules)
    tensors = source.tensors.items()
    loose = {value: f"parameter_{value}" for value, x in tensors if x.requires_grad}
    return loose | {value: paths[id(x)] for value, x in tensors if id(x) in paths}


def _initializer(name: str, x: Tensor, dtype: str) -> onnx.TensorProto:
    x = x.detach().cpu()
    if x.dtype is _C.bfloat16:  # NumPy lacks it, but it is the upper half of a float32
        data = (x.float().numpy().view("u4") >> 16).astype("<u2")
    else:
        data = x.numpy().astype(x.numpy().dtype.newbyteorder("<"), copy=False)
    kind = element_type(dtype)
    return onnx.TensorProto(name=name, data_type=kind, dims=x.shape, raw_data=data.tobytes())


def _label(dim: Dim, labels: Mapping[tuple[str, int], str]) -> int | str | None:
    if is_fixed(dim):
        return int(dim)
    if dim[0] == "size":
        return labels[dim[1], dim[2]]
    if dim[0] == "broadcast" and (label := _label(dim[1], labels)) == _label(dim[2], labels):
        return label
    return None


def _warn(text: str) -> None:
    warnings.warn(f"onnx.export: {text}", stacklevel=4)


def build(
    source: Source,
    opset: int,
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Any],
    export_params: bool,
    keep_initializers_as_inputs: bool,
) -> onnx.ModelProto:
    graph, values, g = source.graph, source.graph["values"], Graph(opset)
    input_names = _renamed("input", list(graph["feeds"]), source.inputs)
    taken, count = {*input_names, *output_names}, len(graph["outputs"])
    if len(taken) < len(input_names) + len(output_names):
        raise ValueError(f"onnx.export: a name comes twice in {[*input_names, *output_names]}")
    own = [source.outputs.get(i, f"output_{i}" if count > 1 else "output") for i in range(count)]
    own[len(output_names) :] = [_unused(name, taken) for name in own[len(output_names) :]]
    output_names = _renamed("output", own, output_names)
    if unknown := dynamic_axes.keys() - taken:
        raise ValueError(f"onnx.export: dynamic_axes has {sorted(unknown)}, not in {sorted(taken)}")

    translation, labels, inputs = Translation(g, values), dict(source.labels), []
    for name, (feed, value) in zip(input_names, graph["feeds"].items(), strict=True):
        dtype, shape = values[value]["dtype"], values[value]["shape"]
        for axis, label in labelled(dynamic_axes, name, len(shape)).items():
            if is_fixed(shape[axis]):
                raise ValueError(f"onnx.export: static.data() has fixed axis {axis} of '{name}'")
            labels[feed, axis] = label
        labels = {(feed, axis): f"{name}_{axis}" for axis in range(len(shape))} | labels
        g.feeds[feed] = Value(g, name, dtype)
        translation.define(value, g.feeds[feed])
        inputs.append(declared(name, dtype, [_label(dim, labels) for dim in shape]))
    state = _state_names(source)
    names = {v: _unused(state.get(v, f"constant_{v}"), taken) for v in source.tensors}
    for value, x in source.tensors.items():
        weight = Value(g, names[value], values[value]["dtype"])
        translation.define(value, weight, x.is_contiguous(), is_state=True)

    outputs = []
    for name, result in zip(output_names, translation.run(graph), strict=True):
        shape = [_label(dim, labels) for dim in result.shape]
        for axis, label in labelled(dynamic_axes, name, len(shape)).items():
            if is_fixed(shape[axis]):
                _warn(f"axis {axis} of '{name}' is not free: the model makes it {shape[axis]}")
            else:
                shape[axis] = label
        outputs.append(g.output(result, name, shape))
    for name, value in zip(input_names, graph["feeds"].values(), strict=True):
        if value in translation.changes and value not in graph["outputs"]:
            _warn(
                f"{translation.changes[value]} changes the input '{name}' in place, which a "
                "runtime's caller will not see. Return it too, or change a clone()"
            )
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        g.finish("main", inputs, outputs),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),  # runtimes refuse what is newer
        producer_name="minigrad",
        producer_version=__version__,
    )
    used, size = names_read(model.graph.node), 0
    for value, x in source.tensors.items():
        name, dtype = names[value], values[value]["dtype"]
        if name in used and (export_params or value not in state):
            if (size := size + x.nbytes) > _MAX_BYTES:
                raise NotImplementedError("onnx.export: weights over 2 GB need external_data")
            model.graph.initializer.append(_initializer(name, x, dtype))
        if name in used and value in state and (keep_initializers_as_inputs or not export_params):
            model.graph.input.append(declared(name, dtype, x.shape))
    onnx.checker.check_model(model, full_check=True)
    return model


def listing(model: onnx.ModelProto) -> str:
    """The graph in ONNX's own syntax, without the weights."""
    graph = model.graph
    bare = helper.make_graph(graph.node, "main", graph.input, graph.output)
    return str(onnx.printer.to_text(bare))
