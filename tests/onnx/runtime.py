"""Exporting a model, and running the file in onnxruntime."""

import io

import numpy as np
import onnx
import onnxruntime

import minigrad
from minigrad._recording import tree as _tree


def exported(model, args, **options):
    file = io.BytesIO()
    minigrad.onnx.export(model, args, file, **options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def tensors_in(tree):
    tensors = []
    _tree.flatten(tree, tensors)
    return tensors


def runner(proto):
    """A function of the inputs, as tensors in order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    def run(*args):
        pairs = zip(session.get_inputs(), tensors_in(args), strict=True)
        return session.run(None, {info.name: x.detach().numpy() for info, x in pairs})

    return run


def assert_matches(proto, model, *args, tolerance=1e-5):
    actual = runner(proto)(*args)
    with minigrad.no_grad():
        expected = [y.numpy() for y in tensors_in(model(*args))]
    assert [(y.dtype, y.shape) for y in actual] == [(y.dtype, y.shape) for y in expected]
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def shapes(infos):
    """By name, with the label of each free size."""
    dims = {info.name: info.type.tensor_type.shape.dim for info in infos}
    return {name: [d.dim_param or d.dim_value or None for d in dims[name]] for name in dims}


def operators(proto):
    return {node.op_type for node in proto.graph.node}
