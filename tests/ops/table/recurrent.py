"""The step of an LSTM."""

import numpy as np
from ops.rows import Row, sweep
from ops.sizes import X, around


def lstm_cell(gates, cell):
    admit, keep, _, emit = np.split(1 / (1 + np.exp(-gates)), 4, 1)
    cell = keep * cell + admit * np.tanh(np.split(gates, 4, 1)[2])
    return np.stack([emit * np.tanh(cell), cell])


REFERENCES = {"lstm_cell": lstm_cell}

# A tile holds 1024 elements of the state.
STATES = sweep("n k", (5, 1), (20, 50), (21, 50), *[(3, k) for k in around(1024)])

# fmt: off
ROWS = [
    Row("m._C._apply('lstm_cell', [a, b, c])", "lstm_cell(a + b, c)", "n 12", "n 12", "n 3",
        without="torch"),
    Row("m._C._apply('lstm_cell', [a.repeat(1, 4), b.repeat_interleave(4, 1), c])",
        "lstm_cell(np.tile(a, 4) + b.repeat(4, 1), c)", X, X, X, sizes=STATES, without="torch"),
]
# fmt: on
