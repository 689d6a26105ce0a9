"""Distributions draw what they describe, and trace. tests/parity compares their formulas."""

import math

import pytest
from test_random import every_mode

import minigrad as m
from minigrad.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    Normal,
    Uniform,
    kl_divergence,
    register_kl,
)

# Each makes a batch from a matrix of numbers between 0 and 1.
FAMILIES = {
    "normal": lambda x: Normal(x, x[:, :1] + 0.5),
    "uniform": lambda x: Uniform(-x, 2),
    "bernoulli": lambda x: Bernoulli(x),
    "bernoulli logits": lambda x: Bernoulli(logits=x),
    "categorical": lambda x: Categorical(x),
    "categorical logits": lambda x: Categorical(logits=x),
    "independent": lambda x: Independent(Normal(x, 1), 1),
}
each_family = pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)
X = m.tensor([[0.1, 0.5, 0.8], [0.9, 0.3, 0.2]], dtype=m.float64)


@each_family
def test_draws_have_the_entropy_and_the_divergence(make):
    m.manual_seed(0)
    p, q = make(X), make(X.sqrt())
    draws = p.sample((100, 100))
    assert draws.shape == (100, 100, *p.batch_shape, *p.event_shape)
    log_p, log_q = p.log_prob(draws).mean((0, 1)), q.log_prob(draws).mean((0, 1))
    assert (log_p + p.entropy()).abs().max() < 0.05
    assert (log_p - log_q - kl_divergence(p, q)).abs().max() < 0.05
    if not isinstance(p, Categorical):
        assert (draws.mean((0, 1)) - p.mean).abs().max() < 0.05
        assert (draws.std((0, 1)) - p.stddev).abs().max() < 0.05


@each_family
def test_only_rsample_has_a_history(make):
    p = make(X.clone().requires_grad_())
    draws = p.sample()
    assert not draws.requires_grad and p.log_prob(draws).requires_grad
    if p.has_rsample:
        assert p.rsample().requires_grad
    else:
        with pytest.raises(NotImplementedError, match="rsample"):
            p.rsample()


@every_mode
@each_family
def test_every_mode_gives_the_same_draws_and_gradients(make, mode):
    def slope(x):
        x = x.detach().requires_grad_()
        p = make(x)
        terms = p.log_prob(p.sample((2,))) + p.entropy() + kl_divergence(p, make(x.sqrt()))
        return m.autograd.grad(terms.sum(), x)[0]

    m.manual_seed(0)
    expected = slope(X)
    m.manual_seed(0)
    assert (mode(slope)(X) - expected).abs().max() < 1e-9


@every_mode
@pytest.mark.parametrize(
    "use",
    [
        lambda x: Normal(0, x).sample(),
        lambda x: Normal(x.sqrt(), 1).mean,
        lambda x: Uniform(0, x).entropy(),
        lambda x: Uniform(0, 2).log_prob(x),
        lambda x: Bernoulli(x).entropy(),
        lambda x: Bernoulli(0.5).log_prob(x),
        lambda x: Categorical(x).entropy(),
        lambda x: Categorical(logits=x.log()).sample(),
        lambda x: Categorical(m.ones(3)).log_prob(x),
        lambda x: Categorical(m.ones(3)).log_prob(x / 2 + 0.5 + (x < 0) / 2),
    ],
)
def test_validation_happens_in_each_run(mode, use):
    run = mode(use)
    run(m.tensor([1.0, 1.0, 1.0]))
    with pytest.raises(ValueError, match="expected"):
        run(m.tensor([1.0, 1.0, -1.0]))


def test_validation_can_be_turned_off(monkeypatch):
    assert Uniform(0, 1, validate_args=False).log_prob(m.tensor(2.0)) == -math.inf
    monkeypatch.setattr(Distribution, "_validate_args", True)
    Distribution.set_default_validate_args(False)
    assert Normal(0, -1).scale == -1
    with pytest.raises(ValueError, match="scale"):
        Normal(0, -1, validate_args=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Categorical(),
        lambda: Bernoulli(0.5, 0.5),
        lambda: Categorical(m.tensor(1.0)),
        lambda: Categorical(logits=m.full((2,), -math.inf)),
        lambda: Normal([0], 1),
        lambda: Normal(0, 1).log_prob(0.5),
        lambda: Normal(X, 1).log_prob(m.ones(2)),
        lambda: Independent(Normal(0, 1), 1),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ValueError):
        call()


def test_masked_positions_are_never_drawn_and_leave_gradients_finite():
    scores, mask = X.clone().requires_grad_(), m.tensor([0, -math.inf, 0])
    p = Categorical(logits=scores + mask)
    draws = p.sample((1000,))
    assert set(draws.flatten().tolist()) == {0, 2}
    divergence = kl_divergence(p, Categorical(logits=2 * scores + mask))
    (p.log_prob(draws) + p.entropy() + divergence).sum().backward()
    assert scores.grad.isfinite().all() and not scores.grad[:, 1].any()


def test_a_distribution_outlives_a_trace_that_used_it():
    p = Categorical(logits=X)
    m.compile(p.entropy)()
    assert p.probs.equal(p.logits.softmax(-1))


def test_the_nearest_formula_is_used():
    class Narrow(Normal):
        pass

    register_kl(Narrow, Narrow)(lambda p, q: m.tensor(-1.0))
    assert kl_divergence(Narrow(0, 1), Narrow(2, 1)) == -1
    assert kl_divergence(Narrow(0, 1), Normal(2, 1)) == 2
    with pytest.raises(NotImplementedError, match="Narrow and Bernoulli"):
        kl_divergence(Narrow(0, 1), Bernoulli(0.5))
    with pytest.raises(TypeError, match="Distribution"):
        register_kl(Normal, float)


@pytest.mark.parametrize(("a", "b"), [(1.0, 1.0), (0.2, 0.2), (0.01, 0.03), (2.0, 30.0)])
def test_beta_draws_have_its_moments(a, b):
    m.manual_seed(0)
    beta = m.distributions.Beta(m.tensor([a], dtype=m.float64), b)
    x = beta.sample((20000,))
    assert x.shape == (20000, 1) and 0 < x.min() < x.max() < 1
    for power in 1, 2, 3, 4:
        moment = math.prod((a + k) / (a + b + k) for k in range(power))
        assert abs((x**power).mean() - moment) < 4 * (x**power).std() / 20000**0.5
    assert beta.variance.item() == pytest.approx(x.var().item(), rel=0.05)
