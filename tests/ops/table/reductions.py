"""Reductions."""

from ops.rows import NUMBERS, Row, mask, positive
from ops.sizes import ALL, BITS, BLOCKS, GATHERS, SUMS, X3, X

# fmt: off
ROWS = [
    Row("m.sum(a), a.sum(0), a.sum(1)", "a.sum(), a.sum(0), a.sum(1)", positive(X), sizes=SUMS),
    Row("a.sum(), a.sum(0)", "a.sum(dtype=int), a.sum(0, dtype=int)", X, sizes=BLOCKS, dtypes=BITS),
    Row("a.sum((0, 2), True), a.sum(1)", "a.sum((0, 2), keepdims=True), a.sum(1)",
        X3, sizes=GATHERS),
    Row("m.mean(a), a.mean(0), a.mean(-1, True)", "mean(a), mean(a, 0), mean(a, -1, True)", X),
    Row("m.amax(a, 1), m.amin(a, 1)", "a.max(1), a.min(1)", X, sizes=SUMS, dtypes=ALL),
    Row("a.amax(0), a.amin(0)", "a.max(0), a.min(0)", X, sizes=SUMS, without="empty"),
    Row("m.max(a), m.min(a)", "a.max(), a.min()", X, sizes=SUMS, dtypes=ALL, without="empty"),
    Row("m.argmax(a, 1), m.argmin(a, 1)", "a.argmax(1), a.argmin(1)",
        X, sizes=SUMS, dtypes=NUMBERS),
    Row("a.argmax(0), a.argmin()", "a.argmax(0), a.argmin()", X, sizes=SUMS, without="empty"),
    Row("*a.max(1), *a.min(2)", "a.max(1), a.argmax(1), a.min(2), a.argmin(2)", X3, dtypes=NUMBERS),
    Row("m.norm(a), a.norm(1, 0)", "(a * a).sum() ** 0.5, abs(a).sum(0)", X),
    Row("a.norm(3, 1), a.norm(float('inf'), 1)", "np.linalg.norm(a, 3, 1), abs(a).max(1)", X),
    Row("a.max(b), a.min(b)", "np.maximum(a, b), np.minimum(a, b)", X, "k"),
    Row("m.any(a), m.all(a), a.any(1), a.all(0)", "a.any(), a.all(), a.any(1), a.all(0)", mask(X)),
    Row("m.equal(a, a + 0), m.equal(a, b)", "True, False", X, X, without="empty gradients static"),
    Row("m.allclose(a, a + 1e-9), a.allclose(b)", "True, False",
        X, X, without="empty gradients static"),
]
# fmt: on
