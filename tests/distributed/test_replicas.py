"""Replicas train as one model does on the whole batch."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest

import minigrad as m
from minigrad import lr, nn, optim
from minigrad.distributed import Replicas, _replicas

CPUS = ["cpu:0", "cpu:1"]
either_mode = pytest.mark.parametrize("compiled", [False, True])


@pytest.fixture(autouse=True, params=["shared", "apart"])
def memory(request, monkeypatch):
    """Apart, the copies have weights of their own, as they do on other devices than the model's."""
    if request.param == "apart":
        monkeypatch.setattr(_replicas, "_can_share", lambda *_: False)
    return request.param


class Net(nn.Module):
    """`second` is tied to `first`, and only the first two samples go through `rare`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.rare, self.unused = (nn.Linear(3, 3) for _ in range(4))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad = False
        self.scale, self.shift = 1.0, m.zeros(())
        self.config, self.later = SimpleNamespace(gains=[1.0]), [self.second]

    def forward(self, x, is_rare):
        y = (
            self.later[-1](self.first(x + self.shift).tanh())
            * self.scale
            * self.config.gains[-1]
            * (1 if self.training else 2)
        )
        return (self.rare(y) if is_rare else y).square().sum()


class NoisyMomentum(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.generator = m.Generator().manual_seed(0)

    @m.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                noise = m.randn(p.shape, generator=self.generator, dtype=p.dtype)
                self.state[p]["v"] = self.state[p].get("v", 0) * 0.5 + p.grad + noise
                p.data -= group["lr"] * self.state[p]["v"]


def assert_same(actual, expected):
    m.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


class Run:
    """Training on five samples: by replicas, or by the model `alone`."""

    def __init__(self, compiled=False, kind=optim.Adam, inside=None, alone=False, **settings):
        m.manual_seed(0)
        model = self.model = Net().double()
        x = m.randn(5, 3, dtype=m.float64)
        params = list(model.parameters())
        groups = [{"params": params[:3]}, {"params": params[3:-1], "lr": 0.02}]
        optimizer = self.optimizer = kind(groups, **{"lr": 0.05, **settings})
        replicas = self.replicas = None if alone else Replicas(model, CPUS)
        a, b = replicas or (model, model)

        def step():
            if inside:
                inside(model, "before")
            loss = a(x[:2], True) + b(x[2:], False)
            if replicas:
                loss.backward()
                replicas.step(optimizer, 5)
            else:
                (loss / 5).backward()
                optimizer.step()
                optimizer.zero_grad()
            if inside:
                inside(model, "after")
            return loss.detach()

        self.step = m.compile(step, fullgraph=True) if compiled else step


def compare(compiled, between=None, steps=5, **options):
    run, plain = Run(compiled, **options), Run(alone=True, **copy.deepcopy(options))
    for index in range(steps):
        for each in (run, plain) if between else ():
            between(each, index)
        assert_same(run.step(), plain.step())
        assert run.optimizer.last_lr == plain.optimizer.last_lr
    for module in run.model, *run.replicas:
        assert_same(module.state_dict(), plain.model.state_dict())
        assert all(param.grad is None for param in module.parameters())
    ours, theirs = run.optimizer.state_dict(), plain.optimizer.state_dict()
    assert_same(ours.pop("state"), theirs.pop("state"))
    assert ours == theirs
    return run


@either_mode
@pytest.mark.parametrize("on_store", [True, False])
def test_the_schedule_advances_once_per_step(on_store, compiled):
    model = nn.ParameterList([nn.Parameter(m.zeros(1))])
    replicas = Replicas(model, CPUS, update_on_store=on_store)
    optimizer = optim.SGD(model.parameters(), lr.StepDecay(1, 2, 0.1))

    def step():
        for each in replicas:
            (each[0] + 1).backward()
        replicas.step(optimizer, 1)

    step = m.compile(step) if compiled else step
    for index in range(10):
        step()
        assert optimizer.last_lr == pytest.approx(0.1 ** (index // 2))
    assert [each[0].item() for each in (model, *replicas)] == pytest.approx([-4.4444] * 3)
    assert optimizer.num_updates == 10
    assert not compiled or step.trace_count == 1


@either_mode
@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax"]
)
def test_each_optimizer_gives_the_result_of_one_model(name, compiled):
    schedule = lr.StepDecay(0.05, 2, 0.5)
    run = compare(compiled, kind=getattr(optim, name), lr=schedule, weight_decay=0.1)
    assert schedule.step_num == run.optimizer.num_updates == 5
    assert not compiled or run.step.trace_count == 1


def test_a_python_optimizer_works_and_is_refused_in_a_trace():
    compare(False, kind=NoisyMomentum, lr=lr.StepDecay(0.05, 2, 0.5))
    with pytest.raises(m.TraceError, match=r"test_replicas.py:\d+.*written in Python"):
        Run(True, NoisyMomentum).step()


def test_lbfgs_takes_a_closure():
    model, x = Net().double(), m.randn(4, 3, dtype=m.float64)
    plain, replicas = copy.deepcopy(model), Replicas(model, CPUS)
    ours, theirs = (optim.LBFGS(each.parameters(), 0.1, max_iter=3) for each in (model, plain))

    def backward(loss):
        plain.zero_grad()
        loss.backward()
        return loss

    def closure():
        return backward(replicas[0](x[:1], False) + replicas[1](x[1:], False))

    for _ in range(2):
        expected = theirs.step(lambda: backward(plain(x, False) / 4))
        assert_same(replicas.step(ours, 4, closure), expected)
    assert_same(replicas[1].state_dict(), plain.state_dict())
    assert ours.num_updates == 2


@either_mode
def test_rates_and_settings_reach_every_copy(compiled):
    def between(run, index):
        if index == 0:
            run.scheduler = optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        run.scheduler.step()
        run.optimizer.param_groups[1].update(weight_decay=index / 10, momentum=index // 2 * 0.4)

    compare(compiled, between, kind=optim.SGD)


def step_directly(run):
    run.model(m.ones(1, 3, dtype=m.float64), False).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


def write_a_vector(run):
    vector = nn.utils.parameters_to_vector(run.model.parameters()).detach()
    nn.utils.vector_to_parameters(vector * 0.9, run.model.parameters())


CHANGES = {
    "load": lambda run: run.model.load_state_dict(Run().model.state_dict()),
    "eval": lambda run: run.model.train(not run.model.training),
    "attribute": lambda run: setattr(run.model, "scale", run.model.scale / 2),
    "freeze": lambda run: run.model.first.requires_grad_(not run.model.first.bias.requires_grad),
    "replace": lambda run: setattr(run.model.rare.bias, "data", m.ones(3, dtype=m.float64)),
    "forget": lambda run: run.optimizer.state.clear(),
    "edit": lambda run: [state["exp_avg"].zero_() for state in run.optimizer.state.values()],
    "group": lambda run: (
        run.optimizer.num_updates
        and run.optimizer.add_param_group({"params": run.optimizer.param_groups[0]["params"].pop()})
    ),
    "step": step_directly,
    "data": lambda run: run.model.first.weight.data.mul_(0.5),
    "numpy": lambda run: run.model.first.weight.detach().numpy().fill(0.25),
    "vector": write_a_vector,
    "tensor attribute": lambda run: setattr(run.model, "shift", run.model.shift + 1),
    "tensor in place": lambda run: run.model.shift.add_(1),
    "configuration": lambda run: run.model.config.gains.append(run.model.config.gains[-1] / 2),
    "list of modules": lambda run: run.model.later.append(run.model.rare),
}


@either_mode
@pytest.mark.parametrize("change", CHANGES)
def test_the_copies_follow_the_model_and_the_optimizer(change, compiled):
    compare(compiled, lambda run, index: index % 2 or CHANGES[change](run))


@either_mode
@pytest.mark.parametrize("moment", ["before", "after"])
def test_the_copies_follow_changes_inside_the_step(moment, compiled):
    @m.no_grad()
    def inside(model, now):
        model.train(now != moment)
        model.rare.requires_grad_(now != moment)
        if now == moment:
            model.first.weight.mul_(0.9)

    compare(compiled, inside=inside)


@either_mode
@pytest.mark.parametrize("warm", [False, True])
def test_resuming_is_exact(compiled, warm):
    first, second = (Run(compiled, lr=lr.StepDecay(0.05, 2, 0.5)) for _ in range(2))
    for run in [first] * 3 + [second] * warm:
        run.step()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.model.load_state_dict(first.model.state_dict())
    for _ in range(3):
        assert second.step().equal(first.step())
    assert second.replicas[1].first.weight.equal(first.model.first.weight)
    assert not compiled or second.step.trace_count == 1


@either_mode
def test_batch_norm_is_per_copy_and_all_keep_the_statistics_of_the_first(compiled):
    model = nn.BatchNorm1d(1, momentum=0.5)
    replicas, optimizer = Replicas(model, CPUS), optim.SGD(model.parameters())

    def step():
        for index, each in enumerate(replicas):
            each(m.tensor([[0.0], [8.0]]) * (index + 1)).sum().backward()
        replicas.step(optimizer, 4)

    def means():
        return [each.running_mean.item() for each in (model, *replicas)]

    step = m.compile(step) if compiled else step
    step(), step()
    assert (means(), model.num_batches_tracked) == ([3, 3, 3], 2)
    model.load_state_dict(nn.BatchNorm1d(1).state_dict())
    step()
    assert means() == [2, 2, 2]
    model.eval()
    step()
    assert means() == [2, 2, 2]


@pytest.mark.parametrize("mode", [m.no_grad, m.inference_mode, m.autograd.detect_anomaly])
def test_looking_at_the_copies_disturbs_no_backward_pass(mode):
    model = nn.Linear(2, 2)
    replicas = Replicas(model, CPUS)
    nn.init.ones_(model.weight)
    with mode():
        assert replicas[1].weight.eq(1).all()
    x = m.ones(2, requires_grad=True)
    loss = replicas[0](x).sum()
    with mode():
        replicas[0](x)
    loss.backward()
    assert x.grad.tolist() == [2, 2]


def test_two_optimizers_share_one_backward_pass():
    model = nn.Linear(1, 1)
    replicas, before = Replicas(model, CPUS), model(m.ones(1))
    for each in replicas:
        each(m.ones(1)).backward()
    for param in model.parameters():
        replicas.step(optim.SGD([param], 1), 2)
    m.testing.assert_close(replicas[1](m.ones(1)), before - 2)


def test_a_bad_step_changes_nothing():
    model = nn.Linear(1, 1)
    replicas, optimizer = Replicas(model, CPUS), optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())
    replicas[1](m.ones(1)).backward()
    for size in 0, -1, float("nan"), "2", None:
        with pytest.raises(ValueError, match="batch_size"):
            replicas.step(optimizer, size)
    with pytest.raises(TypeError, match="an optimizer"):
        replicas.step(2, optimizer)
    with pytest.raises(ValueError, match="model's own"):
        replicas.step(optim.SGD(replicas[0].parameters()), 1)
    for name in "lr", "eps":
        optimizer.param_groups[0].update({"lr": 1, "eps": 1, name: -1})
        with pytest.raises(ValueError, match="at least 0"):
            replicas.step(optimizer, 1)
    for each in model, *replicas:
        assert_same(each.state_dict(), before)
    assert (model.bias.grad.item(), optimizer.num_updates) == (1, 0)


def test_bad_arguments_are_refused():
    model = nn.Linear(1, 1)
    for arguments in (len, CPUS), (model, "cpu"), (model, 2):
        with pytest.raises(TypeError):
            Replicas(*arguments)
    with pytest.raises(ValueError, match="at least one"):
        Replicas(model, [])
    with pytest.raises(ValueError, match="update_on_store"):
        Replicas(model, CPUS, "no")
    with pytest.raises(RuntimeError, match="got 'gpu'"):
        Replicas(model, ["cpu", "gpu"])
    with pytest.raises(m.TraceError, match="create Replicas"):
        m.compile(fullgraph=True)(lambda: len(Replicas(model, CPUS)))()


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        lambda x: x.load_state_dict(x.state_dict(), assign=True),
        lambda x: x.register_forward_hook(lambda module, args, result: -result),
    ],
)
def test_a_model_with_other_parts_is_refused(change):
    model = nn.Linear(1, 1)
    replicas = Replicas(model, CPUS)
    change(model)
    with pytest.raises(RuntimeError, match="make new Replicas"):
        replicas[0]


def test_a_gradient_that_only_a_run_knows_of_is_refused():
    model = nn.Linear(1, 1)
    replicas, optimizer = Replicas(model, CPUS), optim.SGD(model.parameters())

    @m.compile(fullgraph=True)
    def step(x):
        m.cond(x.sum() > 0, lambda: replicas[0](x), lambda: x).backward()
        replicas.step(optimizer, 1)

    with pytest.raises(m.TraceError, match=r"test_replicas.py:\d+"):
        step(m.ones(1))


@either_mode
def test_buffers_may_be_made_and_replaced_by_the_forward_pass(compiled):
    class Summing(nn.Linear):
        def forward(self, x):
            self.total = x * 1 if self.total is None else self.total + x
            return super().forward(x)

    model = Summing(1, 1)
    model.register_buffer("total", None)
    replicas, optimizer = Replicas(model, CPUS), optim.SGD(model.parameters())

    def step(x):
        (replicas[0](x) + replicas[1](-x)).backward()
        replicas.step(optimizer, 2)

    step = m.compile(step) if compiled else step
    for count in range(1, 7):
        step(m.ones(1))
        assert [each.total.item() for each in (model, *replicas)] == [count] * 3
    assert not compiled or step.trace_count <= 3


def test_each_copy_may_be_compiled_by_itself():
    run, plain = Run(), Run(alone=True)
    backward = [m.compile(each) for each in run.replicas]
    x = m.ones(2, 3, dtype=m.float64)
    for _ in range(3):
        sum(each(x, True) for each in backward).backward()
        run.replicas.step(run.optimizer, 2)
        plain.optimizer.minimize(plain.model(x, True))
        for each in run, plain:
            each.model.train(not each.model.training)
    assert_same(run.model.state_dict(), plain.model.state_dict())


def line():
    """One weight, from 0, whose gradient is the input."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, Replicas(model, CPUS), optim.SGD(model.parameters(), lr=1)


def clip_norm(model, optimizer, scaler):
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def clip_value(model, optimizer, scaler):
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 0.01)


@either_mode
@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("clip", [lambda *_: None, clip_norm, clip_value])
@pytest.mark.parametrize("by_replicas", [False, True])
def test_an_ordinary_loop_gives_the_result_of_one_model(by_replicas, clip, scales, compiled):
    def train(is_copied):
        m.manual_seed(0)
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.Linear(3, 1)).double()
        model[1].bias.register_hook(lambda grad: grad * 2)
        optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
        scaler, nets = m.GradScaler(enabled=scales), Replicas(model, CPUS) if is_copied else [model]

        def step(x):
            optimizer.zero_grad()
            for net, part in zip(nets, x.chunk(len(nets)), strict=True):
                scaler.scale(
                    net(part).square().sum() / 4 + model[1].bias.sum() / len(nets)
                ).backward()
            clip(model, optimizer, scaler)
            grad = model[1].weight.grad.clone()
            nets.step(optimizer) if is_copied and by_replicas else scaler.step(optimizer)
            scaler.update()
            return grad

        step = m.compile(step, fullgraph=True) if compiled and is_copied else step
        grads = [step(m.randn(4, 3, dtype=m.float64)) for _ in range(4)]
        return grads, [each.state_dict() for each in (model, *nets)[:2]]

    assert_same(train(True), train(False))


@pytest.mark.parametrize("compiled", ["nothing", "backward", "step", "both"])
def test_step_unscales_and_skips_an_overflow(compiled):
    (model, replicas, optimizer), scaler = line(), m.GradScaler()

    def go_backward(x):
        for each in replicas:
            scaler.scale(each(x).sum()).backward()

    def step():
        replicas.step(optimizer, batch_size=2)
        scaler.update()

    go_backward = m.compile(go_backward) if compiled in ("backward", "both") else go_backward
    step = m.compile(step) if compiled in ("step", "both") else step
    for x in 3, 1e38, 3, 3:
        go_backward(m.full((1,), x, dtype=m.float32))
        step()
    assert (model.weight.item(), optimizer.num_updates, scaler.get_scale()) == (-9, 3, 2**15)


def test_the_scaler_of_another_model_is_left_alone():
    (model, replicas, optimizer), scaler = line(), m.GradScaler()
    scaler.scale(nn.Linear(1, 1)(m.ones(1))).backward()
    replicas[0](m.ones(1)).backward()
    replicas.step(optimizer)
    assert model.weight.item() == -1


@either_mode
def test_clipping_sums_that_are_yet_to_be_divided_is_refused(compiled):
    model, replicas, optimizer = line()

    def step():
        for each in replicas:
            each(m.full((1,), 100.0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        replicas.step(optimizer, batch_size=2)

    with pytest.raises(RuntimeError, match="Divide each copy's loss"):
        (m.compile(step) if compiled else step)()
    assert (model.weight.item(), optimizer.num_updates) == (0, 0)


@either_mode
def test_a_copy_that_is_kept_sees_writes_through_data(compiled):
    model = nn.BatchNorm1d(1, eps=1e-12).eval()
    copies = [m.compile(each) if compiled else each for each in Replicas(model, CPUS)]
    for value in 1, 2, 3:
        for each in copies:
            model.bias.data.fill_(value)
            model.running_mean.data.fill_(-10 * value)
            assert each(m.zeros(1, 1)).item() == pytest.approx(11 * value)
            model.running_mean.numpy().fill(0)
            assert each(m.zeros(1, 1)).item() == value


def test_a_plain_step_keeps_the_statistics_of_the_first_copy():
    model = nn.BatchNorm1d(1, momentum=0.5)
    model.register_buffer("best", m.tensor(float("nan")))
    replicas, optimizer = Replicas(model, CPUS), optim.SGD(model.parameters())
    for _ in range(2):
        for index in 1, 0:
            replicas[index](m.tensor([[0.0], [8.0]]) * (index + 1)).sum().backward()
        optimizer.step()
    assert [each.running_mean.item() for each in (model, *replicas)] == [3, 3, 3]


@either_mode
def test_a_part_of_a_copy_that_is_kept_follows_the_model(compiled):
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)))
    replicas, optimizer = Replicas(model, CPUS), optim.SGD(model.parameters(), lr=1)
    part, x = m.compile(replicas[1][0]) if compiled else replicas[1][0], m.rand(4, 1)
    for _ in range(3):
        model.train()
        replicas[0](x).exp().sum().backward()
        optimizer.step()
        model.eval()
        m.testing.assert_close(part(x), model(x))


def test_a_parameter_of_a_copy_never_trains_on_old_weights(memory):
    model = nn.Linear(1, 1)
    replicas = Replicas(model, CPUS)
    weight, optimizer = replicas[0].weight, optim.SGD(model.parameters(), lr=1)
    weight.sum().backward()
    optimizer.step()
    if memory == "shared":
        assert weight.equal(model.weight)
    else:
        with pytest.raises(RuntimeError, match="of old weights"):
            weight.sum().backward()


@either_mode
def test_what_the_forward_pass_keeps_is_each_copys_own(compiled):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.kept["input"] = x
            return super().forward(x)

    model = Keeping(1, 1)
    model.kept = {}
    replicas = Replicas(model, CPUS)
    step = lambda: [each(m.full((1,), float(i))) for i, each in enumerate(replicas)]  # noqa: E731
    (m.compile(step) if compiled else step)()
    assert [each.kept["input"].item() for each in replicas] == [0, 1] and not model.kept


@either_mode
@pytest.mark.filterwarnings("ignore::minigrad.EagerFallbackWarning")
def test_a_list_that_is_changed_inside_the_step_reaches_the_copies(compiled):
    model, x = Net(), m.ones(1, 3)
    replicas = Replicas(model, CPUS)

    def step(gain):
        model.config.gains[0] = gain
        return replicas[1](x, False)

    step = m.compile(step) if compiled else step
    for gain in 2.0, 3.0, 2.0, 2.0, 3.0:
        m.testing.assert_close(step(gain), model(x, False))


def test_an_interrupted_pass_leaves_no_gradient_in_the_copies(monkeypatch):
    model, replicas, _ = line()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Replicas, "_after_backward", lambda _: 1 / 0)
        replicas[0](m.ones(1)).backward()
    replicas[0](m.ones(1)).backward()
    assert model.weight.grad.item() == 1


def test_a_compiled_step_takes_batches_of_changing_sizes():
    model, replicas, optimizer = line()

    @m.compile(fullgraph=True)
    def step(x):
        for each in replicas:
            each(x).mean().backward()
        replicas.step(optimizer, 2)

    for size in [*range(2, 12)] * 2:
        step(m.ones(size, 1))
    assert model.weight.item() == pytest.approx(-20) and step.trace_count <= 3


@pytest.mark.parametrize("asks", ["minimize", "grad"])
def test_a_penalty_does_not_hide_that_the_copies_are_not_reached(asks):
    model = nn.Linear(1, 1, bias=False)
    replicas, before = Replicas(model, ["cpu:0", "cpu:1"]), model.weight.item()
    loss = replicas[1](m.ones(1)).sum() + model.weight.square().sum()
    with pytest.raises(RuntimeError, match=r"only backward\(\)"):
        optimizer = optim.SGD(model.parameters(), 1)
        optimizer.minimize(loss) if asks == "minimize" else m.autograd.grad(loss, model.weight)
    assert model.weight.item() == before


def test_replicas_that_are_dropped_are_freed():
    replicas = Replicas(nn.Linear(1, 1), ["cpu:0", "cpu:1"])
    replicas[1](m.ones(1)).sum().backward()
    alive = weakref.ref(replicas[1])
    del replicas
    gc.collect()
    assert alive() is None


@either_mode
def test_statistics_that_the_model_gathers_itself_reach_the_copies(compiled):
    model = nn.BatchNorm1d(1, momentum=0.5)
    replicas, call = Replicas(model, CPUS), m.compile(model) if compiled else model
    for expected in 2, 3, 3.5:
        call(m.tensor([[0.0], [8.0]]))
        assert replicas[1].running_mean.item() == expected
