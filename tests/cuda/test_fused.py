"""Elementwise functions give the CPU's values alone, in generated kernels, and without NVRTC."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import _C
from minigrad.profiler import profile

# By the number of operands.
OF_NUMBERS = {1: "neg abs sign relu", 2: "sub pow"}
OF_ALL = {2: "add mul maximum minimum eq ne lt le"}
OF_BITS = {2: "bitwise_and bitwise_or bitwise_xor"}
DIVISIONS = {2: "floor_divide remainder fmod"}  # which can fail, and so are never fused
ELSEWHERE = {0: "cast where polygamma fused"}
GROUP = 6  # results, which leave room for three inputs each


@pytest.fixture(params=["nvrtc", "unfused"])
def mode(request, monkeypatch, capfd):
    monkeypatch.setenv("MINIGRAD_CUDA_NVRTC", str(int(request.param == "nvrtc")))
    assert _C._has_cuda_library("nvrtc")
    yield request.param
    assert "NVRTC failed" not in capfd.readouterr().err


def primitive(name, inputs):
    return _C._apply(name, inputs)[0]


def rows(*tables):
    return [(name, n) for table in tables for n, names in table.items() for name in names.split()]


def other_rows():
    """Each elementwise operation that no table names, which makes it one of floats."""
    named = dict(rows(OF_NUMBERS, OF_ALL, OF_BITS, DIVISIONS, ELSEWHERE))
    return [
        (name, record["inputs"])
        for name, record in _C._operations().items()
        if record["elementwise"] and name not in named
    ]


def special_values(dtype):
    """Three operands, with each combination of the values."""
    if dtype == "bool":
        values = [False, True]
    elif dtype.startswith("float"):
        sizes = [0.0, 1e-20, 0.5, 1.0, 2.0, 2.5, 3.0, 6.0, 50.0, 1e4, np.inf]
        values = [np.nan, *sizes, *(-size for size in sizes)]
    else:
        values = [0, 1, 2, 7, -1, -2, -7, np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.array(values).astype(dtype)
    return [mg.tensor(x.flatten()) for x in np.meshgrid(values, values, values)]


def assert_close(actual, expected, name=""):
    assert (actual.dtype, actual.device.type) == (expected.dtype, "cuda"), name
    if not expected.is_floating_point():
        return np.testing.assert_array_equal(actual.cpu().numpy(), expected.numpy(), name)
    precision = 1e-11 if expected.dtype is mg.float64 else 1e-5
    got, wanted = (x.cpu().double().numpy() for x in (actual, expected))
    return np.testing.assert_allclose(got, wanted, precision, precision / 10, err_msg=name)


def fused_steps(function, *inputs):
    """The results of the compiled function, and the steps of each of its fused groups."""
    with profile() as taken:
        results = mg.compile(function)(*inputs)
    names = [event.name for event in taken.events()]
    return results, [name[6:-1].split() for name in names if name.startswith("fused(")]


def functions_of(dtype):
    if dtype == "bool":
        return rows(OF_ALL, OF_BITS)
    return rows(OF_ALL, OF_NUMBERS) + (other_rows() if dtype.startswith("float") else rows(OF_BITS))


def applied(some, *operands):
    return [primitive(name, list(operands[:count])) for name, count in some]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
)
def test_each_function_alone(dtype):
    some, inputs = functions_of(dtype), special_values(dtype)
    if dtype != "bool":
        divisor = inputs[1] if dtype.startswith("float") else inputs[1] + (inputs[1] == 0)
        for name, _ in rows(DIVISIONS):
            actual = primitive(name, [inputs[0].to("cuda"), divisor.to("cuda")])
            assert_close(actual, primitive(name, [inputs[0], divisor]), name)
    actual = applied(some, *(x.to("cuda") for x in inputs))
    for (name, _), got, wanted in zip(some, actual, applied(some, *inputs), strict=True):
        assert_close(got, wanted, name)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float32", "float64"])
def test_each_function_in_a_group(mode, dtype):
    every, inputs = functions_of(dtype), special_values(dtype)
    for first in range(0, len(every), GROUP):
        some = every[first : first + GROUP]

        def function(a, b, c, some=some):
            same = a == b  # which ties all the steps together
            return applied(some, mg.where(same, b, a), mg.where(same, a, b), c)

        actual, groups = fused_steps(function, *(x.to("cuda") for x in inputs))
        assert {name for name, _ in some} <= set(itertools.chain(*groups))
        for (name, _), got, wanted in zip(some, actual, function(*inputs), strict=True):
            assert_close(got, wanted, name)


def test_polygamma_alone_and_in_a_group(mode):
    def function(n, x):
        return primitive("polygamma", [n, -x])

    n, x = mg.arange(4.0).double()[:, None], mg.tensor([-40, -1, -0.01, 0, 0.3, 2.6]).double()
    x = x.expand(4, 6)
    actual, groups = fused_steps(function, n.to("cuda"), x.to("cuda"))
    assert groups == [["neg", "polygamma"]]
    assert_close(actual, function(n, x))
    assert_close(function(n.to("cuda"), x.to("cuda")), function(n, x))


def mixed(half, brain, count, mask, scale):
    total = (half.float() * scale + brain.float()) * count.float()
    chosen = mg.where(mask, total, mask.float())
    return chosen.half(), chosen.bfloat16(), (chosen * 1e8).int(), chosen.bool(), total.byte()


@pytest.mark.parametrize("columns", [1, 7, 8, 9000])
def test_mixed_dtypes_in_any_layout(mode, columns):
    mg.manual_seed(0)
    shape = (4, columns + 4)
    inputs = [mg.randn(shape).half(), mg.randn(shape).bfloat16(), mg.randint(99, shape).short()]
    inputs += [mg.rand(shape) < 0.7, mg.randn(shape)]
    layouts = [
        lambda xs: [x.flatten()[:-1] for x in xs],
        lambda xs: [x[:, 1 : 1 + columns] for x in xs],
        lambda xs: [xs[0][:, 4:], xs[1][:, 4:], xs[2][0, 4:], xs[3][:, :1], xs[4][0, 0]],
        lambda xs: [xs[0].t(), xs[1].t().contiguous(), *(x.t() for x in xs[2:])],
        lambda xs: [x[0, 0] for x in xs],
    ]
    for laid_out in layouts:
        actual, groups = fused_steps(mixed, *laid_out([x.to("cuda") for x in inputs]))
        assert groups
        for got, wanted in zip(actual, mixed(*laid_out(inputs)), strict=True):
            assert got.dtype is wanted.dtype
            assert mg.equal(got.cpu(), wanted)


def test_an_output_in_the_place_of_an_input_at_each_replay(mode):
    def update(state, x):
        part = state[:, 4:]
        change = (x - part).tanh()
        old = change * part
        part.add_(change * old)
        return change, old

    mg.manual_seed(0)
    state, x = mg.randn(5, 12), mg.randn(8)
    there, compiled = state.to("cuda"), mg.compile(update)
    for _ in range(4):
        for got, wanted in zip(compiled(there, x.to("cuda")), update(state, x), strict=True):
            assert_close(got, wanted)
        assert_close(there, state)


@pytest.mark.parametrize("rank", [6, 7])
def test_as_many_separate_dimensions_as_a_kernel_takes_and_more(mode, rank):
    def function(x, y):
        return (x + y) * x

    mg.manual_seed(0)
    x, y = mg.randn([2] * rank), mg.randn([1 + d % 2 for d in range(rank)])
    actual, groups = fused_steps(function, x.to("cuda"), y.to("cuda"))
    assert groups == [["add", "mul"]]
    assert_close(actual, function(x, y))
