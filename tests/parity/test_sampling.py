"""Antialiased resizing and grid sampling, in the settings that PyTorch's samples leave out."""

import itertools

import numpy as np
import pytest
import torch

import minigrad

random = np.random.default_rng(0)


def compare(function, *arrays, atol=1e-10):
    found = []
    for m in minigrad, torch:
        inputs = [m.from_numpy(a).requires_grad_(a.dtype.kind == "f") for a in arrays]
        y = function(m.nn.functional, *inputs)
        weights = m.arange(y.numel(), dtype=m.float64).sin().view(y.shape)
        grads = m.autograd.grad((y * weights).sum(), inputs) if y.requires_grad else []
        found.append([t.detach().numpy() for t in (y, *grads)])
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=atol)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_antialiasing(mode, align_corners):
    x = random.uniform(0, 255, (2, 5, 23, 31))  # with fewer channels, PyTorch fails on some bytes
    sizes = [{"size": size} for size in [(1, 1), (23, 4), (7, 50), (22, 30), (60, 31)]]
    for size in [*sizes, {"scale_factor": 0.37}, {"scale_factor": (1.7, 0.5)}]:
        settings = size | {"mode": mode, "align_corners": align_corners}
        compare(lambda F, x, s=settings: F.interpolate(x, antialias=True, **s), x)
        for antialias in False, True:
            settings["antialias"] = antialias
            compare(lambda F, x, s=settings: F.interpolate(x, **s), x.astype(np.uint8), atol=2)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    on_pixels = random.integers(-24, 25, (2, 9, 11, 2)) / 8  # ties, borders and turning points
    grids = random.uniform(-4, 4, (2, 9, 11, 2)), on_pixels
    for shape, grid, aligned in itertools.product([(4, 5), (1, 2)], grids, [False, True]):
        x = random.normal(size=(2, 3, *shape))
        compare(lambda F, x, g, a=aligned: F.grid_sample(x, g, mode, padding, a), x, grid)


@pytest.mark.parametrize("aligned", [False, True])
def test_a_batch_of_large_images_under_affine_grids(aligned):
    def warp(F, x, theta):
        return F.grid_sample(x, F.affine_grid(theta, (5, 1, 150, 200), aligned), "bilinear",
                             "zeros", aligned)  # fmt: skip

    compare(warp, random.normal(size=(5, 1, 9, 8)), random.normal(size=(5, 2, 3)), atol=1e-8)
    compare(lambda F, t: F.affine_grid(t, (1, 1, 1, 3), False), random.normal(size=(1, 2, 3)))


@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
def test_least_squares_as_for_a_perspective(driver):
    for a, b in ((8, 8), (8,)), ((2, 5, 3), (2, 5, 4)), ((2, 3, 5), (2, 3)), ((5, 2), (5,)):
        arrays = random.normal(size=a), random.normal(size=b)
        ours, theirs = (
            m.linalg.lstsq(*map(m.from_numpy, arrays), driver=driver) for m in (minigrad, torch)
        )
        for x, y in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(x.numpy(), y.numpy(), atol=1e-9, strict=True)
