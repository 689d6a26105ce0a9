"""Each row of the operator table matches eager mode in onnxruntime, or is refused by name.

With ONNX_ALL_CASES=1 it covers every dtype and size of each row, and several opsets.
"""

import os

import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from ops.rows import as_numpy, assert_close, each
from ops.table import ROWS

import minigrad
from minigrad import _C
from minigrad.onnx._translation import RULES, VIEWS
from tests.onnx.runtime import exported, runner

ALL_CASES = bool(os.environ.get("ONNX_ALL_CASES"))
OPTIMIZERS = {"sgd", "adam", "rmsprop", "adagrad", "adadelta", "adamax"}
# The primitives that ONNX cannot express, by the words in a row that lead to them.
REFUSED = {"erfinv": "erfinv", "lgamma": "lgamma", "digamma": "polygamma"}
REFUSED |= {f"two_updates('{name}'": name for name in OPTIMIZERS}


def export_row(row, dtype, opset=None, **sizes):
    free = {
        name: [axis for axis, letter in enumerate(spec.shape.split()) if letter == "n"]
        for name, spec in zip("abcde", row.inputs, strict=False)
    }
    examples = tuple(map(minigrad.tensor, row.arrays(dtype, **sizes | {"n": 4})))
    options = dict(input_names=list(free), dynamic_axes=free, opset_version=opset)
    return exported(row.run_on_copies, examples, **options)


def check(row, dtype, batches, opset=None, **sizes):
    run = runner(export_row(row, dtype, opset, **sizes))
    for n in batches:
        arrays = row.arrays(dtype, **sizes | {"n": n})
        actual = run(*map(minigrad.tensor, arrays))
        expected = list(map(as_numpy, row.run_on_copies(*map(minigrad.tensor, arrays))))
        assert [(y.dtype, y.shape) for y in actual] == [(y.dtype, y.shape) for y in expected]
        if row.random:
            assert all(row.expected(arrays, actual[0])), (dtype, n)
        else:
            assert_close(actual, expected, "float32", (dtype, opset, n, sizes))


@each(ROWS, "static")
def test_a_row_matches_or_is_refused(row):
    dtype = row.dtypes[0]
    onnxruntime.set_seed(0)
    for primitive in (REFUSED[words] for words in REFUSED if words in row.code):
        with pytest.raises(NotImplementedError, match=rf":\d+: cannot export {primitive} to ONNX"):
            export_row(row, dtype)
        return
    batches = (3, 7) if "empty" in row.without else (3, 1)
    check(row, dtype, batches)
    if ALL_CASES:
        check_all_cases(row, batches)


def check_all_cases(row, batches):
    if "empty" not in row.without and "roll" not in row.code:  # onnxruntime refuses `empty % 0`
        check(row, row.dtypes[0], [0])
    for sizes in row.sizes:
        check(row, row.dtypes[0], [sizes.get("n", 3)], **sizes)
    for dtype in row.dtypes[1:]:
        try:
            check(row, dtype, batches)
        except NoKernel:
            assert dtype == "float64"
    for opset in 11, 13, 17, 20, 23:
        try:
            check(row, row.dtypes[0], batches, opset)
        except NotImplementedError as error:
            assert opset < 18 and f"opset {opset}" in str(error)
        except NoKernel as error:
            assert "Clip(11)" in str(error) or "Like(22)" in str(error)  # of float64; random draws


def test_every_primitive_has_a_rule_or_is_known_to_have_none():
    others = {name for name, record in _C._operations().items() if not record["decomposes"]}
    others -= {*RULES, *VIEWS, "copy_", "cond", "while_loop"}
    for_gradients = {name for name in others if name.endswith("_backward")}
    for_gradients |= {"gradients", "pullback", "conv2d_weight_grad", "as_strided"}
    never_recorded = {"fused", "blocked", "with_epilogue", "add_rows", "log_softmax_at"}
    never_recorded |= {"cross_entropy_backward", "put_", "check", "transfer", "random_fork"}
    never_recorded |= {
        "fold_weights",
        "fold_bias",
        "pack_weights",
        "packed_matmul",
        "packed_conv2d",
    }
    never_recorded |= {"group_norm", "inverted_residual", "window_maxima"}
    never_recorded |= {"requires_grad_", "detach_"}  # without the tape
    assert others - for_gradients - never_recorded == {*REFUSED.values(), "host_call"}
