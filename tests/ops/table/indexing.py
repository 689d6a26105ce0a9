"""Indexing."""

from ops.rows import NUMBERS, Row, index, mask
from ops.sizes import ALL, GATHERS, X3, X


def picking(code, reference, *inputs, without=""):
    """Indexing by tensors gives a contiguous result, where PyTorch's may follow the input."""
    return Row(code, reference, *inputs, without="strides " + without)


# fmt: off
ROWS = [
    Row("m.gather(a, 1, b)", "np.take_along_axis(a, b, 1)",
        X, index("n j", "k"), sizes=GATHERS, dtypes=ALL),
    Row("m.index_select(a, 0, b)", "a[b]", "k j", index("n", "k"), sizes=GATHERS, dtypes=ALL),
    Row("a.index_select(1, b)", "a[:, b]", X, index("j", "k"), sizes=GATHERS),
    Row("F.embedding(a, b)", "b[a]", index("n 2", "k"), "k j", sizes=GATHERS),
    Row("m.scatter_add(a, 1, b, c)", "scatter(a, 1, b, c, True)",
        X, index("n j", "k"), "n j", sizes=GATHERS, dtypes=NUMBERS),
    Row("a.scatter_add_(0, b, c)", "scatter(a, 0, b, c, True)", "j k", index(X, "j"), X),
    Row("m.scatter(a, 1, b, c)", "scatter(a, 1, b, c)", X, index("n 1", "k"), "n 1", sizes=GATHERS),
    Row("a.scatter(1, b, c)", "scatter(a, 1, b, c)",
        X, index("2 1", "k"), "n j", without="empty torch_gradients"),
    Row("a.scatter_(1, b, 7)", "scatter(a, 1, b, 7)", X, index("n 2", "k"), dtypes=NUMBERS),
    picking("a[b - 4], a[:, b]", "a[b - 4], a[:, b]", "k j", index("n 2", "k")),
    picking("a[:, b, c], a[:, b, None, c]", "a[:, b, c], a[:, b, None, c]",
        X3, index("2 1", "k"), index("3", "j")),
    picking("a[b], a[:, c]", "a[b], a[:, c]", X, mask(X), mask("k"), without="static"),
    picking("m.nonzero(a)", "np.argwhere(a)", mask(X), without="static"),
    Row("a[:, [3, 0]] = b; a", "a[:, [3, 0]] = b; a", X, "n 2"),
    Row("a[b] = c; a", "a[b] = c; a", X, mask(X), ""),
]
# fmt: on
