"""Elementwise."""

from ops.rows import FLOATS, INTEGERS, NUMBERS, Row, mask, positive, sweep
from ops.sizes import ALL, BITS, BLOCKS, LINES, X


def unary(name, reference, spec=X, dtypes=FLOATS):
    """The function, and the method that works in place."""
    yield Row(f"m.{name}(a)", reference, spec, sizes=LINES, dtypes=dtypes)
    yield Row(f"a.{name}_()", reference, spec, dtypes=dtypes)


def binary(name, symbol, reference, a=X, b=X, dtypes=NUMBERS, without=""):
    """The function, the method that works in place, and the operators."""
    options = dict(dtypes=dtypes, without=without)
    stored = f"({reference}).astype(a.dtype)"
    column = "n 1" if b == X else positive("n 1")
    yield Row(f"m.{name}(a, b)", reference, a, b, sizes=LINES, **options)
    yield Row(f"a.{name}(b)", reference, a, column, sizes=BLOCKS, **options)
    if symbol in ("==", "!=", "<", "<="):
        options["without"] = "gradients"
    yield Row(f"a.{name}_(b)", stored, a, b, **options)
    yield Row(f"a {symbol} b", reference, a, b, **options)
    if symbol[0] not in "=!<":
        yield Row(f"a {symbol}= b; a", stored, a, b, **options)


# fmt: off
ROWS = [
    *unary("neg", "-a", dtypes=NUMBERS),
    *unary("abs", "abs(a)", dtypes=NUMBERS),
    *unary("sign", "np.sign(a)", dtypes=NUMBERS),
    *unary("relu", "np.maximum(a, 0)", dtypes=NUMBERS),
    *unary("floor", "a // 1", dtypes=NUMBERS),
    *unary("exp", "np.exp(a)"),
    *unary("log", "np.log(a)", positive(X)),
    *unary("sqrt", "np.sqrt(a)", positive(X)),
    *unary("sin", "np.sin(a)"),
    *unary("cos", "np.cos(a)"),
    *unary("tanh", "np.tanh(a)"),
    *unary("sigmoid", "1 / (1 + np.exp(-a))"),
    *unary("erf", "erf(a)"),
    *binary("add", "+", "a + b", dtypes=ALL),
    *binary("sub", "-", "a - b"),
    *binary("mul", "*", "a * b", dtypes=ALL),
    *binary("div", "/", "a / b", b=positive(X), dtypes=FLOATS),
    *binary("pow", "**", "a ** b", positive(X), dtypes=FLOATS),
    *binary("floor_divide", "//", "a // b", b=positive(X), without="torch_gradients"),
    *binary("remainder", "%", "a % b", b=positive(X)),
    Row("m.maximum(a, b)", "np.maximum(a, b)", X, X, sizes=LINES, dtypes=ALL),
    Row("m.minimum(a, b)", "np.minimum(a, b)", X, X, sizes=LINES, dtypes=ALL),
    Row("a.maximum_(b).minimum_(c)", "np.clip(a, b, c)", X, "k", "n 1", without="torch"),
    *binary("eq", "==", "a == b", dtypes=ALL),
    *binary("ne", "!=", "a != b", dtypes=ALL),
    *binary("lt", "<", "a < b", dtypes=ALL),
    *binary("le", "<=", "a <= b", dtypes=ALL),
    *binary("bitwise_and", "&", "a & b", dtypes=BITS),
    *binary("bitwise_or", "|", "a | b", dtypes=BITS),
    *binary("bitwise_xor", "^", "a ^ b", dtypes=BITS),
    Row("m.gt(a, b), m.ge(a, b), a > b, a >= 1", "a > b, a >= b, a > b, a >= 1",
        X, "k", dtypes=ALL),
    Row("a + b", "a + b", "n 1 j", "k 1", sizes=sweep("n k j", (40, 33, 15), (2, 3, 1025))),
    Row("a * b", "a * b", X, "", sizes=LINES),
    Row("a.t() - b", "a.T - b", X, "k n", sizes=BLOCKS, dtypes=NUMBERS),
    Row("2 - a, 3 / a, -a, +a, abs(a)", "2 - a, 3 / a, -a, a, a", positive(X)),
    Row("2**a, 7 % a", "2**a, 7 % a", positive(X), without="torch_gradients strides"),
    Row("a**2, a**3, a**0.5, a**-1, a**0, a**1.5", "a**2, a**3, a**0.5, 1 / a, a**0, a**1.5",
        positive(X)),
    Row("a**b", "a**b", X, positive(X), dtypes=INTEGERS),
    Row("a // -b, a % -b", "a // -b, a % -b", X, positive(X), dtypes=INTEGERS[1:]),
    Row("a / b, a.exp()", "a / b, np.exp(a * 1.0)", X, positive(X), dtypes=INTEGERS),
    Row("m.add(a, b, alpha=3), a.sub_(b, alpha=2)", "a + 3 * b, a - 2 * b", X, "k", dtypes=NUMBERS),
    Row("~a, m.logical_not(a)", "~a, a == 0", X, dtypes=BITS),
    Row("m.square(a)", "a * a", X, dtypes=NUMBERS),
    Row("a.square_()", "a * a", X),
    Row("m.reciprocal(a), m.rsqrt(b)", "1 / a, b**-0.5", positive(X), positive(X)),
    Row("a.reciprocal_(), b.rsqrt_()", "1 / a, b**-0.5", positive(X), positive(X)),
    Row("m.addcmul(a, b, c, value=2), m.addcdiv(a, b, c)", "a + 2 * b * c, a + b / c",
        X, "k", positive(X)),
    Row("a.addcmul_(b, c).addcdiv_(b, c, value=2)", "a + b * c + 2 * b / c", X, "k", positive(X)),
    Row("m.lerp(a, b, 0.25), a.lerp(b, c)", "a + (b - a) / 4, a + (b - a) * c", X, X, "k"),
    Row("a.lerp_(b, 0.75)", "a + (b - a) * 0.75", X, X),
    Row("m.clamp_min(a, 0), m.clamp_max(a, b)", "a.clip(0), np.minimum(a, b)", X, "k"),
    Row("a.clamp_min_(-1).clamp_max_(1)", "a.clip(-1, 1)", X),
    Row("m.isnan(a.log()), m.isfinite(1 / a.relu())", "a < 0, a > 0", X),
    Row("m.where(a, b, c)", "np.where(a, b, c)", mask(X), X, X, sizes=LINES, dtypes=ALL),
    Row("m.where(a, b, 2)", "np.where(a, b, 2)", mask("n 1"), "k", sizes=BLOCKS),
    Row("m.clamp(a, -1, 1), a.clamp(max=b)", "a.clip(-1, 1), np.minimum(a, b)", X, "k"),
    Row("a.clamp_(min=0.5)", "a.clip(0.5)", X),
    Row("m.clamp_min(a, 0.5), m.clamp_max(a, b)", "a.clip(0.5), np.minimum(a, b)", X, "k"),
    Row("a.clamp_min_(-1).clamp_max_(1)", "a.clip(-1, 1)", X),
    Row("m.reciprocal(a), m.rsqrt(a)", "1 / a, a**-0.5", positive(X)),
    Row("a.reciprocal_(), b.rsqrt_(), c.square_()", "1 / a, b**-0.5, c * c",
        positive(X), positive(X), X),
    Row("m.addcmul(a, b, c, value=3), m.addcdiv(a, b, c)", "a + 3 * b * c, a + b / c",
        X, X, positive("k")),
    Row("a.addcmul_(b, c).addcdiv_(b, c, value=-2)", "a + b * c - 2 * b / c", X, X, positive("k")),
    Row("m.lerp(a, b, 0.25), a.lerp(b, c)", "a + (b - a) / 4, a + c * (b - a)", X, X, "k"),
    Row("a.lerp_(b, 0.75)", "a + (b - a) * 0.75", X, "k"),
    Row("m.dot(a, b)", "a @ b", "n", "n"),
    Row("m.norm(a), a.norm(1, 1), a.norm(3, 0, True)",
        "(a * a).sum()**0.5, abs(a).sum(1), (abs(a)**3).sum(0)[None]**(1 / 3)", X),
    Row("a.norm(float('inf'), 1), a.norm(-1, 1)", "abs(a).max(1), 1 / (1 / abs(a)).sum(1)", X),
    Row("a.type_as(b.long()), a.is_sparse", "a.astype(int), False",
        X, X, without="gradients static"),
    Row("m.masked_fill(a, b, 3)", "np.where(b, 3, a)", X, mask("k"), dtypes=NUMBERS),
    Row("a.masked_fill_(b, c)", "np.where(b, c, a)", X, mask(X), ""),
    Row("F.relu(a), F.tanh(a), F.sigmoid(a)", "a.clip(0), np.tanh(a), 1 / (1 + np.exp(-a))", X),
    Row("(a * b + 1).tanh() * a", "np.tanh(a * b + 1) * a", X, "k", sizes=BLOCKS),
]
# fmt: on
