"""Creation."""

from ops.rows import Row
from ops.sizes import ALL, LINES, X

# fmt: off
ROWS = [
    Row("m.full(a.shape, 2.5), m.full_like(a, 3)", "a * 0 + 2.5, a * 0 + 3", X, sizes=LINES),
    Row("m.full_like(a, b), m.full((2,), b > 0)", "np.full_like(a, b), np.full(2, b > 0)",
        X, "", without="gradients"),
    Row("m.zeros(a.shape), m.ones(a.shape)", "a * 0, a * 0 + 1", X),
    Row("m.zeros_like(a), m.ones_like(a)", "np.zeros_like(a), np.ones_like(a)", X, dtypes=ALL),
    Row("m.empty(a.shape).fill_(1), m.empty_like(a).fill_(1)", "a * 0 + 1, a * 0 + 1", X),
    Row("a.new_zeros(2), a.new_ones(2)", "np.zeros(2, a.dtype), np.ones(2, a.dtype)",
        X, dtypes=ALL),
    Row("m.arange(m.numel(a))", "np.arange(a.size)", X, sizes=LINES),
    Row("m.arange(1, -1, -0.25), m.arange(2, 9, 3)", "np.arange(1, -1, -0.25), np.arange(2, 9, 3)",
        X),
    Row("m.tensor([[1, 2.5]]), m.as_tensor(a)", "np.array([[1, 2.5]]), a", X),
    Row("m.from_numpy(a.numpy())", "a", X, dtypes=ALL, without="gradients static"),
    Row("a.new_full(a.shape, 3), a.new_empty(2).zero_(), a.new_tensor([1, 0])",
        "np.full_like(a, 3), np.zeros(2, a.dtype), np.array([1, 0], a.dtype)", X, dtypes=ALL),
    Row("m.eye(a.shape[0]), m.eye(*a.shape)", "np.eye(len(a)), np.eye(*a.shape)", X),
    Row("m.linspace(-1, 2, a.shape[0]), m.logspace(0, 3, 4, base=2)",
        "np.linspace(-1, 2, len(a)), 2.0 ** np.arange(4)", X),
    Row("m.asarray(a, copy=True, requires_grad=a.requires_grad), m.scalar_tensor(2)",
        "a, np.array(2.0)", X),
    Row("m.frombuffer(a.numpy().copy(), dtype=a.dtype)", "a.ravel()", X,
        without="empty gradients static"),
]
# fmt: on
