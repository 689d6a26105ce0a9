"""Hooks, retain_grad and grad_fn. tests/parity compares their order with PyTorch's."""

import gc
import weakref

import pytest

import minigrad as m
from minigrad.autograd import Variable, grad


def leaf(*values):
    return m.tensor(values, dtype=m.float32, requires_grad=True)


def test_a_leafs_hooks_see_the_whole_gradient_until_they_are_removed():
    x = leaf(1)
    with x.register_hook(lambda g: g.clamp(max=4)):
        x.register_hook(lambda g: g * 10)
        assert grad(2 * x + 3 * x, x) == (40,)
    assert grad(2 * x + 3 * x, x) == (50,)


def test_a_hook_stays_with_the_old_value_and_retain_grad_moves_on():
    seen, y = [], leaf(1) * 1
    y.register_hook(lambda g: seen.append(g.item()))
    y.retain_grad()
    y.mul_(2)
    (3 * y).backward()
    assert seen == [6] and y.grad == 3 and y.retains_grad


def test_a_hook_may_remove_itself():
    x = leaf(1)
    handle = x.register_hook(lambda g: handle.remove() or -g)
    assert [grad(2 * x, x)[0].item() for _ in range(2)] == [-2, 2]


@pytest.mark.parametrize(
    ("hook", "error"),
    [
        (m.sum, RuntimeError),
        (m.Tensor.double, RuntimeError),
        (len, TypeError),
        (lambda g: g.unsqueeze_(0), RuntimeError),
        (lambda g: setattr(g, "data", g[:1]), RuntimeError),
    ],
)
def test_a_bad_hook_changes_no_gradient(hook, error):
    x, other = leaf(1, 2), leaf(1)
    x.register_hook(hook)
    with pytest.raises(error, match="hook"):
        (x + other).sum().backward()
    assert x.grad is None and other.grad is None


def test_hooks_need_a_gradient():
    for register in m.Tensor.retain_grad, lambda x: x.register_hook(print):
        with pytest.raises(RuntimeError, match="does not require a gradient"):
            register(m.ones(1))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_cycle_through_a_hook_is_collected(is_leaf):
    def make():
        x = leaf(1) if is_leaf else leaf(1) * 2
        x.register_hook(lambda g: g * x)
        return weakref.ref(x)

    tensor = make()
    gc.collect()
    assert tensor() is None


def test_backward_into_chosen_inputs():
    x, other = leaf(2), leaf(5)
    y = x * 3
    (y * other).backward(inputs=[x, y, y])
    assert x.grad == 15 and y.grad == 5 and other.grad is None
    with pytest.raises(RuntimeError, match="one or more"):
        (x * 2).backward(inputs=[])


def test_unused_inputs():
    x, unused = leaf(1), leaf(1, 2)
    assert grad(x * 2, unused, allow_unused=True) == (None,)
    assert grad(x * 2, unused, materialize_grads=True)[0].tolist() == [0, 0]


@pytest.mark.parametrize("wrap", [lambda f: f, m.compile])
def test_detach_in_place(wrap):
    def f(x, state):
        y = x * 2
        return grad(y.detach_() * x * state.detach_(), x)[0]

    x = leaf(3)
    state = x + 1
    assert wrap(f)(x, state) == 24 and state.is_leaf and not state.requires_grad
    with pytest.raises(RuntimeError, match="view"):
        (x * 2)[:1].detach_()


@pytest.mark.parametrize("wrap", [lambda f: f, m.compile])
def test_detach_in_place_undoes_what_the_call_did(wrap):
    w, total = leaf(2), m.zeros(1)

    @wrap
    def f(x):
        total.add_(w * x.requires_grad_())
        total.detach_(), x.detach_()
        return grad(total * w, w)[0]

    x = m.ones(1)
    assert [f(x).item() for _ in range(2)] == [2, 4]
    assert not total.requires_grad and not x.requires_grad


@pytest.mark.parametrize("wrap", [lambda f: f, m.compile])
def test_a_retained_input_gets_its_gradient_once(wrap):
    y = leaf(1) * 1
    y.retain_grad()
    wrap(lambda y: (y * 2).backward(inputs=y))(y)
    assert y.grad == 2


@pytest.mark.parametrize("wrap", [lambda f: f, m.compile])
def test_a_hooked_leaf_may_gain_a_history(wrap):
    x, w = leaf(1), leaf(2)
    x.register_hook(lambda g: -g)

    def f(x):
        y = x + 1
        x.requires_grad_(False).add_(w)
        y.backward()
        x.add_(w)

    wrap(f)(x)
    assert x == 5 and grad(x, w) == (2,)


def test_a_view_that_is_reshaped_in_place_stays_a_view():
    base, w = m.zeros(2, 2), leaf(1, 2)
    base[0].unsqueeze_(1).copy_(w[:, None])
    assert grad((base.sum() + w.sum()), w)[0].tolist() == [2, 2]


def test_grad_fn_shows_the_tape():
    x = leaf(1)
    y = x.exp()
    node = (y + x).grad_fn
    assert x.grad_fn is None and repr(node) == "<AddBackward0>"
    (first, _), (second, _) = node.next_functions
    assert first == y.grad_fn and type(first).__name__ == "ExpBackward0"
    assert second.name() == "AccumulateGrad" and second.variable is x


def test_variable_makes_a_leaf():
    x = Variable(m.ones(2), requires_grad=True)
    assert isinstance(x, Variable) and x.requires_grad and not Variable(x * 2).requires_grad
