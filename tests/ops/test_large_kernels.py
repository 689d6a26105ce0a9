"""The kernels that only large operands or 16-bit floats reach, against the same call in float64."""

import math

import pytest

import minigrad as mg
import minigrad.nn.functional as F

HALVES = [mg.bfloat16, mg.float16]


def outcome(function, operands, dtype):
    """The result and the gradients, for a seed that every dtype holds."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in operands]
    mg.manual_seed(1)
    y = function(*leaves)
    assert y.dtype is dtype
    seed = (mg.arange(y.numel()).view(y.shape) * 7 % 11 - 5).to(dtype) / 4
    return [y.detach(), *mg.autograd.grad(y, leaves, seed)]


def check(function, *operands, dtype=mg.float32):
    """A 16-bit result is float32's, rounded once."""
    operands = [x.to(dtype) for x in operands]
    got, exact = (outcome(function, operands, kind) for kind in (dtype, mg.float64))
    for actual, expected in zip(got, exact, strict=True):
        size = expected.abs().max().item() if expected.numel() else 0
        rounding = 0 if dtype is mg.float32 else mg.finfo(dtype).eps / 2
        mg.testing.assert_close(actual.double(), expected, rtol=rounding, atol=1e-5 * size)
    threads = mg.get_num_threads()
    mg.set_num_threads(threads % 3 + 1)
    try:
        assert all(map(mg.equal, got, outcome(function, operands, dtype)))
    finally:
        mg.set_num_threads(threads)


def convolution(images, weights, channels_last=False, **settings):
    mg.manual_seed(0)
    x, w = mg.randn(images), mg.randn(weights) / math.sqrt(math.prod(weights[1:]))
    if channels_last:
        x, w = (t.contiguous(memory_format=mg.channels_last) for t in (x, w))
    return lambda *operands: F.conv2d(*operands, **settings), x, w, mg.randn(weights[0])


# Many tiles; many weights; edges, and channels that fill no vector; rows longer than the buffer.
WINOGRAD = [
    ((5, 64, 20, 24), (64, 64, 3, 3), 1),
    ((6, 200, 8, 8), (150, 200, 3, 3), 1),
    ((3, 67, 21, 18), (77, 67, 3, 3), 0),
    ((2, 70, 14, 13), (90, 70, 3, 3), 2),
    ((1, 64, 4, 301), (64, 64, 3, 3), (1, 0)),
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("images", "weights", "padding"), WINOGRAD)
def test_winograd(images, weights, padding, channels_last):
    check(*convolution(images, weights, channels_last, padding=padding))


@pytest.mark.parametrize("dtype", [mg.float32, *HALVES], ids=str)
def test_filters_of_whole_numbers_count_exactly(dtype):
    mask, ones = mg.ones(2, 64, 32, 32, dtype=dtype), mg.ones(64, 64, 3, 3, dtype=dtype)
    mask[..., 9:22, 9:22] = 0
    exact = F.conv2d(mask.double(), ones.double(), padding=1)
    assert mg.equal(F.conv2d(mask, ones, padding=1).double(), exact)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_what_is_not_finite_reaches_only_the_windows_that_hold_it(value):
    function, x, w, bias = convolution(*WINOGRAD[0][:2], padding=1)
    x[1, 2, 9, 9] = w[3, 4, 1, 1] = value
    got, exact = (outcome(function, (x, w, bias), kind) for kind in (mg.float32, mg.float64))
    for actual, expected in zip(got, exact, strict=True):
        mg.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-2, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("images", "weights", "settings"),
    [
        ((2, 128, 16, 16), (128, 128, 3, 3), {"padding": 1}),
        ((4, 6, 17, 19), (10, 6, 3, 2), {"stride": 2, "padding": 1}),
        ((3, 3, 20, 20), (5, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((4, 12, 14, 14), (8, 6, 3, 3), {"groups": 2, "padding": 2, "dilation": 2}),
        ((6, 32, 13, 13), (48, 32, 1, 1), {}),
        ((4, 32, 33, 33), (32, 32, 2, 2), {"stride": 2}),
        ((2, 20, 9, 9), (20, 1, 3, 3), {"groups": 20, "padding": 1}),
        ((2, 4, 24, 24), (6, 4, 4, 4), {"stride": 4}),
        ((0, 4, 5, 5), (6, 4, 3, 3), {}),
    ],
)
def test_convolution_in_16_bits(images, weights, settings, channels_last, dtype):
    check(*convolution(images, weights, channels_last, **settings), dtype=dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 40, 300), (7, 1, 3), (5, 0, 3), (130, 601, 70), (50, 3000, 51), (200, 64, 2100)]
)
def test_products_in_16_bits(sizes, dtype):
    rows, depth, columns = sizes
    a, b, bias = mg.randn(rows, depth), mg.randn(columns, depth + 1), mg.randn(columns)
    check(lambda a, b, bias: F.linear(a, b[:, 1:], bias), a, b, bias, dtype=dtype)
    check(lambda a, b: a.T @ b.T, a.T.contiguous(), b[:, 1:].contiguous(), dtype=dtype)
    check(mg.matmul, mg.randn(2, rows, depth), mg.randn(2, depth, columns % 100), dtype=dtype)


@pytest.mark.parametrize("dtype", [mg.float32, *HALVES], ids=str)
@pytest.mark.parametrize("columns", [9, 17, 18, 35, 50, 68, 100])
@pytest.mark.parametrize(("rows", "depth"), [(33, 16), (1001, 50), (77, 1300)])
def test_a_few_columns_beyond_the_last_vector(rows, depth, columns, dtype):
    a, b, bias = mg.randn(rows, depth), mg.randn(columns, depth), mg.randn(columns)
    check(F.linear, a, b, bias, dtype=dtype)
    check(lambda a, b: a.T @ b, a.T.contiguous(), b.T.contiguous(), dtype=dtype)


def test_a_product_whose_left_operand_comes_from_memory():
    check(F.linear, mg.randn(301, 8000), mg.randn(140, 8000))


@pytest.mark.parametrize("dtype", [mg.float32, *HALVES], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "images",
    [(1, 2, 1, 1), (3, 300, 4, 4), (2, 9, 7, 7), (2, 5, 40, 1), (2, 5, 1, 70), (5, 6, 33, 48)],
)
def test_depthwise_planes(images, stride, dtype):
    settings = {"stride": stride, "padding": 1, "groups": images[1]}
    check(*convolution(images, (images[1], 1, 3, 3), **settings), dtype=dtype)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_filter_reads_no_other_row_or_plane(stride):
    x, w = mg.randn(2, 4, 6, 5), mg.randn(4, 1, 3, 3)
    x[0, 1, 0, 0], x[0, 2, 5, 4], x[1, 0, 2, 4] = math.inf, math.nan, -math.inf
    got, exact = (F.conv2d(a, w.to(a.dtype), None, stride, 1, 1, 4) for a in (x, x.double()))
    mg.testing.assert_close(got, exact.float(), equal_nan=True)


def attention(p, **settings):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, **settings)

    return function


HEADS = [(2, 3, 70, 70, 32), (1, 1, 300, 45, 9), (3, 2, 1, 33, 16)]


def heads(batch, count, queries, keys, width):
    return [mg.randn(batch, n, count, width).transpose(1, 2) for n in (queries, keys, keys)]


@pytest.mark.parametrize("dtype", [*HALVES, mg.float32], ids=str)
@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize("sizes", HEADS)
def test_attention(sizes, p, dtype):
    check(attention(p, is_causal=True), *heads(*sizes), dtype=dtype)
    check(attention(p, attn_mask=mg.rand(sizes[2:4]) > 0.3), *heads(*sizes), dtype=dtype)


@pytest.mark.parametrize("p", [0.3, 1])
@pytest.mark.parametrize("sizes", HEADS)
def test_attention_drops_what_dropout_would(sizes, p):
    def composed(q, k, v):
        return F.dropout((q @ k.mT / sizes[4] ** 0.5).softmax(-1), p) @ v

    def slope(function):
        def of(q, k, v):
            return mg.autograd.grad(function(q, k, v).square().sum(), q, create_graph=True)[0]

        return of

    operands = heads(*sizes)
    for wrap in lambda f: f, mg.compile, slope:
        got, expected = (outcome(wrap(f), operands, mg.float64) for f in (attention(p), composed))
        mg.testing.assert_close(got, expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_kernels_that_widen_block_by_block(dtype, channels_last):
    x = mg.randn(5, 37, 30, 31) + 1
    x = x.contiguous(memory_format=mg.channels_last) if channels_last else x
    weights, rows = mg.randn(2, 37), mg.randn(2, 31)
    check(lambda x, *wb: F.batch_norm(x, None, None, *wb, training=True), x, *weights, dtype=dtype)
    check(lambda x, *wb: F.layer_norm(x, [31], *wb), x, *rows, dtype=dtype)
    check(lambda x: F.max_pool2d(x[:1], 2), x, dtype=dtype)
    check(lambda x: F.max_pool2d(x, 2), x, dtype=dtype)
    check(lambda x: F.dropout(x, 0.5), x, dtype=dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_backward_keeps_no_wide_copy(dtype):
    nn = mg.nn
    model = nn.Sequential(
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Linear(64, 64)),
        *(nn.GELU(), nn.LayerNorm(64), nn.Softmax(-1), nn.Dropout()),
    ).to(dtype)
    x = mg.ones(4, 8, 64, 64, dtype=dtype)
    before = mg._C._memory_use()[0]
    y = model(x)
    assert mg._C._memory_use()[0] - before < 7 * y.nbytes
