"""A saved model gives eager mode's results at any batch size, or saving names what it cannot."""

import io

import pytest
from static.saved_models import (
    FIXTURES,
    Training,
    branching,
    everything,
    flat,
    inputs,
    instructions,
    opened,
    run,
)

import minigrad as mg
from minigrad import _C, nn, optim, static
from minigrad.nn import functional as F
from minigrad.static._files import STORED
from minigrad.testing import assert_close


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize(("name", "key"), [("model-1", "results"), ("model-1-options", "options")])
def test_the_files_of_version_1_give_their_results(name, key):
    expected = mg.load(FIXTURES / "static-1-expected.safetensors")
    mg.manual_seed(1)
    results = run(FIXTURES / f"{name}.safetensors", expected["feed"])
    assert_close(results, expected[key], rtol=1e-4, atol=1e-5)


def test_the_file_of_version_2_gives_its_results():
    expected = mg.load(FIXTURES / "model-2-expected.safetensors")
    mg.manual_seed(1)
    results = run(FIXTURES / "model-2.safetensors", expected["feed"])
    assert_close(results, expected["results"], rtol=1e-4, atol=1e-5)


def test_every_stored_primitive_exists_and_is_in_a_fixture():
    assert operations(FIXTURES / "model-2.safetensors") | {"identity"} == STORED


def operations(file):
    return {at["op"] for at in instructions(opened(file)[1])}


def test_a_file_of_version_1_is_saved_again_without_the_names_that_exist_for_speed(path):
    old = FIXTURES / "model-1.safetensors"
    assert operations(old) >= {"relu6_in_place", "leak", "gate"}
    program, names, fetches = static.load_inference_model(old)
    static.save_inference_model(path, names, fetches, program=program)
    assert operations(path) <= STORED and opened(path)[0]["version"] == 2
    expected = mg.load(FIXTURES / "static-1-expected.safetensors")
    mg.manual_seed(1)
    assert_close(run(path, expected["feed"]), expected["results"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.relu6(x * 2, inplace=True),
        lambda x: F.leaky_relu(x * 2, 0.1, inplace=True),
        lambda x: F.glu(x, 0).mul_(2),
        lambda x: F.huber_loss(x, mg.zeros_like(x), reduction="none"),
        lambda x: x.square() + x.frac() + (x.abs() + 1).rsqrt(),
    ],
)
def test_a_decomposed_operation_keeps_its_gradient(function, path):
    def slopes(x):
        x = x.detach().requires_grad_()
        return mg.autograd.grad(function(x).sum(), x)[0]

    x = mg.tensor([-100.0, -3, -1, 0, 0.5, 1, 3, 100])
    static.save_inference_model(path, x, slopes, dynamic_axes={"x": []})
    assert_close(run(path, {"x": x}), [slopes(x)])


def test_every_primitive_survives_saving_and_saving_again(path):
    layers, model = everything()
    examples = list(inputs(1).values())
    static.save_inference_model(path, examples, model, dynamic_axes={"images": [0, -2]})
    program, names, fetches = static.load_inference_model(path, static.Executor())
    assert names == ["x", "labels", "images"]
    assert __file__.encode()[:8] not in path.read_bytes() and b".py" not in path.read_bytes()
    static.save_inference_model(path, names, fetches, program=program)
    layers.eval()
    feed = inputs(4, height=9)
    mg.manual_seed(2)
    expected = flat(model(**feed))
    mg.manual_seed(2)
    assert_close(run(path, feed), expected, rtol=1e-4, atol=1e-5)


def test_an_assertion_is_saved_though_no_result_needs_it(path):
    static.save_inference_model(path, mg.ones(1), lambda x: mg._assert(x.sum() < 4, "much") or x)
    assert run(path, {"x": mg.ones(3)})[0].tolist() == [1, 1, 1]
    with pytest.raises(AssertionError, match="much"):
        run(path, {"x": mg.ones(5)})


def test_state_that_is_carried_by_assignment_is_refused(path):
    class Accumulator(nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    model = Accumulator()
    model.total = total = mg.zeros(1)
    with pytest.raises(mg.TraceError, match="cannot replace the tensor 'total'"):
        static.save_inference_model(path, mg.ones(1), model)
    assert model.total is total and model.training


def test_a_model_that_seeds_at_each_call_is_refused(path):
    own = mg.Generator()
    state = own.get_state()
    for restart in lambda: mg.manual_seed(1), lambda: own.set_state(state), lambda: mg.Generator():
        model = lambda x, restart=restart: x + mg.rand(2, generator=restart())  # noqa: E731
        with pytest.raises(mg.TraceError, match=r"test_saved_models.py:\d+: .* seed a random"):
            static.save_inference_model(path, mg.ones(1, 2), model)


def test_a_training_program_is_saved_in_its_test_form(path):
    training, x = Training(), mg.randn(5, 2)
    training.train(2)
    static.save_inference_model(path, ["x"], [training.scores, training.gain], static.Executor())
    expected = training.model.eval()(x) * training.gain
    assert_close(run(path, {"x": x}), [expected, training.gain])
    assert training.steps == 2


def test_feeds_keep_their_order_and_must_suffice(path):
    with static.program_guard(program := static.Program()):
        a, b, unused = (static.data(name, [None, 2]) for name in ("a", "b", "unused"))
        total = a + b
    static.save_inference_model(path, [unused, b, a], total)
    assert static.load_inference_model(path)[1] == ["unused", "b", "a"]
    assert run(path, {"a": mg.ones(3, 2), "b": mg.ones(1, 2)})[0].tolist() == [[2, 2]] * 3
    with pytest.raises(ValueError, match=r"also need the feeds \['b'\]"):
        static.save_inference_model(path, [a], [total], program=program)
    with pytest.raises(ValueError, match="expected each feed once"):
        static.save_inference_model(path, [total], [total])
    with pytest.raises(ValueError, match="pass that itself"):
        static.save_inference_model(path, [mg.ones(1)], [mg.ones(1)])


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.frozen = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout()
        self.frozen.eval()
        self.latest = None

    def forward(self, x):
        self.latest = F.dropout(self.norm(self.conv(x)), training=self.training)
        return self.latest.view(x.size(0), -1) * (0 if self.training else 2)


@pytest.mark.parametrize("form", ["module", "method", "in a body", "compiled", "traced"])
def test_a_model_in_training_is_saved_as_after_eval_and_left_alone(form, path):
    model, examples = Moody(), [mg.randn(1, 1, 5, 5)]
    wrap = {"module": model, "method": model.forward, "compiled": mg.compile(model)}
    saved = wrap.get(form)
    if form == "in a body":
        inner = nn.Sequential(model.conv, model.norm, nn.Flatten())
        saved = lambda x: mg.cond(x.sum() < 1e9, lambda: inner(x) * 2, lambda: inner(x))  # noqa: E731
    if form == "traced":
        wrap["compiled"](*examples)
        saved, examples = wrap["compiled"].program, None
    mg.save(model.state_dict(), before := io.BytesIO())
    latest, random = model.latest, mg.get_rng_state()
    static.save_inference_model(path, examples, saved, static.Executor())
    assert mg.get_rng_state().equal(random) and model.latest is latest
    assert [each.training for each in model.modules()] == [True, True, True, False]
    assert_close(model.state_dict(), mg.load(io.BytesIO(before.getvalue())))
    x = mg.randn(7, 1, 5, 5)
    assert_close(run(path, {"x": x}), [model.eval()(x)])


def test_nested_arguments_are_named_and_a_recurrence_over_two_feeds_stays_small(path):
    model, x, h = nn.GRU(2, 3, batch_first=True), mg.randn(4, 20, 2), mg.randn(4, 3)
    function = lambda x, state, scale: model(x, state[0][None])[0] * scale  # noqa: E731
    static.save_inference_model(path, [x[:1].numpy(), [h[:1]], 2], function)
    assert_close(run(path, {"x": x, "state_0": h}), [function(x, [h], 2)])


def test_a_model_that_changes_its_buffers_goes_on_doing_so(path):
    total = mg.ones(2)
    static.save_inference_model(path, mg.ones(1, 2), lambda x: total.add_(x.sum(0)) * 1)
    program, _, fetches = static.load_inference_model(path)
    sums = [static.Executor().run(program, {"x": mg.ones(3, 2)}, fetches)[0][0] for _ in range(2)]
    assert (sums, total.tolist()) == ([4, 7], [1, 1])
    first = total[:1]
    with pytest.raises(NotImplementedError, match="also holds a view"):
        static.save_inference_model(path, mg.ones(1), lambda x: total.add_(1) * first * x)


def test_weights_keep_their_layout_and_dtype(path):
    weight = mg.randn(2, 3, 4).bfloat16().permute(2, 0, 1)
    model = lambda x: weight.permute(1, 2, 0).view(-1) * x  # noqa: E731
    static.save_inference_model(path, mg.ones(1, 1), model)
    assert_close(run(path, {"x": mg.ones(2, 1)}), [model(mg.ones(2, 1))])


class Doubled(mg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


@pytest.mark.parametrize("mode", [mg.enable_grad, mg.no_grad, mg.inference_mode])
def test_gradients_work_wherever_the_file_is_loaded(mode, path):
    net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def residual(x):
        (slope,) = mg.autograd.grad(net(x).sum(), x, create_graph=True)
        bend, by_bias = mg.autograd.grad(slope.sum(), [x, net[0].bias])
        return Doubled.apply(bend + slope), by_bias

    static.save_inference_model(path, mg.ones(1, 1, requires_grad=True), residual)
    with mode():
        program, _, fetches = static.load_inference_model(path)
    x = mg.randn(5, 1, requires_grad=True)
    assert_close(static.Executor().run(program, {"x": x}, fetches, False), list(residual(x)))


def test_what_a_file_cannot_hold_is_named_with_its_line(path):
    x, layer = mg.ones(2, 1, requires_grad=True), nn.Linear(1, 1)
    optimizer = optim.SGD(layer.parameters(), lr=0.1)
    cases = {
        "a gradient through Doubled": lambda x: mg.autograd.grad(Doubled.apply(x).sum(), x),
        "'sgd'": lambda x: optimizer.minimize(layer(x).sum()) or x,
        "'echo|host_call": lambda x: _C._call_host("echo", print, x.detach(), []),
    }
    for message, model in cases.items():
        with pytest.raises(NotImplementedError, match=rf"test_saved_models.py:\d+: .*({message})"):
            static.save_inference_model(path, x, model)
    with pytest.raises(mg.TraceError, match=r"x\.shape"):
        static.save_inference_model(path, x, lambda x: x * len(x))
    with pytest.raises(ValueError, match=r"no input \['y'\]"):
        static.save_inference_model(path, x, branching, dynamic_axes={"y": [0]})
    assert not path.exists()
