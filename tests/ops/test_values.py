"""Each row gives its reference's values, at every size and layout, on every instruction set."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ops.rows import FLOATS, as_numpy, assert_close, each, laid_out, noise
from ops.table import ROWS

import minigrad
from minigrad import _C


@pytest.fixture(autouse=True)
def restore_threads():
    threads = minigrad.get_num_threads()
    yield
    minigrad.set_num_threads(threads)


def results(row, arrays, layout, threads=1):
    minigrad.set_num_threads(threads)
    minigrad.manual_seed(0)
    return [
        as_numpy(y) for y in row.run(*(minigrad.from_numpy(laid_out(a, layout)) for a in arrays))
    ]


def check(row, dtype, layout="contiguous", **sizes):
    arrays, context = row.arrays(dtype, **sizes), (dtype, layout, sizes)
    if "broadcast" in layout:
        arrays = [laid_out(array, layout) for array in arrays]
    actual = results(row, arrays, layout)
    if row.random:
        assert row.expected(arrays, *actual) == [True], context
    else:
        assert_close(actual, row.expected(arrays), dtype, context)
    if sizes:
        assert_same_bits(actual, results(row, arrays, layout, threads=3), context)


def assert_same_bits(first, second, context):
    for a, b in zip(first, second, strict=True):
        assert a.tobytes() == b.tobytes(), context


def count(sizes):
    return np.prod(list(sizes.values()))


@each(ROWS)
def test_values_in_each_dtype_and_layout(row):
    for dtype in row.dtypes:
        for layout in ("contiguous", *row.layouts()):
            check(row, dtype, layout)


@each(ROWS, "empty")
def test_empty_inputs(row):
    for layout in ("contiguous", "transposed"):
        check(row, row.dtypes[0], layout, n=0)


@each([row for row in ROWS if row.sizes])
def test_sizes_around_thresholds(row):
    # Every size is met contiguous in the first dtype, and in the others by turns.
    layouts = [layout for layout in row.layouts() if "broadcast" not in layout] or ["contiguous"]
    for turn, sizes in enumerate(row.sizes):
        check(row, row.dtypes[0], **sizes)
        if count(sizes) < 10**6 or len(sizes) > 2:
            check(row, row.dtypes[1], **sizes)
            check(row, row.dtypes[turn % len(row.dtypes)], layouts[turn % len(layouts)], **sizes)


def gradients(row, dtype, layout, sizes, threads):
    minigrad.set_num_threads(threads)
    tensors = [minigrad.from_numpy(laid_out(a, layout)) for a in row.arrays(dtype, **sizes)]
    leaves = row.with_gradients(tensors)
    outputs = [y for y in row.run(*tensors) if y.requires_grad]
    seeds = [minigrad.tensor(noise(y.shape, 9), dtype=y.dtype) for y in outputs]
    return [as_numpy(g) for g in minigrad.autograd.grad(outputs, leaves, seeds)]


# Their gradients have kernels of their own. test_gradients.py checks those in float64.
KERNELS = (
    "conv2d",
    "pool2d",
    "batch_norm",
    "softmax",
    "entropy",
    "linear",
    "relu",
    "tanh",
    "sigm",
    "layer_norm",
    "rms_norm",
    "interpolate",
    "gelu",
    "silu",
    "attention",
)


@each([row for row in ROWS if row.sizes and any(name in row.code for name in KERNELS)])
def test_gradients_agree_across_dtypes_layouts_and_threads(row):
    layouts = ["contiguous", *(layout for layout in row.layouts() if "broadcast" not in layout)]
    for sizes in row.sizes:
        if count(sizes) > 10**6 and len(sizes) == 2:
            continue
        expected = gradients(row, "float64", "contiguous", sizes, 1)
        for layout in layouts:
            actual = gradients(row, FLOATS[0], layout, sizes, 1)
            assert_close(actual, expected, FLOATS[0], (layout, sizes))
            assert_same_bits(actual, gradients(row, FLOATS[0], layout, sizes, 3), (layout, sizes))


def run_with(isa):
    command = [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", __file__]
    command.append(__file__.replace("test_values", "test_large_kernels"))
    return subprocess.run(
        [*command, "-k", "not other_instruction_sets and not empty_inputs"],
        env=os.environ | {"MINIGRAD_CPU_ISA": isa},
        capture_output=True,
        text=True,
    )


def test_other_instruction_sets():
    others = [isa for isa in _C._supported_isas() if isa != _C._active_isa()]
    with ThreadPoolExecutor() as pool:
        for isa, done in zip(others, pool.map(run_with, others), strict=True):
            assert done.returncode == 0, f"{isa}:\n{done.stdout}{done.stderr}"
