"""Recurrent layers, cells and packed sequences behave as PyTorch's do."""

import pytest
from parity.twins import assert_same_behaviour, assert_same_error, assert_same_start, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = [
    "nn.RNN(3, 4)",
    "nn.RNN(3, 4, 2, 'relu', False, True)",
    "nn.GRU(3, 4, 2, bidirectional=True)",
    "nn.GRU(3, 4, bias=False, batch_first=True)",
    "nn.LSTM(3, 4, 3, batch_first=True, dropout=0.5).eval()",
    "nn.LSTM(3, 4, 2, dropout=1.0)",
    "nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)",
]
UNSORTED = "pack_padded_sequence(x(9, 4, 3), [2, 8, 1, 2], enforce_sorted=False)"


@pytest.mark.parametrize("code", LAYERS)
@pytest.mark.parametrize(
    "call",
    [
        "f(x(13, 2, 3))",
        "f(x(1, 3))",
        "f(x(5, 5, 3), f(x(5, 5, 3))[1])",
        "f(x(5, 3), f(x(2, 3))[1])",
        f"f({UNSORTED}, f(x(4, 4, 3))[1])",
        "pad_packed_sequence(f(pack_sequence([x(3, 3), x(1, 3)]))[0])",
    ],
)
def test_layers(code, call):
    assert_same_behaviour(code, call)


@pytest.mark.parametrize(
    "code", ["RNNCell(3, 4)", "RNNCell(3, 4, False, 'relu')", "GRUCell(3, 4)", "LSTMCell(3, 4)"]
)
@pytest.mark.parametrize("call", ["f(x(2, 3), f(x(2, 3)))", "f(x(3), f(x(3)))"])
def test_cells(code, call):
    assert_same_behaviour(f"nn.{code}", call)


@pytest.mark.parametrize(
    "call",
    [
        UNSORTED,
        "pack_padded_sequence(x(2, 4), m.tensor([3, 3]), True)",
        f"pad_packed_sequence({UNSORTED}, True, -1.0, 11)",
        "pad_sequence([x(2, 3), x(4, 3), x(0, 3)])",
        "pad_sequence([x(2), x(4)], True, 7.0, 'left')",
    ],
)
def test_padding_and_packing(call):
    assert_same_behaviour("nn.Identity()", call)


@pytest.mark.parametrize("code", ["nn.LSTM(50, 300, 2, proj_size=9)", "nn.GRUCell(50, 300)"])
def test_initial_values(code):
    assert_same_start(code)


@pytest.mark.parametrize("code", [*LAYERS[2:], "nn.RNNCell(3, 4, False, 'relu')"])
def test_repr(code):
    ours, theirs = twins(code)
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(
    "code",
    [
        "nn.RNN(3, 4, nonlinearity='gelu')",
        "nn.RNN(3, 0)",
        "nn.RNN(3, 4.0)",
        "nn.GRU(3, 4, 0)",
        "nn.GRU(3, 4, 2, dropout=2)",
        "nn.GRU(3, 4, proj_size=2)",
        "nn.LSTM(3, 4, proj_size=4)",
        "nn.GRU(3, 4)(x(3))",
        "nn.GRU(3, 4)(x(5, 2, 4))",
        "nn.GRU(3, 4)(x(0, 2, 3))",
        "nn.GRU(3, 4)(x(5, 2, 3).double())",
        "nn.GRU(3, 4)(x(5, 2, 3), x(1, 1, 4))",
        "nn.GRU(3, 4)(x(5, 3), x(1, 1, 4))",
        "nn.LSTM(3, 4)(x(5, 2, 3), (x(1, 2, 4), x(1, 2, 1)))",
        "nn.LSTM(3, 4)(x(5, 2, 3), x(1, 2, 4)[[0, 0]])",
        "nn.GRUCell(3, 4)(x(1, 2, 3))",
        "nn.GRUCell(3, 4)(x(2, 3), x(1, 4))",
        "pad_sequence([])",
        "pad_sequence([x(1)], padding_side='both')",
        "pack_padded_sequence(x(3, 2), [1, 2])",
        "pack_padded_sequence(x(3, 2), [2, 0])",
        "pack_padded_sequence(x(3, 2), [2, 1, 1])",
        "pad_packed_sequence(pack_sequence([x(3)]), total_length=2)",
    ],
)
def test_errors(code):
    assert_same_error(code)
