"""Modules: registration, state, conversion, modes, and the layers' own logic."""

import copy
import pickle

import numpy as np
import pytest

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


def test_containers_index_slice_and_grow():
    layers = [nn.ReLU(), nn.Tanh(), nn.Sigmoid()]
    chain, listed = nn.Sequential(*layers), nn.ModuleList(layers)
    assert chain[-1] is listed[2] is layers[2]
    assert list(chain[1:].append(layers[0])) == [*layers[1:], layers[0]]
    assert list(listed[::2]) == layers[::2]
    with pytest.raises(IndexError, match="3 modules"):
        chain[3]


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
