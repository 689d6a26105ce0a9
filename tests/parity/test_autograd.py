"""Hooks run in PyTorch's order, with PyTorch's gradients."""

import pytest
import torch

import minigrad


def spy(log, name, tensor, scale=1):
    tensor.register_hook(lambda g: log.append((name, g.tolist())) or g * scale)
    return tensor


def layers(t, log):
    a, b = (spy(log, name, t.tensor([2.0, 3], requires_grad=True), 2) for name in "ab")
    hidden = spy(log, "hidden", a * a, 3)
    hidden.retain_grad()
    spy(log, "again", hidden, 5)
    spy(log, "loss", (hidden * b).sum()).backward()
    return a.grad, b.grad, hidden.grad


def writes(t, log):
    x = t.tensor([2.0, 3], requires_grad=True)
    y = spy(log, "before", x * 2, 2)
    y.retain_grad()
    y.mul_(3)
    spy(log, "between", y)
    y[:1].mul_(5)
    (y * y).sum().backward()
    return x.grad, y.grad


def goals(t, log):
    x, other = (spy(log, name, t.tensor([2.0], requires_grad=True), 2) for name in ("x", "other"))
    y = spy(log, "y", x * 3, 5)
    y.retain_grad()
    found = t.autograd.grad(y * other, [y], retain_graph=True)
    (y * other).backward(inputs=[x, y])
    return *found, x.grad, y.grad


def second_order(t, log):
    x = t.tensor([2.0], requires_grad=True)
    y = spy(log, "y", x * x, 3)
    (slope,) = t.autograd.grad(y * y, x, create_graph=True)
    return slope, *t.autograd.grad(slope, x)


@pytest.mark.parametrize("case", [layers, writes, goals, second_order])
def test_hooks(case):
    def run(t):
        log = []
        return [grad.tolist() for grad in case(t, log)], log

    assert run(minigrad) == run(torch)
