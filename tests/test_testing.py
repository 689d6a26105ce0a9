"""What assert_close lets pass, and what it says otherwise."""

import math

import numpy as np
import pytest

import minigrad as m
from minigrad.testing import assert_close

x = m.tensor([[1.0, 2.0], [3.0, 4.0]])
special = m.tensor([math.inf, -math.inf, math.nan])

# The arguments, and the exception with some of its words. tests/parity runs these on PyTorch too.
CASES = [
    ("x + 9e-6, x", None, ""),
    ("x + 2e-5, x", AssertionError, "4 of 4 elements"),
    ("x.double() + 1e-6, x.double()", AssertionError, "1e-07 is allowed"),
    ("(x * 1.01).bfloat16(), x.bfloat16()", None, ""),
    ("(x * 1.01).half(), x.half()", AssertionError, "0.001 is allowed"),
    ("x, x * 2, rtol=0.5, atol=0", None, ""),
    ("x * 2, x, rtol=0.5, atol=0", AssertionError, "relative difference is 1 "),
    ("x, x, rtol=1", ValueError, "both"),
    ("special, special", AssertionError, "1 of 3"),
    ("special, special, equal_nan=True", None, ""),
    ("x[0, 0], special[0], rtol=1, atol=1", AssertionError, "expected inf"),
    ("special[0], special[1]", AssertionError, "expected -inf, got inf"),
    ("m.tensor([2**62 + 1]), m.tensor([2**62])", AssertionError, "absolute difference is 1 "),
    ("m.tensor([-128]).char(), m.tensor([127]).char()", AssertionError, "is 255 "),
    ("x > 1, x > 2", AssertionError, "expected False, got True"),
    ("x[:0], x[:0]", None, ""),
    ("x[:1], x[0]", AssertionError, "the shape"),
    ("x, x.double()", AssertionError, "the dtype"),
    ("x + 1e-6, x.double(), check_dtype=False", None, ""),
    ("x.t().contiguous(), x.t()", None, ""),
    ("x.t().contiguous(), x.t(), check_stride=True", AssertionError, "the strides"),
    ("m.nn.Parameter(x), x", None, ""),
    ("m.nn.Parameter(x), x, allow_subclasses=False", TypeError, "Parameter with Tensor"),
    ("x.numpy(), x.numpy()", None, ""),
    ("x, x.numpy()", TypeError, "Tensor with ndarray"),
    ("x[0, 0], 1.0", TypeError, "Tensor with float"),
    ("1, 1.0 + 1e-9", AssertionError, "the dtype"),
    ("1, 1.0 + 1e-9, check_dtype=False", None, ""),
    ("1.0, 1.0 + 1e-6", AssertionError, "not close"),
    ("np.float32(1), 1.0", None, ""),
    ("True, False", AssertionError, "not close"),
    ("'a', 'a'", TypeError, "str with str"),
    ("x, None", AssertionError, "Expected None"),
    ("[x, {'a': None, 'b': 1}], (x, {'b': 1, 'a': None})", None, ""),
    ("[x, {'a': x}], [x, {'a': -x}]", AssertionError, "item [1]['a']"),
    ("[x], [x, x]", AssertionError, "length 2, got 1"),
    ("{'a': x}, {'b': x}", AssertionError, "keys ['a', 'b']"),
    ("x, -x, msg='mine'", AssertionError, "mine"),
    ("x, -x, msg=str.upper", AssertionError, "NOT CLOSE"),
]


@pytest.mark.parametrize(("arguments", "error", "words"), CASES, ids=[case[0] for case in CASES])
def test_verdicts(arguments, error, words):
    try:
        eval(f"assert_close({arguments})", globals(), {"np": np})
    except Exception as raised:
        assert type(raised) is error and words in str(raised)
    else:
        assert error is None


def test_the_message_points_to_the_worst_elements():
    with pytest.raises(AssertionError) as raised:
        assert_close(x + m.tensor([[0.5, 0], [0, 1]]), x)
    assert str(raised.value).splitlines() == [
        "2 of 4 elements are not close (50.0%).",
        "The largest absolute difference is 1 (1e-05 is allowed), at index (1, 1): "
        "expected 4.0, got 5.0.",
        "The largest relative difference is 0.5 (1.3e-06 is allowed), at index (0, 0): "
        "expected 1.0, got 1.5.",
    ]
