"""The passes that keep large operands in the cache, or do without them."""

import math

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


def has(lines, name):
    return any(f" = {name}(" in line for line in lines)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16, mg.float16], ids=str)
def test_cross_entropy_makes_no_tensor_between(planned, dtype, reduction):
    weight = mg.rand(901, dtype=mg.promote_types(dtype, mg.float32))

    def f(x, y):
        scores = x.to(weight.dtype)
        return F.cross_entropy(scores, y, weight, ignore_index=-1, reduction=reduction) / 400

    x, labels = mg.randn(403, 901).to(dtype), mg.randint(-1, 901, (403,))
    x[0, :5], x[1, 7], x[2], labels[:3] = math.inf, -math.inf, -math.inf, mg.tensor([3, 8, -1])
    lines = planned(f, x, labels, tolerance=max(1e-5, mg.finfo(dtype).eps))
    assert has(lines, "cross_entropy_backward") and not has(lines, "log_softmax")
    assert not any("(403, 901) = " in line for line in lines if "cross_entropy" not in line)


def test_cross_entropy_keeps_what_others_read_or_write(planned):
    def reads(x, y):
        return F.nll_loss(logs := x.log_softmax(1), y) + logs.mean()

    def writes(x, y):
        loss = F.cross_entropy(scores := x * 2, y)
        return loss + scores.detach()[0].sin_().sum()

    for f in reads, writes:
        assert not has(planned(f, mg.randn(40, 90), mg.randint(90, (40,))), "log_softmax_at")
    with pytest.raises(IndexError, match="target 90"):
        mg.compile(F.cross_entropy)(mg.randn(2, 90), mg.tensor([1, 90]))


@pytest.mark.parametrize("length", [1, 3, 10, 16, 40])
def test_a_softmax_may_overwrite_its_input(planned, length):
    assert planned(lambda x: (x + 1).softmax(1) * x + (x * 2).log_softmax(1), mg.randn(99, length))


def epilogues(lines):
    return [line.partition("{")[2] for line in lines if "with_epilogue(" in line]


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes", [(300, 200, 250), (70, 900, 500), (2, 140, 20000), (20000, 140, 2), (130, 1500, 260)]
)
def test_the_epilogue_of_a_product(planned, sizes, dtype):
    def f(x, weight, bias, other):
        y = F.linear(x, weight, bias)
        return (F.gelu(y) * other + y).float()

    rows, depth, columns = sizes
    shapes = (rows, depth), (columns, depth), (columns,), (rows, columns)
    operands = ((mg.randn(shape) / 4).to(dtype) for shape in shapes)
    lines = planned(f, *operands, tolerance=max(1e-5, mg.finfo(dtype).eps))
    assert any("matmul" in each and "gelu" in each for each in epilogues(lines) + chains(lines))


@pytest.mark.parametrize("layout", [mg.contiguous_format, mg.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "size", "stride", "groups"),
    [
        ((5, 64, 19, 22), 3, 1, 1),
        ((20, 160, 4, 4), 3, 1, 1),
        ((5, 32, 31, 30), 3, 2, 1),
        ((9, 48, 7, 13), 1, 1, 1),
        ((2, 24, 40, 45), 1, 1, 2),
        ((3, 40, 17, 21), 3, 1, 40),
        ((3, 40, 37, 40), 3, 2, 40),
        ((3, 40, 17, 21), 5, 1, 40),
    ],
)
def test_the_epilogues_of_a_residual_block(planned, shape, size, stride, groups, dtype, layout):
    def f(x, weight, gain):
        y = F.conv2d(x.tanh(), weight, None, stride, size // 2, 1, groups).sin()
        return (F.batch_norm(y, None, None, gain, training=True) + y).tanh()

    x = mg.randn(shape).to(dtype, memory_format=layout)
    weight = mg.randn(shape[1], shape[1] // groups, size, size).to(dtype) / 9
    lines = planned(f, x, weight, mg.randn(shape[1]), tolerance=max(1e-5, mg.finfo(dtype).eps))
    hosts = {each.partition(",")[0] for each in epilogues(lines)}
    # The cast of a sum's gradient is not channels-last, so then only forward layouts are alike.
    is_mixed = dtype is mg.bfloat16 and layout is mg.channels_last
    assert hosts == ({"conv2d"} if is_mixed else {"conv2d", "conv2d_input_grad", "batch_norm"})


def test_an_epilogue_runs_again_where_a_convolution_does():
    x, weight, other = mg.randn(8, 64, 16, 16), mg.randn(64, 64, 3, 3), mg.randn(8, 64, 16, 16)
    x[3, 5, 6, 7] = math.inf

    def f(x):
        return F.conv2d(x, weight, padding=1) + other * 2

    mg.testing.assert_close(mg.compile(f)(x), f(x), equal_nan=True, rtol=0, atol=0)


def test_an_epilogue_finds_its_operands_as_they_are_by_then(planned):
    def f(x, weight):
        other, y = x * 2, x @ weight
        other.add_(1)
        return y * other + y.T

    assert planned(f, mg.randn(200, 200), mg.randn(200, 200) / 99)


def test_a_large_batch_norm_goes_by_bands(planned):
    def f(x, gain):
        return F.batch_norm(x * 2, None, None, gain, gain, training=True).relu()

    def plain(x, gain):
        variance, mean = mg.var_mean(x * 2, (0, 2), correction=0, keepdim=True)
        return ((x * 2 - mean) / (variance + 1e-5).sqrt() * gain[:, None] + gain[:, None]).relu()

    x, gain = mg.randn(7, 101, 4500) + 3, mg.randn(101)
    assert planned(f, x, gain)
    mg.testing.assert_close(f(x, gain), plain(x, gain))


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
