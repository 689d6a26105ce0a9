"""The kernels of a GPU at the ends of the range of floats."""

import pytest
from ops.extremes import (
    DEGREES,
    EXPONENTS,
    LIMITS,
    MEANS,
    check_limit,
    check_mean,
    check_scaling,
    with_gradient,
)

import minigrad
from minigrad import nn


def run(function, x):
    return with_gradient(function)(x)


@pytest.mark.parametrize("line", DEGREES)
def test_results_and_gradients_scale_with_the_input(line):
    for dtype in EXPONENTS:
        check_scaling(line, dtype, run, device="cuda")


@pytest.mark.parametrize(
    "line",
    [
        "x.var()",
        "F.layer_norm(x, x.shape[1:], eps=eps)",
        "F.batch_norm(x, None, None, training=True, eps=eps)",
    ],
)
def test_they_do_so_where_blocks_share_the_work(line):
    check_scaling(line, minigrad.float64, run, (2, 2, 4500), "cuda")


@pytest.mark.parametrize("line", MEANS)
def test_a_mean_fits_though_its_sum_does_not(line):
    for dtype in EXPONENTS:
        check_mean(line, dtype, run, device="cuda")


def test_it_does_so_where_blocks_share_the_work():
    check_mean("x.mean()", minigrad.float64, run, (2, 2, 4500), "cuda")


@pytest.mark.parametrize("case", LIMITS, ids=lambda case: case[0])
def test_infinite_logits_give_the_limit(case):
    check_limit(case, minigrad.float32, run, "cuda")


def test_an_empty_batch_trains_nothing():
    layer = nn.BatchNorm1d(2).cuda()
    layer(minigrad.ones(0, 2, 3, device="cuda")).sum().backward()
    state = layer.running_mean, layer.running_var, layer.weight.grad, layer.bias.grad
    assert [x.tolist() for x in state] == [[0, 0], [1, 1], [0, 0], [0, 0]]
