"""Products."""

from ops.rows import INTEGERS, Row, sweep
from ops.sizes import PRODUCTS, X

# fmt: off
ROWS = [
    Row("m.matmul(a, b)", "a @ b", X, "k j", sizes=PRODUCTS),
    Row("m.mm(a, b)", "a @ b", X, "k j", sizes=PRODUCTS[:9], dtypes=INTEGERS),
    Row("m.dot(a, b)", "a @ b", "n", "n"),
    Row("a.t() @ b", "a.T @ b", X, "n j"),
    Row("a @ b", "a @ b", "n 1 c k", "2 k j", sizes=sweep("n c k j", (9, 33, 40, 35))),
    Row("a @ b, b @ c, b @ b", "a @ b, b @ c, b @ b", X, "k", "2 k j"),
    Row("F.linear(a, b, c)", "a @ b.T + c", X, "j k", "j", sizes=PRODUCTS),
    Row("F.linear(a, b), F.linear(c, b)", "a @ b.T, c @ b.T", "n c k", "j k", "k"),
]
# fmt: on
