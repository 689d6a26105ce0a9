"""Kernels load and store the 16-bit floats as they are, sum in float32, and round once."""

import itertools

import pytest

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.profiler import profile

pytestmark = pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)


def with_gaps(x):
    return mg.stack([x, x], -1)[..., 0]


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


LAYERS = {
    "linear": (F.linear, (2, 9, 24), (16, 24), (16,)),
    "batches": (mg.matmul, (3, 7, 5), (3, 5, 3)),
    "our product": (lambda a, b: with_gaps(a) @ b, (20, 300), (300, 17)),
    "convolution": (F.conv2d, (2, 5, 7, 6), (17, 5, 3, 3), (17,)),
    "attention": (F.scaled_dot_product_attention, *[(1, 2, 70, 8)] * 3),
    "batch norm": (batch_norm, (4, 3, 5, 5), (3,), (3,)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (33,), w, b), (5, 33), (33,), (33,)),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(1), (9, 40)),
    "pooling": (lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), (2, 3, 6, 8)),
    "resizing": (lambda x: F.interpolate(x, (5, 9), mode="bilinear"), (2, 3, 6, 8)),
    "dropout": (F.dropout, (7, 9)),
    "activations": (lambda a, b: F.gelu(a) * b.tanh() - F.relu6(a + b).square(), (3, 41), (41,)),
    "choice": (lambda a, b: mg.where(a < b, F.silu(a), -b.sigmoid()), (3, 40), (3, 40)),
}


def results(function, inputs, device):
    inputs = [x.to(device).detach().requires_grad_() for x in inputs]
    mg.manual_seed(1)
    y = function(*inputs)
    seed = (mg.arange(y.numel()).view(y.shape) % 3 - 1).to(device, y.dtype)
    with profile() as taken:
        outputs = [y := function(*inputs), *mg.autograd.grad(y, inputs, seed)]
    return [x.detach().cpu() for x in outputs], [event.name for event in taken.events()]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients_cast_no_more_than_on_the_cpu(name, dtype):
    function, *shapes = LAYERS[name]
    mg.manual_seed(0)
    inputs = [mg.randn(shape).to(dtype) for shape in shapes]
    (got, kernels), (wanted, host_kernels) = (results(function, inputs, d) for d in ("cuda", "cpu"))
    assert kernels.count("cast") <= host_kernels.count("cast"), kernels
    for a, b in zip(got, wanted, strict=True):
        unit = mg.finfo(dtype).eps * b.abs().max().item()
        mg.testing.assert_close(a, b, rtol=0, atol=2 * unit)


@pytest.mark.parametrize("compiler", ["0", "1"])
@pytest.mark.parametrize("name", ["activations", "choice"])
def test_a_fused_group_gives_the_bits_of_eager_mode(name, compiler, dtype, monkeypatch):
    monkeypatch.setenv("MINIGRAD_CUDA_NVRTC", compiler)
    function, *shapes = LAYERS[name]
    inputs = [mg.randn(shape, device="cuda").to(dtype) for shape in shapes]
    assert mg.equal(mg.compile(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("layout", [lambda x: x, with_gaps], ids=["library", "own"])
def test_a_long_sum_is_not_rounded_on_the_way(layout, dtype):
    ones = mg.ones(16, 4096, dtype=dtype, device="cuda")
    assert F.linear(layout(ones), ones, ones[0, :16] * -2048).unique().tolist() == [2048]


def test_one_product_at_every_alignment(dtype):
    values = (mg.arange(200) ** 2 % 5 - 2).to(dtype)

    def product(x, *starts):
        a, w, b = (x[start:] for start in starts)
        return F.linear(a[:32].view(4, 8), w[:64].view(8, 8), b[:8])

    for starts in itertools.product([0, 1, 4], repeat=3):
        assert mg.equal(product(values.cuda(), *starts).cpu(), product(values, *starts))
