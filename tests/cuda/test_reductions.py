"""Reductions on a GPU, on both sides of the sizes at which their work is divided."""

import numpy as np
import pytest

import minigrad


def both(function, array):
    return [function(minigrad.tensor(array).to(device)).cpu().numpy() for device in ("cuda", "cpu")]


@pytest.mark.parametrize("name", ["sum", "prod", "amax", "amin", "argmax", "argmin"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_one_stage_and_two_along_either_dimension(name, dtype):
    for shape in [(1, 16383), (2, 16384), (511, 33), (512, 33), (9000, 3), (9000, 1)]:
        array = np.random.default_rng(0).choice([-1, 1] if name == "prod" else 999, shape)
        for dim in (0, 1):
            actual, expected = both(lambda x, dim=dim: getattr(x, name)(dim), array.astype(dtype))
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_dimensions_that_cannot_be_joined():
    array = np.random.default_rng(0).integers(99, size=(40, 3, 2, 450))
    for dims in [(0, 3), (0, 2), (1, 3), (0, 1, 3)]:
        np.testing.assert_array_equal(*both(lambda x, d=dims: x.permute(1, 3, 0, 2).sum(d), array))
    np.testing.assert_array_equal(*both(lambda x: x[:, :, 1:].sum((0, 3)), array))


def test_floats_are_summed_in_double():
    array = np.ones(20_002, np.float32)
    array[[0, -1]] = 1e10, -1e10
    assert minigrad.tensor(array).to("cuda").sum().item() == 20_000


@pytest.mark.parametrize("name", ["amax", "amin", "argmax", "argmin"])
@pytest.mark.parametrize("length", [5, 300, 17_000])
def test_the_first_nan_or_the_first_of_equals_is_picked(name, length):
    array = np.repeat([[np.inf], [-np.inf], [np.nan], [1]], length, 1)
    array[3, [1, 2, 3, -1]] = np.inf, -np.inf, np.nan, np.nan
    np.testing.assert_array_equal(*both(lambda x: getattr(x, name)(1), array))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.int32, np.int64])
def test_the_limits_of_integers_are_picked(dtype):
    array = np.repeat(np.array([[np.iinfo(dtype).min], [np.iinfo(dtype).max]], dtype), 70, 1)
    for name in ["amax", "amin", "argmax", "argmin"]:
        np.testing.assert_array_equal(*both(lambda x, name=name: getattr(x, name)(1), array))
