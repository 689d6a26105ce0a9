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
    Row("a.sum(1, dtype=m.float64), a.mean(0, dtype=m.float64)", "a.sum(1), mean(a, 0)", X),
    Row("a.sum(1, dtype=m.int16)", "a.sum(1, dtype='int16')", X, dtypes=BITS),
    Row("a.softmax(1, m.float64), a.log_softmax(1, dtype=m.float64)",
        "np.exp(log_softmax(a, 1)), log_softmax(a, 1)", X, without="strides"),
    Row("x = m.where(b, a, float('nan')); m.nansum(x, 1), m.nanmean(x, 1)",
        "(a * b).sum(1), (a * b).sum(1) / b.sum()", X, mask("k"), without="layouts"),
    Row("m.count_nonzero(a), a.count_nonzero(0)", "(a != 0).sum(), (a != 0).sum(0)",
        X, dtypes=BITS),
    Row("m.aminmax(a, dim=1)", "a.min(1), a.max(1)", X, dtypes=NUMBERS),
    Row("m.logsumexp(a, 1), a.logsumexp((1, 2), True)",
        "np.log(np.exp(a).sum(1)), np.log(np.exp(a).sum((1, 2), keepdims=True))",
        X3, without="strides"),
    Row("m.var(a), m.std(a, False), a.var(0, correction=0.5), a.std(1, keepdim=True)",
        "a.var(ddof=1), a.std(), a.var(0, ddof=0.5), a.std(1, ddof=1, keepdims=True)",
        X, without="empty"),
    Row("*m.var_mean(a, (1, 2), unbiased=False), *m.std_mean(a, 1)",
        "a.var((1, 2)), a.mean((1, 2)), a.std(1, ddof=1), a.mean(1)",
        X3, without="empty strides"),
    Row("a.norm(-1, 1), a.norm(0, 1), a.norm(3, 0, True), m.dist(a, b)",
        "1 / (1 / abs(a)).sum(1), (a != 0).sum(1) * 1.0, (abs(a)**3).sum(0)[None]**(1 / 3), "
        "np.linalg.norm(a - b)", X, "k", without="torch_gradients"),
    Row("m.linalg.vector_norm(a, 1, (0, 2)), m.linalg.norm(a), m.linalg.norm(a, 'fro', (1, 2))",
        "abs(a).sum((0, 2)), np.linalg.norm(a), (a * a).sum((1, 2)) ** 0.5", X3),
    Row("m.cdist(a, b), m.cdist(a, b, 1), m.cdist(a, b, compute_mode='use_mm_for_euclid_dist')",
        "[np.linalg.norm(a[:, None] - b, p, -1) for p in (2, 1, 2)]",
        X, "j k", without="layouts"),
]
# fmt: on
