"""`vjp` and `jvp`."""

import pytest

import minigrad as m
from minigrad.autograd.functional import jacobian, jvp, vjp


def function(x, y, unused):
    return x.sin() * y, (x * x).cumsum(0), m.ones(3, dtype=x.dtype)


@pytest.mark.parametrize("wrap", [lambda f: f, m.compile])
@pytest.mark.parametrize("product", [vjp, jvp])
def test_they_multiply_with_the_jacobian(product, wrap):
    multiply = wrap(lambda inputs, v: product(function, inputs, v))
    for _ in range(3):
        inputs, v = (tuple(m.randn(3, dtype=m.float64) for _ in range(3)) for _ in range(2))
        whole = m.cat([m.cat(row, 1) for row in jacobian(function, inputs)])
        results, found = multiply(inputs, v)
        m.testing.assert_close(results, function(*inputs))
        m.testing.assert_close(m.cat(found), (whole if product is jvp else whole.T) @ m.cat(v))
        assert not any(x.requires_grad for x in (*results, *found))


@pytest.mark.parametrize("product", [vjp, jvp])
def test_they_can_be_differentiated(product):
    x, v = (m.randn(3, dtype=m.float64, requires_grad=True) for _ in range(2))
    assert m.autograd.gradcheck(lambda x, v: product(m.sin, x, v, create_graph=True), (x, v))


@pytest.mark.parametrize("product", [vjp, jvp])
def test_v_must_fit(product):
    assert product(m.square, m.tensor(3.0))[1].item() == 6
    for v in None, m.ones(1), (m.ones(2), m.ones(2)):
        with pytest.raises(RuntimeError, match=product.__name__):
            product(m.square, m.ones(2), v)
    with pytest.raises(TypeError, match="tuple of tensors"):
        product(m.square, [m.ones(2)])
