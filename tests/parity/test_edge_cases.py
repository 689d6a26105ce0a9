"""Each line of edge_cases.txt gives PyTorch's result, or raises the exception that it raises."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import minigrad

LINES = Path(__file__).with_name("edge_cases.txt").read_text().splitlines()


def names(m):
    """What the lines may use: x floats, i integers, u bytes, b a mask, c channels-last images."""

    def g(function, values):
        leaf = m.tensor(values, requires_grad=True)
        return m.autograd.grad(function(leaf).sum(), leaf)

    i, c = m.arange(6).view(2, 3), m.arange(96.0).view(2, 4, 4, 3).permute(0, 3, 1, 2)
    tensors = dict(x=i.float(), i=i, u=i.byte(), b=i > 2, c=c)
    modules = dict(m=m, nn=m.nn, F=m.nn.functional, np=np)
    return {**tensors, **modules, "T": m.tensor, "g": g, "nan": math.nan, "inf": math.inf}


def describe(result):
    if isinstance(result, tuple | list):
        return [describe(item) for item in result]
    if not isinstance(result, minigrad.Tensor | torch.Tensor):
        return result
    array = result.detach().numpy()
    strides = [s for s, size in zip(array.strides, array.shape, strict=True) if size > 1]
    values = [f"{value:.4g}" for value in array.ravel().tolist()]
    return array.dtype, array.shape, strides if array.size else [], values


def outcome(m, line):
    *statements, last = line.split("; ")
    scope = names(m)
    try:
        exec("\n".join(statements), scope)
        return describe(eval(last, scope))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return type(error)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("line", LINES)
def test_edge_case(line):
    assert outcome(minigrad, line) == outcome(torch, line)
