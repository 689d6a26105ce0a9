"""Resizing bytes, and reading images through grids."""

import math

import pytest

import minigrad as m
import minigrad.nn.functional as F


def test_bytes_are_clipped_and_keep_their_layout_in_any_batch():
    images = (m.rand(3, 3, 200, 180) > 0.5).byte().mul(255).contiguous(m.channels_last)

    def resize(x, size=(150, 190)):
        return F.interpolate(x, size, mode="bicubic", antialias=True)

    wide = resize(images.float(), (200, 190)).round().clamp(0, 255)
    found = resize(images)
    assert found.dtype is m.uint8 and found.is_contiguous(m.channels_last)
    assert (found - resize(wide).clamp(0, 255)).abs().max() < 2
    assert m.equal(found, m.compile(resize, fullgraph=True)(images))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_an_identity_grid_gives_the_image_and_a_wild_one_no_error(mode, padding):
    x = m.randn(2, 3, 4, 5)
    grid = F.affine_grid(m.eye(2, 3).expand(2, 2, 3), x.shape)
    grid[:, 0, :4, 0] = m.tensor([math.nan, math.inf, -math.inf, 1e30])
    found = F.grid_sample(x, grid, mode, padding)
    m.testing.assert_close(found[:, :, 1:], x[:, :, 1:])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x, g: F.grid_sample(x, g, "area"), ValueError),
        (lambda x, g: F.grid_sample(x, g, padding_mode="wrap"), ValueError),
        (lambda x, g: F.grid_sample(x, g[:1]), RuntimeError),
        (lambda x, g: F.grid_sample(x, g[0]), RuntimeError),
        (lambda x, g: F.grid_sample(x, g.double()), RuntimeError),
        (lambda x, g: F.grid_sample(x[:, :, :0], g), RuntimeError),
        (lambda x, g: F.grid_sample(x[None], g[None]), NotImplementedError),
        (lambda x, g: F.affine_grid(m.ones(1, 2, 3), x.shape), ValueError),
        (lambda x, g: F.affine_grid(m.ones(2, 2, 3).long(), x.shape), ValueError),
    ],
)
def test_bad_arguments_are_named(call, error):
    with pytest.raises(error, match=r"grid_sample|affine_grid"):
        call(m.ones(2, 1, 3, 3), m.zeros(2, 1, 1, 2))


def test_least_squares_takes_the_shortest_solution():
    found = m.linalg.lstsq(m.ones(3, 2), m.tensor([1.0, 2, 3]))
    m.testing.assert_close(found.solution, m.ones(2))
    assert found.rank == 1
    with pytest.raises(NotImplementedError, match="no gradient"):
        m.linalg.lstsq(m.eye(2, requires_grad=True), m.ones(2))
    with pytest.raises(RuntimeError, match="same rows"):
        m.linalg.lstsq(m.eye(2), m.ones(3))
