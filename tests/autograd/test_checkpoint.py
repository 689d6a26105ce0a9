"""`utils.checkpoint` gives the plain call's results, and keeps no activations."""

import contextlib
import gc
import weakref

import pytest

import minigrad as m
from minigrad import _C, nn, optim, static
from minigrad.autograd import Function, grad
from minigrad.utils.checkpoint import checkpoint, checkpoint_sequential


def plain(function, *args, use_reentrant=None, **kwargs):
    return function(*args, **kwargs)


def same(got, expected):
    m.testing.assert_close(got, expected, rtol=0, atol=0)


def stateful():
    m.manual_seed(0)
    first = nn.utils.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(True), nn.Linear(4, 4))


def trained(call, mode="eager", **options):
    block, x = stateful(), m.randn(8, 4)  # no input requires a gradient
    optimizer = optim.SGD(block.parameters(), lr=0.1)

    def loss_of(x):
        return call(block, call(block, x, **options).tanh(), **options).square().mean()

    def step(x):
        optimizer.zero_grad()
        (loss := loss_of(x)).backward()
        optimizer.step()
        return loss.detach()

    if mode == "model":
        loss_of = m.compile(loss_of, fullgraph=True)
    elif mode == "step":
        step = m.compile(step, fullgraph=True)
    elif mode == "program":
        with static.program_guard(program := static.Program(), static.Program()):
            optimizer.minimize(loss := loss_of(static.data("x", [8, 4])))
        step = lambda x: m.tensor(static.Executor().run(program, {"x": x}, [loss])[0])  # noqa: E731
    return [step(x) for _ in range(4)], block.state_dict(), m.rand(2)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("mode", ["eager", "model", "step", "program"])
def test_draws_and_statistics_are_those_of_the_plain_call(mode, use_reentrant):
    check = same if mode == "eager" else m.testing.assert_close
    check(trained(checkpoint, mode, use_reentrant=use_reentrant), trained(plain))


def test_draws_are_repeated_whatever_the_option_or_the_generator():
    x, generator = m.ones(50, requires_grad=True), m.Generator()
    noisy = lambda x: x * m.rand(50) * m.rand(50, generator=generator)  # noqa: E731
    y = checkpoint(noisy, x, preserve_rng_state=False)
    states = generator.get_state(), m.get_rng_state()
    m.testing.assert_close(grad(y.sum(), x)[0], y)
    same((generator.get_state(), m.get_rng_state()), states)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activations_are_not_kept(use_reentrant):
    x = m.randn(2**18, requires_grad=True)

    def block(x):
        for _ in range(8):
            x = x.sin()
        return x

    def megabytes(call):
        gc.collect()
        before, y = _C._memory_use()[0], x
        for _ in range(4):
            y = call(block, y, use_reentrant=use_reentrant)
        held, seen = _C._memory_use()[0] - before, []
        hook = x.register_hook(lambda _: seen.append(_C._memory_use()[0] - before))
        grad(y.sum(), x, retain_graph=True)
        hook.remove()
        return held // 2**20, seen[0] // 2**20

    assert megabytes(plain)[0] == 32
    held, at_the_end = megabytes(checkpoint)
    assert held == 4
    assert at_the_end <= 7  # and the gradient, in two copies at most


def test_containers_keywords_autocast_and_higher_derivatives():
    layer, x = nn.Linear(3, 3), m.randn(2, 3, requires_grad=True)

    def block(parts, *, scale):
        parts.append(layer(parts[-1]).tanh())
        return {"sum": (sum(parts) * scale).sin(), "rest": [parts[-1].argmax(), "text"]}

    def derivatives(call):
        with m.autocast("cpu"):
            result = call(block, [x.exp()], scale=2)
        assert result["rest"][1] == "text"
        (first,) = grad(result["sum"].sum(), x, create_graph=True)
        return first, grad(first.square().sum(), [x, layer.weight])

    same(derivatives(checkpoint), derivatives(plain))
    assert not m.is_autocast_enabled("cpu")


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def penalty(x):
    inner = x.detach().sin().requires_grad_()
    return grad((inner.exp() * x).sum(), inner, create_graph=True)[0].sin()


@pytest.mark.parametrize(
    "block",
    [
        lambda x: Square.apply(x.sin()).sin(),
        lambda x: checkpoint(lambda x: nn.functional.dropout(x.sin()).sin(), x.exp()).exp(),
        lambda x: x.relu_().sin().sin(),
        lambda x: x.sin()[1:].mul_(2).sin(),
        penalty,
        m.compile(lambda x: nn.functional.dropout(x.sin()).sin()),
    ],
    ids=["function", "nested", "writes its input", "writes a view", "goes backward", "compiled"],
)
def test_any_code_can_be_a_checkpoint(block):
    def gradient(call):
        m.manual_seed(0)
        x = m.randn(9, requires_grad=True)
        y = call(block, x * 2).sum()
        return grad(y, x, retain_graph=True), grad(y, x)

    for _ in range(2):
        m.testing.assert_close(gradient(checkpoint), gradient(plain))


def test_the_function_runs_once_more_in_each_pass_and_is_then_released():
    x, calls = m.ones(2, requires_grad=True), []

    @contextlib.contextmanager
    def noting(name):
        calls.append(name)
        yield

    block = nn.Sequential(nn.Tanh(), nn.Tanh())
    y = checkpoint(block, x, context_fn=lambda: (noting("first"), noting("again"))).sum()
    alive = weakref.ref(block)
    del block
    y.backward()
    assert (calls, alive()) == (["first", "again"], None)
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_a_change_before_backward_raises_and_loses_nothing():
    block, x = stateful(), m.randn(8, 4)
    y, state = checkpoint(block, x).sum(), m.get_rng_state()
    buffers = [each.clone() for each in block.buffers()]
    block[2].eval()
    with pytest.raises(RuntimeError, match="did other operations"):
        y.backward()
    same((list(block.buffers()), m.get_rng_state()), (buffers, state))
    block[2].train()
    with m.no_grad():
        block[0].bias += 1  # which no node has saved
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_what_only_the_first_call_writes_stays_written():
    def gradient(call):
        x, shift, pending = m.ones(3, requires_grad=True), m.zeros(3), [True]

        def block(x):
            if pending and pending.pop():
                shift.copy_(x.detach() * 5)
            return nn.functional.dropout(x + shift, 0.1).sin()

        m.manual_seed(0)
        return grad(call(block, x).sum(), x), shift

    same(gradient(checkpoint), gradient(plain))


def test_a_long_chain_is_freed_without_recursion():
    y = m.ones(1, requires_grad=True)
    alive = weakref.ref(block := lambda x: x.sin().sin())
    for _ in range(30_000):
        y = checkpoint(block, y)
    del y, block
    assert alive() is None


@pytest.mark.parametrize("segments", [1, 2, 5])
def test_a_sequential_in_segments(segments):
    def call(block, x):
        return checkpoint_sequential(block, segments, x, use_reentrant=False)

    same(trained(call), trained(plain))
    m.testing.assert_close(trained(call, "step"), trained(plain))
    with pytest.raises(ValueError, match="from 1 to 5 segments"):
        checkpoint_sequential(stateful(), 6, m.ones(2, 4))
