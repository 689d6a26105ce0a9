"""Distributions have PyTorch's shapes, values and gradients."""

import math

import numpy as np
import pytest
import torch

import minigrad

A, B = np.random.default_rng(0).uniform(0.1, 0.9, (2, 2, 3))
MASK = np.array([0, -math.inf, 0])
COINS, POSITIONS = np.array([[[1.0, 0, 1]], [[0, 0, 1]]]), np.array([[0], [1], [2]])
SURE = np.array([[0.0, 1, 0.5], [1, 1, 0]])

# How to make a distribution of the tensors a and b, their values, and where to evaluate it.
CASES = {
    "normal": (lambda d, a, b: d.Normal(a, b[0]), A, B, COINS),
    "normal of a number": (lambda d, a, b: d.Normal(1, a), A, B, COINS),
    "uniform": (lambda d, a, b: d.Uniform(-a, b + 1), A, B, COINS),
    "uniform at its ends": (lambda d, a, b: d.Uniform(a * 0, 1), A, B, COINS),
    "bernoulli": (lambda d, a, b: d.Bernoulli(a), A, B, COINS),
    "sure bernoulli": (lambda d, a, b: d.Bernoulli(a), SURE, SURE[::-1], COINS),
    "bernoulli logits": (lambda d, a, b: d.Bernoulli(logits=20 * a - 10), A, B, COINS),
    "categorical": (lambda d, a, b: d.Categorical(a), A, B, POSITIONS),
    "categorical with zeros": (lambda d, a, b: d.Categorical(a), SURE, SURE[::-1], POSITIONS),
    "categorical logits": (lambda d, a, b: d.Categorical(logits=a), A, B, POSITIONS),
    "one categorical": (lambda d, a, b: d.Categorical(logits=a[0]), A, B, POSITIONS[1, 0]),
    "masked": (lambda d, a, b: d.Categorical(logits=a), A + MASK, B + MASK, POSITIONS),
    "masked in one": (lambda d, a, b: d.Categorical(logits=a), A + MASK, B, POSITIONS),
    "independent": (lambda d, a, b: d.Independent(d.Normal(a, b), 1), A, B, COINS),
}
USES = (
    "p.mean", "p.mode", "p.variance", "p.stddev", "p.probs", "p.logits", "p.entropy()",
    "p.log_prob(x)", "p.cdf(x)", "p.expand((4, *p.batch_shape)).entropy()", "p.sample((5,)) * 0",
    "d.kl_divergence(p, q)", "d.kl_divergence(q, p)",
)  # fmt: skip


def outcome(m, use, dtype, make, a, b, x):
    d, x = m.distributions, m.tensor(np.array(x, dtype if x.dtype.kind == "f" else None))
    a, b = (m.tensor(array.astype(dtype), requires_grad=True) for array in (a, b))
    try:
        y = eval(use, {"d": d, "p": make(d, a, b), "q": make(d, b, a), "x": x})
    except (NotImplementedError, AttributeError) as error:
        return type(error), []
    if y.requires_grad:
        y.backward(m.arange(1, y.numel() + 1).reshape(y.shape).to(y.dtype))
    grads = [np.zeros(t.shape, dtype) if t.grad is None else t.grad.numpy() for t in (a, b)]
    return y.detach().numpy(), grads


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values_and_gradients(case, dtype):
    tolerance = 2e-5 if dtype == "float32" else 1e-10
    for use in USES:
        (ours, our_grads), (theirs, grads) = (
            outcome(m, use, dtype, *case) for m in (minigrad, torch)
        )
        if isinstance(theirs, type):
            assert ours is theirs, use
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), use
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=use)
        for got, wanted in zip(our_grads, grads, strict=True):
            # With masked logits, PyTorch's gradients of these two can be NaN. Ours are numbers.
            known = ~np.isnan(wanted) if "kl" in use or "entropy" in use else ...
            np.testing.assert_allclose(got[known], wanted[known], tolerance, tolerance, err_msg=use)


def test_the_divergence_of_a_uniform_from_a_normal():
    ours, theirs = (
        d.kl_divergence(d.Uniform(-1, 2), d.Normal(0.3, 0.7)).item()
        for d in (minigrad.distributions, torch.distributions)
    )
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("use", ["p.mean", "p.variance", "p.entropy()", "p.log_prob(x)"])
def test_beta(use):
    case = "float64", lambda d, a, b: d.Beta(3 * a, b), A, B, B[0]
    (y, grads), (expected, their_grads) = (outcome(m, use, *case) for m in (minigrad, torch))
    np.testing.assert_allclose([y, *grads], [expected, *their_grads], rtol=1e-6)
