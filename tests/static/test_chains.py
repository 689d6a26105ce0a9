"""The passes that keep large operands in the cache, or do without them."""

import pytest

import minigrad as mg
import minigrad.nn.functional as F


@pytest.fixture
def planned(monkeypatch, capfd):
    """Checks a function and its gradients against eager mode, and gives the lines of its plan."""

    def plan(function, *arguments, tolerance=1e-5):
        def step(*arguments):
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
            y = function(*leaves)
            wanted = [x for x in leaves if x.requires_grad]
            return y.detach(), *mg.autograd.grad(y.sin().sum(), wanted)

        monkeypatch.setenv("MINIGRAD_DEBUG", "dump,poison")
        got, threads = mg.compile(step, fullgraph=True)(*arguments), mg.get_num_threads()
        lines = capfd.readouterr().err.partition("after hoist:")[2].splitlines()
        for actual, expected in zip(got, step(*arguments), strict=True):
            size = expected.abs().max().item()
            mg.testing.assert_close(actual, expected, rtol=0, atol=tolerance * size)
        mg.set_num_threads(threads % 3 + 1)
        try:
            assert all(map(mg.equal, got, mg.compile(step)(*arguments)))
        finally:
            mg.set_num_threads(threads)
        return lines

    mg.manual_seed(0)
    return plan


def chains(lines):
    return [line.partition("{")[2] for line in lines if "blocked(" in line]


@pytest.mark.parametrize("shape", [(1001, 333), (7, 190, 256), (1, 1300, 256)])
def test_a_handwritten_norm_and_softmax(planned, shape):
    def f(x, weight):
        x = x * mg.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight
        x = (x - x.amax(-1, keepdim=True)).exp()
        return x / x.sum(-1, keepdim=True)

    first = chains(planned(f, mg.randn(shape), mg.randn(shape[-1])))[0]
    assert "rsqrt" in first and "amax" in first and "exp" in first


def test_rotary_positions(planned):
    def f(x, angles):
        x = x.view(8, 100, 6, 64).transpose(1, 2)
        a, b = x.chunk(2, -1)
        return x * angles.cos() + mg.cat((-b, a), -1) * angles.sin()

    assert "cat" in chains(planned(f, mg.randn(8, 100, 384), mg.randn(100, 64)))[0]


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16], ids=str)
def test_thin_products_with_their_epilogues_and_their_weights_gradients(planned, dtype):
    def f(x, first, bias, second):
        return F.linear(F.linear(x, first, bias).tanh(), second).sigmoid()

    operands = mg.randn(9001, 50), mg.randn(61, 50) / 7, mg.randn(61), mg.randn(40, 61) / 8
    (first, *_) = chains(planned(f, *(x.to(dtype) for x in operands)))
    assert first.count("matmul") >= 4


def test_cross_entropy_makes_no_gradient_of_zeros(planned):
    labels = mg.randint(-1, 900, (403,))
    lines = planned(lambda x, y: F.cross_entropy(x, y, ignore_index=-1), mg.randn(403, 900), labels)
    assert any("nll_loss_backward, log_softmax_backward" in chain for chain in chains(lines))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (y := x.exp()) + y.T,
        lambda x: (y := x.exp())[1:] + y[:-1],
        lambda x: (y := x.exp()) + y[0],
        lambda x: (y := x.exp()) - y.mean(0),
        lambda x: (y := x.exp()).view(300, 1200).softmax(1).view(600, 600) + y,
        lambda x: (y := x.softmax(1)).sum(1, keepdim=True) * (y + 1)[:, :1].mul_(2) + y,
    ],
    ids=["transposed", "shifted", "one row", "mean of rows", "other rows", "written"],
)
def test_a_block_never_reads_another(planned, f):
    assert planned(f, mg.randn(600, 600))


def test_a_chain_reads_what_was_there_before_a_later_write():
    def f(x, scale):
        y = (x * scale).softmax(1)
        scale.add_(1)
        return (y * scale).log_softmax(1)

    x, scales = mg.randn(600, 600), [mg.ones(600), mg.ones(600)]
    mg.testing.assert_close(mg.compile(f)(x, scales[0]), f(x, scales[1]))
    assert mg.equal(*scales)


@pytest.mark.parametrize("width", [1, 5, 64])
@pytest.mark.parametrize("scale", ["", "* w[:, None]", "* 0.5", "* w[:1, None].expand(1, width)"])
def test_message_passing_is_one_kernel_with_eagers_bits(planned, scale, width):
    f = eval(f"lambda x, w, a, b: x.cos().index_add(0, b, x[a] {scale})", {"width": width})
    links = mg.randint(300, (2, 4000))
    lines = planned(f, mg.randn(300, width), mg.randn(4000), *links) if "w" in scale else None
    x, w = mg.randn(300, width), mg.randn(4000)
    assert mg.equal(mg.compile(f)(x, w, *links), f(x, w, *links))
    assert lines is None or width == 1 or any("add_rows(" in line for line in lines)


def test_message_passing_gathers_before_a_write_and_checks_its_indices():
    def f(x, a, b):
        rows = x.index_select(0, a)
        return x.neg_().index_add(0, b, rows * 2)

    def g(x, a, b):
        return x.scatter_add(0, b[:, None].expand(-1, 4), x.index_select(0, a))

    x, good, bad = mg.randn(3, 4), mg.tensor([0, 2]), mg.tensor([0, 3])
    assert mg.equal(mg.compile(f)(x.clone(), good, good), f(x.clone(), good, good))
    with pytest.raises(IndexError, match="index_select: index 3"):
        mg.compile(g)(x, bad, good)
    with pytest.raises(RuntimeError, match="scatter: index 3"):
        mg.compile(g)(x, good, bad)
