"""Hooks, containers, state dicts, initializers and weight norms behave as PyTorch's do."""

import numpy as np
import pytest
import torch
from parity.test_layers import assert_same_distribution, in_both
from parity.twins import assert_same_behaviour, assert_same_error, twins

import minigrad


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def hooked_run(m, needs_gradient):
    class Pair(m.nn.Module):
        def forward(self, x, factor, y, offset=0):
            return x * y * factor + offset, "text", y + weight, y * 2

    def logged(name, result=lambda *args: None):
        def hook(module, *args):
            log.append([name, plain(args)])
            return result(*args)

        return hook

    log, f, weight = [], Pair(), m.ones(2, requires_grad=True)
    f.register_forward_pre_hook(logged("a", lambda args: (args[0] + 1, *args[1:])))
    f.register_forward_pre_hook(
        logged("b", lambda args, kwargs: (args, {"offset": 5})), prepend=True, with_kwargs=True
    )
    f.register_forward_hook(logged("c", lambda args, y: (y[0] * 3, *y[1:])))
    f.register_forward_hook(logged("d"), with_kwargs=True, prepend=True)
    f.register_forward_hook(logged("removed")).remove()
    f.register_full_backward_pre_hook(logged("e", lambda g: (*g[:2], g[2] * 7, g[3])))
    f.register_full_backward_hook(logged("f"))
    if needs_gradient:
        f.register_full_backward_hook(logged("g", lambda g, _: (g[0] * 2, None, g[2])), True)
    x, y = (m.tensor([k, 2.0], requires_grad=needs_gradient) for k in (3, 4))
    results = f(x, 2, y)
    (results[0] + results[2]).sum().backward()
    return log, plain([x.grad, y.grad, weight.grad])


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("needs_gradient", [True, False])
def test_hooks_see_and_change_the_same_values(needs_gradient):
    assert hooked_run(minigrad, needs_gradient) == hooked_run(torch, needs_gradient)


@pytest.mark.parametrize(
    "code",
    [
        "c = nn.Sequential(A, B, C); del c[1]",
        "c = nn.Sequential(A, B, C); c.insert(-1, A); c.pop(0)",
        "c = 2 * (nn.Sequential(A) + nn.Sequential(B)); c += nn.Sequential(C); c = c[1:]",
        "c = nn.ModuleList([A, B]) + [C, C]; c[0] = B; c += [A]",
        "c = nn.ModuleList([A, B, C, A]); del c[::2]; c.insert(0, C); c = c[1:]",
        "c = nn.ModuleDict({'b': A, 'a': B}); c.update([('c', C)]); c.pop('a'); c['b'] = C",
        "c = nn.ModuleDict({'b': A}); c.clear(); c['x'] = nn.Sequential(B)",
        "c = nn.Sequential(A, nn.Sequential(B)); c.set_submodule('1.0', c.get_submodule('0'))",
    ],
)
def test_containers_of_modules(code):
    found = []
    for m in minigrad, torch:
        names = {"nn": m.nn, "A": m.nn.Tanh(), "B": m.nn.Sigmoid(), "C": m.nn.Linear(1, 2)}
        exec(code, names)
        paths = [path for path, _ in names["c"].named_modules(remove_duplicate=False)]
        found.append((repr(names["c"]), paths, len(names["c"])))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "code",
    [
        "nn.ParameterList([m.ones(1), nn.Parameter(m.ones(2))]).append(m.ones(3))[1:]",
        "nn.ParameterDict({'b': m.ones(1), 'a': nn.Parameter(m.ones(2), False)})",
        "nn.ParameterDict([('b', m.ones(1)), ('a', m.ones(2))]).copy()",
    ],
)
def test_containers_of_parameters(code):
    ours, theirs = (
        [(name, p.tolist(), p.requires_grad) for name, p in container.named_parameters()]
        for container in in_both(code)
    )
    assert ours == theirs


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_state_dict_of_pytorch_loads_as_it_is(dtype, assign):
    ours, theirs = twins("nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))")
    state = theirs.to(getattr(torch, dtype)).state_dict(keep_vars=True)
    assert repr(ours.load_state_dict(state, assign=assign)) == "<All keys matched successfully>"
    assert plain(list(ours.state_dict().values())) == plain(list(state.values()))
    assert ours[0].weight.dtype is getattr(minigrad, dtype if assign else "float64")


@pytest.mark.parametrize(
    "code",
    [
        "trunc_normal_(x)",
        "trunc_normal_(x, std=0.02)",
        "trunc_normal_(x, 1, 2, 2, 5)",
        "orthogonal_(x, 2)",
        "sparse_(x.flatten(1), 0.33)",
    ],
)
def test_random_initializers(code):
    assert_same_distribution(*in_both(f"(lambda x: {code})(m.empty(200, 50, 3, 2))"))


@pytest.mark.parametrize(
    "code", ["eye_(m.empty(2, 3))", "dirac_(m.empty(6, 2, 3, 4), 2)", "dirac_(m.empty(2, 3, 3))"]
)
def test_fixed_initializers(code):
    np.testing.assert_array_equal(*(x.numpy() for x in in_both(code)), strict=True)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("weight_norm(nn.Conv2d(2, 3, 2))", (2, 2, 3, 3)),
        ("weight_norm(nn.Linear(2, 3), dim=1)", (4, 2)),
        ("weight_norm(nn.utils.weight_norm(nn.Linear(2, 3), 'bias', None))", (4, 2)),
        ("remove_weight_norm(nn.utils.weight_norm(nn.Linear(2, 3)))", (4, 2)),
        ("spectral_norm(nn.Conv2d(2, 3, 2))", (2, 2, 3, 3)),
        ("spectral_norm(nn.ConvTranspose2d(2, 3, 2), n_power_iterations=2)", (2, 2, 3, 3)),
        ("spectral_norm(nn.Linear(2, 3)).eval()", (4, 2)),
    ],
)
def test_weight_norms(code, shape):
    assert_same_behaviour(f"nn.utils.{code}", f"[f(x{shape}), f(x{shape}), f.weight, *f.buffers()]")


@pytest.mark.parametrize(
    "code",
    [
        "nn.Sequential(3)",
        "nn.Sequential()[0]",
        "nn.Sequential() * 0",
        "nn.ModuleList([nn.Tanh()])['0']",
        "nn.ModuleList([nn.Tanh()])(x(1))",
        "nn.ModuleDict()['a']",
        "nn.ModuleDict({'a.b': nn.Tanh()})",
        "nn.ModuleDict({'train': nn.Tanh()})",
        "nn.ModuleDict({1: nn.Tanh()})",
        "nn.Linear(1, 1).get_submodule('weight')",
        "nn.Linear(1, 1).get_parameter('a.weight')",
        "nn.Linear(1, 1).get_buffer('weight')",
        "nn.Linear(1, 1).register_buffer('weight', x(1))",
        "nn.Linear(1, 1).register_buffer('a', 1)",
        "nn.Linear(1, 1).to(m.int64)",
        "nn.Linear(1, 1).type(m.int64)",
        "nn.Linear(1, 1).load_state_dict([])",
        "nn.init.orthogonal_(x(3))",
        "nn.init.eye_(x(3))",
        "nn.init.dirac_(x(3, 3, 3), 2)",
        "nn.init.calculate_gain('leaky_relu', 'a')",
        "nn.utils.spectral_norm(nn.utils.spectral_norm(nn.Linear(1, 1)))",
        "nn.utils.remove_weight_norm(nn.Linear(1, 1))",
    ],
)
def test_errors(code):
    assert_same_error(code)
