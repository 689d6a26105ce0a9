"""Copies and views."""

from ops.rows import Row, mask, positive
from ops.sizes import ALL, BLOCKS, IMAGES, LINES, NORMS, X3, X

# fmt: off
ROWS = [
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
]
# fmt: on
