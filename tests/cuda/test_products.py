"""Matrix products, convolutions and attention against the CPU, around each tile and threshold.

Operands are small whole numbers where possible, so that every order of summing is exact.
"""

import itertools
import math
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import minigrad
import minigrad.nn.functional as F

FLOATS = (minigrad.float32, minigrad.float64)
INTEGERS = (minigrad.uint8, minigrad.int8, minigrad.int16, minigrad.int32, minigrad.int64)


def whole(*shape, dtype=minigrad.float32):
    return minigrad.tensor(np.random.default_rng(shape).integers(-3, 4, shape)).to(dtype)


def noise(*shape, seed=0, dtype=minigrad.float32):
    return minigrad.tensor(np.random.default_rng(seed).normal(size=shape)).to(dtype)


def check(function, *inputs, gradients=False, tolerance=0.0):
    def run(device):
        tensors = [x.to(device).detach().requires_grad_(gradients) for x in inputs]
        y = function(*tensors)
        seed = whole(*y.shape, dtype=y.dtype).to(device)
        grads = minigrad.autograd.grad(y, tensors, seed) if gradients else ()
        return [x.detach().cpu().numpy() for x in (y, *grads)]

    for actual, expected in zip(run("cuda"), run("cpu"), strict=True):
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def with_gaps(x):
    """Neither of the last two strides is 1, so cuBLAS cannot take it."""
    return minigrad.stack([x, x], -1)[..., 0]


def padded(x):
    return minigrad.cat([x, x], -1)[..., : x.shape[-1]]


MATRIX_LAYOUTS = (
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    padded,
    lambda x: padded(x.mT).mT,
    with_gaps,
    lambda x: x[..., :1, :].expand(x.shape),
)


@pytest.mark.parametrize("sizes", [*itertools.product((1, 3), (1, 5), (1, 4)), (17, 18, 19)])
def test_matmul_of_each_pair_of_layouts(sizes):
    m, k, n = sizes
    for turn, (left, right) in enumerate(itertools.product(MATRIX_LAYOUTS, repeat=2)):
        batch, dtype = (2,) * (turn % 5 % 2), FLOATS[turn % 7 % 2]
        a, b = whole(*batch, m, k, dtype=dtype), whole(*batch, k, n, dtype=dtype)
        check(lambda a, b, left=left, right=right: left(a) @ right(b), a, b)


@pytest.mark.parametrize("layout", [lambda x: x, with_gaps], ids=["cublas", "own"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        *((64, 16, 64), (65, 17, 63), (63, 33, 129), (400, 2, 400)),  # around tiles and the grid
        *((16, 5, 16), (15, 5, 17)),  # tiles or not
        *((3, 63, 2), (3, 64, 2), (1, 100, 300)),  # a thread or a warp for each element
        *((17, 255, 18), (17, 256, 18), (20, 1001, 70), (2, 17000, 3)),  # parts of the depth
        *((3, 0, 4), (20, 0, 20), (0, 3, 4)),
    ],
)
def test_linear_at_each_threshold(m, k, n, layout):
    for dtype in FLOATS:
        x, weight, bias = (whole(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
        check(lambda x, w, b: F.linear(layout(x), layout(w), layout(b)), x, weight, bias)


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3), ()), ((), (2, 3)), ((2, 1), (1, 3)), ((2, 3), (2, 1)), ((2, 3), (2, 3))],
)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 4, 5), (17, 4, 18), (2, 300, 3)])
def test_batches_broadcast(left, right, m, k, n):
    a, b = whole(*left, m, k), whole(*right, k, n)
    check(minigrad.matmul, a, b, gradients=True)
    check(lambda a, b: a.transpose(0, -2).contiguous().transpose(0, -2) @ b, a, b)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_products_wrap(dtype):
    rng = np.random.default_rng(0)
    for m, k, n in (17, 5, 18), (3, 300, 2):
        a, b = (
            minigrad.tensor(rng.integers(-(2**62), 2**62, s)).to(dtype) for s in ((m, k), (n, k))
        )
        expected = a.numpy() @ b.numpy().T
        np.testing.assert_array_equal((a.to("cuda") @ b.to("cuda").T).cpu().numpy(), expected)


@pytest.mark.parametrize("layout", [lambda x: x, with_gaps], ids=["cublas", "own"])
def test_an_infinity_stays_in_its_row_and_a_nan_in_its_column(layout):
    a, b = whole(20, 19), whole(19, 21)
    a[-1, -1], b[-1, -1] = math.inf, math.nan
    check(lambda a, b: layout(a) @ b, a, b)


def tf32_error():
    a, b = (noise(256, 128, seed=seed) for seed in (0, 1))
    return ((a.to("cuda") @ b.to("cuda").T).cpu() - a @ b.T).abs().max().item()


def test_tf32_only_when_allowed(monkeypatch):
    assert tf32_error() < 2e-4
    monkeypatch.setattr(minigrad.backends.cuda.matmul, "allow_tf32", True)
    low, high = (0, 2e-4) if os.environ.get("MINIGRAD_CUDA_CUBLAS") == "0" else (1e-3, 0.2)
    assert low <= tf32_error() < high  # our own kernel never rounds
    check(minigrad.matmul, *[noise(16, 16, dtype=minigrad.float64)] * 2, tolerance=1e-13)


def test_cublas_can_be_turned_off():
    script = """if True:
        import minigrad
        minigrad.backends.cuda.matmul.allow_tf32 = True
        x = minigrad.eye(128, device="cuda") * (1 + 2**-20)
        assert (x @ x)[5, 5].item() == 1 + 2**-19
    """
    environment = {**os.environ, "MINIGRAD_CUDA_CUBLAS": "0"}
    subprocess.run([sys.executable, "-P", "-c", script], env=environment, check=True)


def test_a_thread_that_never_used_cublas_captures_a_plan():
    def power(x):
        return x @ x @ x @ x @ x @ x

    compiled, x, results = minigrad.compile(power), whole(4, 4), []
    on_gpu = x.to("cuda")
    for _ in range(4):
        thread = threading.Thread(target=lambda: results.append(compiled(on_gpu).tolist()))
        thread.start()
        thread.join()
    assert results == [power(x).tolist()] * 4


def channels_last(x):
    return x.contiguous(memory_format=minigrad.channels_last)


@pytest.mark.parametrize("layout", [lambda x: x, channels_last, with_gaps])
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 5, 9, 8), (7, 5, 3, 2), {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1)}),
        ((1, 66, 5, 4), (65, 66, 1, 2), {"padding": 1}),
        ((3, 8, 12, 11), (10, 4, 3, 3), {"groups": 2, "padding": 1}),
        ((2, 6, 13, 12), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
        ((2, 3, 7, 8), (6, 1, 2, 3), {"groups": 3, "stride": 2}),
        ((1, 2, 3, 3), (2, 2, 3, 3), {"stride": 2**28, "padding": 2**28}),
        ((0, 4, 5, 5), (16, 4, 3, 3), {}),
    ],
)
def test_convolution_and_its_gradients(image, weight, options, layout):
    dtype = FLOATS[layout is with_gaps]
    inputs = [whole(*shape, dtype=dtype) for shape in (image, weight, weight[:1])]

    def convolve(x, w, b):
        return layout(F.conv2d(layout(x), layout(w), with_gaps(b), **options))

    check(convolve, *inputs, gradients=True)


@pytest.mark.hardware
def test_convolution_of_more_pixels_than_32_bits_count():
    row = minigrad.arange(2**16, device="cuda").float()
    image = row.expand(1, 1, 2**15 + 1, 2**16)
    result = F.conv2d(image, minigrad.full((1, 1, 1, 1), 2.0, device="cuda"))
    assert minigrad.equal(result[0, 0, -1], 2 * row)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width", "value_width"),
    [
        (2, 1, 130, 8, 3),
        (1, 64, 64, 16, 64),
        (1, 65, 63, 65, 17),
        (1, 130, 70, 4, 65),
        (1, 66, 129, 4, 4),
        (17, 3, 2, 2, 2),
        (1, 3, 0, 2, 2),
        (1, 0, 3, 2, 2),
    ],
)
def test_attention_and_its_gradients(heads, queries, keys, width, value_width, causal):
    def attend(*inputs):
        inputs = [x.transpose(1, 2) for x in inputs]
        return F.scaled_dot_product_attention(*inputs, is_causal=causal)

    sizes = (queries, width), (keys, width), (keys, value_width)
    inputs = [noise(2, n, heads, w, seed=i, dtype=FLOATS[causal]) for i, (n, w) in enumerate(sizes)]
    check(attend, *inputs, gradients=True, tolerance=1e-12 if causal else 3e-5)


@pytest.mark.parametrize("hidden", [-math.inf, -1e9, float(np.finfo(np.float32).min)])
def test_masks_that_hide_tiles_and_whole_rows(hidden):
    mask = noise(5, 130)
    mask[0], mask[1, :64], mask[2, 64:], mask[3, :-1] = hidden, hidden, hidden, hidden

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, with_gaps(k), v, mask.to(q.device))

    inputs = [noise(1, 2, n, 4, seed=i) for i, n in enumerate((5, 130, 130))]
    check(attend, *inputs, gradients=True, tolerance=3e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_an_extreme_score_stays_in_its_row(value):
    q, k, v = (noise(1, 1, n, 4, seed=i) for i, n in enumerate((3, 130, 130)))
    mask = minigrad.zeros(3, 130)
    mask[0, 0] = mask[2, 100] = value
    check(F.scaled_dot_product_attention, q, k, v, mask, tolerance=3e-5)
