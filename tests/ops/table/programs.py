"""Updates and control flow."""

from ops.rows import Row
from ops.sizes import UPDATES, X
from ops.table.random import DROPPED, draw


def optimizer(name):
    line = f"two_updates({name!r}, a, b)"
    return Row(line, line, X, X, sizes=UPDATES, without="gradients torch")


# fmt: off
ROWS = [
    *map(optimizer, ["sgd", "adam", "rmsprop", "adagrad", "adadelta", "adamax"]),
    Row("m.cond(a.sum() > 0, lambda: a * b, lambda: a.sin() + b)",
        "a * b if a.sum() > 0 else np.sin(a) + b", X, "k", without="torch"),
    Row("repeat(2, lambda y: (y * b).sin(), a)", "np.sin(np.sin(a * b) * b)",
        X, "k", without="torch"),
    draw("repeat(1, lambda y: F.dropout(y, 0.25), a)", DROPPED, sizes=(), without="torch"),
]
# fmt: on
