"""Subclasses of Tensor with a `__torch_function__`."""

import copy
import pickle
import threading

import pytest

import minigrad as m
import minigrad.nn.functional as F
from minigrad._tensor.overrides import DisableTorchFunctionSubclass

calls = []


class Logged(m.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        calls.append(func)
        return super().__torch_function__(func, types, args, kwargs)


class Child(Logged):
    pass


class Declining(m.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


USES = {
    "x.clone()": m.Tensor.clone,
    "x.to(m.float64)": m.Tensor.to,
    "x.detach()": m.Tensor.detach,
    "x.requires_grad_()": m.Tensor.requires_grad_,
    "x + 1": m.add,
    "1 - x": m.sub,
    "plain / x": m.div,
    "x @ x": m.matmul,
    "-x": m.neg,
    "x[0]": m.Tensor.__getitem__,
    "m.cat([plain, x])": m.cat,
    "m.mul(plain, other=x)": m.mul,
    "m.zeros_like(x)": m.zeros_like,
    "F.linear(plain, x)": F.linear,
    "x.max(0).values": m.Tensor.max,
}


@pytest.mark.parametrize("use", USES)
def test_the_class_sees_each_call_once(use):
    plain = m.tensor([[1.0, 2], [3, 5]])
    names = {"m": m, "F": F, "plain": plain}
    expected = eval(use, names | {"x": plain + 1})
    calls.clear()
    found = eval(use, names | {"x": (plain + 1).as_subclass(Logged)})
    assert (type(found), calls) == (Logged, [USES[use]])
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "use",
    [
        *USES,
        "plain += x",
        "plain[:] = x",
        "plain[:, x]",
        "F.relu(x)",
        "F.dropout(x)",
        "F.max_pool2d(x, 1)",
        "F.conv2d(x, plain)",
        "F.mse_loss(plain, x)",
        "x.numpy()",
        "m.broadcast_tensors(plain, x)",
    ],
)
def test_a_class_that_declines_is_not_ignored(use):
    plain = m.ones(1, 1, 2, 2)
    with pytest.raises(TypeError, match="Declining declines"):
        exec(use, {"m": m, "F": F, "plain": plain, "x": plain.as_subclass(Declining)})


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(NotImplementedError, match="__torch_dispatch__"):
        type("Lower", (m.Tensor,), {"__torch_dispatch__": None})
    for cls in m.nn.Parameter, m.nn.Buffer:
        with pytest.raises(NotImplementedError, match="cannot keep"):
            cls(m.ones(1).as_subclass(Logged))
    duck = type("Duck", (), {"__torch_function__": Logged.__torch_function__})()
    with pytest.raises(TypeError):
        m.add(m.ones(1), duck)


def test_the_most_derived_class_that_accepts_makes_the_result():
    x, child, declining = (m.ones(2).as_subclass(cls) for cls in (Logged, Child, Declining))
    assert type(x + child) is type(copy.deepcopy(child)) is Child
    assert type(pickle.loads(pickle.dumps(child))) is Child
    assert (x == None) is False and x in {x}  # noqa: E711
    with pytest.raises(TypeError, match="Logged, Declining"):
        x + declining


def test_disabling_holds_for_one_thread():
    x, found = m.ones(2).as_subclass(Logged), []
    with DisableTorchFunctionSubclass():
        (thread := threading.Thread(target=lambda: found.append(x + 1))).start()
        thread.join()
        found += [x + 1, x.to(m.int8), m.cat([x, x])]
    assert [type(y) for y in (*found, x + 1)] == [Logged, m.Tensor, m.Tensor, m.Tensor, Logged]


def test_as_subclass_keeps_the_memory_and_the_history():
    x = m.ones(2, requires_grad=True)
    (y := (x * 2).as_subclass(Logged)).square().sum().backward()
    assert x.grad.tolist() == [8, 8] and y.as_subclass(m.Tensor).data_ptr() == y.data_ptr()
    with pytest.raises(TypeError, match="subclass of Tensor"):
        x.as_subclass(int)


def test_a_compiled_function_runs_eagerly_for_such_a_class():
    compiled, plain = m.compile(lambda x: x * 2), m.ones(2)
    assert [type(compiled(plain)) for _ in range(3)] == [m.Tensor] * 3
    with pytest.warns(m.EagerFallbackWarning, match="__torch_function__"):
        assert [type(compiled(plain.as_subclass(Logged))) for _ in range(3)] == [Logged] * 3
    assert type(compiled(plain)) is m.Tensor
    making = m.compile(lambda x: x.as_subclass(Logged))
    with pytest.warns(m.EagerFallbackWarning):
        assert [type(making(plain)) for _ in range(3)] == [Logged] * 3


def test_a_trace_that_skipped_an_override_is_never_replayed():
    compiled, x = m.compile(lambda x: x * 2), m.ones(2).as_subclass(Logged)
    with DisableTorchFunctionSubclass(), pytest.warns(m.EagerFallbackWarning, match="switched off"):
        assert [type(compiled(x)) for _ in range(3)] == [m.Tensor] * 3
    assert [type(compiled(x)) for _ in range(3)] == [Logged] * 3
