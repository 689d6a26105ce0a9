"""Every operation, one row each or more. rows.py explains the notation."""

from ops.rows import FLOATS, INTEGERS, NUMBERS, Row, index, mask, positive, sweep

ALL, BITS = (*NUMBERS, "bool"), (*INTEGERS, "bool")
X, X3, IMAGES = "n k", "n k j", "n c h w"


def around(*thresholds):
    return [size + step for size in thresholds for step in (-1, 0, 1)]


# Vectors hold 2 to 16 elements, tiles 1024, and tasks 16384.
LENGTHS = (1, 2, *around(4, 8, 16), 33, 65, *around(1024), 16383, 16385, 32769)
LINES = sweep("n k", *[(1, k) for k in LENGTHS], (70, 15), (33, 31), (1001, 1000))
# Rows under 16 are short, and transposes go by 32 x 32.
BLOCKS = sweep("n k", *[(69, k) for k in (1, 2, *around(16, 32))], (3, 1025), (1100, 31), (513, 65))
# Sums flush every 128 vectors or 32 rows, take 1024 outputs at a time, and split from 65536.
SUMS = sweep(
    "n k",
    *[(2, k) for k in (1, *around(16), 255, 257, 513, *around(1024), 2049, 65535, 65537)],
    *[(n, 5) for n in (1, *around(32), 1025, 26215)],
    (33, 2100),
    (1001, 1000),
)
SOFTMAXES = sweep("n k", *[(19, k) for k in (*range(1, 19), 33, 1025)], (4099, 10), (257, 300))
GATHERS = sweep("n k j", (1, 1, 1), (3, 17, 33), (9, 3641, 5), (9, 5, 3641), (300, 11, 300))
DRAWS = sweep("n k", *[(1, k) for k in (1, 17, *around(1024, 16384))], (1001, 1000))
UPDATES = sweep("n k", *[(1, k) for k in (1, 7, 17, 1025, *around(8192))], (301, 300))
# Strips of 6 rows and panels of 4 to 64 columns; depth blocks of 256 and 1024; packing from 17 rows
# and 32 KB; threads from 2^19 multiply-adds.
PRODUCTS = sweep(
    "n k j",
    *[(n, 9, 19) for n in (1, 2, *around(6), 12, 13)],
    *[(7, 5, j) for j in (1, 2, *around(4, 8, 16, 32, 64), 97, 129)],
    *[(17, k, 33) for k in (1, *around(256, 1024))],
    (16, 130, 65),
    (17, 130, 65),
    (64, 64, 127),
    (64, 64, 129),
    (1, 1100, 500),
    (500, 1100, 1),
    (301, 270, 290),
)
# Blocks of 128 to 640 pixels, panels of filters, and splits of the filters from 96.
CONVOLUTIONS = sweep(
    "n c j h w",
    *[(2, 3, j, 6, 7) for j in (1, 3, 7, 8, 9, 16, 17, 24, 33, 65)],
    *[(1, 17, j, 5, 5) for j in (*around(96), 200)],
    (1, 1, 6, 13, 13),
    (1, 2, 5, 27, 28),
    (3, 33, 20, 15, 14),
    (17, 8, 32, 28, 28),
)
FEW_CONVOLUTIONS = sweep("n c j h w", (1, 1, 1, 5, 5), (2, 9, 17, 13, 12), (5, 4, 34, 30, 29))
POOLS = sweep(
    "n c h w",
    *[(2, 3, 5, w) for w in (5, 8, 9, 16, 18, 31, 32, 35, 66)],
    *[(2, c, 5, 6) for c in (1, 8, 17, 33)],
    (9, 20, 28, 28),
)
NORMS = sweep("n c h w", (2, 1, 1, 3), (3, 17, 1, 1), (2, 33, 3, 11), (33, 5, 32, 33))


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


def convolution(window, sizes=FEW_CONVOLUTIONS, **options):
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    arguments = f"(a, b, c, {settings})"
    return Row(
        "F.conv2d" + arguments, "conv" + arguments, IMAGES, f"j c {window}", "j", sizes=sizes
    )


def pooling(settings, ceil=False):
    code = f"F.max_pool2d(a, {settings}, ceil_mode={ceil}, return_indices=True)"
    return Row(code, f"pool(a, {settings}, ceil={ceil})", IMAGES, sizes=POOLS)


def optimizer(name):
    line = f"two_updates({name!r}, a, b)"
    return Row(line, line, X, X, sizes=UPDATES, without="gradients torch")


def draw(code, condition, **options):
    return Row(code, condition, X, random=True, **{"sizes": DRAWS, **options})


def picking(code, reference, *inputs, without=""):
    """Indexing by tensors gives a contiguous result, where PyTorch's may follow the input."""
    return Row(code, reference, *inputs, without="strides " + without)


UNIFORM = "((0 <= y) & (y < 1)).all() and plausible(y, 0.5, 12**-0.5)"
DROPPED = "np.allclose(y, a * (y != 0) / 0.75) and plausible(y == 0, 0.25, 3**0.5 / 4)"
# fmt: off
ROWS = [
    # ---- Elementwise ----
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

    # ---- Copies and views ----
    Row("m.clone(a)", "a", X, sizes=LINES + BLOCKS, dtypes=ALL),
    Row("a.t().contiguous()", "a.T", X, sizes=BLOCKS, dtypes=ALL),
    Row("a.contiguous(memory_format=m.channels_last)", "a", IMAGES, sizes=NORMS),
    Row("a.float(), a.double(), a.bool()", "a * 1.0, a * 1.0, a != 0", X, sizes=BLOCKS, dtypes=ALL),
    Row("a.char(), a.short(), a.int(), a.long()", "[a.astype(t) for t in 'bhiq']", X, dtypes=ALL),
    Row("a.byte()", "a.astype('uint8')", positive(X), sizes=BLOCKS, dtypes=ALL),
    Row("a.to(m.float64, copy=True).cpu(), b.type_as(a)", "a, b * 1.0", X, mask(X)),
    Row("a.copy_(b)", "a * 0 + b", X, "k", sizes=BLOCKS),
    Row("a.fill_(b), a[:, 1].zero_()", "a[:] = b; a[:, 1] = 0; a, a[:, 1]", X, ""),
    Row("a.contiguous().view(-1, 2)", "a.reshape(-1, 2)", X),
    Row("m.reshape(a, (-1, 10))", "a.reshape(-1, 10)", X3),
    Row("m.flatten(a, 1), a.flatten()", "a.reshape(len(a), 20), a.ravel()", X3),
    Row("a.contiguous().view_as(b)", "a.reshape(b.shape)", X, "k n"),
    Row("m.permute(a, (2, 0, 1))", "a.transpose(2, 0, 1)", X3),
    Row("m.transpose(a, 0, -1), m.t(a[:, 0]), a[..., 0].T", "a.T, a[:, 0].T, a[..., 0].T", X3),
    Row("a.expand(2, -1, 3), a.expand_as(b)", "np.tile(a, (2, 1, 3)), a + 0 * b", "n 1", X),
    Row("m.squeeze(a, 1), m.unsqueeze(a, -1)", "a[:, 0], a[..., None]", "n 1 k"),
    Row("m.narrow(a, 1, 1, 2), m.select(a, 1, -1)", "a[:, 1:3], a[:, -1]", X),
    Row("a[1:, None, ::2, -2], a[..., :-1]", "a[1:, None, ::2, -2], a[..., :-1]", X3),
    Row("m.split(a, 3, 1) + a.split([1, 3], 1)", "np.split(a, [3], 1) + np.split(a, [1], 1)", X),
    Row("m.chunk(a, 2, 1) + m.unbind(a, 1)", "np.split(a, 2, 1) + list(a.T)", X),
    Row("m.detach(a) * a, a.data", "a * a, a", X, without="gradients"),
    Row("a.detach().requires_grad_()", "a", X, without="gradients"),
    Row("v = a[:, 1:]; a.mul_(b); v", "(a * b)[:, 1:]", X, X),
    Row("a[:, ::2] *= b; a", "a[:, ::2] *= b; a", X, "2"),
    Row("a[:, 1:] = a[:, :-1].exp(); a", "a[:, 1:] = np.exp(a[:, :-1]); a", X),
    Row("m.cat([a, b, a], 1)", "np.concatenate([a, b, a], 1)", X, "n j", sizes=BLOCKS, dtypes=ALL),
    Row("m.cat([a, a])", "np.concatenate([a, a])", IMAGES),
    Row("m.stack([a, b], -1)", "np.stack([a, b], -1)", X, X, sizes=BLOCKS),

    # ---- Creation ----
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

    # ---- Random ----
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

    # ---- Reductions ----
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

    # ---- Indexing ----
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

    # ---- Products ----
    Row("m.matmul(a, b)", "a @ b", X, "k j", sizes=PRODUCTS),
    Row("m.mm(a, b)", "a @ b", X, "k j", sizes=PRODUCTS[:9], dtypes=INTEGERS),
    Row("m.dot(a, b)", "a @ b", "n", "n"),
    Row("a.t() @ b", "a.T @ b", X, "n j"),
    Row("a @ b", "a @ b", "n 1 c k", "2 k j", sizes=sweep("n c k j", (9, 33, 40, 35))),
    Row("a @ b, b @ c, b @ b", "a @ b, b @ c, b @ b", X, "k", "2 k j"),
    Row("F.linear(a, b, c)", "a @ b.T + c", X, "j k", "j", sizes=PRODUCTS),
    Row("F.linear(a, b), F.linear(c, b)", "a @ b.T, c @ b.T", "n c k", "j k", "k"),

    # ---- Convolution, pooling and normalization ----
    convolution("3 3", CONVOLUTIONS, padding=1),
    convolution("1 1", CONVOLUTIONS, padding=0),
    convolution("5 5", stride=1),
    convolution("3 3", stride=2, padding=1),
    convolution("2 4", stride=3, padding=(0, 3)),
    convolution("1 1", stride=(2, 1), padding=2),
    convolution("3 2", stride=(1, 2), padding=2, dilation=(2, 3)),
    Row("F.conv2d(a, b, None, 2, 1, 1, 3)", "conv(a, b, None, 2, 1, 1, 3)",
        "n 6 h w", "27 2 3 3", sizes=sweep("h w", (30, 33))),
    Row("F.conv2d(a, b, padding=1, groups=18)", "conv(a, b, padding=1, groups=18)",
        "n 18 h w", "18 1 3 3", sizes=sweep("h w", (30, 33))),
    Row("F.conv2d(a, b, padding='same')", "conv(a, b, padding=1)[..., 1:]", IMAGES, "j c 3 2"),
    Row("F.conv2d(a, b, padding='valid')", "conv(a[None], b)[0]", "c h w", "j c 3 3"),
    pooling("2, 2"),
    pooling("2, 2", ceil=True),
    pooling("3, 2, 1"),
    pooling("3, 1, 1"),
    pooling("(2, 3), 3, 1, (2, 1)", ceil=True),
    Row("F.max_pool2d(a, 2)", "pool(a[None], 2, 2)[0][0]", "c h w"),
    Row("F.batch_norm(a, None, None, b, c, True)", "normalize(a, b, c)",
        IMAGES, "c", "c", sizes=NORMS, without="empty"),
    Row("F.batch_norm(a, None, None, training=True)", "normalize(a)",
        X, sizes=BLOCKS[:-3], without="empty layouts"),
    Row("F.batch_norm(a, d, e, b, c)", "normalize(a, b, c, d, e)",
        IMAGES, "c", "c", "c", positive("c"), sizes=NORMS, fixed="de"),
    Row("F.batch_norm(a, b.mul_(1), c, None, None, True, 0.5); b, c",
        "(b + moments(a)[0]) / 2, (c + moments(a, 1)[1]) / 2", X3, "k", "k",
        without="empty gradients"),

    # ---- Losses ----
    Row("m.softmax(a, 1), F.softmax(a, 0)", "[np.exp(log_softmax(a, d)) for d in (1, 0)]",
        X, sizes=SOFTMAXES),
    Row("m.log_softmax(a, 1), F.log_softmax(a, 0)", "log_softmax(a, 1), log_softmax(a, 0)",
        X, sizes=SOFTMAXES),
    Row("a.log_softmax(1)", "log_softmax(a, 1)", X3, sizes=GATHERS[:-1]),
    Row("F.nll_loss(a, b)", "nll(a, b)", X, index("n", "k"), sizes=SOFTMAXES[-3:]),
    Row("F.nll_loss(a, b, c, reduction='none')", "nll(a, b, c, reduction='none')",
        X3, index("n j", "k"), positive("k"), fixed="c"),
    Row("F.cross_entropy(a, b)", "nll(log_softmax(a, 1), b)", X, index("n", "k"), sizes=SOFTMAXES),
    Row("F.cross_entropy(a, b, c, ignore_index=1)", "nll(log_softmax(a, 1), b, c, 1)",
        X3, index("n j", "k"), positive("k"), fixed="c"),
    Row("F.cross_entropy(a, b, reduction='sum')", "-log_softmax(a, 0)[b]", "k", index("", "k")),
    Row("F.mse_loss(a, b), F.mse_loss(a, b, reduction='none')", "mean((a - b)**2), (a - b)**2",
        X, X),

    # ---- Updates and control flow ----
    *map(optimizer, ["sgd", "adam", "rmsprop", "adagrad", "adadelta", "adamax"]),
    Row("m.cond(a.sum() > 0, lambda: a * b, lambda: a.sin() + b)",
        "a * b if a.sum() > 0 else np.sin(a) + b", X, "k", without="torch"),
    Row("repeat(2, lambda y: (y * b).sin(), a)", "np.sin(np.sin(a * b) * b)",
        X, "k", without="torch"),
    draw("repeat(1, lambda y: F.dropout(y, 0.25), a)", DROPPED, sizes=(), without="torch"),
]
# fmt: on
