"""The gradients of slices are joined rather than framed and added, to the same result."""

import random

import pytest

import minigrad as mg
from minigrad.profiler import profile


@pytest.mark.parametrize("leaf", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_slices_gives_the_gradient_of_indexing(seed, leaf):
    rng = random.Random(seed)
    spans = [slice(*sorted(rng.sample(range(7), 2))) for _ in range(6)]
    keys = [(slice(None),) * rng.randrange(2) + (k,) for k in [*spans, -1, 2, 2, slice(3, 3)]]
    keys = rng.sample(keys, rng.randrange(1, len(keys)))

    def derivatives(pick):
        x = mg.arange(36.0, dtype=mg.float64).view(6, 6).requires_grad_()
        y = x if leaf else x * 2
        loss = sum((i + 1) * pick(y, key).square().sum() for i, key in enumerate(keys))
        (first,) = mg.autograd.grad(loss, x, create_graph=True)
        return first.tolist(), mg.autograd.grad(first.square().sum(), x)[0].tolist()

    positions = mg.arange(36).view(6, 6)
    assert derivatives(lambda y, key: y[key]) == derivatives(lambda y, k: y.take(positions[k]))


def test_a_loop_over_steps_makes_one_gradient_of_the_whole():
    x = mg.ones(50, 4, requires_grad=True)
    loss = sum(step.sum() for step in (x * 2).unbind())
    with profile() as taken:
        loss.backward()
    assert [event.name for event in taken.events() if "(50, 4)" in event.shapes] == ["mul"]
    assert x.grad.equal(mg.full((50, 4), 2.0))


def test_so_does_a_loop_that_takes_each_step_of_a_leaf_twice():
    x = mg.ones(50, 4, requires_grad=True)
    loss = sum((x[t] * x[t - 1]).sum() for t in range(50))
    with profile() as taken:
        loss.backward()
    assert [event.name for event in taken.events() if "(50, 4)" in event.shapes] == []
    assert x.grad.equal(mg.full((50, 4), 2.0))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("leaf", [False, True])
def test_hooks_and_goals_see_whole_gradients(leaf, compiled):
    def f(x):
        x = x.detach().requires_grad_()
        y = x if leaf else x.clone()
        y.register_hook(lambda grad: grad.flip(0))
        first = y[0]
        first.register_hook(lambda grad: grad * 10)
        return mg.autograd.grad(first + y.sum() + 2 * y[2] + 3 * y[2:].sum(), [x, first])

    whole, part = (mg.compile(f) if compiled else f)(mg.ones(4))
    assert (whole.tolist(), part.item()) == ([4, 6, 1, 11], 10)
