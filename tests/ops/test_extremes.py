"""Statistics and normalizations are right wherever their results fit, and losses at infinity."""

import math

import pytest
from ops.extremes import (
    DEGREES,
    EXPONENTS,
    LIMITS,
    MEANS,
    check_limit,
    check_mean,
    check_scaling,
    evaluated,
    function_of,
    with_gradient,
)
from static.agreement import in_mode

import minigrad as m
from minigrad import nn
from minigrad.nn import functional as F
from minigrad.testing import assert_close

MODES = "eager", "compile", "executor"


def runs_in(mode):
    if mode == "create_graph":
        return lambda function, x: with_gradient(function, create_graph=True)(x)
    return lambda function, x: in_mode(mode, with_gradient(function))(x)


@pytest.mark.parametrize("line", DEGREES)
@pytest.mark.parametrize("mode", [*MODES, "create_graph"])
def test_results_and_gradients_scale_with_the_input(line, mode):
    for dtype in EXPONENTS:
        check_scaling(line, dtype, runs_in(mode))


@pytest.mark.parametrize("line", [line for line in DEGREES if "cdist" not in line])
def test_they_do_so_where_threads_share_the_work(line):
    for dtype in m.float32, m.float64:
        check_scaling(line, dtype, runs_in("eager"), (9, 4, 2003))


@pytest.mark.parametrize("line", MEANS)
@pytest.mark.parametrize("mode", MODES)
def test_a_mean_fits_though_its_sum_does_not(line, mode):
    for dtype in EXPONENTS:
        check_mean(line, dtype, runs_in(mode))
    for dtype in m.float32, m.float64:
        check_mean(line, dtype, runs_in(mode), (9, 4, 2003))


@pytest.mark.parametrize("dtype", [m.float32, m.float64])
def test_a_sum_that_overflows_leaves_its_neighbours_alone(dtype):
    top, tiny, inf = m.finfo(dtype).max, m.finfo(dtype).tiny, math.inf
    x = m.tensor([[top, top], [tiny, tiny], [-top, inf], [inf, -inf]], dtype=dtype).repeat(1, 32)
    for mean in x.mean(1), x.t().contiguous().mean(0), x.nanmean(1):
        assert_close(mean[:2] / x[:2, 0], m.ones(2, dtype=dtype))
        assert mean[2] == inf and mean[3].isnan()
    assert x.sum(1)[0] == inf


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("p", [0, 0.5, 2, -1, math.inf])
def test_pieces_give_the_result_of_the_whole(p, mode):
    x = (m.arange(600_000) % 1001 / 100 + 1).double().view(2, 3, -1).transpose(0, 2)

    def in_pieces(x):
        return m.stack([x.dist(m.zeros_like(x), p).log(), x.logsumexp((0, 1, 2))])

    def whole(x):
        return m.stack([x.norm(p).log(), x.exp().sum().log()])

    assert_close(runs_in(mode)(in_pieces, x), with_gradient(whole)(x), rtol=1e-10, atol=0)


@pytest.mark.parametrize("case", LIMITS, ids=lambda case: case[0])
@pytest.mark.parametrize("mode", [*MODES, "create_graph"])
def test_infinite_logits_give_the_limit(case, mode):
    for dtype in EXPONENTS:
        check_limit(case, dtype, runs_in(mode))


def test_a_nan_among_the_logits_is_not_hidden():
    x, soft = m.tensor([[math.nan, math.inf, 0]]), m.tensor([[0.0, 1, 0]])
    losses = F.cross_entropy(x, soft), F.cross_entropy(x, m.tensor([1])), x.logsumexp(1)
    assert all(y.isnan() for y in (*losses, F.binary_cross_entropy_with_logits(x, soft)))


def test_a_variance_fits_though_its_sum_of_squares_does_not():
    x = m.tensor([2e16, -2e16]).repeat(500_000)
    assert x.var().item() == pytest.approx(4e32, rel=1e-5)


@pytest.mark.parametrize("dtype", [m.float32, m.float64])
@pytest.mark.parametrize(
    "line", [line for line in DEGREES if "_norm(x" in line and "rms" not in line]
)
def test_large_and_equal_values_normalize_as_small_ones_do(line, dtype):
    both = with_gradient(function_of(line, eps=1e-5))
    for value in 1e15, 1e30, m.finfo(dtype).max / 1.1:
        x = m.full((5, 4, 7), value, dtype=dtype)
        assert_close(both(x), both(x * 0), rtol=0, atol=1e-3)  # the gradients reach 500
        assert [y.item() for y in m.var_mean(x)] == [0, x[0, 0, 0].item()]


@pytest.mark.parametrize(
    "line", ["F.layer_norm(x, [3])", "F.batch_norm(x.T, None, None, training=True).T"]
)
def test_an_extreme_row_leaves_its_neighbours_alone(line):
    x = m.tensor([[1, 2, 4], [3e38, -3e38, 0], [1, math.nan, 2], [1e-3, 0, 0]])
    y = evaluated(line, x=x)
    assert_close(y, evaluated(line, x=x.double()).float(), equal_nan=True)
    assert y[::3].tolist() == evaluated(line, x=x[::3]).tolist()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_take_a_variance_that_does_not_fit(kind):
    layer, twin = (kind(1, track_running_stats=True, dtype=d) for d in (m.float32, m.float64))
    x = m.tensor([[[3e19, -3e19, 2e19]], [[1e19, -4e19, 2e19]]])
    assert_close(layer(x), twin(x.double()).float())
    assert_close(layer.running_var, twin.running_var.float())
    assert_close(layer.eval()(x), twin.eval()(x.double()).float())


def test_evaluation_far_from_the_running_mean():
    y = F.batch_norm(m.tensor([[3e38]]), m.tensor([-3e38]), m.tensor([1e38]))
    assert y.item() == pytest.approx(6e19)


def test_cosine_embedding_loss_of_long_vectors():
    a, b = m.tensor([[3e30, 4e30]]), m.tensor([[3e38, 3e38]])
    assert F.cosine_embedding_loss(a, b, m.ones(1)).item() == pytest.approx(1 - 0.7 * 2**0.5, 1e-4)


def test_distances_between_near_points_far_from_the_origin():
    x = m.arange(30.0)[:, None].expand(30, 4) / 8 + 1000
    assert_close(m.cdist(x, x), m.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist"))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(m.float16, 6e4), (m.bfloat16, 1e30), (m.float32, 1e30), (m.float64, 1e300)],
)
def test_clipping_scales_huge_gradients_to_the_limit(dtype, value):
    w = nn.Parameter(m.zeros(4, dtype=dtype))
    w.grad = m.full((4,), value, dtype=dtype)
    assert_close(nn.ClipGradByGlobalNorm(1)([(w, w.grad)])[0][1], m.full_like(w, 0.5))
    assert nn.utils.clip_grad_norm_(w, 1).item() == pytest.approx(2 * value, rel=0.01)
    assert_close(w.grad, m.full_like(w, 0.5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_an_empty_batch_trains_nothing(kind, mode):
    layer = kind(2, affine=True, track_running_stats=True)
    optimizer = m.optim.SGD(layer.parameters(), lr=1)

    def step(x):
        optimizer.minimize((y := layer(x)).sum())
        return y.detach()

    run = in_mode(mode, step)
    run(m.randn(3, 2, 3))
    state = [layer.weight, layer.bias, layer.running_mean, layer.running_var]
    before = [x.tolist() for x in state]
    assert run(m.ones(0, 2, 3)).shape == (0, 2, 3)
    assert [x.tolist() for x in state] == before
