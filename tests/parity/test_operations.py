"""The table's rows give PyTorch's values, dtypes, strides and gradients."""

import numpy as np
import pytest
import torch
from ops.rows import as_numpy, assert_close, each, laid_out, noise
from ops.table import ROWS

import minigrad

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same':UserWarning")


def describe(y):
    """The stride of a dimension of size 1 means nothing."""
    if isinstance(y, bool):
        return "bool"
    strides = [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]
    return as_numpy(y).dtype, tuple(y.shape), strides if y.numel() else []


def inputs(framework, row, dtype, layout, sizes):
    return [framework.from_numpy(laid_out(a, layout)) for a in row.arrays(dtype, **sizes)]


def cases(row, dtypes):
    for dtype in dtypes:
        yield from ((dtype, layout, {}) for layout in ("contiguous", *row.layouts()))
        if "empty" not in row.without:
            yield dtype, "contiguous", {"n": 0}


@each(ROWS, "torch")
def test_values_dtypes_and_strides(row):
    for case in cases(row, row.dtypes):
        ours, theirs = (row.run(*inputs(m, row, *case), framework=m) for m in (minigrad, torch))
        parts = 2 if "strides" in row.without else 3
        assert [describe(y)[:parts] for y in ours] == [describe(y)[:parts] for y in theirs], case
        if not row.random:
            assert_close(ours, theirs, case[0], case)


def gradients(m, row, *case):
    tensors = inputs(m, row, *case)
    leaves = row.with_gradients(tensors)
    outputs = [y for y in row.run_on_copies(*tensors, framework=m) if y.requires_grad]
    if outputs:
        m.autograd.backward(outputs, [m.tensor(noise(y.shape, 9), dtype=y.dtype) for y in outputs])
    return len(outputs), [leaf.grad for leaf in leaves if leaf.grad is not None]


@each([row for row in ROWS if not row.random], "torch", "gradients", "torch_gradients")
def test_gradients(row):
    for case in cases(row, {"float32", "float64"} & set(row.dtypes)):
        (our_count, ours), (count, theirs) = (gradients(m, row, *case) for m in (minigrad, torch))
        assert our_count == count, case
        assert list(map(describe, ours)) == list(map(describe, theirs)), case
        assert_close(ours, theirs, case[0], case)


UNARY = "neg abs sign relu floor exp log sqrt sin cos tanh sigmoid erf isnan isfinite"
BINARY = "add sub mul div pow floor_divide maximum minimum eq ne lt le gt ge"
SPECIAL = np.array([np.nan, -np.inf, np.inf, -0.0, 0, 1, -1, 0.5, 2, -3, 1e-30, 1e30, -100, 100])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_special_values(name, dtype):
    values = SPECIAL.astype(dtype)
    arrays = [values[:, None], values] if name in BINARY.split() else [values]
    ours, theirs = (getattr(m, name)(*map(m.tensor, arrays)).numpy() for m in (minigrad, torch))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-37)
