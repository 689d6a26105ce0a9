"""Activations and dropouts."""

import numpy as np
from ops.references import erf
from ops.rows import Row
from ops.sizes import X3, X


def whole_channels(y, x, p):
    """Whether each channel is dropped or scaled as one."""
    dropped, kept = y == 0, np.isclose(y, x / (1 - p))
    spatial = tuple(range(2, x.ndim))
    return bool((dropped.all(spatial) | kept.all(spatial)).all())


REFERENCES = {
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "whole_channels": whole_channels,
}

# fmt: off
ROWS = [
    Row("F.relu6(a * 4), F.hardtanh(a), F.hardtanh(a, -0.5, 1.5)",
        "np.clip(a * 4, 0, 6), np.clip(a, -1, 1), np.clip(a, -0.5, 1.5)", X),
    # PyTorch rounds the slope of 1/6 to float32, also for float64.
    Row("F.hardsigmoid(a * 2), F.hardswish(a * 2)",
        "h = np.clip(a / 3 + 0.5, 0, 1); h, 2 * a * h", X, without="torch_gradients"),
    Row("F.leaky_relu(a), F.leaky_relu(a, 0.3), F.leaky_relu(a, -0.5)",
        "np.maximum(a, a / 100), np.maximum(a, 0.3 * a), np.maximum(a, -a / 2)", X),
    Row("F.prelu(a, b), F.prelu(a, c)", "[np.where(a > 0, a, a * s) for s in (b[:, None], c)]",
        X3, "k", "1"),
    Row("F.elu(a, 0.7), F.selu(a)",
        "elu(a, 0.7), 1.0507009873554805 * elu(a, 1.6732632423543772)", X),
    # PyTorch rounds alpha to float32 for the gradient, which leaves this one as it is.
    Row("F.celu(a), F.celu(a, 0.75)", "elu(a, 1), 0.75 * elu(a / 0.75, 1)", X),
    Row("F.gelu(a), F.gelu(a, approximate='tanh'), F.silu(a)",
        "gelu(a), gelu_tanh(a), a * logistic(a)", X),
    Row("F.softplus(a), F.softplus(a, 2, 1.5)",
        "softplus(a), np.where(a > 0.75, a, softplus(2 * a) / 2)", X),
    Row("F.mish(a), F.logsigmoid(a), F.softsign(a)",
        "a * np.tanh(softplus(a)), -softplus(-a), a / (1 + abs(a))", X, without="strides"),
    Row("F.glu(a, 1)", "a[:, :2] * logistic(a[:, 2:])", X3),
    Row("F.elu(a, inplace=True); F.silu(b, True); F.leaky_relu(c, 0.5, True); F.relu6(d, True); "
        "a, b, c, d", "elu(a, 1), b * logistic(b), np.maximum(c, c / 2), np.clip(d, 0, 6)",
        X, X, X, X),
    Row("F.gumbel_softmax(a, 2)", "np.allclose(y.sum(1), 1) and (y > 0).all()", X, random=True),
    Row("F.gumbel_softmax(a, hard=True, dim=1)", "(y.sum(1) == 1).all() and (y * y == y).all()",
        X3, random=True, without="gradients"),
    Row("F.dropout1d(a, 0.25)", "whole_channels(y, a, 0.25)", X3, random=True),
    Row("F.dropout2d(a, 0.5)", "whole_channels(y, a, 0.5)", "n k h w", random=True),
    Row("F.alpha_dropout(a, 0.2, True)",
        "x = y / 0.8789035 - 0.3516199; "
        "(np.isclose(x, a, 0, 1e-5) | (abs(x + 1.7581) < 1e-4)).all()",
        X, random=True, without="strides"),
]
# fmt: on
