"""Attention."""

import numpy as np
from ops.rows import Row, mask, sweep


def attention(query, key, value, allowed=True, bias=0, scale=None):
    scores = query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5) + bias
    weights = np.exp(scores) * allowed
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


REFERENCES = {"attention": attention}
SDPA = "F.scaled_dot_product_attention"
HEADS = "n c j k", "n c h k", "n c h 3"

# Queries go by vectors and by blocks of 64, and up to 4 go by inner products; keys by slices of 64,
# and widths by vectors. From 4 blocks, a head's gradient is shared out and its keys may be copied.
SIZES = sweep(
    "n c j h k",
    *[(1, 1, 1, 1, 1), (2, 3, 16, 17, 16), (1, 2, 17, 15, 33), (1, 1, 65, 130, 7)],
    *[(1, 2, 130, 64, 32), (5, 4, 64, 64, 32), (1, 2, 2, 70, 19), (1, 2, 260, 200, 5)],
)
WIDE = "n c j k", "n c h k", "n c h k"

# fmt: off
ROWS = [
    Row(f"{SDPA}(a, b, c, is_causal=True)", "attention(a, b, c, np.tri(a.shape[2], b.shape[2]))",
        *WIDE, sizes=SIZES, without="strides"),
    Row(f"{SDPA}(a, b, c, d)", "attention(a, b, c, d)", *WIDE, mask("n 1 j h"), sizes=SIZES,
        without="strides"),
    Row(f"{SDPA}(a, b, c)", "attention(a, b, c)", "n k", "h k", "h 3"),
    Row(f"{SDPA}(a, b, c, is_causal=True)", "attention(a, b, c, np.tri(5, 6))", *HEADS,
        without="strides"),
    Row(f"{SDPA}(a, b, c, d)", "attention(a, b, c, d)", "n j k", "n c k", "n c k", mask("n j c")),
    Row(f"{SDPA}(a, b, c, d, scale=0.3)", "attention(a, b, c, bias=d, scale=0.3)", *HEADS, "j h",
        fixed="d", without="strides"),
    # For an empty batch the mask's gradient is zeros here, and None in PyTorch.
    Row(f"{SDPA}(a, b, c, d)", "attention(a, b, c, bias=d)", "c j k", "c h k", "c h 3", "j h"),
    Row(f"{SDPA}(a, b, c, enable_gqa=True)", "attention(a, b.repeat(2, 1), c)",
        "n 4 j k", "n 2 h k", "n 1 h k", without="strides"),
]
# fmt: on
