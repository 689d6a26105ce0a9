"""The results of a compiled call go backward by a plan, and behave as if they had eager's tape."""

import copy
import gc
import weakref

import numpy as np
import pytest
from static.agreement import assert_same

import minigrad as mg
from minigrad import nn
from minigrad.autograd import grad


class Net(nn.Module):
    """Its results depend on each other, share memory, and have parts of their own."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.side = nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(3, 2)

    def forward(self, x):
        features = self.body(x).tanh()
        first, second = (self.head(features) * 2).chunk(2, -1)
        return features, first, second, self.side(x).exp()


def plain_backward(x, features, first, second, side):
    (first.sum() + side.sum()).backward()


def two_passes_through_separate_parts(x, features, first, second, side):
    side.sum().backward()
    first.sum().backward()


def a_retained_graph(x, features, first, second, side):
    first.sum().backward(retain_graph=True)
    (second * side).sum().backward()


def a_second_pass_through_a_freed_part(x, features, first, second, side):
    first.sum().backward()
    second.sum().backward()


def a_gradient_for_a_result(x, features, first, second, side):
    return grad((first + features).sum(), [features, x])


def a_hook_and_a_retained_gradient(x, features, first, second, side):
    loss = first.sum() + features.sum()
    features.register_hook(lambda g: g * 3)
    features.retain_grad()
    loss.backward()
    return [features.grad]


def a_gradient_penalty(x, features, first, second, side):
    (slope,) = grad(first.sum(), x, create_graph=True)
    inner = grad(slope.square().sum(), features, retain_graph=True)
    slope.square().sum().backward()
    return inner


def a_write_to_one_of_two_views(x, features, first, second, side):
    first.mul_(second.clone())
    (first + second).sum().backward()


def a_write_to_a_saved_result(x, features, first, second, side):
    features.add_(1)
    side.sum().backward()
    first.sum().backward()


def a_write_to_a_saved_argument(x, features, first, second, side):
    x.detach().zero_()
    first.sum().backward()


def only_some_inputs(x, features, first, second, side):
    first.sum().backward(inputs=[x])


def the_names_of_the_nodes(x, features, first, second, side):
    raise RuntimeError([type(y.grad_fn).__name__ for y in (features, side)], str(first.grad_fn))


@pytest.mark.parametrize(
    "use", [f for name, f in list(globals().items()) if name[0].islower() and "_" in name[1:-1]
            and getattr(f, "__module__", None) == __name__],
)  # fmt: skip
def test_results_behave_as_eagers(use):
    def outcome(model):
        seen = {}
        for call in range(2):
            x = mg.linspace(-1, call, 6, dtype=mg.float64).view(2, 3).clone().requires_grad_()
            try:
                seen |= {(call, i): y for i, y in enumerate(use(x, *model(x)) or ())}
            except RuntimeError as error:
                seen[call, "error"] = str(error)
            seen[call, "x"] = x.grad
        return seen | {name: p.grad for name, p in model.named_parameters()}

    model = Net().double()
    compiled = mg.compile(copy.deepcopy(model), fullgraph=True)
    assert_same(outcome(compiled), outcome(model))
    assert compiled.program._recording.builder.plan_count() == 1


def test_forward_and_backward_are_one_plan_each(monkeypatch, capfd):
    monkeypatch.setenv("MINIGRAD_DEBUG", "dump")
    model = mg.compile(nn.LSTM(3, 4))
    for _ in range(3):
        model(mg.ones(5, 2, 3))[0].sum().backward()
    assert capfd.readouterr().err.count("plan: ") == 2


def test_a_cell_in_an_eager_loop():
    def gradients(cell):
        state = mg.zeros(2, 4, dtype=mg.float64)
        for step in range(5):
            state = cell(mg.full((2, 3), step / 5, dtype=mg.float64), state)
        state.sum().backward()
        return {name: p.grad for name, p in cell.named_parameters()}

    cell = nn.GRUCell(3, 4).double()
    assert_same(gradients(mg.compile(copy.deepcopy(cell), fullgraph=True)), gradients(cell))


def test_a_result_that_views_an_argument_follows_it():
    def outcome(f):
        w = mg.ones(4, requires_grad=True)
        whole = w * 2
        f(whole[1:]).mul_(5)
        return grad(whole.sum(), w)[0].tolist()

    assert outcome(mg.compile(lambda x: x[1:], fullgraph=True)) == outcome(lambda x: x[1:])


def test_backward_frees_what_was_saved():
    w, array = mg.ones(3, dtype=mg.float64, requires_grad=True), np.ones(3)
    loss = mg.compile(lambda x: (x * w).sum(), fullgraph=True)(mg.from_numpy(array))
    array = weakref.ref(array)
    gc.collect()
    assert array() is not None
    loss.backward()
    assert array() is None


def test_a_step_that_differentiates_by_a_leaf_of_its_own_is_planned():
    layer = nn.Linear(1, 1)

    @mg.compile(fullgraph=True)
    def step(x):
        x = x.clone().requires_grad_()
        grad(layer(x).tanh().sum(), x, create_graph=True)[0].sum().backward()

    step(mg.ones(2, 1))
    assert step.program._recording.builder.plan_count() == 1


def test_a_cell_with_large_weights_in_an_eager_loop():
    def gradient(layer):
        state = mg.ones(2, 400, dtype=mg.float64)
        for _ in range(4):
            state = layer(state).tanh()
        return grad(state.sum(), layer.weight)[0]

    layer = nn.Linear(400, 400).double()
    assert_same(gradient(mg.compile(layer, fullgraph=True)), gradient(layer))


def test_a_saved_tensor_that_the_function_overwrites_is_named_as_the_cause():
    def function(x, w):
        z = x * 1
        return z.copy_(z @ w)

    x, w = (mg.randn(4, 4, requires_grad=True) for _ in range(2))
    for form in function, mg.compile(function):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            form(x, w).sum().backward()
