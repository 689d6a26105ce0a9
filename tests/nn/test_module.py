"""Modules: registration, state, conversion, modes, and the layers' own logic."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from nn.modes import assert_modes_agree
from static.agreement import in_mode

import minigrad as m
from minigrad import nn
from minigrad.nn import functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.head = nn.Linear(3, 3, bias=False)
        self.head.weight = self.body[0].weight
        self.register_buffer("scratch", m.ones(1), persistent=False)

    def forward(self, x):
        return self.head(self.body(x))


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def test_a_tied_weight_is_one_parameter_with_two_keys():
    net = Net()
    parameters = ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"]
    statistics = [f"body.1.{n}" for n in ("running_mean", "running_var", "num_batches_tracked")]
    assert [name for name, _ in net.named_parameters()] == parameters
    assert list(net.state_dict()) == [*parameters, *statistics, "head.weight"]
    assert [name for name, _ in net.named_buffers()] == ["scratch", *statistics]


def test_attributes_move_in_and_out_of_the_registries():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="'weight' is one of the module's parameters"):
        layer.weight = m.ones(1, 1)
    layer.bias = None
    layer.plain = m.ones(1)
    assert list(layer.state_dict()) == ["weight"]
    del layer.weight
    assert list(layer.parameters()) == [] and not hasattr(layer, "weight")


def test_forgetting_the_base_constructor_is_explained():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    with pytest.raises(AttributeError, match=r"Module.__init__"):
        Forgetful()


def test_loading_copies_into_the_same_tensors():
    source, net = Net().double(), Net()
    weight = net.head.weight
    assert net.load_state_dict(source.state_dict()) == ([], [])
    assert net.head.weight is weight and weight.dtype is m.float32
    assert values(net) == values(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": m.ones(1)}, "Unexpected key.*'extra'"),
        ({"head.weight": m.ones(1)}, r"'head.weight': its shape is \(1,\).*\(3, 3\)"),
        ({"head.weight": [1]}, "is a list"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    net = Net()
    before = values(net)
    with pytest.raises(RuntimeError, match=message):
        net.load_state_dict(Net().state_dict() | change)
    assert values(net) == before


def test_lenient_loading_reports_the_keys():
    keys = nn.Linear(1, 1).load_state_dict({"bias": m.ones(1), "other": m.ones(1)}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight"], ["other"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_keeps_its_ties_and_is_independent(duplicate):
    net = Net().eval()
    twin = duplicate(net)
    assert values(twin) == values(net) and not twin.body[2].training
    assert twin.head.weight is twin.body[0].weight is next(twin.parameters())
    nn.init.zeros_(twin.head.weight)
    assert net.head.weight.any()


def test_conversion_keeps_objects_gradients_and_counters():
    net = Net()
    weight = net.head.weight
    net(m.randn(4, 3)).sum().backward()
    net.double()
    assert net.head.weight is weight and weight.dtype is weight.grad.dtype is m.float64
    assert net.body[1].num_batches_tracked.dtype is m.int64
    assert nn.Conv2d(2, 2, 2).to(memory_format=m.channels_last).weight.stride() == (8, 1, 4, 2)


def test_freezing_and_clearing():
    net = Net()
    net.body[1].requires_grad_(False)
    net(m.randn(4, 3)).sum().backward()
    assert [p.grad is None for p in net.parameters()] == [False, False, True, True]
    net.zero_grad(set_to_none=False)
    assert not net.head.weight.grad.any()
    net.zero_grad()
    assert net.head.weight.grad is None


@pytest.mark.parametrize(("momentum", "mean", "variance"), [(0.5, 2.25, 4.75), (None, 2.5, 5)])
def test_batch_norm_tracks_statistics_only_in_training(momentum, mean, variance):
    layer = nn.BatchNorm1d(1, eps=0, momentum=momentum)
    layer(m.tensor([[0.0], [2.0]]))
    layer(m.tensor([[2.0], [6.0]]))
    assert layer.eval()(m.tensor([[9.0]])).item() == pytest.approx((9 - mean) / variance**0.5)
    assert [buffer.item() for buffer in layer.buffers()] == [mean, variance, 2]


def test_dropout_draws_anew_and_stops_in_evaluation():
    layer, x = nn.Dropout(), m.ones(100)
    assert not m.equal(layer(x), layer(x))
    assert layer.eval()(x) is x


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        (nn.Softmax(0), lambda x: F.softmax(x, 0)),
        (nn.LogSoftmax(1), lambda x: F.log_softmax(x, 1)),
        (nn.Flatten(), lambda x: x.view(2, 36)),
        (nn.MaxPool2d(3, np.int64(2), ceil_mode=True), lambda x: F.max_pool2d(x, 3, 2, 0, 1, True)),
    ],
)
def test_layers_pass_on_their_settings(layer, function):
    x = m.randn(2, 6, 6)
    assert m.equal(layer(x), function(x))


def test_losses_pass_on_their_settings():
    x, y, weight = m.tensor([[1.0, 2], [3, 5]]), m.tensor([0, 1]), m.tensor([2.0, 3])
    assert nn.NLLLoss(weight, ignore_index=0, reduction="sum")(x, y) == -15
    losses = nn.CrossEntropyLoss(weight, reduction="none")(x, y)
    assert losses.tolist() == pytest.approx([2 * np.log1p(np.e), 3 * np.log1p(np.e**-2)])
    assert nn.MSELoss(reduction="sum")(x, x + 2) == 16


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_mse_loss_warns_of_a_broadcast(shape):
    with pytest.warns(UserWarning, match="broadcast"):
        F.mse_loss(m.ones(3, 1), m.ones(shape))


def test_repr_shows_the_tree():
    assert repr(nn.Sequential(nn.Linear(1, 2), nn.Tanh())) == (
        "Sequential(\n  (0): Linear(in_features=1, out_features=2, bias=True)\n  (1): Tanh()\n)"
    )


def test_paths_lead_to_members():
    net = Net()
    assert net.get_submodule("body.1") is net.body[1] and net.get_submodule("") is net
    assert net.get_parameter("head.weight") is net.head.weight
    assert net.get_buffer("scratch") is net.scratch
    assert len(list(net.named_parameters(remove_duplicate=False))) == 5
    with pytest.raises(AttributeError, match="Sequential has no '7'"):
        net.get_parameter("body.7.weight")


def test_an_assigned_buffer_is_registered():
    module = nn.Module()
    module.kept, module.scratch = nn.Buffer(m.ones(1)), nn.Buffer(m.ones(1), persistent=False)
    module.kept += 1
    module.scratch = m.zeros(1)
    twin = copy.deepcopy(module).double()
    assert values(twin) == {"kept": [2]} and twin.scratch.dtype is m.float64
    module.register_buffer("scratch", m.ones(1))
    assert list(module.state_dict()) == ["kept", "scratch"]


def test_a_compiled_module_may_replace_an_assigned_buffer():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(m.zeros(()))

        def forward(self, x):
            self.total = self.total + x

    total = m.compile(Total())
    for _ in range(5):
        total(m.ones(()))
    assert values(total) == {"total": 5} and total.trace_count == 2


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.copy, copy.deepcopy])
def test_writing_to_a_registry_changes_the_attribute(duplicate):
    net, head = duplicate(Net()), nn.Identity()
    net._modules["head"] = head
    assert net.head is head


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("del net._modules['head']", {"body"}),
        ("net._modules.pop('head')", {"body"}),
        ("net._modules.popitem()", {"body"}),
        ("net._modules.clear()", set()),
        ("net._modules.update(head=new, tail=new)", {"body", "head", "tail"}),
        ("net._modules.setdefault('tail', new)", {"body", "head", "tail"}),
        ("net._modules |= {'head': new}", {"body", "head"}),
        ("net._modules = {'head': new}", {"head"}),
    ],
)
def test_the_attributes_follow_every_edit_of_a_registry(edit, expected):
    net = Net()
    exec(edit, {"net": net, "new": nn.Identity()})
    attributes = {name: x for name, x in vars(net).items() if isinstance(x, nn.Module)}
    assert attributes == net._modules and attributes.keys() == expected


def test_a_parameter_taken_from_its_registry_frees_the_name():
    layer = nn.Linear(2, 2)
    layer.register_buffer("weight", layer._parameters.pop("weight").detach())
    assert list(layer.state_dict()) == ["bias", "weight"]


def test_a_model_is_freed_without_the_garbage_collector():
    net = Net()
    net.register_forward_hook(lambda *args: None)
    alive = weakref.ref(net)
    del net
    assert alive() is None


def test_a_subclass_may_use_common_private_names():
    net = Net()
    net._state = net._hooks = net._store = net._members = [1]
    assert net(m.ones(2, 3)).shape == (2, 3) and not any(net.load_state_dict(net.state_dict()))


def test_arrays_load_as_tensors_do():
    source, net = Net(), Net()
    net.load_state_dict({name: x.numpy() for name, x in source.state_dict().items()})
    assert values(net) == values(source)


def test_assigning_takes_the_memory_and_keeps_ties_and_freezing():
    source, net = Net().double(), Net()
    net.body[0].bias.requires_grad = False
    net.load_state_dict(source.state_dict(), assign=True)
    nn.init.ones_(source.head.weight)
    assert values(net) == values(source) and net.head.weight is net.body[0].weight
    assert [p.requires_grad for p in net.parameters()] == [True, False, True, True]


def test_extra_state_is_saved_and_loaded():
    class Counter(nn.Module):
        def get_extra_state(self):
            return 7

        def set_extra_state(self, state):
            self.count = state

    model = nn.Sequential(Counter())
    assert model.state_dict(prefix="a.") == {"a.0._extra_state": 7}
    model.load_state_dict({"0._extra_state": 8})
    assert model[0].count == 8


def test_narrow_floats_and_types():
    net = Net()
    assert net.half().head.weight.dtype is m.float16
    assert net.bfloat16()(m.ones(2, 3, dtype=m.bfloat16)).dtype is m.bfloat16
    with pytest.raises(RuntimeError, match="floating-point"):
        net.type(m.int32)
    assert net.type(m.float64).body[1].num_batches_tracked.dtype is m.float64


def test_adding_or_removing_a_hook_traces_again():
    layer, x, calls = nn.Identity(), m.ones(1), []
    run = m.compile(nn.Sequential(layer))

    def twice():
        return [run(x).item() for _ in range(2)], run.trace_count

    assert twice() == ([1, 1], 1)
    first = layer.register_forward_hook(lambda module, args, y: calls.append("hook") or y * 2)
    assert twice() == ([2, 2], 2) and calls == ["hook"] * 2
    first.remove()
    second = layer.register_forward_pre_hook(lambda module, args: args[0] + 4)
    assert twice() == ([5, 5], 3)
    second.remove()
    assert twice()[0] == [1, 1]


def test_a_compiled_hook_follows_what_it_names_and_keeps_what_it_stores():
    layer, seen, factor = nn.Tanh(), {"last": None}, 2
    layer.register_forward_hook(lambda module, args, y: seen.update(last=args[0] * factor))
    run = m.compile(layer)
    for factor, value in (2, 1.0), (2, 2.0), (2, 3.0), (3, 4.0):
        run(m.tensor(value))
        assert seen["last"] == value * factor


def test_modes_agree_on_hooks():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))
    model[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
    model[1].register_full_backward_pre_hook(lambda module, outputs: (outputs[0] * 3,))
    model[2].register_forward_hook(lambda module, args, y: y + 1)
    assert_modes_agree(model, lambda f, x: f(x), (3,))


def test_a_full_backward_hook_runs_or_is_refused():
    model, x = nn.Sequential(nn.Linear(1, 1), nn.Identity()), m.ones(1, 1)
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (outputs[0] + inputs[0],))

    def step(x):
        return m.autograd.grad(model(x).sum(), model[0].bias)[0]

    compiled = m.compile(fullgraph=True)(step)
    assert step(x) == compiled(x) == compiled(x) == 2
    with pytest.raises(m.TraceError, match="full backward hook"):
        m.compile(fullgraph=True)(model)(x).backward()
    with pytest.raises(m.TraceError, match="full backward hook"):
        in_mode("executor", lambda x: m.static.gradients(model(x).sum(), [model[0].bias]))(x)


def test_backward_hooks_allow_in_place_layers_and_second_derivatives():
    model, seen = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)), []
    model[0].register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0].item()))
    x = m.tensor(2.0, requires_grad=True)
    (slope,) = m.autograd.grad(model(x) ** 3, x, create_graph=True)
    slope.backward()
    assert (slope.item(), x.grad.item(), seen) == (12, 12, [12, 12])


def test_a_hook_can_follow_a_failure_and_remove_itself():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *args: seen.append("success"))
    handle = layer.register_forward_hook(
        lambda module, args, y: (seen.append(y), handle.remove())[1], always_call=True
    )
    with pytest.raises(RuntimeError):
        layer(m.ones(3))
    layer(m.ones(2))
    assert seen == [None, "success"]


def test_an_override_that_would_never_be_called_is_refused():
    with pytest.raises(NotImplementedError, match="_call_impl"):
        type("Old", (nn.Module,), {"_call_impl": lambda *args: None})


class Metric(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.layer = m.zeros(1), nn.Linear(1, 1)

    def _apply(self, fn, *args):
        self.total = fn(self.total)
        return super()._apply(fn, *args)


@pytest.mark.parametrize(
    "convert",
    [nn.Module.double, lambda x: x.type(m.float64), lambda x: x._apply(lambda t: t.double())],
)
def test_every_conversion_goes_through_an_overridden_apply(convert):
    model = nn.Sequential(Metric())
    weight = model[0].layer.weight
    weight.sum().backward()
    assert convert(model) is model and model[0].layer.weight is weight and weight.is_leaf
    assert {model[0].total.dtype, weight.dtype, weight.grad.dtype} == {m.float64}


def test_a_conversion_tells_an_override_which_method_it_comes_from():
    class Watching(nn.Module):
        def _apply(self, fn):
            seen.append(fn.__qualname__)
            return self

    seen = []
    nn.Sequential(Watching()).half().double().to(m.float32)
    assert seen == ["Module.half", "Module.double", "Module.to"]


def test_compile_in_place_replays_and_leaves_copies_their_own_weights(tmp_path):
    layer, x = nn.Linear(2, 2), m.randn(3, 2)
    expected = layer(x)
    layer.compile(fullgraph=True)
    for _ in range(4):
        m.testing.assert_close(layer(x), expected)
    assert layer.forward.replayed
    m.save(layer, tmp_path / "layer.pt")
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    nn.init.zeros_(layer.weight)
    for each in *copies, m.load(tmp_path / "layer.pt", weights_only=False):
        m.testing.assert_close(each(x), expected)
    m.testing.assert_close(layer(x), layer.bias.expand(3, 2))
