"""Each row of the operator table gives the CPU's results and gradients on a GPU, in both modes."""

import contextlib
import functools
import math

import numpy as np
import pytest
from ops.rows import SMALL, assert_close, each, laid_out, noise
from ops.table import ROWS as ALL_ROWS
from ops.test_static import build, dtype_for, seeded, with_gradients

import minigrad
from minigrad import static
from minigrad._data.gpu_arrays import tensor_over

ROWS = [row for row in ALL_ROWS if ".numpy()" not in row.code]  # which is for the host alone
# Around a warp and a block. A grid has at most 8192 threads on the emulator.
EDGES = (31, 32, 33, 255, 256, 257, 1025)
MOST_ELEMENTS = 20_000


@contextlib.contextmanager
def default_device(device):
    minigrad.set_default_device(device)
    try:
        yield
    finally:
        minigrad.set_default_device("cpu")


def placed(array, device):
    """A tensor with the array's strides, gaps and repeats included."""
    strides = [stride // array.itemsize for stride in array.strides]
    extent = 1 + sum((n - 1) * step for n, step in zip(array.shape, strides, strict=True))
    memory = np.lib.stride_tricks.as_strided(array, [extent if array.size else 0], [array.itemsize])
    # The element in front makes it no more aligned than its dtype.
    shift = int(not array.flags.c_contiguous)
    flat = minigrad.from_numpy(np.concatenate([memory[:shift], memory])).to(device)[shift:]
    if flat.is_cpu:
        view = np.lib.stride_tricks.as_strided(flat.numpy(), array.shape, array.strides)
        return minigrad.from_numpy(view) if array.size else flat.new_empty(array.shape)
    return tensor_over(
        flat.device, flat.dtype, array.shape, flat.data_ptr(), False, array.strides, flat
    )


def run(row, arrays, layout, device):
    """The results, then the gradients for fixed weights on them."""
    tensors = [placed(laid_out(array, layout), device) for array in arrays]
    leaves = [] if "gradients" in row.without else row.with_gradients(tensors)
    with default_device(device):
        outputs = seeded(row.run_on_copies if leaves else row.run, *tensors)
        outputs = [y if minigrad.is_tensor(y) else minigrad.tensor(y) for y in outputs]
    roots = [y for y in outputs if y.requires_grad]
    seeds = [minigrad.tensor(noise(y.shape, 9), dtype=y.dtype, device=y.device) for y in roots]
    grads = (
        minigrad.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots and leaves else ()
    )
    return [y.detach() for y in (*outputs, *grads) if y is not None]


def on_host(tensors):
    return [y.cpu().float() if y.dtype is minigrad.bfloat16 else y.cpu() for y in tensors]


def describe(y):
    return y.dtype, [step for step, size in zip(y.stride(), y.shape, strict=True) if size > 1]


def precision(row, expected):
    """Where a row casts to float32, its gradients have passed through that too."""
    narrowed = any(y.dtype is minigrad.float32 for y in map(minigrad.as_tensor, expected))
    return "float32" if narrowed else dtype_for(row)


def check(row, dtype, layout="contiguous", **sizes):
    arrays, context = row.arrays(dtype, **sizes), (dtype, layout, sizes)
    expected, actual = (run(row, arrays, layout, device) for device in ("cpu", "cuda"))
    assert list(map(describe, actual)) == list(map(describe, expected)), context
    assert_close(on_host(actual), on_host(expected), dtype, context)


@each(ROWS)
def test_each_dtype_and_layout(row):
    for dtype in row.dtypes:
        check(row, dtype)
    for turn, layout in enumerate(row.layouts()):
        check(row, row.dtypes[turn % len(row.dtypes)], layout)
    if "empty" not in row.without:
        check(row, row.dtypes[0], n=0)


def edge_sizes(row):
    """Each size that the row lets vary, in turn."""
    letters = {letter: None for sizes in row.sizes for letter in sizes} or {"n": None}
    if "attention" in row.code:  # a head has whole blocks, so only their number in a grid matters
        return [{"n": 17}, *({letter: size} for letter in "jhk" for size in EDGES)]
    return [{letter: size} for letter in letters for size in EDGES]


def is_small(row, sizes):
    shapes = ([(SMALL | sizes).get(s, s) for s in spec.shape.split()] for spec in row.inputs)
    inputs = [math.prod(map(int, shape)) for shape in shapes]
    return max([math.prod(sizes.values()), *inputs]) <= MOST_ELEMENTS


@each([row for row in ROWS if row.sizes])
def test_sizes_around_warps_and_blocks(row):
    layouts = ["contiguous", *(layout for layout in row.layouts() if "broadcast" not in layout)]
    for turn, sizes in enumerate([*edge_sizes(row), *row.sizes]):
        if is_small(row, sizes):
            check(row, row.dtypes[turn % 2], layouts[turn % 3 % len(layouts)], **sizes)


@pytest.mark.hardware
@each([row for row in ROWS if row.sizes])
def test_large_sizes(row):
    for sizes in row.sizes:
        if not is_small(row, sizes):
            check(row, row.dtypes[0], **sizes)


@each(ROWS, "static")
def test_compile(row):
    dtype, function = dtype_for(row), functools.partial(with_gradients, row)
    compiled, arrays = minigrad.compile(function), row.arrays(dtype)
    expected = seeded(function, *map(minigrad.tensor, arrays))
    held = []  # so that feeds and results move, as a graph has to bear
    with default_device("cuda"):
        for call in range(4):
            held.append(tensors := [minigrad.tensor(array) for array in arrays])
            held.append(actual := seeded(compiled, *tensors))
            assert_close(on_host(actual), on_host(expected), precision(row, expected), call)


@each(ROWS, "static")
def test_executor(row):
    program, fetches = build(row)
    dtype = dtype_for(row)
    feed = dict(zip("abcde", row.arrays(dtype), strict=False))
    expected = seeded(static.Executor("cpu").run, program, feed, fetches)
    actual = seeded(static.Executor("cuda").run, program, feed, fetches)
    assert_close(actual, expected, precision(row, expected), dtype)


@pytest.mark.parametrize("part", ["model", "step"])
def test_compiled_training_on_changing_lengths(part):
    def gradients(device, wrap):
        minigrad.manual_seed(0)
        layer = minigrad.nn.GRU(3, 4).double().to(device)
        model = wrap(layer) if part == "model" else layer

        def step(x):
            model(x)[0].sin().sum().backward()

        step = wrap(step) if part == "step" else step
        for length in 2, 2, 2, 4, *[3] * 12:
            step(minigrad.linspace(-1, 1, 6 * length).double().view(length, 2, 3).to(device))
        return [p.grad.cpu() for p in layer.parameters()]

    actual = gradients("cuda", minigrad.compile(fullgraph=True))
    assert_close(actual, gradients("cpu", lambda f: f), "float32", part)
