"""Indexing."""

import numpy as np
from ops.rows import NUMBERS, Row, index, mask, sweep
from ops.sizes import ALL, GATHERS, X3, X


def picking(code, reference, *inputs, without=""):
    """Indexing by tensors gives a contiguous result, where PyTorch's may follow the input."""
    return Row(code, reference, *inputs, without="strides " + without)


def at(ufunc, x, key, values):
    result = x.copy()
    ufunc.at(result, key, values)
    return result


def by_row(index):
    return np.arange(len(index))[:, None], index


def refilled(x, mask, source):
    result = x.copy()
    result[mask] = source.ravel()[: mask.sum()]
    return result


REFERENCES = {"at": at, "by_row": by_row, "refilled": refilled}

# fmt: off
ROWS = [
    Row("m.gather(a, 1, b)", "np.take_along_axis(a, b, 1)",
        X, index("n j", "k"), sizes=GATHERS, dtypes=ALL),
    Row("m.index_select(a, 0, b)", "a[b]", "k j", index("n", "k"), sizes=GATHERS, dtypes=ALL),
    Row("a.index_select(1, b)", "a[:, b]", X, index("j", "k"), sizes=GATHERS),
    Row("F.embedding(a, b)", "b[a]", index("n 2", "k"), "k j", sizes=GATHERS),
    Row("m.scatter_add(a, 1, b, c)", "scatter(a, 1, b, c, True)",
        X, index("n j", "k"), "n j", sizes=GATHERS, dtypes=NUMBERS),
    # Threads share a scatter from 65536 indices, if each gets 64 columns.
    Row("a.scatter_add_(0, b, c)", "scatter(a, 0, b, c, True)", "j k", index(X, "j"), X,
        sizes=sweep("n k", (500, 129), (520, 127), (520, 129))),
    Row("m.scatter(a, 1, b, c)", "scatter(a, 1, b, c)", X, index("n 1", "k"), "n 1", sizes=GATHERS),
    Row("a.scatter(1, b, c)", "scatter(a, 1, b, c)",
        X, index("2 1", "k"), "n j", without="empty torch_gradients"),
    Row("a.scatter_(1, b, 7)", "scatter(a, 1, b, 7)", X, index("n 2", "k"), dtypes=NUMBERS),
    picking("a[b - 4], a[:, b]", "a[b - 4], a[:, b]", "k j", index("n 2", "k")),
    picking("a[:, b, c], a[:, b, None, c]", "a[:, b, c], a[:, b, None, c]",
        X3, index("2 1", "k"), index("3", "j")),
    picking("a[b], a[:, c]", "a[b], a[:, c]", X, mask(X), mask("k"), without="static"),
    picking("a.nonzero()", "np.argwhere(a)", mask(X3), without="static"),
    picking("m.nonzero(a)", "np.argwhere(a)", mask(X), without="static"),
    Row("a[:, [3, 0]] = b; a", "a[:, [3, 0]] = b; a", X, "n 2"),
    Row("a[b] = c; a", "a[b] = c; a", X, mask(X), ""),
    Row("a[[3, 0], :, [1, -1]] = b; a", "a[[3, 0], :, [1, -1]] = b; a", "k n j", "2 n", dtypes=ALL),
    Row("a[:, [3, 0]] = a[:, :2].clone(); a", "a[:, [3, 0]] = a[:, :2].copy(); a",
        X, sizes=GATHERS[1:]),
    Row("a[:, b, 1:] = c; a", "a[:, b, 1:] = c; a", X3, mask("k"), "4"),
    Row("a[b] = a[b] * 2; a", "a[b] *= 2; a", X, mask("n"), without="static"),
    picking("*a.nonzero(as_tuple=True), m.argwhere(a)", "*a.nonzero(), np.argwhere(a)",
        mask(X), without="static"),
    Row("m.masked_select(a, b)", "a[:, b].ravel()", X, mask("k"), without="static"),
    Row("m.masked_scatter(a, b, c), a.masked_scatter_(b, c)", "[refilled(a, b, c)] * 2",
        X, mask(X), "n j"),
    Row("m.take(a, b - 2), m.take_along_dim(a, b, 1)", "a.take(b - 2), a[:, b[0]]",
        X, index("1 j", "k"), without="empty"),
    Row("m.index_add(a, 1, b, c, alpha=2), a.index_add_(1, b, c)",
        "at(np.add, a, np.s_[:, b], 2 * c), at(np.add, a, np.s_[:, b], c)",
        X, index("j", "k"), "n j", dtypes=NUMBERS),
    Row("i = m.tensor([3, 0]); m.index_copy(a, 1, i, b), a.index_copy_(1, i, b)",
        "a[:, [3, 0]] = b; a, a", X, "n 2"),
    Row("m.index_fill(a, 1, b, 7), a.index_fill_(1, b, 7)", "a[:, b] = 7; a, a",
        X, index("2", "k")),
    Row("a.index_fill(1, m.tensor([1, 1]), b)", "a[:, 1] = b; a", X, ""),
    Row("m.index_put(a, (b, b), c, accumulate=True)", "at(np.add, a, (b, b), c)",
        "k j", index("n", "k"), "n"),
    Row("a.index_put_((b,), c, accumulate=True)", "at(np.add, a, b, c)", X, mask("n"), "k"),
    Row("a.index_put_((m.tensor([3, 0]),), b)", "a[[3, 0]] = b; a", "k n", "n"),
    Row("a.scatter(1, b, value=2), a.scatter(1, b, 2, reduce='add')",
        "scatter(a, 1, b, 2), scatter(a, 1, b, 2, True)", X, index("n j", "k"),
        without="torch_gradients"),
    Row("[m.scatter_reduce(a, 1, b, c, how) for how in ('sum', 'amax', 'amin')]",
        "[at(ufunc, a, by_row(b), c) for ufunc in (np.add, np.maximum, np.minimum)]",
        X, index("n j", "k"), "n j", dtypes=NUMBERS),
    Row("a.scatter_reduce_(1, b, c, 'mean', include_self=False)",
        "count, total = (scatter(a * 0, 1, b, v, True) for v in (1, c)); "
        "np.where(count, total / count, a)", X, index("n j", "k"), "n j"),
]
# fmt: on
