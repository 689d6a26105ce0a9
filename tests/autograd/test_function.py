"""autograd.Function in eager mode. test_rules_in_programs.py has the other modes."""

import gc
import weakref

import pytest

import minigrad as m
from minigrad import _C
from minigrad.autograd import Function, grad, gradcheck, gradgradcheck
from minigrad.autograd.function import once_differentiable
from minigrad.autograd.functional import hessian, jacobian


def leaf(*values):
    return m.tensor(values, dtype=m.float64, requires_grad=True)


def function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Power(Function):
    @staticmethod
    def forward(x, n=3):
        return x**n

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], None)
        ctx.n = inputs[1]

    @staticmethod
    def backward(ctx, g):
        x, nothing = ctx.saved_tensors
        return g * ctx.n * Power.apply(x, n=ctx.n - 1), nothing


@pytest.mark.parametrize("apply", [Exp.apply, Power.apply])
def test_both_styles_have_second_derivatives(apply):
    assert gradcheck(apply, leaf(1, 2)) and gradgradcheck(apply, leaf(1, 2))


def test_gradcheck_finds_a_wrong_rule_and_leaves_the_input_alone():
    wrong, x = function(lambda ctx, x: x * x, lambda ctx, g: g), leaf(0.1, 2)
    assert not gradcheck(wrong, x, raise_exception=False)
    assert not gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    with pytest.raises(RuntimeError, match="Jacobian mismatch"):
        gradcheck(wrong, (x,))
    assert x.tolist() == [0.1, 2] and x.grad is None


def test_gradgradcheck_finds_a_backward_that_is_off_the_tape():
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x

    square = function(forward, lambda ctx, g: g * ctx.slope)
    assert gradcheck(square, leaf(3)) and not gradgradcheck(square, leaf(3), raise_exception=False)


@pytest.mark.parametrize("materializes", [True, False])
def test_results_of_every_kind(materializes):
    seen = []

    def forward(ctx, x, y, k):
        assert ctx.needs_input_grad == (True, False, False) and not m.is_grad_enabled()
        ctx.set_materialize_grads(materializes)
        ctx.mark_non_differentiable(constant := x + y)
        return x * k, x * 5, constant, x.long(), "text"

    def backward(ctx, *grads):
        seen.extend(g if g is None else g.tolist() for g in grads)
        return grads[1] * 5, None, None

    x = leaf(1)
    results = function(forward, backward)(x, m.ones(1), 2)
    assert [r.requires_grad for r in results[:4]] == [True, True, False, False]
    results[1].backward()
    blank = [0] if materializes else None
    assert seen == [blank, [1], blank, blank, None] and x.grad == 5


def test_saved_tensors_are_checked_and_freed():
    y = Exp.apply(leaf(1))
    y.backward()
    with pytest.raises(RuntimeError, match="Exp saved are gone"):
        y.backward()
    y = Exp.apply(leaf(1)).add_(1)
    with pytest.raises(RuntimeError, match="Exp saved has been modified"):
        y.backward()


def test_a_returned_argument_keeps_its_own_history():
    x = leaf(1, -2)
    y = function(lambda ctx, x: x, lambda ctx, g: -g)(x)
    (y.relu_() + 3 * x).sum().backward()
    assert x.is_leaf and x.tolist() == [1, -2] and x.grad.tolist() == [2, 3]


def test_a_dirty_argument_gets_the_history():
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    exp_ = function(forward, Exp.backward)

    def through_a_view(x):
        y = x * 2
        part = y[1:]
        assert exp_(part) is part
        return y

    assert gradcheck(through_a_view, leaf(1, 0.5)) and gradgradcheck(through_a_view, leaf(1, 0.5))
    with pytest.raises(RuntimeError, match="leaf"):
        exp_(leaf(1))


def test_changing_the_gradient_in_place_changes_no_other():
    x, seed = leaf(1), m.ones(1, dtype=m.float64)
    (function(lambda ctx, x: x + 0, lambda ctx, g: g.mul_(5))(x) + x).backward(seed)
    assert x.grad == 6 and seed == 1


def test_backward_may_go_backward():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, g):
        with m.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return grad(x.sin(), x, g)

    assert gradcheck(function(forward, backward), leaf(1, 2))


def test_once_differentiable():
    x = leaf(2)
    y = function(Exp.forward, once_differentiable(Exp.backward))(x)
    (slope,) = grad(y * y, x, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        slope.backward()


@pytest.mark.parametrize(
    ("backward", "error"),
    [
        (lambda ctx, g: g, RuntimeError),
        (lambda ctx, g: (g, g), RuntimeError),
        (lambda ctx, g: (g, None, g), RuntimeError),
        (lambda ctx, g: (g[:1], None), RuntimeError),
        (lambda ctx, g: (1.0, None), TypeError),
        (lambda ctx, g: {}[0], KeyError),
        (Function.backward, NotImplementedError),
    ],
)
def test_a_bad_backward_changes_no_gradient(backward, error):
    x = leaf(1, 2)
    with pytest.raises(error):
        (function(lambda ctx, x, k: x * k, backward)(x, 2) + x).sum().backward()
    assert x.grad is None and m.is_grad_enabled()


def test_counting_references_frees_everything():
    def forward(ctx, x):
        ctx.result = Exp.forward(ctx, x)
        contexts.append(weakref.ref(ctx))
        return ctx.result

    contexts, x, apply = [], m.ones(10_000, requires_grad=True), function(forward, Exp.backward)
    gc.collect()
    gc.disable()
    try:
        before = _C._memory_use()[0]
        grad(apply(apply(x)).sum(), x, create_graph=True)
        assert _C._memory_use()[0] == before and [ctx() for ctx in contexts] == [None, None]
    finally:
        gc.enable()


def test_a_long_chain_of_contexts_needs_no_deep_stack():
    def forward(ctx, x):
        ctx.x = x
        return x + 1

    x = y = leaf(0)
    apply = function(forward, lambda ctx, g: g)
    for _ in range(20_000):
        y = apply(y)
    assert grad(y, x) == (1,)
    del y


def test_jacobian_and_hessian():
    x, y = m.tensor([1.0, 2]), m.tensor(3.0)
    assert jacobian(lambda x: x * x, x).tolist() == [[2, 0], [0, 4]]
    assert [j.tolist() for j in jacobian(m.mul, (x, y))] == [[[3, 0], [0, 3]], [1, 2]]
    assert hessian(lambda x: (x**3).sum(), x).tolist() == [[6, 0], [0, 12]]
    assert m.compile(lambda x: hessian(lambda x: x[0] * x[1], x))(x).tolist() == [[0, 1], [1, 0]]
