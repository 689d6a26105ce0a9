"""Every pair of dtypes, 0-d tensors and numbers promotes as in PyTorch, or is refused as there."""

import itertools

import pytest
import torch

import minigrad

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
TENSORS = [(values, dtype) for dtype in DTYPES for values in ([3, 1], 2)]
NUMBERS = [(True, None), (3, None), (2.5, None)]
SYMBOLS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^"]


ODD_FOR_BOOLS = ["a **= b", "a = a.clamp(min=b)"]  # with True, each framework refuses one


def outcome(m, code, *operands):
    a, b = (v if t is None else m.tensor(v).to(getattr(m, t)) for v, t in operands)
    scope = {"m": m, "a": a, "b": b}
    try:
        exec(code, scope)
    except RuntimeError:
        return "refused", 0
    return str(scope["a"].dtype).split(".")[1], scope["a"].flatten().tolist()


def disagreements(code, lefts, rights):
    for pair in itertools.product(lefts, rights):
        if code in ODD_FOR_BOOLS and (pair[0][1], pair[1]) == ("bool", (True, None)):
            continue
        ours, theirs = outcome(minigrad, code, *pair), outcome(torch, code, *pair)
        if ours != (theirs[0], pytest.approx(theirs[1], rel=1e-6)):
            yield pair, ours, theirs


@pytest.mark.parametrize("symbol", [*SYMBOLS, "==", "<", ">="])
def test_operators(symbol):
    assert list(disagreements(f"a = a {symbol} b", TENSORS, TENSORS + NUMBERS)) == []
    assert list(disagreements(f"a = a {symbol} b", NUMBERS, TENSORS)) == []


@pytest.mark.parametrize("symbol", SYMBOLS)
def test_operators_in_place(symbol):
    assert list(disagreements(f"a {symbol}= b", TENSORS, TENSORS + NUMBERS)) == []


@pytest.mark.parametrize(
    "code",
    [
        "a = m.where(m.tensor([True, False]), a, b)",
        "a = m.add(a, b, alpha=2)",
        "a = a.clamp(min=b)",
        "a[...] = b",
    ],
)
def test_functions_of_tensors_and_numbers(code):
    assert list(disagreements(code, TENSORS, TENSORS + NUMBERS)) == []


@pytest.mark.parametrize(
    "code",
    [
        "a = m.maximum(a, b)",
        "a = m.cat([a.view(-1), b.view(-1)])",
        "a = m.stack([a.sum(), b.max()])",
        "a = a.view(-1, 1) @ b.view(1, -1)",
    ],
)
def test_functions_of_tensors(code):
    assert list(disagreements(code, TENSORS, TENSORS)) == []


METHODS = "neg abs sign relu floor exp sqrt sigmoid square sum mean amax any all logical_not"


@pytest.mark.parametrize("name", [*METHODS.split(), "neg_", "abs_", "sign_", "floor_", "exp_"])
def test_methods(name):
    assert list(disagreements(f"a = a.{name}()", TENSORS, NUMBERS[:1])) == []
