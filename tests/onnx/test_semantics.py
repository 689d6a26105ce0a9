"""Where ONNX differs from minigrad: writes, integers, control flow, and edges of windows."""

import itertools
import math

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import minigrad
from minigrad import nn
from minigrad.nn import functional as F
from tests.onnx.runtime import assert_matches, exported, operators, runner

randn, tensor = minigrad.randn, minigrad.tensor


def check(function, *args, **options):
    assert_matches(exported(function, args, **options), function, *args)


def test_assigning_to_a_slice_of_zeros():
    def padded(x):
        y = minigrad.zeros(3)
        y[:2] = x
        return y

    x = tensor([5.0, 6.0])
    assert runner(exported(padded, x, dynamic_axes={}))(x)[0].tolist() == [5, 6, 0]


WRITES = [
    "y += x; y.relu_()",
    "z = y[:, 1:]; y[:, 0] = x[:, -1]; y[-1, ::2] -= 1",
    "z = y.t(); z[1].zero_(); z = z * 1; y.neg_()",
    "z = y.view(-1, 2); z.mul_(2); y[:, 1] = 7",
    "z = y.flatten(); z[1:-1] = 3",
    "z = y.contiguous(); y += 1",
    "z = y.detach()[0]; y[0].exp_()",
    "z = y.expand(2, -1, -1); z[1, :, 2] = 5",
    "y[:, 1:] = y[:, :-1].clone()",
    "y[y > 0] = 0.5; y[:, [-1, 0]] = x[:, :2]; y[-1, [1]] += 4",
    "y = y.t().reshape(-1); y += 1; y[0] = 2",
    "z = y.long(); z[:, 0] = x[:, 1] * 10; z = z > 0; z[:, 1] = True",
    "z = x * 1; x[:, 0] = 9; y = x + 1",
    "z = y.half(); z[0] += 1",
    "z = y.sum()[None]; z[1:] = z",
]


@pytest.mark.parametrize("code", WRITES)
def test_a_write_reaches_every_view(code):
    def function(x):
        scope = {"x": x.clone(), "y": x * 2, "z": x}
        exec(code, scope)
        return scope["y"], scope["z"]

    assert_matches(exported(function, randn(2, 4)), function, randn(5, 4), tolerance=1e-3)


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("maybe_copy", [lambda y: y.t().reshape(-1), lambda y: y.t().contiguous()])
def test_a_write_that_only_strides_could_decide_is_refused(maybe_copy, written):
    def function(x):
        pair = (y := x * 2), maybe_copy(y)
        pair[written].add_(1)
        return pair[1 - written]

    with pytest.raises(NotImplementedError, match=r"change at \S*test_semantics.py:\d+ depends"):
        exported(function, randn(2, 3))


def test_a_model_that_keeps_state_is_refused():
    total = minigrad.zeros(3)
    with pytest.raises(NotImplementedError, match=r"semantics.py:\d+: cannot export copy_.*state"):
        exported(lambda x: x + total.add_(x.sum(0)), randn(2, 3))
    assert total.tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("error:onnx.export")
def test_a_change_to_an_input_must_be_returned():
    def step(x, cache):
        cache[:, 0] = x
        return cache.sum(1), cache

    check(step, *(args := (randn(2, 3), randn(2, 4, 3))))
    with pytest.warns(UserWarning, match=r"semantics.py:\d+ changes the input 'cache' in place"):
        exported(lambda x, cache: step(x, cache)[0], args)


def divisions(a, b):
    return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.maximum(b), a.minimum(b)


@pytest.mark.parametrize("dtype", [minigrad.int8, minigrad.int64, minigrad.float32])
def test_division_with_every_sign(dtype):
    pairs = tensor(list(itertools.product([-127, -7, -6, 0, 6, 7, 127], [-3, -1, 2, 3])))
    check(divisions, *pairs.to(dtype).unbind(1))


def test_large_integers_stay_exact():
    a, b = tensor([2**62 + 1, -(2**62) - 3, 2**53 + 1, 2**31]), tensor([7, 2**31 + 5, -3, 1])
    check(divisions, a, b)
    check(lambda a: (a.abs(), a.sign(), a.relu(), a.cumsum(0), a.sort(), a.argmax()), a)
    check(lambda a: (a.amax(), a.amin(), a[None] @ a[:, None]), a)
    check(minigrad.pow, tensor([3, -3, -1, 1, 2, 0, -1]), tensor([39, 39, -3, 99, -1, 0, 100]))


def test_floats_at_their_edges():
    x = tensor([-math.inf, -100, -1, -1e-9, -0.0, 0, 1e-9, 0.1, 1, 100, math.inf])
    for function in minigrad.expm1, minigrad.log1p, F.softplus, minigrad.trunc, F.logsigmoid:
        actual = runner(exported(function, x))(x)[0]
        np.testing.assert_allclose(actual, function(x).numpy(), rtol=1e-5, atol=1e-30)
    check(lambda x: (x[:, None].logaddexp(x), x[:, None].atan2(x), x[:, None] // x), x)
    check(lambda x: (x[:, None] % x, x.clamp(1, -1)), x)


def test_elementwise_operations_pass_nan_on():
    x = tensor([[1, math.nan, 3], [math.nan, 2, 0]])
    check(lambda x: (x.maximum(x[0]), x.minimum(x[1]), x.relu(), x.clamp(0, 1), x.isnan()), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: minigrad.nn.functional.embedding(i, x),
        lambda x, i: minigrad.nn.functional.nll_loss(x, i),
        lambda x, i: x.gather(1, i[:, None]),
        lambda x, i: x.scatter(1, i[:, None], 5),
        lambda x, i: x.index_add(0, i, x),
    ],
)
def test_a_negative_index_fails_where_it_does_eagerly(function):
    proto = exported(function, (randn(2, 3), tensor([1, 0])), dynamic_axes={})
    assert_matches(proto, function, randn(2, 3), tensor([0, 1]))
    with pytest.raises(Exception, match=r"(?i)out of (data bounds|range)"):
        runner(proto)(randn(2, 3), tensor([0, -1]))


def test_an_index_may_be_negative_but_not_out_of_range():
    def function(x, rows, columns):
        return x[rows, columns], x[-1], x[-3:, -1]

    args = randn(4, 3), tensor([-1, 0]), tensor([-3, 2])
    proto = exported(function, args)
    assert_matches(proto, function, randn(2, 3), tensor([-2, 1, -1]), tensor([0, -1, 2]))
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        runner(proto)(*args[:2], tensor([0, 3]))


def test_nested_control_flow_over_free_sizes_and_weights():
    layer = nn.Linear(3, 3)

    def function(x, count):
        def step(i, y):
            y[:, 0] += x.shape[0]
            return i + 1, minigrad.cond(i % 2, lambda: layer(y).tanh(), lambda: x + y.mean(0))

        return minigrad.while_loop(lambda i, y: i < count, step, [tensor([0]), x]), x

    proto = exported(function, (randn(2, 3), tensor(1)))
    assert "Loop" in operators(proto)
    for count in 0, 1, 4:
        assert_matches(proto, function, randn(5, 3), tensor(count))


def test_a_function_is_exported_as_its_forward():
    class Doubling(minigrad.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad)

    check(Doubling.apply, randn(2, 3))
    x = randn(2, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"semantics.py:\d+: cannot export gradients"):
        exported(lambda x: minigrad.autograd.grad(Doubling.apply(x).sum(), x), x)


@pytest.mark.parametrize("axes", [[0], [0, 2, 3]])
def test_windows_at_the_border(axes):
    def function(x):
        return [
            F.max_pool2d(x, (2, 3), 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, (2, 3), 2, 1, True),
            F.avg_pool2d(x, (2, 3), 2, 1, True, False),
            F.conv_transpose2d(x, weight, None, (2, 3), 1, (1, 2)),
            F.interpolate(x, scale_factor=(2, 3)),
            F.interpolate(x, (7, 41), mode="nearest-exact"),
            F.interpolate(x, (9, 1), mode="bicubic"),
            F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        ]

    weight, x = randn(2, 3, 3, 3), randn(2, 2, 5, 6)
    proto = exported(function, x, dynamic_axes={"x": axes})
    assert_matches(proto, function, x)
    assert_matches(proto, function, randn(3, 2, 8, 7) if 2 in axes else randn(3, 2, 5, 6))


def test_resampling_that_onnx_lacks_needs_fixed_sizes():
    def function(x):
        smooth = F.interpolate(x, (2, 4), mode="bilinear", antialias=True)
        return (
            F.interpolate(x, scale_factor=1.7, mode="bicubic"),
            smooth,
            F.adaptive_avg_pool2d(x, 4),
        )

    check(function, x := randn(2, 2, 5, 6))
    with pytest.raises(
        NotImplementedError, match=r"resize to ONNX.*dimension 2 needs a fixed size"
    ):
        exported(lambda x: F.adaptive_avg_pool2d(x, 4), x, dynamic_axes={"x": [2]})


def test_each_draw_is_a_new_one():
    run = runner(exported(lambda x: (minigrad.randn_like(x), minigrad.randn_like(x)), randn(2, 3)))
    assert len({y.tobytes() for _ in range(2) for y in run(randn(4, 3))}) == 4
    generator = minigrad.Generator().manual_seed(1)
    with pytest.raises(NotImplementedError, match="Generator"):
        exported(lambda x: x + minigrad.rand(3, generator=generator), randn(2, 3))


@pytest.mark.parametrize("dtype", [minigrad.float16, minigrad.bfloat16, minigrad.float64])
def test_weights_keep_their_dtype(dtype):
    layer = nn.Linear(3, 2).to(dtype)

    def function(x):
        return layer(x.to(dtype)).float()

    proto = exported(function, x := randn(2, 3))
    assert {len(w.raw_data) // math.prod(w.dims) for w in proto.graph.initializer} == {
        dtype.itemsize
    }
    assert_matches(proto, function, x, tolerance=1e-2)


def test_bfloat16_may_be_padded_and_repeated():
    def function(x):
        return nn.functional.pad(x.bfloat16(), (1, 1)).repeat(2, 1).float()

    x = randn(2, 3)
    assert_matches(exported(function, x), function, x)


def asserting(x):
    minigrad._assert((x > 0).all(), "only positive numbers")
    return x.sqrt(), x.sum() > 0, x[:, :0]


def asserting_in_a_branch(x):
    return minigrad.cond(x.sum() < 100, lambda: asserting(x)[0], lambda: x * 2)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("model", [asserting, asserting_in_a_branch])
def test_an_assertion_fails_in_the_runtime_too(model, opset):
    proto = exported(model, (minigrad.ones(2, 3),), opset_version=opset)
    assert_matches(proto, model, minigrad.rand(4, 3) + 1)
    with pytest.raises(Exception, match="AssertionError: only positive numbers"):
        runner(proto)(minigrad.tensor([[1.0, -1.0, 1.0]]))
    if model is asserting_in_a_branch:
        assert_matches(proto, model, minigrad.tensor([[1.0, -1.0, 200.0]]))


def test_nan_prevails_in_extremes_and_sorts_last():
    def model(x):
        ranks = x.sort(1)[1], x.sort(1, descending=True)[1], x.topk(2)[1]
        return x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), *x.max(1), *ranks

    rows = [*itertools.permutations([1.0, math.nan, math.inf, -2.0]), (3.0, 1.0, 4.0, 2.0)]
    assert_matches(exported(model, (minigrad.ones(2, 4),)), model, minigrad.tensor(rows))
