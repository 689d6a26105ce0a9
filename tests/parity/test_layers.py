"""Layers have PyTorch's parameters and initial distributions, and models train as they do there."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from nn.layer_cases import DROPOUTS, LOSSES, MODULES

import minigrad

LAYERS = [
    "nn.Linear(50, 4000)",
    "nn.Linear(300, 20, bias=False, dtype=m.float64)",
    "nn.Conv2d(6, 3000, (3, 2), groups=2)",
    "nn.Conv1d(6, 3000, 3)",
    "nn.ConvTranspose2d(3000, 6, 2, groups=2, bias=False)",
    "nn.ConvTranspose1d(4, 3000, 2)",
    "nn.Embedding(100, 50)",
    "nn.Embedding(3, 2000, padding_idx=-1)",
    "nn.PReLU(3, 0.1)",
    "nn.LayerNorm((2, 3))",
    "nn.RMSNorm(3)",
    "nn.GroupNorm(2, 4, bias=False)",
    "nn.InstanceNorm1d(3, affine=True, track_running_stats=True)",
    "nn.BCEWithLogitsLoss(m.ones(3), pos_weight=m.ones(3))",
    "nn.BatchNorm1d(5)",
    "nn.BatchNorm2d(5, affine=False)",
    "nn.BatchNorm2d(5, track_running_stats=False)",
    "nn.CrossEntropyLoss(m.ones(3))",
    "nn.Sequential(nn.ReLU(), nn.ModuleList([nn.BatchNorm1d(2), nn.Embedding(90, 90)]))",
]
INITIALIZERS = [
    "uniform_(x, -1, 3)",
    "normal_(x, 1, 2)",
    "constant_(x, 3)",
    "ones_(x)",
    "zeros_(x)",
    "xavier_uniform_(x, calculate_gain('tanh'))",
    "xavier_normal_(x)",
    "kaiming_uniform_(x, 5**0.5)",
    "kaiming_normal_(x, mode='fan_out', nonlinearity='relu')",
]
# The model, and the shape of a batch.
MODELS = {
    "mlp": ("nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 9), nn.ReLU(True), nn.Linear(9, 4)", (8, 6)),
    "normalized": (
        "nn.Linear(6, 9, False), nn.BatchNorm1d(9, momentum=None), nn.Sigmoid(), nn.Linear(9, 4)",
        (8, 6),
    ),
    "convolutional": (
        "nn.Conv2d(2, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), "
        "nn.Conv2d(6, 4, 2, 2, groups=2), nn.Flatten(), nn.Linear(16, 4), nn.LogSoftmax(1)",
        (8, 2, 8, 9),
    ),
    "embedding": ("nn.Embedding(7, 5), nn.Identity(), nn.Flatten(), nn.Linear(15, 4)", (8, 3)),
}


def in_both(code, **names):
    for m in (minigrad, torch):
        m.manual_seed(0)
        yield eval(code, {**vars(m.nn.init), "m": m, "nn": m.nn, **names})


def assert_same_distribution(ours, theirs):
    """By Kolmogorov and Smirnov's test, at a level of about one in a million."""
    a, b = (np.sort(x.detach().numpy().ravel()) for x in (ours, theirs))
    points = np.concatenate([a, b])
    distance = np.abs(np.searchsorted(a, points, "right") - np.searchsorted(b, points, "right"))
    assert distance.max() / a.size <= (3.8 / np.sqrt(a.size) if b[0] != b[-1] else 0)


@pytest.mark.parametrize("code", LAYERS)
def test_names_shapes_and_initial_values(code):
    ours, theirs = in_both(code)
    for listing in ("named_parameters", "named_buffers", "named_modules"):
        assert list(dict(getattr(ours, listing)())) == list(dict(getattr(theirs, listing)()))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for a, b in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert (a.shape, a.stride(), a.numpy().dtype) == (b.shape, b.stride(), b.numpy().dtype)
        assert_same_distribution(a, b)


@pytest.mark.parametrize("code", INITIALIZERS)
def test_initializers(code):
    assert_same_distribution(*in_both(f"(lambda x: {code})(m.empty(200, 50, 3, 2))"))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("optimizer", ["SGD(p, 0.1, 0.9, weight_decay=0.01)", "Adam(p, 0.01)"])
def test_training(name, optimizer):
    layers, shape = MODELS[name]
    ours, theirs = in_both(f"nn.Sequential({layers}).double()")
    ours.load_state_dict({k: minigrad.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    results = []
    for m, model in ((minigrad, ours), (torch, theirs)):
        rng = np.random.default_rng(0)
        update = eval(optimizer, vars(m.optim) | {"p": model.parameters()})
        for _ in range(20):
            x = m.tensor(
                rng.integers(7, size=shape) if name == "embedding" else rng.normal(size=shape)
            )
            update.zero_grad()
            m.nn.CrossEntropyLoss()(model(x), m.tensor(rng.integers(4, size=8))).backward()
            update.step()
        results.append([model.eval()(x).detach(), *model.state_dict().values()])
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-9, atol=1e-9)


def assert_agree(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.requires_grad) == (b.shape, b.requires_grad)
        # PyTorch rounds some constants to float32, such as the slope of hardsigmoid.
        np.testing.assert_allclose(a.detach().numpy(), b.detach().numpy(), rtol=1e-7, atol=1e-9)


def assert_same_settings(ours, theirs):
    assert repr(ours) == repr(theirs)
    our_names, names = (list(inspect.signature(type(x)).parameters) for x in (ours, theirs))
    if names != ["args", "kwargs"]:
        assert our_names == [name for name in names if name not in ("min_value", "max_value")]
    for name, value in vars(theirs).items():
        if not name.startswith("_") and name != "name":
            assert getattr(ours, name) == value, name


@pytest.mark.filterwarnings("ignore:Using padding='same':UserWarning")
@pytest.mark.parametrize("code", MODULES)
def test_modules_in_training_and_evaluation(code):
    ours, theirs = in_both(f"nn.{code}.double()")
    assert_same_settings(ours, theirs)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict({k: minigrad.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    results = [], []
    for m, module, found in zip((minigrad, torch), (ours, theirs), results, strict=True):
        rng = np.random.default_rng(0)
        for training in True, True, False:
            x = m.tensor(rng.normal(1, 3, (3, *MODULES[code])), requires_grad=True)
            y = module.train(training)(x * 1)
            y.backward(m.tensor(rng.normal(size=y.shape)))
            found += [y, x.grad]
        found += [*module.state_dict().values(), *(p.grad for p in module.parameters())]
    assert_agree(*results)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("code", LOSSES)
def test_loss_modules(code, reduction):
    results, modules = [], []
    for m in minigrad, torch:
        rng = np.random.default_rng(0)
        x, y = (m.tensor(rng.normal(0, 2, (6, 4)), requires_grad=True) for _ in "xy")
        names = {"x": x, "y": y, "w": m.tensor(rng.uniform(1, 2, 4))}
        modules.append(eval(code, vars(m.nn) | names))
        modules[-1].reduction = reduction
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "reduction: 'mean' divides")
            loss = modules[-1](*eval(LOSSES[code], names))
        loss.sin().sum().backward()
        results.append([loss, *(t.grad for t in (x, y) if t.grad is not None)])
    assert_same_settings(*modules)
    assert_agree(*results)


@pytest.mark.parametrize("code", DROPOUTS)
def test_dropouts(code):
    assert_same_settings(*in_both(f"nn.{code}"))
    # Sums over a channel tell whether it is dropped as one; rounding makes equal values tie.
    outputs = in_both(f"nn.{code}(m.ones(3000, *shape))", shape=DROPOUTS[code])
    assert_same_distribution(*((y[:, 0].flatten(1).sum(1) * 100).round() for y in outputs))


INF = float("inf")
# At kinks, bounds and extremes. The inputs need gradients.
CORNERS = {
    "F.relu6(x) + F.hardtanh(x) + F.hardswish(x) + F.hardsigmoid(x)": [[-3, -1, 0, 1, 3, 6]],
    "F.leaky_relu(x) + F.elu(x, 2.0) + F.selu(x) + F.prelu(x, x[3])": [[-1e3, 0, 1e3, 0.5]],
    "F.softplus(x) + F.logsigmoid(x) + F.mish(x)": [[-1e3, -30, 0, 20, 21, 1e3]],
    "m.autograd.grad(F.logsigmoid(x).sum(), x, create_graph=True)[0]": [[0, 1]],
    "F.binary_cross_entropy(x, x.new_tensor([0, 1, 1, 0, 1]), reduction='none')": [
        [0, 1, 0, 1, 1e-20]
    ],
    "F.binary_cross_entropy_with_logits(x, y, reduction='none')": [[0, 1e3, -1e3], [1, 0, 0.5]],
    "F.huber_loss(x, y) + F.smooth_l1_loss(x, y) + F.l1_loss(x, y)": [[0, 1, -1], [0, 0, 0]],
    "F.huber_loss(x, x * 0, weight=y) + F.l1_loss(x, x * 0, weight=y)": [[2, 0.5], [1, 3]],
    "F.kl_div(x, y.detach(), reduction='sum')": [[-1, -2], [0, 1]],
    "F.cosine_similarity(x, y, 0) + F.normalize(x, dim=0)": [[0, 0], [1, 2]],
    "F.embedding(m.tensor([0, 1, 1]), x, -1)": [[[1, 2], [3, 4]]],
    "F.avg_pool1d(x, 2)": [[[1, INF, 2, 3]]],
    "F.interpolate(x, scale_factor=2)": [[[[1, INF, 2]]]],
}


@pytest.mark.parametrize("code", CORNERS)
def test_corners(code):
    results = []
    for m in minigrad, torch:
        leaves = [m.tensor(v, dtype=m.float64, requires_grad=True) for v in CORNERS[code]]
        names = dict(zip("xy", leaves, strict=False), m=m, nn=m.nn, F=m.nn.functional)
        result = eval(code, names)
        result.sum().backward()
        results.append([result, *(t.grad for t in leaves if t.grad is not None)])
    assert_agree(*results)
