"""`export`: its options, the choice of what to translate, and the file."""

from __future__ import annotations

import enum
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from minigrad import _C, _recording
from minigrad._system import files
from minigrad._system.lazy import import_extra
from minigrad.static import Program

_DEFAULT_OPSET = 18
# PyTorch's other options, with the value that asks for nothing that we lack.
_INERT = dict(
    dynamic_shapes=None, external_data=False, custom_translation_table=None, custom_opsets=None,
    export_modules_as_functions=False, report=False, verify=False, profile=False,
    dump_exported_program=False, autograd_inlining=True, operator_export_type=None,
)  # fmt: skip


class TrainingMode(enum.Enum):
    """For `export(training=...)`, which supports only `EVAL`."""

    EVAL, PRESERVE, TRAINING = range(3)


def _are_axes(given: object) -> bool:
    return isinstance(given, Mapping) and all(
        all(isinstance(label, str) for label in axes.values())
        if isinstance(axes, Mapping)
        else isinstance(axes, Collection)
        for axes in given.values()
    )


def export(
    model: Any,
    args: Any = None,
    f: files.File | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    fetch_list: Sequence[_C.Tensor | str] | _C.Tensor | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    opset_version: int | None = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    training: TrainingMode | None = TrainingMode.EVAL,
    verbose: bool | None = False,
    do_constant_folding: bool = True,
    optimize: bool = True,
    dynamo: bool = True,
    **options: Any,
) -> None:
    """Write a model in its evaluation form to a binary file, or atomically to a path.

    `export(model, args, path)` takes a module or a function, compiled or not, and example
    arguments. `export(program, path, fetch_list=[...])` takes a `static.Program`; that of a
    compiled function needs no `fetch_list`. The batch dimension is free, unless `dynamic_axes` says
    which are. The other options are PyTorch's; `do_constant_folding`, `optimize` and `dynamo` only
    tune its exporter, and change nothing. What ONNX cannot express raises NotImplementedError.
    """
    _recording.refuse_in_trace("export a model", "Export it outside the function")
    if training not in (None, False, TrainingMode.EVAL):
        options["training"] = training
    for name, value in options.items():
        if name not in _INERT or value != _INERT[name]:
            raise NotImplementedError(f"onnx.export: {name}={value!r} is not supported")
    import_extra("onnx", "onnx.export", extra="onnx")
    from minigrad.onnx import _model, _sources

    if isinstance(model, Program) and f is None and path is None:
        args, f = None, args
    target: Any = path if f is None else f
    location = files.path_of(target, "onnx.export", "write")
    for names in input_names, output_names:
        if isinstance(names, str) or not all(isinstance(n, str) and n for n in names or ()):
            raise TypeError(f"onnx.export: expected a list of names, got {names!r:.60}")
    if dynamic_axes is not None and not _are_axes(dynamic_axes):
        raise TypeError(
            "onnx.export: expected dynamic_axes such as {'x': [0]} or {'x': {0: 'batch'}}, got "
            f"{dynamic_axes!r:.60}"
        )

    opset = _model.checked_opset(_DEFAULT_OPSET if opset_version is None else opset_version)
    fetches = [fetch_list] if isinstance(fetch_list, _C.Tensor | str) else fetch_list
    with _recording.using(None):
        if isinstance(model, Program) and isinstance(model._recording.builder, _C._ExplicitBuilder):
            if args is not None or kwargs or not fetches:
                raise TypeError("onnx.export: expected export(program, path, fetch_list=[...])")
            source = _sources.of_program(model, fetches, input_names or ())
        elif fetches is not None:
            raise TypeError("onnx.export: this exports all its results, so it takes no fetch_list")
        else:
            source = _sources.of_model(model, args, kwargs, input_names, dynamic_axes)
        weights = export_params, bool(keep_initializers_as_inputs)
        proto = _model.build(source, opset, output_names or (), dynamic_axes or {}, *weights)
    if verbose:
        print(_model.listing(proto))
    with nullcontext(target) if location is None else files.replacing(location) as file:
        files.write_all(file, memoryview(proto.SerializeToString()))
        if hasattr(file, "flush"):
            file.flush()
