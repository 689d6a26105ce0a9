"""Initial values, and the weights that are computed from others."""

import copy
import pickle

import numpy as np
import pytest
from nn.modes import assert_modes_agree

import minigrad as m
from minigrad import nn, static
from minigrad.nn import init


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 2, 2), (0, 3)])
def test_orthogonal_rows_or_columns(shape):
    matrix = init.orthogonal_(m.empty(shape, dtype=m.float64), 2).flatten(1).numpy()
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    np.testing.assert_allclose(gram, 4 * np.eye(len(gram)), atol=1e-12)


def test_orthogonal_matrices_favour_no_sign():
    m.manual_seed(0)
    assert 30 < sum(init.orthogonal_(m.empty(2, 2))[0, 0].item() > 0 for _ in range(100)) < 70


def test_a_truncated_normal_stays_within_its_bounds():
    m.manual_seed(0)
    x = init.trunc_normal_(m.empty(10000), a=0, b=100)
    assert x.min() > 0 and x.mean().item() == pytest.approx((2 / np.pi) ** 0.5, abs=0.03)
    with pytest.raises(ValueError, match="deviations"):
        init.trunc_normal_(x, a=9, b=10)


def test_each_column_is_equally_sparse():
    assert (init.sparse_(m.empty(10, 7), 0.25) == 0).sum(0).tolist() == [3] * 7


@pytest.mark.parametrize(
    "fill", [init.orthogonal_, init.trunc_normal_, lambda x, **k: init.sparse_(x, 0.5, **k)]
)
def test_draws_come_from_the_generator_and_at_once(fill):
    m.manual_seed(1)
    with static.program_guard(static.Program()):
        weight = fill(nn.Parameter(m.zeros(4, 4)))
    assert weight.equal(fill(m.empty(4, 4), generator=m.Generator().manual_seed(1)))
    assert not weight.equal(fill(m.empty(4, 4)))


def test_parameters_go_to_a_vector_and_back():
    layer, vector = nn.Linear(2, 2), m.arange(6.0)
    nn.utils.vector_to_parameters(vector, layer.parameters())
    with pytest.raises(RuntimeError):
        nn.utils.vector_to_parameters(m.ones(5), layer.parameters())
    assert layer.bias.tolist() == [4, 5]
    assert nn.utils.parameters_to_vector(layer.parameters()).equal(vector)


NORMS = pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])


@NORMS
def test_modes_agree_on_a_normalized_weight(norm):
    assert_modes_agree(norm(nn.Linear(3, 4)), lambda f, x: f(x) * f(-x), (3,))


@NORMS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_with_a_normalized_weight_can_be_copied(norm, duplicate):
    layer, x = norm(nn.Linear(3, 4)), m.randn(2, 3)
    layer(x)
    twin = duplicate(layer)
    assert isinstance(twin, nn.Linear) and twin(x).equal(layer(x)) and not hasattr(twin, "other")


def test_the_spectral_norm_tends_to_one():
    m.manual_seed(0)
    layer = nn.utils.spectral_norm(nn.Linear(3, 4), n_power_iterations=200)
    layer(m.ones(3))
    assert np.linalg.norm(layer.weight.detach().numpy(), 2) == pytest.approx(1, abs=1e-5)
