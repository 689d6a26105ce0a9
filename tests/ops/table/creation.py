"""Creation, random."""

from ops.rows import Row
from ops.sizes import ALL, BLOCKS, DRAWS, LINES, X


def draw(code, condition, **options):
    return Row(code, condition, X, random=True, **{"sizes": DRAWS, **options})


UNIFORM = "((0 <= y) & (y < 1)).all() and plausible(y, 0.5, 12**-0.5)"


DROPPED = "np.allclose(y, a * (y != 0) / 0.75) and plausible(y == 0, 0.25, 3**0.5 / 4)"


# fmt: off
ROWS = [
    Row("m.full(a.shape, 2.5), m.full_like(a, 3)", "a * 0 + 2.5, a * 0 + 3", X, sizes=LINES),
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

    draw("m.rand(a.shape, dtype=a.dtype)", UNIFORM),
    draw("m.randn(a.shape, dtype=a.dtype)", "plausible(y, 0, 1)"),
    draw("m.rand_like(a)", UNIFORM, sizes=BLOCKS),
    draw("m.randn_like(a)", "plausible(y, 0, 1)", sizes=BLOCKS),
    draw("a.uniform_(1, 3)", "y = (y - 1) / 2; " + UNIFORM, sizes=BLOCKS),
    draw("a.normal_(1, 3)", "plausible(y, 1, 3)", sizes=BLOCKS),
    draw("m.randint(-2, 3, a.shape)", "(abs(y) <= 2).all() and plausible(y, 0, 2**0.5)"),
    draw("m.randperm(a.numel())", "(np.sort(y) == np.arange(a.size)).all()"),
    draw("F.dropout(a, 0.25)", DROPPED),
    draw("F.dropout(a, 0.25, inplace=True)", DROPPED, sizes=BLOCKS),
    Row("F.dropout(a, 1.0), F.dropout(a, 0.5, False)", "a * 0, a", X),
]
# fmt: on
