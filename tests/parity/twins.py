"""Builds a module in both frameworks from one line of code, and compares what they compute."""

import numpy as np
import torch

import minigrad


def twins(code):
    """The module in minigrad and in PyTorch: in float64, and with the same random weights."""
    torch.manual_seed(0)
    ours, theirs = (eval(code, {"m": m, "nn": m.nn}).double() for m in (minigrad, torch))
    for parameter in theirs.parameters():
        torch.nn.init.uniform_(parameter, -0.7, 0.7)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [] if value is None else [value]


def results_and_gradients(m, module, call):
    """`call` is a line of code over the module `f`. In it, `x(2, 3)` is a random input."""
    rng, leaves = np.random.default_rng(0), list(module.parameters())

    def x(*shape):
        leaves.append(m.tensor(rng.normal(size=shape), requires_grad=True))
        return leaves[-1]

    names = {"m": m, "nn": m.nn, "f": module, "x": x, **vars(m.nn.utils.rnn)}
    results = tensors_in(eval(call, names))
    sum((y * m.tensor(rng.normal(size=tuple(y.shape)))).sum() for y in results).backward()
    return [y.detach().numpy() for y in (*results, *(leaf.grad for leaf in leaves))]


def assert_same_behaviour(code, call):
    ours, theirs = twins(code)
    got = results_and_gradients(minigrad, ours, call)
    for a, b in zip(got, results_and_gradients(torch, theirs, call), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9, equal_nan=False, strict=True)


def assert_same_error(code):
    errors = []
    for m in minigrad, torch:
        try:
            eval(code, {"m": m, "nn": m.nn, "x": m.ones, **vars(m.nn.utils.rnn)})
        except Exception as error:
            errors.append(type(error))
    assert len(errors) == 2 and errors[0] is errors[1], errors


def assert_same_start(code):
    """The same names and shapes, and initial values of the same spread."""
    minigrad.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (eval(code, {"nn": m.nn}) for m in (minigrad, torch))
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    for (name, a), (other, b) in zip(
        ours.named_parameters(), theirs.named_parameters(), strict=True
    ):
        assert (name, tuple(a.shape)) == (other, tuple(b.shape))
        a, b = a.detach().numpy(), b.detach().numpy()
        np.testing.assert_allclose(np.mean(a**2), np.mean(b**2), 9 / a.size**0.5, err_msg=name)
