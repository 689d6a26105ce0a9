"""Layers have PyTorch's parameters and initial distributions, and models train as they do there."""

import numpy as np
import pytest
import torch

import minigrad

LAYERS = [
    "nn.Linear(50, 4000)",
    "nn.Linear(300, 20, bias=False, dtype=m.float64)",
    "nn.Conv2d(6, 3000, (3, 2), groups=2)",
    "nn.Embedding(100, 50)",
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
