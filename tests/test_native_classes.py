"""No object of a native class can exist without its value."""

import copy
import pickle

import pytest

import minigrad as m
from minigrad import _C

NATIVE = [x for x in vars(_C).values() if type(x) is type(m.dtype)]


@pytest.mark.parametrize("kind", NATIVE, ids=lambda kind: kind.__name__)
def test_init_cannot_be_skipped(kind):
    for base in kind.__mro__:
        with pytest.raises(TypeError):
            base.__new__(kind)
    with pytest.raises(TypeError, match="not an acceptable base"):
        type("Blank", (kind,), {"__init__": lambda self: None})


def test_the_common_base_makes_nothing():
    base = m.dtype.__base__
    for make in base, lambda: base.__new__(base), lambda: type("Blank", (base,), {})():
        with pytest.raises(TypeError):
            make()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_copy_is_whole_or_refused(protocol):
    for value in m.float16, m.device("cuda", 1), m.Size([2, 3]):
        assert pickle.loads(pickle.dumps(value, protocol)) == copy.copy(value) == value
    for value in _C._ExplicitBuilder(), _C._Edge(m.ones(1)):
        for duplicate in copy.copy, copy.deepcopy, lambda x: pickle.dumps(x, protocol):
            with pytest.raises(TypeError, match="cannot copy or pickle"):
                duplicate(value)


@pytest.mark.parametrize("base", [m.Tensor, m.nn.Parameter])
def test_a_tensor_is_whole_without_init(base):
    class Blank(base):
        def __init__(self):
            pass

    assert Blank().shape == Blank.__new__(Blank).shape == (0,)
    with pytest.raises(TypeError):
        object.__new__(Blank)
