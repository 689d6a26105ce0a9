"""From one seed, eager mode, an Executor and compile train the same weights."""

import numpy as np
import pytest

import minigrad
from minigrad import lr, nn, optim, static
from minigrad.nn.functional import cross_entropy

UPDATES = 50


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Dropout(0.3), nn.Linear(36, 16), nn.Tanh(), nn.Dropout(0.5), nn.Linear(16, 3),
    )  # fmt: skip


def normalized():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(),
        nn.Dropout(0.2), nn.Linear(256, 8), nn.BatchNorm1d(8, momentum=None), nn.Linear(8, 3),
    )  # fmt: skip


def batches():
    """Epochs of four batches of 8 and a last one of 3."""
    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((35, 1, 8, 8)), rng.integers(0, 3, 35)
    for update in range(UPDATES):
        rows = slice(update % 5 * 8, update % 5 * 8 + 8)
        yield minigrad.from_numpy(images[rows]), minigrad.from_numpy(labels[rows])


def eager(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def minimize(model, optimizer):
    def step(x, y):
        loss = cross_entropy(model(x), y)
        optimizer.minimize(loss)
        return loss

    return step


def executor(model, optimizer):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        x, y = static.data("x", [None, 1, 8, 8], "float64"), static.data("y", [None], "int64")
        loss = minimize(model, optimizer)(x, y)
    exe = static.Executor("cpu")
    exe.run(startup)
    return lambda x, y: exe.run(main, {"x": x, "y": y}, [loss])[0]


def compiled(model, optimizer):
    return minigrad.compile(eager(model, optimizer))


def compiled_minimize(model, optimizer):
    return minigrad.compile(minimize(model, optimizer))


def compiled_module(model, optimizer):
    return eager(minigrad.compile(model), optimizer)


def in_turn(model, optimizer):
    steps = [mode(model, optimizer) for mode in (eager, executor, compiled)]
    return lambda x, y: steps[optimizer.num_updates % 3](x, y)


def train(mode, build, make_optimizer):
    minigrad.manual_seed(7)
    model = build().double()
    decay = lr.PiecewiseDecay([15, 35], [0.05, 0.02, 0.005])
    optimizer = make_optimizer(model.parameters(), decay)
    step = mode(model, optimizer)
    losses, rates = [], []
    for x, y in batches():
        losses.append(step(x, y).item())
        rates.append(optimizer.last_lr)
    assert rates == [0.05] * 15 + [0.02] * 20 + [0.005] * 15
    assert decay.step_num == optimizer.num_updates == UPDATES
    return losses, model.state_dict(), minigrad.rand(4).tolist()


@pytest.mark.parametrize(
    "mode", [minimize, executor, compiled, compiled_minimize, compiled_module, in_turn]
)
@pytest.mark.parametrize(
    ("build", "make_optimizer"),
    [
        (convolutional, optim.SGD),
        (normalized, lambda params, rate: optim.SGD(params, rate, momentum=0.9)),
        (convolutional, optim.Adam),
    ],
    ids=["sgd", "batch norm", "adam"],
)
def test_fifty_updates_give_eagers_weights(mode, build, make_optimizer):
    want_losses, want, want_draws = train(eager, build, make_optimizer)
    losses, got, draws = train(mode, build, make_optimizer)
    assert np.mean(want_losses[-10:]) < np.mean(want_losses[:10])
    np.testing.assert_allclose(losses, want_losses, rtol=0, atol=1e-9)
    for name, tensor in want.items():
        np.testing.assert_allclose(got[name], tensor, rtol=0, atol=1e-9, err_msg=name)
    assert draws == want_draws
