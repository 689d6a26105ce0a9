"""No argument crashes or hangs the interpreter, and errors say what was wrong."""

import inspect
import itertools
import random
import re
import warnings

import numpy as np
import pytest

import minigrad as m
from minigrad import nn
from minigrad._system.lacking import present
from minigrad.nn import functional as F

CLEAR = (RuntimeError, TypeError, ValueError, IndexError, MemoryError, BufferError, AssertionError)
# What a function that is written in Python may say of an argument of the wrong type.
PYTHONS_OWN = (AttributeError, ArithmeticError)
CALLS = 60  # per function and number of arguments


def tensors():
    x = m.arange(6.0).view(2, 3)
    return [
        *(x, x.t() > 2, x.long(), x[0].byte(), x.double().requires_grad_(), x[0, 1], m.tensor(-1)),
        *(m.zeros(0), m.zeros(2, 0, 3), m.zeros(0, 0, dtype=m.int64), m.zeros(0, 1, 2, 2)),
        *(m.ones(2, 1, 4, 4), m.ones(1, 1, 2, 2), m.ones(1, 0, 2, 2), m.ones((1,) * 64)),
        *(m.tensor([0, 2**62]), m.tensor([[-(2**63)]]), m.tensor([1, 0]), x[:1].expand(2, 3)),
    ]


def others():
    endless = []
    endless.append(endless)
    return [
        *(0, 1, 2, -1, -3, 64, 2**55, 2**62, 2**63 - 1, -(2**62) - 1, -(2**63), 2**64, True),
        *(0.5, -1e300, float("nan"), float("inf"), 1j, None, "x", b"x", ..., object(), endless),
        *((), (1, 1), (0, -1), (2**40, 2**40), (0, 2**62), [1] * 65, [None], range(2**50)),
        *(slice(-(2**70), 2**70, 2**70), slice(None, None, -1), np.int64(1), np.ones(3), m.int8),
    ]


def public_callables():
    unsafe_to_repeat = re.compile(r"_|set_(num|default|print|float32)|use_|compile|cond|while_loop")
    for owner in (m, F, nn.init, m.linalg):
        for name in getattr(owner, "__all__", None) or dir(owner):
            if inspect.isroutine(getattr(owner, name)) and not unsafe_to_repeat.match(name):
                yield f"{owner.__name__}.{name}", getattr(owner, name)
    yield "Tensor", m.Tensor
    for name in present(m.Tensor, dir(m.Tensor)):
        method = getattr(m.Tensor, name)
        is_new = not name.startswith("_") and getattr(m, name, None) is not method
        if callable(method) and (is_new or re.search("item|contains|ipow", name)):
            yield f"Tensor.{name}", method


FUNCTIONS = dict(public_callables())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_arguments_give_a_result_or_a_clear_exception(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for save()
    rng, firsts, rest = random.Random(name), tensors(), others()
    pools = [firsts, rest[:5], rest]
    calls = [(x,) for x in (firsts if name.startswith("Tensor.") else firsts + rest)]
    for count, _ in itertools.product((1, 2, 3, 4), range(CALLS)):
        calls.append((rng.choice(firsts), *(rng.choice(rng.choice(pools)) for _ in range(count))))
    for args in calls:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # of mse_loss, about shapes
                warnings.filterwarnings("ignore", "elementwise comparison")  # of NumPy 1.24
                result = FUNCTIONS[name](*args)
            if isinstance(result, m.Tensor) and result.requires_grad and result.numel() < 1000:
                result.sum().backward()
        except CLEAR:
            pass
        except FileNotFoundError:
            assert name == "minigrad.load"
        except PYTHONS_OWN:
            assert inspect.isfunction(inspect.unwrap(FUNCTIONS[name])), args


@pytest.mark.parametrize("setting", ["kernel_size", "stride", "padding", "dilation", "groups"])
@pytest.mark.parametrize("value", [-1, 0, 9, 2**20, 2**29 - 1, 2**31, 2**63 - 1, (1, 2**28)])
def test_extreme_windows_work_or_are_refused(setting, value):
    x, weight = m.ones(1, 1, 4, 4, requires_grad=True), m.ones(1, 1, 1, 1, requires_grad=True)
    options = {setting: value} | ({"stride": value} if setting == "padding" else {})
    for call in (
        lambda: F.conv2d(x, weight, **options),
        lambda: F.max_pool2d(x, **{"kernel_size": 1, **options}),
    ):
        try:
            y = call()
        except (RuntimeError, TypeError) as error:
            assert "2d" in str(error)
        else:
            (grad,) = m.autograd.grad(y.sum(), x)
            assert grad.sum() == y.sum()


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("x + m.ones(2)", RuntimeError, "add: cannot broadcast (2, 3) with (2,)"),
        ("x.mul_(m.ones(2, 2, 3))", RuntimeError, "mul_: cannot broadcast (2, 2, 3) to (2, 3)"),
        ("i.add_(0.5)", RuntimeError, "add_: a float32 result cannot be stored in a int64"),
        ("i.add(i, alpha=0.5)", RuntimeError, "add: alpha must be an integer"),
        ("1 - (x > 0)", RuntimeError, "sub: not defined for bool"),
        ("i.pow_(-1)", RuntimeError, "pow: a int64 tensor cannot be raised to the power -1"),
        ("i // 0", RuntimeError, "floor_divide: ZeroDivisionError"),
        ("m.where(x > 0, i.byte(), 300)", RuntimeError, "where: 300 does not fit"),
        ("x @ x", RuntimeError, "matmul: cannot multiply (2, 3) by (2, 3): inner sizes 3 and 2"),
        ("x @ x.t().double()", RuntimeError, "got float32 (2, 3) and float64 (3, 2)"),
        ("x.view(4)", RuntimeError, "view: cannot arrange the 6 elements of (2, 3) as (4,)"),
        ("x.t().view(6)", RuntimeError, "use reshape()"),
        ("x.expand(3, 3)", RuntimeError, "expand: cannot expand (2, 3) to (3, 3)"),
        ("x[:1].expand(2, 3).add_(1)", RuntimeError, "share one address"),
        ("x.sum(2)", IndexError, "sum: dimension 2 is out of range"),
        ("x[:0].max()", RuntimeError, "(0, 3) has no element"),
        ("x.max(keepdim=True)", TypeError, "max: keepdim needs a dimension"),
        ("x.narrow(1, 4, 0)", IndexError, "narrow: start 4 is out of range"),
        ("x[2**63 - 1]", IndexError, "out of range for dimension 0 of size 2"),
        ("x[:, [3]]", IndexError, "index 3 is out of range for dimension 1 of size 3"),
        ("x[0, 0, 0]", IndexError, "too many indices for a tensor of shape (2, 3)"),
        ("x[[0, 1], [0, 1, 2]]", IndexError, "index: cannot broadcast (2,) with (3,)"),
        ("x[[0]] = m.ones(2)", RuntimeError, "values of shape (2,) to a selection of shape (1, 3)"),
        ("x.gather(0, i)", RuntimeError, "gather: index 2 is out of range"),
        ("x.index_select(0, i[0])", IndexError, "index_select: index 2 is out of range"),
        ("x.fill_(x)", RuntimeError, "fill_: expected a 0-d value, got shape (2, 3)"),
        ("m.cat([x, x.t()])", RuntimeError, "cat: cannot join float32 (2, 3) and float32 (3, 2)"),
        ("float(x)", ValueError, "float() needs a tensor of one element, got shape (2, 3)"),
        ("m.tensor([x, x])", ValueError, "stack()"),
        ("m.tensor([2**70])", ValueError, "fit in 64 bits"),
        ("m.tensor([1], dtype='float32')", TypeError, "expected a dtype"),
        ("m.arange(0, 1, 0.25, dtype=m.int64)", ValueError, "arange: cannot count by 0.25"),
        ("m.randperm(300, dtype=m.uint8)", RuntimeError, "cannot hold the numbers below 300"),
        ("x.to('cuda')", RuntimeError, "'cuda' is not available"),
        ("object.__new__(m.Tensor)", TypeError, "not safe"),
        ("object.__new__(nn.Parameter)", TypeError, "not safe"),
        ("F.cross_entropy(x, i[:, 0])", IndexError, "target 3 is out of range for 3 classes"),
        ("F.cross_entropy(x, i[0])", ValueError, "(2, 3) need 2 targets, got shape (3,)"),
        ("F.interpolate(x[None, None], 4, antialias=True)", ValueError, "antialias"),
        ("nn.Conv2d(2, 1, 1)(x[None])", RuntimeError, "needs 2 input channels"),
        ("nn.Conv2d(1, 1, 3)(x[None])", RuntimeError, "conv2d: a window of size 3"),
        ("nn.Conv2d(1, 1, 3, 2, 'same')", ValueError, "'same' with stride 1"),
        ("nn.Embedding(2, 2, sparse=True)", NotImplementedError, "sparse"),
        ("m.clamp([1], 0)", TypeError, "clamp: expected a tensor for `input`, got list"),
        ("m.add(x, 1, out=x[0])", RuntimeError, "Only an `out` without memory is resized"),
        ("m.add(x, 1, out=i)", RuntimeError, "`out` is minigrad.int64 (2, 3)"),
        ("i.clamp_(0.5)", RuntimeError, "clamp_: cannot store minigrad.float32"),
        ("nn.BatchNorm1d(3)(x[:1])", ValueError, "more than 1 value per channel"),
    ],
)
def test_errors_name_the_operation_and_change_nothing(code, kind, message):
    x, i = m.arange(6.0).view(2, 3), m.arange(6).view(2, 3)
    with pytest.raises(kind, match=re.escape(message)):
        exec(code, {"m": m, "nn": nn, "F": F, "x": x, "i": i})
    assert x.tolist() == i.tolist() == [[0, 1, 2], [3, 4, 5]]
