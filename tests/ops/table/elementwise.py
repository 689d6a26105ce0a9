"""Elementwise."""

import math
import statistics

import numpy as np
from ops.rows import FLOATS, INTEGERS, NUMBERS, Row, mask, positive, sweep
from ops.sizes import ALL, BITS, BLOCKS, LINES, X

lgamma = np.vectorize(math.lgamma, otypes=[float])
erfinv = np.vectorize(lambda y: statistics.NormalDist().inv_cdf((y + 1) / 2) / 2**0.5, [float])


def digamma(x):
    """The asymptotic series, after 100 steps of the recurrence."""
    far = x + 100
    series = np.log(far) - 1 / (2 * far) - 1 / (12 * far**2) + 1 / (120 * far**4)
    return series - sum(1 / (x + step) for step in range(100))


REFERENCES = {"lgamma": lgamma, "digamma": digamma, "erfinv": erfinv}


def rare(name, reference, argument="a", *aliases, without=""):
    """A less common function, under each name and in place."""
    calls = [f"m.{n}(x), x.clone().{n}_()" for n in (name, *aliases)]
    wanted = ", ".join([reference] * 2 * len(calls))
    return Row(
        f"x = {argument}; {', '.join(calls)}", f"x = {argument}; {wanted}", X, without=without
    )


def activation(name, reference):
    code = f"m._C._apply('{name}', [a])"
    return Row(code, reference, X, sizes=LINES, without="torch")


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
    *unary("expm1", "np.expm1(a)"),
    *unary("log1p", "np.log1p(a)", positive(X)),
    *unary("round", "np.round(a)", dtypes=NUMBERS),
    *unary("ceil", "-(-a // 1)", dtypes=NUMBERS),
    activation("gelu", "a * (1 + erf(a / 2**0.5)) / 2"),
    activation("gelu_tanh", "a * (1 + np.tanh((2 / np.pi) ** 0.5 * (a + 0.044715 * a**3))) / 2"),
    activation("silu", "a / (1 + np.exp(-a))"),
    rare("exp2", "2**x"),
    rare("log2", "np.log2(x)", "a * a + 0.5"),
    rare("log10", "np.log10(x)", "a * a + 0.5"),
    rare("tan", "np.tan(x)", "a / 2"),
    rare("asin", "np.arcsin(x)", "a / 2.25", "arcsin"),
    rare("acos", "np.arccos(x)", "a / 2.25", "arccos"),
    rare("atan", "np.arctan(x)", "a", "arctan"),
    rare("sinh", "np.sinh(x)"),
    rare("cosh", "np.cosh(x)"),
    rare("erfc", "1 - erf(x)"),
    rare("lgamma", "lgamma(x)", "a + 2.5"),
    rare("erfinv", "erfinv(x)", "a / 4"),
    rare("logit", "np.log(x / (1 - x))", "a / 5 + 0.5"),
    rare("trunc", "np.trunc(x)"),
    rare("frac", "x - np.trunc(x)"),
    rare("absolute", "abs(x)"),
    rare("negative", "-x"),
    # PyTorch has no gradient for the first three in place, 9 digits for digamma, no array for sgn.
    rare("asinh", "np.arcsinh(x)", without="torch_gradients"),
    rare("acosh", "np.arccosh(x)", "a + 3.25", without="torch_gradients"),
    rare("atanh", "np.arctanh(x)", "a / 2.25", "arctanh", without="torch_gradients"),
    rare("digamma", "digamma(x)", "a + 2.5", without="torch_gradients"),
    rare("sgn", "np.sign(x)", without="torch_gradients"),
    Row("m.logit(a, 0.125)", "p = a.clip(0.125, 0.875); np.log(p / (1 - p))", X),
    Row("m.deg2rad(a), m.rad2deg(a)", "np.deg2rad(a), np.rad2deg(a)", X),
    Row("a.round(decimals=1), (a * 50).round(decimals=-1)", "a.round(1), (a * 50).round(-1)", X),
    Row("m.atan2(a, b), m.arctan2(a, b), a.clone().atan2_(b), a.clone().arctan2_(b)",
        "[np.arctan2(a, b)] * 4", X, "k"),
    Row("m.logaddexp(a, b), a.logaddexp(a)", "np.logaddexp(a, b), a + np.log(2)", X, "k"),
    Row("m.xlogy(a, b), a.xlogy(3), m.xlogy(2, b), a.clone().xlogy_(b)",
        "a * np.log(b), a * np.log(3), 2 * np.log(b), a * np.log(b)", X, positive("k")),
    Row("m.fmod(a, b), a.clone().fmod_(b)", "[np.fmod(a, b)] * 2",
        X, positive("k"), dtypes=NUMBERS),
    Row("m.div(a, b, rounding_mode='trunc'), a.clone().div_(b, rounding_mode='floor')",
        "np.trunc(a / b).astype(a.dtype), a // b", X, positive("k"), dtypes=NUMBERS),
    Row("m.multiply(a, b), m.divide(a, b), m.true_divide(a, b), m.subtract(a, b), m.rsub(a, b)",
        "a * b, a / b, a / b, a - b, b - a", X, positive(X)),
    Row("a.multiply_(b).divide_(2).true_divide_(4).subtract_(b).clip_(0)",
        "(a * b / 8 - b).clip(0)", X, "k"),
    Row("m.nan_to_num(a.where(a > 0, float('nan'))), (1 / (a > 0)).nan_to_num_(posinf=7)",
        "a.clip(0), np.where(a > 0, 1.0, 7)", X),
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
    Row("m.greater(a, b), m.greater_equal(a, b), m.less(a, b), m.less_equal(a, b)",
        "a > b, a >= b, a < b, a <= b", X, "k", dtypes=INTEGERS),
    Row("m.not_equal(a, b), a.clone().not_equal_(b)", "a != b, (a != b).astype(a.dtype)",
        X, "k", dtypes=INTEGERS),
    *(Row(f"a.{name}_(b)", f"(a {symbol} b).astype(a.dtype)", X, "k", dtypes=INTEGERS)
      for name, symbol in dict(
          gt=">", ge=">=", greater=">", greater_equal=">=", less="<", less_equal="<=").items()),
    *(Row(f"x = a.relu(); m.logical_{name}(x, b), x.clone().logical_{name}_(b)",
          f"y = np.logical_{name}(a > 0, b); y, y.astype(a.dtype)", X, mask("k"), dtypes=INTEGERS)
      for name in ("and", "or", "xor")),
    Row("m.bitwise_not(a), a.clone().bitwise_not_(), a.logical_not_()",
        "~a, ~a, (a == 0).astype(a.dtype)", X, dtypes=BITS),
    Row("x = a / (a.abs() < 1); m.isinf(x), m.isposinf(x), m.isneginf(x)",
        "abs(a) >= 1, a >= 1, a <= -1", X),
    Row("m.isclose(a, b, 0.25, 0.5)", "np.isclose(a, b, 0.25, 0.5)", X, "k"),
    Row("b.where(a, c)", "np.where(a, b, c)", mask(X), X, "k"),
    Row("m.where(a)", "np.where(a)", mask(X), dtypes=("bool",), without="static strides"),
    Row("a + b", "a + b", "n 1 j", "k 1", sizes=sweep("n k j", (40, 33, 15), (2, 3, 1025))),
    Row("a * b", "a * b", X, "", sizes=LINES),
    Row("a.t() - b", "a.T - b", X, "k n", sizes=BLOCKS, dtypes=NUMBERS),
    Row("2 - a, 3 / a, -a, +a, abs(a)", "2 - a, 3 / a, -a, a, a", positive(X)),
    Row("2**a, 7 % a", "2**a, 7 % a", positive(X), without="torch_gradients strides"),
    Row("a**2, a**3, a**0.5, a**-1, a**0, a**1.5", "a**2, a**3, a**0.5, 1 / a, a**0, a**1.5",
        positive(X)),
    Row("a**b", "a**b", X, positive(X), dtypes=INTEGERS),
    Row("a // -b, a % -b", "a // -b, a % -b", X, positive(X), dtypes=INTEGERS[1:]),
    Row("a**4, a**5, a % -b", "a**4, a**5, a % -b", X, positive(X)),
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
    Row("m.clamp(a, -1, 1)", "a.clip(-1, 1)", X, sizes=LINES),
    Row("a.clamp(max=b), m.clip(a, 1, 3)", "np.minimum(a, b), a.clip(1, 3)",
        X, "k", dtypes=NUMBERS),
    Row("a.clamp_(min=0.5)", "a.clip(0.5)", X),
    Row("a.type_as(b.long()), a.is_sparse", "a.astype(int), False",
        X, X, without="gradients static"),
    Row("m.masked_fill(a, b, 3)", "np.where(b, 3, a)", X, mask("k"), dtypes=NUMBERS),
    Row("a.masked_fill_(b, c)", "np.where(b, c, a)", X, mask(X), ""),
    Row("F.relu(a), F.tanh(a), F.sigmoid(a)", "a.clip(0), np.tanh(a), 1 / (1 + np.exp(-a))", X),
    Row("m._C._apply('tanh_bend', [a, b, c])", "-2 * a * b * c", X, X, X, without="torch"),
    Row("(a * b + 1).tanh() * a", "np.tanh(a * b + 1) * a", X, "k", sizes=BLOCKS),
    Row("m.nextafter(a, b), a.clone().nextafter_(b)", "[np.nextafter(a, b)] * 2", X, X, fixed="b"),
    Row("m.bitwise_left_shift(a, b & 7), m.bitwise_right_shift(a, b & 7), a << 2, a >> 9",
        "a << (b & 7), a >> (b & 7), a << 2, a >> 9", X, X, dtypes=INTEGERS),
    Row("1 << (a & 3), 100 >> (a & 7)", "1 << (a & 3), 100 >> (a & 7)", X, dtypes=INTEGERS),
    Row("a.bitwise_left_shift_(3), b.bitwise_right_shift_(1)", "a << 3, b >> 1", X, X,
        dtypes=INTEGERS),
]
# fmt: on
