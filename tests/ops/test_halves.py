"""In the 16-bit floats, each row gives float32's results and gradients, rounded."""

import numpy as np
import pytest
from ops.rows import each, noise
from ops.table import ROWS

import minigrad


def outcome(row, rounding, dtype):
    minigrad.manual_seed(0)
    tensors = [minigrad.tensor(array) for array in row.arrays("float32")]
    tensors = [x.to(rounding).to(dtype) if x.is_floating_point() else x for x in tensors]
    leaves = [] if "gradients" in row.without else row.with_gradients(tensors)
    results = [y for y in row.run_on_copies(*tensors) if isinstance(y, minigrad.Tensor)]
    if tracked := [y for y in results if y.requires_grad]:
        seeds = [minigrad.tensor(noise(y.shape, 9)).to(rounding).to(y.dtype) for y in tracked]
        minigrad.autograd.backward(tracked, seeds)
    return results + [x.grad for x in leaves if x.grad is not None]


@pytest.mark.parametrize("dtype", [minigrad.float16, minigrad.bfloat16], ids=str)
@each([row for row in ROWS if "float32" in row.dtypes and not row.random])
def test_rounded_float32(row, dtype):
    if dtype is minigrad.bfloat16 and ".numpy()" in row.code:
        with pytest.raises(TypeError, match="NumPy has no bfloat16"):
            outcome(row, dtype, dtype)
        return
    # A row may have a few steps, and each rounds.
    tolerance = 4 * minigrad.finfo(dtype).eps
    pairs = zip(outcome(row, dtype, dtype), outcome(row, dtype, minigrad.float32), strict=True)
    for actual, expected in pairs:
        assert actual.dtype in (dtype, expected.dtype)
        actual, expected = (y.detach().double().numpy() for y in (actual, expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
