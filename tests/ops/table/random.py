"""Random numbers."""

from ops.rows import Row
from ops.sizes import BLOCKS, DRAWS, X


def draw(code, condition, **options):
    return Row(code, condition, X, random=True, **{"sizes": DRAWS, **options})


UNIFORM = "((0 <= y) & (y < 1)).all() and plausible(y, 0.5, 12**-0.5)"


DROPPED = "np.allclose(y, a * (y != 0) / 0.75) and plausible(y == 0, 0.25, 3**0.5 / 4)"


# fmt: off
ROWS = [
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
