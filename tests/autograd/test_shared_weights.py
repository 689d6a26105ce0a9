"""A weight that the steps of an eager loop share gets the sum of their gradients."""

import numpy as np
import pytest

import minigrad


def run_loop(steps, rows, between=lambda x: x):
    """Returns the weight's gradient, and what it should be."""
    weight = minigrad.randn(5, 5, dtype=minigrad.float64, requires_grad=True)
    loss, expected = 0, np.zeros((5, 5))
    for step in range(steps):
        x, seed = (minigrad.randn(rows, 5, dtype=minigrad.float64) for _ in range(2))
        product = (x.T @ seed).numpy()
        plain = step % 7 == 6
        expected += product if plain else product.T
        y = x @ weight if plain else minigrad.nn.functional.linear(x, weight)
        loss = loss + (y * seed).sum() + between(x).sum()
    loss.backward()
    return weight.grad.numpy(), expected


@pytest.mark.parametrize(("steps", "rows"), [(2, 1), (30, 3), (40, 64), (3, 65), (4, 0)])
def test_thin_and_thick_steps(steps, rows):
    np.testing.assert_allclose(*run_loop(steps, rows), atol=1e-10)


def test_a_hook_may_overwrite_the_input_of_a_step_that_is_done():
    inputs = []

    def between(x):
        later = len(inputs) + 1
        inputs.append(x)

        def overwrite(grad):
            for done in inputs[later:]:
                done.zero_()

        marker = minigrad.zeros(1, requires_grad=True) + 0
        marker.register_hook(overwrite)
        return marker

    np.testing.assert_allclose(*run_loop(6, 3, between), atol=1e-10)
