"""Losses."""

from ops.rows import Row, index, positive
from ops.sizes import GATHERS, SOFTMAXES, X3, X

# fmt: off
ROWS = [
    Row("m.softmax(a, 1), F.softmax(a, 0)", "[np.exp(log_softmax(a, d)) for d in (1, 0)]",
        X, sizes=SOFTMAXES),
    Row("m.log_softmax(a, 1), F.log_softmax(a, 0)", "log_softmax(a, 1), log_softmax(a, 0)",
        X, sizes=SOFTMAXES),
    Row("a.log_softmax(1)", "log_softmax(a, 1)", X3, sizes=GATHERS[:-1]),
    Row("F.nll_loss(a, b)", "nll(a, b)", X, index("n", "k"), sizes=SOFTMAXES[-3:]),
    Row("F.nll_loss(a, b, c, reduction='none')", "nll(a, b, c, reduction='none')",
        X3, index("n j", "k"), positive("k"), fixed="c"),
    Row("F.cross_entropy(a, b)", "nll(log_softmax(a, 1), b)", X, index("n", "k"), sizes=SOFTMAXES),
    Row("F.cross_entropy(a, b, c, ignore_index=1)", "nll(log_softmax(a, 1), b, c, 1)",
        X3, index("n j", "k"), positive("k"), fixed="c"),
    Row("F.cross_entropy(a, b, reduction='sum')", "-log_softmax(a, 0)[b]", "k", index("", "k")),
    Row("F.mse_loss(a, b), F.mse_loss(a, b, reduction='none')", "mean((a - b)**2), (a - b)**2",
        X, X),
]
# fmt: on
