"""Scans and sorts on a GPU, on both sides of the lengths at which a line is divided."""

import numpy as np
import pytest

import minigrad


def both(function, *arrays):
    return [
        function(*(minigrad.tensor(array).to(device) for array in arrays)).detach().cpu().numpy()
        for device in ("cuda", "cpu")
    ]


def gradient(function):
    return lambda x: minigrad.autograd.grad(function(x.requires_grad_()).sum(), [x])[0]


@pytest.mark.parametrize("length", [32, 33, 1024, 1025])
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "prod"])
def test_scans_and_their_gradients(name, length):
    array = np.random.default_rng(0).uniform(0.9, 1.1, (2, length, 3))
    array[0, length // 2, 0] = array[1, 3, 1] = array[1, -1, 1] = 0

    def function(x):
        return getattr(x, name)(1)

    np.testing.assert_allclose(*both(function, array), rtol=1e-12)
    np.testing.assert_allclose(*both(gradient(function), array), rtol=1e-12)


def test_a_long_scan_of_integers_wraps_around():
    array = np.random.default_rng(0).integers(2**62, size=33_000) * 2 + 1
    np.testing.assert_array_equal(*both(lambda x: x.cumsum(0), array))
    np.testing.assert_array_equal(*both(lambda x: x.cumprod(0), array))


def test_scans_carry_infinities_and_nan():
    array = np.ones((4, 100), np.float32)
    array[:, 40], array[:, 70] = [np.inf, np.inf, np.nan, -np.inf], [1, -np.inf, 1, 0]
    np.testing.assert_array_equal(*both(lambda x: x.cumsum(1), array))
    np.testing.assert_array_equal(*both(lambda x: x.cumprod(1), array))


@pytest.mark.parametrize("length", [1, 3, 128, 129, 1024, 1025, 4100])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_and_nan_is_largest(length, descending):
    values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *range(-9, 9)]
    array = np.random.default_rng(0).choice(values, (length, 3))
    for dim in (0, 1):
        np.testing.assert_array_equal(
            *both(lambda x, dim=dim: x.argsort(dim=dim, descending=descending), array)
        )


def test_selecting_from_a_long_line():
    array = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 2500))
    np.testing.assert_array_equal(*both(lambda x: x.topk(5).indices, array))
    np.testing.assert_array_equal(*both(lambda x: x.median(1).indices, array))
