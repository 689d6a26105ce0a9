"""Tensors print as PyTorch's do, to the character."""

import itertools

import numpy as np
import pytest
import torch

import minigrad

# PyTorch's name is shorter than ours, which would move the line breaks.
pytestmark = pytest.mark.usefixtures("same_names")

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
SHAPES = [(), (0,), (2, 0), (1,), (7,), (40,), (3, 11), (2, 1, 3, 2), (1001,), (5, 300), (8, 9, 20)]
OPTIONS = [
    {},
    {"precision": 8, "linewidth": 30},
    {"precision": 0},
    {"sci_mode": True},
    {"sci_mode": False},
    {"profile": "short"},
    {"threshold": 5, "edgeitems": 1},
    {"threshold": 5, "edgeitems": 0},
]


@pytest.fixture
def same_names(monkeypatch):
    monkeypatch.setattr("minigrad._data.package", lambda: "torch")  # as under the facade
    yield
    for library in (minigrad, torch):
        library.set_printoptions(profile="default")
        library.set_default_dtype(library.float32)


def samples(dtype):
    random = np.random.default_rng(0)
    for shape in SHAPES:
        if "float" not in dtype:
            yield random.integers(-150, 150, shape).astype(dtype)
            continue
        for scale in (1e-6, 1, 300, 1e9):
            yield np.asarray(random.normal(size=shape) * scale).astype("f")
        yield np.asarray(random.uniform(1, 20, shape)).astype("f")
        yield np.asarray(random.integers(-20, 20, shape), "f")
        yield np.asarray(random.choice([0, -0.0, 1.5, np.nan, np.inf, -np.inf], shape))
        yield np.asarray(random.choice([0, np.nan, -np.inf], shape))
        yield np.asarray(random.choice([1.0, 1000, np.inf], shape))
        yield np.asarray(random.choice([1.0, 1001], shape))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_values(options):
    for library in (minigrad, torch):
        library.set_printoptions(**options)
    for dtype in ["int64", "float32"] if options else DTYPES:
        for array in samples(dtype):
            ours, theirs = (m.tensor(array).to(getattr(m, dtype)) for m in (minigrad, torch))
            assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(
    "code",
    [
        "x.requires_grad_()",
        "x.double().requires_grad_()",
        "x.requires_grad_() + 1",
        "x.requires_grad_().double() * 2",
        "m.nn.Parameter(x)",
        "m.nn.Parameter(x, requires_grad=False)",
        "type('Tagged', (m.Tensor,), {})(x)",
        "f'{x} {x.sum():.3f} {x.long().sum():4d} {x.sum()}'",
    ],
)
def test_notes(code):
    for default, count in itertools.product(["float32", "float64"], range(24)):
        texts = []
        for m in (minigrad, torch):
            m.set_default_dtype(getattr(m, default))
            texts.append(repr(eval(code, {"m": m, "x": m.arange(count).float() / 4})))
        assert texts[0] == texts[1]
