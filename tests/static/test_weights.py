"""Plans prepare the weights that no run changes, and never use what has gone stale."""

import copy
import ctypes
import gc
import io
import itertools
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim, static


def with_statistics(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
            if layer.affine:
                nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    return model.eval()


def predicting(model, dtype=None):
    def predict(*inputs):
        with mg.no_grad(), mg.autocast("cpu", dtype, enabled=dtype is not None):
            return model(*inputs)

    return predict


def assert_near(got, expected, tolerance=2e-5):
    assert got.stride() == expected.stride()
    size = expected.abs().max().item()
    mg.testing.assert_close(got, expected, rtol=0, atol=tolerance * size)


@pytest.fixture
def planned(monkeypatch, capfd):
    """Checks a model against eager mode and across thread counts, and gives its plan."""

    def plan(model, *inputs, dtype=None, tolerance=2e-5):
        monkeypatch.setenv("MINIGRAD_DEBUG", "dump,poison")
        predict, threads = predicting(with_statistics(model), dtype), mg.get_num_threads()
        got = mg.compile(predict, fullgraph=True)(*inputs)
        listing = capfd.readouterr().err.partition("after hoist:")[2]
        tolerance = {mg.bfloat16: 3e-2, mg.float16: 4e-3}.get(dtype or inputs[0].dtype, tolerance)
        assert_near(got, predict(*inputs), tolerance)
        mg.set_num_threads(threads % 3 + 1)
        try:
            assert mg.equal(got, mg.compile(predict)(*inputs))
        finally:
            mg.set_num_threads(threads)
        capfd.readouterr()
        return listing

    mg.manual_seed(0)
    return plan


DTYPES = [None, mg.bfloat16, mg.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 17, 19), (1, 777, 1001), (3, 1, 300), (5, 300, 1), (64, 385, 130), (301, 1601, 67)],
)
def test_products(planned, rows, depth, columns, dtype):
    model = nn.Sequential(nn.Linear(depth, columns, bias=rows != 5), nn.Tanh())
    assert "packed_matmul" in planned(model, mg.randn(rows, depth), dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((1, 3, 33, 29), 20, {"kernel_size": 7, "stride": 2, "padding": 3}),
        ((2, 17, 9, 5), 33, {"kernel_size": 1}),
        ((2, 32, 9, 9), 70, {"kernel_size": 1, "stride": 2}),
        ((1, 64, 30, 27), 64, {"kernel_size": 3, "padding": 1}),
        ((3, 50, 13, 14), 130, {"kernel_size": 3}),
        ((1, 130, 7, 7), 200, {"kernel_size": 3, "padding": 1}),
        ((2, 48, 11, 12), 40, {"kernel_size": 3, "padding": 1, "stride": 2}),
        ((2, 5, 8, 9), 16, {"kernel_size": (2, 5), "dilation": (3, 2), "padding": (4, 9)}),
        ((1, 32, 1, 1), 16, {"kernel_size": 3, "padding": 5}),
        ((1, 7, 3, 700), 65, {"kernel_size": 3, "stride": (1, 2), "padding": (0, 1)}),
        ((40, 600, 2, 2), 20, {"kernel_size": 2}),
        ((1, 64, 20, 20), 3, {"kernel_size": 3, "padding": 1}),
    ],
)
def test_convolutions_with_their_normalization(planned, shape, filters, options, dtype):
    layers = nn.Conv2d(shape[1], filters, **options), nn.BatchNorm2d(filters), nn.ReLU()
    listing = planned(nn.Sequential(*layers), mg.randn(shape), dtype=dtype)
    assert "packed_conv2d" in listing and ("batch_norm" in listing) == (dtype is mg.float16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("side", "channels", "kernel", "stride"),
    [(1, 40, 3, 1), (2, 33, 3, 2), (7, 96, 3, 1), (29, 50, 3, 2), (58, 144, 3, 1), (9, 24, 5, 2)],
)
def test_inverted_residuals(planned, side, channels, kernel, stride, dtype):
    model = nn.Sequential(
        *(nn.Conv2d(11, channels, 1), nn.BatchNorm2d(channels), nn.ReLU6(inplace=True)),
        nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels, bias=False),
        *(nn.BatchNorm2d(channels), nn.Hardswish()),
        *(nn.Conv2d(channels, 13, 1), nn.BatchNorm2d(13, affine=False)),
    )
    listing = planned(model, mg.randn(2, 11, side, side + 1), dtype=dtype)
    assert ("batch_norm" in listing) == (dtype is mg.float16)


class Inverted(nn.Module):
    def __init__(self, thin, wide, stride, activation):
        super().__init__()
        self.first, self.last = nn.Conv2d(8, thin, 3, padding=1), nn.Conv2d(thin, 30, 1)
        self.body = nn.Sequential(
            *(nn.Conv2d(thin, wide, 1), nn.BatchNorm2d(wide), activation),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False), activation),
            nn.Conv2d(wide, thin, 1),
        )

    def forward(self, x):
        y = self.body(x := self.first(x))
        return self.last(y + x if x.shape == y.shape else y)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "thin", "wide", "stride", "activation"),
    [
        ((1, 8, 31, 57), 16, 96, 2, nn.ReLU6(inplace=True)),
        ((3, 8, 20, 9), 11, 67, 1, nn.SiLU()),
        ((12, 8, 1, 130), 24, 144, 2, nn.ReLU()),
        ((13, 8, 4, 1), 70, 1100, 1, nn.Identity()),
    ],
)
def test_a_wide_image_is_never_made(planned, shape, thin, wide, stride, activation, dtype):
    listing = planned(Inverted(thin, wide, stride, activation), mg.randn(shape), dtype=dtype)
    assert "inverted_residual" in listing or dtype is mg.float16  # whose batch norm stays


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [False, True])
def test_products_of_one_row_are_joined(planned, bias, dtype):
    class Heads(nn.ModuleList):
        def forward(self, x):
            q, k, v = (layer(x) for layer in self)
            return mg.cat([q.view(2, 20).t().flatten(), (k * v[..., 3:20])[0, 0]])

    model = Heads(nn.Linear(33, width, bias) for width in (40, 17, 70))
    assert planned(model, mg.randn(1, 1, 33), dtype=dtype).count("packed_matmul") == 1


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e30, 0), (1e-30, 0), (1, 1e3)])
@pytest.mark.parametrize("batch", [1, 5])
def test_group_norm_keeps_its_range(planned, scale, shift, batch):
    model = Mixed(nn.GroupNorm(3, 24, eps=0))
    model.first.weight.data *= scale
    model.first.bias.data.mul_(scale).add_(shift)
    nn.init.normal_(model.between.weight), nn.init.normal_(model.between.bias)
    assert "group_norm" in planned(model, mg.randn(batch, 4, 23, 40), tolerance=2e-5 + shift * 1e-6)


def test_group_norm_of_many_channels(planned):
    layers = nn.Conv2d(3, 5000, 1), nn.GroupNorm(10, 5000), nn.Conv2d(5000, 2, 1)
    assert "group_norm" in planned(nn.Sequential(*layers), mg.randn(2, 3, 2, 3))


def test_pooling_passes_a_nan_on():
    model, x = Mixed(nn.MaxPool2d(3, 2, 1, ceil_mode=True)), mg.randn(1, 4, 12, 12)
    x[0, 0, 0, 0] = float("nan")
    predict = predicting(nn.Sequential(model, nn.ReLU6()))
    mg.testing.assert_close(mg.compile(predict)(x), predict(x), equal_nan=True)


class Mixed(nn.Module):
    """All that may lie between two convolutions."""

    def __init__(self, between):
        super().__init__()
        self.first, self.between = nn.Conv2d(4, 24, 3, padding=1), between
        self.last = nn.Conv2d(between(mg.ones(2, 24, 10, 10)).shape[1], 20, 3, padding=1)

    def forward(self, x):
        return self.last(self.between(self.first(x)))


@pytest.mark.parametrize("dtype", [None, mg.bfloat16])
@pytest.mark.parametrize("layout", [mg.contiguous_format, mg.channels_last])
@pytest.mark.parametrize(
    "between",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Sequential(nn.GroupNorm(4, 24), nn.SiLU()),
        nn.Sequential(nn.ReLU(), nn.BatchNorm2d(24)),
        nn.InstanceNorm2d(24),
        lambda x: mg.cat([x, x.sin()], 1),
        lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: x.transpose(2, 3) + x,
        lambda x: x[:, 3:, 1:].relu(),
        lambda x: (x[:, :2].zero_(), x)[1],
        lambda x: x.add_(1) * x,
        lambda x: x.reshape(2, 6, 20, 20),
    ],
)
def test_layouts_change_no_result(planned, between, layout, dtype):
    model, x = Mixed(copy.deepcopy(between)), mg.randn(2, 4, 10, 10).to(memory_format=layout)
    assert "packed_conv2d" in planned(model, x, dtype=dtype)


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16])
def test_a_model_in_16_bits(planned, dtype):
    layers = nn.Conv2d(5, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(128, 9)
    listing = planned(nn.Sequential(*layers).to(dtype), mg.randn(2, 5, 4, 4).to(dtype))
    assert "packed_conv2d" in listing and "packed_matmul" in listing


def test_an_infinity_stays_in_its_own_windows():
    model, x = nn.Conv2d(64, 64, 3, padding=1), mg.randn(1, 64, 32, 32)
    x[0, 3, 9, 9] = float("inf")
    assert (~mg.compile(predicting(model))(x).isfinite()).sum() == 64 * 9


def network():
    mg.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(64, 10)
    return with_statistics(nn.Sequential(*layers))


def step(model, x):
    optimizer = optim.SGD(model.parameters(), 0.1)
    return lambda: optimizer.minimize(model(x).square().mean())


def each_tensor(write):
    def prepare(model, x):
        return lambda: [write(t) for t in (model[0].weight, model[1].running_var, model[3].weight)]

    return prepare


def through(share):
    def prepare(model, x):
        shared = [share(t.detach()) for t in model.parameters()]
        return lambda: [part.__imul__(1.5) for part in shared]

    return prepare


def at_address(t):
    return np.ctypeslib.as_array((ctypes.c_float * t.numel()).from_address(t.data_ptr()))


def over_an_array(model, x):
    array = model[3].weight.detach().clone().numpy()
    model[3].weight = nn.Parameter(mg.from_numpy(array))
    return lambda: array.__imul__(1.5)


def training_statistics(model, x):
    return lambda: (model.train()(x * 2), model.eval())


WRITES = {
    "a step": step,
    "a compiled step": lambda model, x: mg.compile(step(model, x)),
    "load_state_dict": lambda model, x: (
        lambda: model.load_state_dict({name: t * 2 for name, t in model.state_dict().items()})
    ),
    "a batch in training": training_statistics,
    "a write to .data": each_tensor(lambda t: t.data.mul_(1.5)),
    "a new .data": each_tensor(lambda t: setattr(t, "data", t.data * 1.5)),
    "an index": each_tensor(lambda t: t.data.__setitem__(0, t.data[0] * 3)),
    "nn.init": each_tensor(lambda t: nn.init.uniform_(t, 0.1, 1)),
    "out=": each_tensor(lambda t: mg.mul(t.data, 1.5, out=t.data)),
    "a late array": each_tensor(lambda t: t.detach().numpy().__imul__(1.5)),
    "late shared memory": each_tensor(lambda t: t.share_memory_().data.mul_(1.5)),
    "a new parameter": lambda model, x: (
        lambda: setattr(model[3], "weight", nn.Parameter(mg.randn(10, 64)))
    ),
    "an early view": through(lambda t: t[1:]),
    "an early array": through(lambda t: t.numpy()),
    "an address": through(at_address),
    "DLPack": through(np.from_dlpack),
    "an array under the weight": over_an_array,
}


def as_program(model):
    with static.program_guard(program := static.Program()), mg.no_grad():
        y = model(static.data("x", [None, 8, 4, 4]))
    return lambda x: static.Executor().run(program, {"x": x}, [y], return_numpy=False)[0]


@pytest.mark.parametrize(
    ("write", "is_explicit"),
    [
        case
        for case in itertools.product(WRITES, [False, True])
        if case != ("a new parameter", True)  # a program keeps the tensors that it was built from
    ],
)
def test_the_next_call_sees_each_write(write, is_explicit):
    model, x = network(), mg.randn(3, 8, 4, 4)
    change, eager = WRITES[write](model, x), predicting(model)
    run = as_program(model) if is_explicit else mg.compile(eager)
    for _ in range(3):
        run(x)
        before = run(x)
        change()
        assert_near(run(x), eager(x))
        assert not mg.equal(run(x), before)


def test_looking_at_a_weight_costs_no_speed(planned):
    model = network()
    repr(model[3].weight), model[3].weight.tolist(), model[3].weight.detach().numpy().sum()
    assert "packed_matmul" in planned(model, mg.randn(3, 8, 4, 4))


def test_a_frozen_part_is_prepared_while_the_rest_learns(monkeypatch, capfd):
    models, x = [network(), network()], mg.randn(200, 8, 4, 4)
    for model in models:
        model[:2].requires_grad_(False)
    monkeypatch.setenv("MINIGRAD_DEBUG", "dump")
    steps = mg.compile(step(models[0], x)), step(models[1], x)
    for _, each in itertools.product(range(3), steps):
        each()
    listing = capfd.readouterr().err
    assert "packed_conv2d" in listing and "packed_matmul" not in listing
    assert_near(models[0][3].weight, models[1][3].weight)


def test_gradients_pass_through_frozen_weights():
    model, x = network().requires_grad_(False), mg.randn(3, 8, 4, 4, requires_grad=True)
    compiled = mg.compile(model)
    for _ in range(3):
        got, expected = (mg.autograd.grad(f(x).square().sum(), x)[0] for f in (compiled, model))
        assert_near(got, expected)


def test_a_computed_weight_follows_its_parts(planned):
    model, x = nn.utils.weight_norm(nn.Linear(40, 30)), mg.randn(2, 40)
    assert "statistic" not in planned(model, x)
    run = mg.compile(predicting(model))
    before = run(x) - model.bias
    model.weight_g.data *= 2
    assert_near(run(x) - model.bias, 2 * before)


def test_sizes_share_what_is_prepared_and_it_goes_with_the_model():
    def used():
        gc.collect()
        return mg._C._memory_use()[0]

    start, model = used(), nn.Linear(1000, 1000)
    run = mg.compile(predicting(model))
    for rows in [1, 2, 3, 4, 5] * 20:
        run(mg.ones(rows, 1000))
    assert 8e6 < used() - start < 9e6
    del run, model
    assert used() - start < 1e5


def test_no_plan_keeps_a_weight_that_is_gone():
    model, used = nn.Linear(500, 500), []
    run = mg.compile(predicting(model), dynamic=False)
    for rows in range(1, 7):
        model.weight.data = model.weight.data + 1
        for _ in range(40):
            run(mg.ones(rows, 500))
        used.append(mg._C._memory_use()[0])
    assert used[-1] - used[0] < 1e5


def test_weights_that_keep_changing_are_used_as_they_are():
    model, x = nn.Linear(64, 64), mg.ones(1, 64)
    run = mg.compile(predicting(model))

    def kernel_after(calls, changes):
        for _ in range(calls):
            changes and model.weight.data.mul_(0.9)
            with mg.profiler.profile() as taken:
                y = run(x)
            assert_near(y, model(x).detach())
        return taken.events()[-1].name

    kernels = kernel_after(3, False), kernel_after(9, True), kernel_after(70, False)
    assert kernels == ("packed_matmul", "matmul", "packed_matmul")


def test_float16_weights_are_not_scaled_out_of_range():
    model = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32)).eval()
    model[0].weight.data[0], model[1].running_var[0], model[1].weight.data[0] = 30, 0, 8
    assert mg.compile(predicting(model.half()))(mg.ones(1, 32, 4, 4).half() / 1e4).isfinite().all()


def test_threads_share_a_loaded_model():
    model, x, results = network(), mg.randn(3, 8, 4, 4), []
    static.save_inference_model(file := io.BytesIO(), [x], model)
    program, (name,), fetches = static.load_inference_model(io.BytesIO(file.getvalue()), None)

    def work():
        results.extend(static.Executor().run(program, {name: x}, fetches, return_numpy=False))

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 4
    for result in results:
        assert_near(result, predicting(model)(x))
