"""A GPU draws what the CPU draws."""

import numpy as np
import pytest

import minigrad

COUNTS = [0, 1, 2, 7, 33_001]


def both(draw):
    results = []
    for device in ("cuda", "cpu"):
        minigrad.manual_seed(2**40 + 5)
        results.append(draw(device).cpu().numpy())
    return results


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("dtype", [minigrad.float32, minigrad.float64])
def test_floats(count, dtype):
    def ones(device):
        return minigrad.ones(count, dtype=dtype, device=device)

    np.testing.assert_array_equal(*both(lambda device: ones(device).uniform_(-0.3, 1.7)))
    np.testing.assert_array_equal(*both(lambda device: ones(device).uniform_(1, 1 + 2**-22)))
    rounding = 100 * minigrad.finfo(dtype).eps
    np.testing.assert_allclose(*both(lambda device: ones(device).normal_(1, 2)), 0, rounding)


@pytest.mark.parametrize("p", [0.3, 1])
def test_dropout_follows_the_logical_order(p):
    x = minigrad.arange(21.0 * 66).view(21, 66)
    dropout = minigrad.nn.functional.dropout
    np.testing.assert_array_equal(*both(lambda device: dropout(x.to(device).T[::2], p)))


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (-(2**60), 2**60 + 1)])
def test_integers(low, high):
    np.testing.assert_array_equal(*both(lambda d: minigrad.randint(low, high, (999,), device=d)))


@pytest.mark.parametrize("count", [0, 1, 2, 7, 1024, 9001])
def test_permutations(count):
    np.testing.assert_array_equal(*both(lambda device: minigrad.randperm(count, device=device)))
