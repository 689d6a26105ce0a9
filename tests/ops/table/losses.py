"""Losses and distances."""

import numpy as np
from ops.rows import Row, index, positive
from ops.sizes import GATHERS, SOFTMAXES, X3, X


def cosine(x, y, eps=0):
    return (x * y).sum(1) / np.sqrt(((x * x).sum(1) + eps) * ((y * y).sum(1) + eps))


REFERENCES = {
    "binary": lambda p, t, yes=1: -yes * t * np.log(p) - (1 - t) * np.log1p(-p),
    "cosine": cosine,
    "distance": lambda x, y, p=2: np.linalg.norm(x - y + 1e-6, p, -1),
    "huber": lambda d, delta: np.where(abs(d) < delta, d * d / 2, delta * (abs(d) - delta / 2)),
}

# fmt: off
ROWS = [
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
    Row("F.cross_entropy(a, b, c, ignore_index=1, label_smoothing=0.25)",
        "s = log_softmax(a, 1); w = (b != 1) * c[b]; "
        "0.75 * nll(s, b, c, 1) - 0.25 * ((s * c[:, None]).mean(1) * (b != 1)).sum() / w.sum()",
        X3, index("n j", "k"), positive("k"), fixed="c", without="empty"),
    Row("F.cross_entropy(a, b, c, reduction='none', label_smoothing=0.2)",
        "-(log_softmax(a, 1) * c[:, None] * (0.8 * b + 0.05)).sum(1)",
        X3, positive(X3), positive("k")),
    Row("F.l1_loss(a, b, reduction='sum'), F.mse_loss(a, b, weight=c)",
        "abs(a - b).sum(), ((a - b)**2 * c).sum() / c.sum()", X, X, positive(X)),
    Row("F.huber_loss(a, b, 'none', 1.5), F.smooth_l1_loss(a, b, beta=0.5)",
        "huber(a - b, 1.5), mean(huber(a - b, 0.5)) * 2", X, X),
    Row("F.kl_div(a, b, reduction='batchmean'), F.kl_div(a, b, reduction='none', log_target=True)",
        "mean((b * (np.log(b) - a)).sum(1)), np.exp(b) * (b - a)", X, positive(X)),
    Row("F.binary_cross_entropy(a / 4, b / 4, c, reduction='none')", "c * binary(a / 4, b / 4)",
        positive(X), positive(X), "k", fixed="c"),
    Row("F.binary_cross_entropy_with_logits(a, b / 4, c, reduction='none', pos_weight=d), "
        "F.binary_cross_entropy_with_logits(a, b / 4)",
        "p = 1 / (1 + np.exp(-a)); c * binary(p, b / 4, d), mean(binary(p, b / 4))",
        X, positive(X), "k", positive("k"), fixed="cd"),
    Row("F.normalize(a), F.normalize(a, 1, -1)",
        "a / np.linalg.norm(a, axis=1, keepdims=True), a / abs(a).sum(-1, keepdims=True)", X3),
    Row("m.cosine_similarity(a, b), m.pairwise_distance(a, b, 1, 0)",
        "cosine(a, b, 0), abs(a - b).sum(1)", X, X),
    Row("F.cosine_similarity(a, b), F.pairwise_distance(a, b, 3)",
        "cosine(a, b), distance(a, b, 3)", X, "1 k"),
    Row("F.margin_ranking_loss(a, b, c.sign(), 0.5)",
        "mean(np.maximum(0.5 - np.sign(c) * (a - b), 0))", X, X, X, fixed="c"),
    Row("F.triplet_margin_loss(a, b, c, swap=True, reduction='none')",
        "np.maximum(1 + distance(a, b) - np.minimum(distance(a, c), distance(b, c)), 0)", X, X, X),
    Row("F.cosine_embedding_loss(a, b, c.sign(), -0.5, reduction='none')",
        "s = cosine(a, b, 1e-12); np.where(c > 0, 1 - s, np.maximum(s + 0.5, 0))",
        X, X, "n", fixed="c"),
]
# fmt: on
