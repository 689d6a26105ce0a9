"""Repeated and bad indices on a GPU, and selection by a mask."""

import re

import numpy as np
import pytest

import minigrad


def assert_same(function, *arrays):
    actual, expected = (
        function(*(minigrad.tensor(array).to(device) for array in arrays))
        for device in ("cuda", "cpu")
    )
    assert actual.device.type == "cuda"
    np.testing.assert_array_equal(actual.cpu().numpy(), expected.numpy(), strict=True)


def assign(x, index, values):
    x[index] = values
    return x


@pytest.mark.parametrize("length", [1, 512, 513, 2500])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_repeated_indices_add_up_or_the_last_wins(length, dtype):
    rng = np.random.default_rng(0)
    index = rng.geometric(0.4, (2, length, 2)) % 9
    x, values = (rng.integers(-9, 9, shape).astype(dtype) for shape in [(2, 9, 3), index.shape])
    assert_same(lambda x, i, v: x.scatter_add(1, i, v), x, index, values)
    assert_same(lambda x, i, v: x.scatter(1, i, v), x, index, values)
    assert_same(lambda x, i, v: x.scatter_add(1, i[:, :, :1].expand_as(v), v), x, index, values)
    assert_same(lambda x, i, v: x.scatter_add(1, i[:1].expand_as(v), v), x, index, values)
    assert_same(
        lambda x, i, v: assign(x.transpose(1, 2), (slice(None), i[0, :, 0] % 3, -i[0, :, 1]), v),
        *(x, index, values[:, :, 0]),
    )


def test_the_gradient_of_an_embedding_with_much_padding():
    def gradient(table, tokens, weights):
        rows = minigrad.nn.functional.embedding(tokens, table.requires_grad_())
        return minigrad.autograd.grad(rows, [table], weights)[0]

    rng = np.random.default_rng(0)
    tokens = rng.integers(-50, 50, (30, 40)).clip(0)
    assert_same(gradient, np.zeros((50, 9)), tokens, rng.integers(9, size=(30, 40, 9)) / 4)


@pytest.mark.parametrize(("size", "bad"), [(4, 4), (4, -5), (4, 2**62), (0, 0)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.scatter(1, i[None], x.new_ones(1, len(i))),
        lambda x, i: x.scatter_add(1, i[None], x.new_ones(1, len(i))),
        lambda x, i: x[:, i],
        lambda x, i: assign(x, (slice(None), i), 1),
    ],
)
def test_a_bad_index_raises_as_on_the_cpu_and_changes_nothing(function, size, bad):
    x, index = minigrad.zeros(2, size), minigrad.tensor([0, bad, 0])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(x, index)
    x, index = x.to("cuda"), index.to("cuda")
    function(x, index)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        minigrad.cuda.synchronize()
    assert not x.cpu().any()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (1100,), (5, 1, 7, 9)])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_nonzero_and_masks(shape, share):
    array = np.where(np.random.default_rng(0).random(shape) < share, np.nan, -0.0)
    assert_same(lambda x: x.nonzero(), array)
    assert_same(lambda x: x.transpose(0, -1).nonzero(), array)
    assert_same(lambda x: x[x != 0], array)
