"""A plan computes only the slice of a result that is read."""

import random

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F


def flops_of(function, *inputs):
    """Of the compiled function, whose results must be eager mode's."""
    compiled = mg.compile(function, fullgraph=True)
    got, expected = compiled(*inputs), function(*inputs)
    mg.testing.assert_close(got, expected, check_stride=True)
    with mg.profiler.profile() as profile:
        compiled(*inputs)
    return sum(row.flops for row in profile.key_averages())


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    monkeypatch.setenv("MINIGRAD_DEBUG", "poison")
    mg.manual_seed(0)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("token", [0, 5, -1])
def test_a_classifier_skips_the_tokens_that_it_does_not_take(batch, token):
    layer = nn.TransformerEncoderLayer(32, 4, 256, batch_first=True).eval().requires_grad_(False)
    x = mg.randn(batch, 16, 32)
    whole = flops_of(lambda x: layer(x) * 2, x)
    assert flops_of(lambda x: layer(x)[:, token] * 2, x) < whole / 3


def test_a_result_stays_whole_if_it_is_returned_written_or_read_elsewhere():
    def written(y):
        y[0, 0] = 1
        return y[0] * 2

    x, w = mg.randn(8, 16), mg.randn(16, 16)
    for use in lambda y: y[0], lambda y: (y[0] * 2, y), lambda y: y[0] + y[1], written:
        assert flops_of(lambda x, use=use: use(x @ w), x) >= 2 * 8 * 16 * 16


def some_slices(shape, draw):
    index = []
    for size in shape:
        start, step = draw.randrange(size), draw.choice([1, 1, 2, 3, 4])
        parts = slice(start, draw.randint(start + 1, size), step), slice(start % step, None, step)
        index.append(draw.choice([slice(None), slice(None), slice(start, start + 1), *parts]))
    return tuple(index)


def some_chain(x, draw):
    """Steps, each of which fits the result of the one before, and the last result."""
    steps = []

    def add(step, *arguments):
        steps.append(lambda x: step(x, *arguments))
        return steps[-1](x)

    for _ in range(2):
        for step in draw.choices(STEPS, k=2):
            x = add(step)
        if draw.random() < 0.3 and x.ndim > 1:
            x = add(mg.flatten, at := draw.randrange(x.ndim - 1), at + 1)
        if draw.random() < 0.3:
            x = add(mg.transpose, *draw.choices(range(x.ndim), k=2))
        x = add(lambda x, index: x[index], some_slices(x.shape, draw))
        if draw.random() < 0.1 and x.ndim < 4:
            x = add(lambda x: x.expand(2, *x.shape))
        x = add(mg.tanh)
    return steps, x


STEPS = [
    lambda x: x.sin(),
    lambda x: x + x.detach()[..., :1],
    lambda x: x * mg.arange(x.shape[-1]),
    lambda x: F.linear(x, mg.arange(4 * x.shape[-1]).double().cos().view(4, -1), x.new_ones(4)),
    lambda x: x.unsqueeze(-1) @ x.unsqueeze(-2) if x.ndim < 4 else x.mT @ x,
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(0),
    lambda x: x.sum(x.ndim // 2, keepdim=True),
    lambda x: x.amax(-1, keepdim=True),
    lambda x: mg.cat([x, x.cos()], -1),
    lambda x: F.avg_pool2d(x, 1) + F.max_pool2d(x, 3, 1, 1) if x.ndim == 4 else x.exp(),
]


@pytest.mark.parametrize("seed", range(6))
def test_any_view_of_any_chain_has_the_values_of_eager_mode(seed):
    draw = random.Random(seed)
    for _ in range(100):
        x = mg.randn(*draw.choices([1, 2, 4, 6], k=draw.randint(2, 4)), dtype=mg.float64)
        steps, y = some_chain(x, draw)

        def function(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        mg.testing.assert_close(mg.compile(function, fullgraph=True)(x), y)
