"""Scans, sorting and searching."""

import numpy as np
from ops.rows import INTEGERS, NUMBERS, Row, positive, sweep
from ops.sizes import ALL, BITS, X3, X, around

# A scan takes 32 steps on 16 lines at a time, and 8192 elements make a task.
SCANS = sweep("n k", *[(n, 5) for n in (1, *around(16, 32), 1700)], (40, 1000), (2, 20000))
# Lines up to 32 are short and go 16 at a time, and those from 256 get a radix sort. A selection
# uses a heap from 64 times its count, and tasks take 2048.
SORTS = sweep("n k", *[(2, k) for k in (3, *around(32, 192, 256), 5000)], (17, 32), (700, 9))


def order(x, axis=-1, descending=False):
    return np.argsort(-x.astype(float) if descending else x, axis, kind="stable")


def ranked(x, axis=-1, descending=False, ranks=None):
    """The values and the indices at these places in the order."""
    indices = order(x, axis, descending)
    indices = indices if ranks is None else indices.take(ranks, axis)
    return np.take_along_axis(x, indices, axis), indices


def places(rows, values, side):
    below = np.less if side == "left" else np.less_equal
    return below(rows[..., None, :], values[..., None]).sum(-1)


REFERENCES = {"order": order, "ranked": ranked, "places": places}
EAGER = dict(dtypes=INTEGERS, without="static")

# fmt: off
ROWS = [
    Row("m.cumsum(a, 0), a.cumsum(-1)", "a.cumsum(0), a.cumsum(-1)", X, sizes=SCANS),
    Row("m.cumprod(a, 1), a.cumprod(0)", "a.cumprod(1), a.cumprod(0)", X3),
    Row("a.cumsum(1), a.cumprod(1), a.prod(0), a.cumsum(0, dtype=m.int8)",
        "a.cumsum(1, int), a.cumprod(1, int), a.prod(0, int), a.cumsum(0, 'int8')", X, dtypes=BITS),
    Row("a.cumsum_(1).cumprod_(0)", "a.cumsum(1).cumprod(0)", X),
    Row("m.prod(a), a.prod(0), a.prod(1, True)", "a.prod(), a.prod(0), a.prod(1)[:, None]", X),
    Row("x = 1 + a / 512; x.prod(), x.prod(0), x.prod(1)",
        "x = 1 + a / 512; x.prod(), x.prod(0), x.prod(1)", X, sizes=SCANS[:-2]),
    Row("m.diff(a, dim=0), a.diff(2, 1, b, b)", "np.diff(a, axis=0), np.diff(a, 2, 1, b, b)",
        X, "n 2", dtypes=ALL, without="strides"),
    Row("*m.sort(a, stable=True), m.argsort(a, dim=0, descending=True, stable=True)",
        "*ranked(a), order(a, 0, True)", X, sizes=SORTS, dtypes=ALL, without="strides"),
    # PyTorch leaves the order of ties open in these.
    Row("*m.topk(a, 3), *a.topk(2, largest=False)",
        "*ranked(a, -1, True, [0, 1, 2]), *ranked(a, ranks=[0, 1])",
        X, sizes=SORTS, dtypes=NUMBERS, without="torch"),
    Row("*m.topk(a, 2, 1), *m.kthvalue(a, 2, 1, True), *m.median(a, 1, True), a.median(2).values",
        "*ranked(a, 1, True, [0, 1]), *ranked(a, 1, ranks=[1]) * 2, np.sort(a)[..., 2]",
        X3, without="layouts"),
    # PyTorch's median reads past a row whose stride is 0.
    Row("a.contiguous().median(1).values, a.kthvalue(3).values",
        "np.sort(a)[:, (a.shape[1] - 1) // 2], np.sort(a)[:, 2]",
        X, sizes=SORTS, dtypes=INTEGERS, without="empty"),
    Row("a.median()", "np.sort(a, None)[(a.size - 1) // 2]", X, dtypes=NUMBERS, without="empty"),
    Row("m.quantile(a, 0.3), a.quantile(b.detach() / 3, 1, True)",
        "np.quantile(a, 0.3), np.quantile(a, b / 3, 1, keepdims=True)",
        X, positive("c"), fixed="b", without="empty layouts strides"),
    Row("[a.quantile(0.4, 1, interpolation=way) for way in ('lower', 'higher', 'midpoint')]",
        "[np.quantile(a, 0.4, 1, method=way) for way in ('lower', 'higher', 'midpoint')]",
        X, without="empty layouts"),
    Row("x = a.sort().values.contiguous(); y = b.contiguous(); "
        "m.searchsorted(x, y), m.searchsorted(x, y, right=True)",
        "places(a, b, 'left'), places(a, b, 'right')", X, "n j", dtypes=NUMBERS,
        sizes=sweep("n k j", (1, 1, 1), (3, 100, 700), (700, 7, 3))),
    Row("m.bucketize(a.contiguous(), b.sort().values, out_int32=True), m.isin(a, b)",
        "places(b, a, 'left').astype('int32'), np.isin(a, b)", X, "j",
        dtypes=NUMBERS, without="strides"),
    Row("m.bincount(a), a.bincount(a / 2, 30)",
        "np.bincount(a), np.bincount(a, a / 2, 30)", positive("n"),
        dtypes=INTEGERS, without="static empty"),
    Row("m.unique(a // 8, return_inverse=True, return_counts=True)",
        "u, i, c = np.unique(a // 8, False, True, True); u, i.reshape(a.shape), c", X, **EAGER),
    Row("(a // 16).unique(dim=1, return_counts=True)", "np.unique(a // 16, False, False, True, 1)",
        "2 w", dtypes=INTEGERS, without="static strides"),
    Row("m.unique_consecutive(a // 16)", "x = a.ravel() // 16; x[np.diff(x, prepend=99) != 0]",
        X, **EAGER),
]
# fmt: on
