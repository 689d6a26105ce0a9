"""Autocast and loss scaling, in each mode. tests/parity/test_amp.py checks the lists."""

import copy
import math
import threading

import pytest

import minigrad as mg
from minigrad import amp, lr, nn, optim, static
from minigrad.cuda.amp import GradScaler as OldGradScaler

both_modes = pytest.mark.parametrize("mode", [lambda f: f, mg.compile], ids=["eager", "compiled"])
X = mg.full((2, 2), 1.001)  # 1 in bfloat16
ONE, INF = mg.tensor(1.0), mg.tensor(math.inf)


def test_a_weight_is_cast_once_until_it_changes():
    layer, x = nn.Linear(2, 3, bias=False), X.bfloat16()
    with mg.autocast("cpu"):
        with mg.profiler.profile() as profile:
            results = [layer(x) for _ in range(300)]
        assert sum(row.count for row in profile.key_averages() if row.key == "cast") == 1
        for y in results:
            y.sum().backward()
        assert layer.weight.grad.unique().tolist() == [600]  # which 16 bits would not reach
        for change in (
            lambda w: w.detach().fill_(1),
            lambda w: w.data.add_(1),
            lambda w: setattr(w, "data", mg.full((3, 2), 3.0)),
            lambda w: w.detach().numpy().fill(4),
        ):
            change(layer.weight)
            assert layer(x)[0, 0] == layer.weight[0].sum()


def test_blocks_nest_and_belong_to_one_thread():
    seen = []
    with mg.autocast("cpu", mg.float16):
        thread = threading.Thread(target=lambda: seen.append((X @ X).dtype))
        thread.start(), thread.join()
        with mg.autocast("cpu", enabled=False):
            seen.append((X @ X).dtype)
            seen.append(mg.autocast("cpu")(lambda: X @ X)().dtype)
        assert mg.is_autocast_enabled("cpu") and not mg.is_autocast_enabled()
    assert seen == [mg.float32, mg.float32, mg.float16]
    assert not mg.is_autocast_enabled("cpu") and mg.get_autocast_dtype("cpu") is mg.bfloat16


def test_float64_in_place_forms_and_out_are_not_cast():
    with mg.cpu.amp.autocast():
        assert (X.double() @ X.double()).dtype is mg.float64
        results = mg.zeros(2, 2).addmm_(X, X), mg.mm(X, X, out=mg.zeros(2, 2))
    assert all(mg.equal(result, X @ X) for result in results)


@both_modes
@pytest.mark.parametrize("decorated", [False, True])
def test_backward_has_autocast_only_from_custom_bwd(mode, decorated):
    class Product(mg.autograd.Function):
        forward = amp.custom_fwd(lambda ctx, x: x * 1, device_type="cpu")
        backward = lambda ctx, grad: grad @ X  # noqa: E731
        if decorated:
            backward = amp.custom_bwd(backward, device_type="cpu")

    w = mg.ones(2, 2, requires_grad=True)
    with mg.autocast("cpu"):
        mode(lambda: Product.apply(w).sum().backward())()
    assert w.grad[0, 0].item() == pytest.approx(2 if decorated else 2.002)


def test_a_trace_is_guarded_on_autocast_and_records_its_own():
    def products(x):
        with mg.autocast("cpu", enabled=False):
            exact = x @ x
        return x @ x, exact

    compiled = mg.compile(products)
    for enabled in False, True, False, True:
        with mg.autocast("cpu", enabled=enabled):
            product, exact = compiled(X)
        assert mg.equal(exact, X @ X) and (product[0, 0].item() == 2) is enabled
    assert compiled.trace_count == 2


def test_a_program_keeps_the_casts_that_it_was_built_with():
    main = static.Program()
    with static.program_guard(main, static.Program()):
        x = static.data("x", [None, 2], "float32")
        with mg.autocast("cpu"):
            rounded = (x @ X).float()
        exact = x @ X
        with pytest.raises(mg.TraceError, match="bfloat16"):
            amp.GradScaler().scale(exact)
    with mg.autocast("cpu", mg.float16):
        found = static.Executor("cpu").run(main, {"x": X}, [rounded, exact])
    assert [each[0, 0] for each in found] == [2, pytest.approx(2.004002)]


@pytest.mark.parametrize(
    "compiled", [(0, 0), (0, 4), (0, 1), (0, 2), (0, 3), (1, 4), (2, 3), (3, 4)]
)
def test_a_skipped_update_moves_no_clock_whichever_calls_are_compiled(compiled):
    w = mg.ones((), requires_grad=True)
    optimizer = optim.SGD([w], lr=lr.PiecewiseDecay([1], [0.1, 0.01]))
    scaler = OldGradScaler(8.0)
    calls = [
        lambda x: (optimizer.zero_grad(), scaler.scale(w * x).backward()),
        lambda x: (scaler.unscale_(optimizer), nn.utils.clip_grad_value_([w], 5)),
        lambda x: scaler.step(optimizer),
        lambda x: scaler.update(),
    ]
    start, stop = compiled
    middle = mg.compile(lambda x: [call(x) for call in calls[start:stop]])
    seen = []
    for x in INF, ONE, ONE:
        for call in *calls[:start], middle, *calls[stop:]:
            call(x)
        seen.append((optimizer.num_updates, optimizer.last_lr, scaler.get_scale(), w.grad.item()))
    assert seen == [(0, None, 4, 5), (1, 0.1, 4, 1), (2, 0.01, 4, 1)]
    assert w.item() == pytest.approx(0.89) and middle.trace_count == 1


def test_a_compiled_step_equals_the_eager_one_while_the_scale_moves():
    def train(mode, model):
        optimizer = optim.Adam(model.parameters(), 0.01)
        scaler, scales = amp.GradScaler(init_scale=2.0**18, growth_interval=2), []

        @mode
        def step(x):
            optimizer.zero_grad()
            with mg.autocast("cpu", mg.float16):
                loss = nn.functional.mse_loss(model(x), x)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()

        for _ in range(12):
            step(X * 3)
            scales.append(scaler.get_scale())
        assert 0 < optimizer.state[model.weight]["step"] == optimizer.num_updates < 12
        assert getattr(step, "trace_count", 1) == 1
        return scales, model.weight.detach(), model.weight.grad.nan_to_num()

    mg.manual_seed(0)
    model = nn.Linear(2, 2)
    eager, compiled = (train(mode, copy.deepcopy(model)) for mode in (lambda f: f, mg.compile))
    mg.testing.assert_close(compiled, eager)


@both_modes
def test_only_the_optimizer_that_overflowed_skips_and_loading_reaches_a_trace(mode):
    weights = [mg.ones((), requires_grad=True) for _ in range(2)]
    optimizers, scaler = [optim.SGD([w], 0.5, momentum=0.5) for w in weights], amp.GradScaler()

    @mode
    def step(*grads):
        for w, optimizer, grad in zip(weights, optimizers, grads, strict=True):
            w.grad = grad.clone()
            scaler._step_if_finite(optimizer, closure=lambda: None)
            scaler.update()

    step(INF, ONE)
    assert [w.item() for w in weights] == [1, 0.5] and not optimizers[0].state
    state = scaler.state_dict()
    assert (state["scale"], state["_growth_tracker"]) == (2**15, 1)
    scaler.load_state_dict({**state, "scale": 2.0, "growth_interval": 3})
    scaler.set_growth_factor(5)
    step(ONE.clone(), ONE)
    assert scaler.get_scale() == 10


def test_an_optimizer_in_python_is_skipped_too():
    class Descent(optim.Optimizer):
        def step(self):
            w.data -= w.grad

    w, scaler = mg.ones((), requires_grad=True), amp.GradScaler("cpu")
    optimizer = Descent([w], {})
    for x in INF, ONE:
        w.grad = None
        scaler.scale(w * x).backward()
        scaler.step(optimizer), scaler.update()
    assert (w.item(), optimizer.num_updates) == (0, 1)


@both_modes
@pytest.mark.parametrize(
    ("calls", "error"),
    [
        ("unscale_ unscale_", RuntimeError),
        ("step step", RuntimeError),
        ("step unscale_", RuntimeError),
        ("update", AssertionError),
    ],
)
def test_calls_out_of_order_raise(mode, calls, error):
    w, scaler = mg.ones((), requires_grad=True), amp.GradScaler()
    optimizer = optim.SGD([w], 0.1)
    call = mode(lambda name: getattr(scaler, name)(*[optimizer] * (name != "update")))
    *right, wrong = calls.split()
    scaler.scale(w).backward()
    list(map(call, right))
    with pytest.raises(error):
        call(wrong)


def test_a_block_from_outside_a_compiled_function_may_be_replaced():
    @mg.compile(fullgraph=True)
    def product(block, x):
        with block:
            return x @ x

    for dtype in [mg.float16, mg.bfloat16] * 2:
        assert product(mg.autocast("cpu", dtype), mg.ones(2, 2)).dtype is dtype
