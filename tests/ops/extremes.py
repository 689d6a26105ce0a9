"""Functions at the ends of the range of floats, with checks that every mode and device shares."""

import math

import numpy as np
from ops.rows import noise

import minigrad as m
from minigrad import distributions as D
from minigrad.nn import _clip
from minigrad.nn import functional as F

INF, LOG2 = math.inf, math.log(2)

# By line, the power of its input's scale that the result has. `eps` is the default beside large
# values, which it does not change, and zero beside small ones.
DEGREES = {
    "x.var()": 2,
    "x.var((0, 2))": 2,
    "x.std(0)": 1,
    "x[..., ::2].std(2, correction=0)": 1,
    "m.std_mean(x, 1)[1]": 1,
    "x.where(x > 0, math.nan).nanmean((0, 2))": 1,
    "x.norm()": 1,
    "x.norm(2, 1)": 1,
    "x.norm(1, 2)": 1,
    "x.norm(3, 0)": 1,
    "x.norm(20.5)": 1,
    "x.norm(2000, 1)": 1,
    "x.norm(-2, 1)": 1,
    "m.dist(x, x.flip(0) / -64)": 1,
    "m.cdist(x, x.flip(0) / -64, compute_mode='use_mm_for_euclid_dist')": 1,
    "wide_norm([x[0], x[2]], 2).to(x.dtype)": 1,
    "F.normalize(x, eps=eps)": 0,
    "F.normalize(x, 1, 2, eps)": 0,
    "F.cosine_similarity(x, x.flip(2), 2, eps)": 0,
    "F.layer_norm(x, x.shape[1:], eps=eps)": 0,
    "F.rms_norm(x, x.shape[2:], eps=eps)": 0,
    "F.group_norm(x, 2, eps=eps)": 0,
    "F.instance_norm(x, eps=eps)": 0,
    "F.batch_norm(x, None, None, training=True, eps=eps)": 0,
    "F.batch_norm(x.flatten(1), None, None, training=True, eps=eps)": 0,
}
# The exponents of the scales: near both ends, and where only squares are out of range.
EXPONENTS = {
    m.float16: (-6, 6, 14),
    m.bfloat16: (-100, 62, 126),
    m.float32: (-120, -70, -60, 62, 100, 126),
    m.float64: (-1010, -520, 510, 700, 1022),
}


def evaluated(line, **names):
    code = compile(line, line, "eval")
    return eval(code, {"math": math, "m": m, "F": F, "D": D, "wide_norm": _clip.wide_norm, **names})


def function_of(line, **names):
    return evaluated(f"lambda x: {line}", **names)


def with_gradient(function, create_graph=False):
    def both(x):
        x = x.clone().detach().requires_grad_()
        y = function(x)
        seed = (m.arange(y.numel(), device=y.device) % 11 / 4 + 1).to(y.dtype).view(y.shape)
        return y.detach(), m.autograd.grad(y, x, seed, create_graph=create_graph)[0].detach()

    return both


def as_array(y):
    return y.detach().cpu().double().numpy() if isinstance(y, m.Tensor) else y.astype(np.float64)


def check_scaling(line, dtype, run, shape=(5, 4, 7), device="cpu"):
    """`run(function, x)` gives the result, and perhaps its gradient. What fits must be right."""
    base = m.tensor(noise(shape, 1) * 1.9).to(dtype).double()
    exact, limits = with_gradient(function_of(line, eps=0))(base), m.finfo(dtype)
    for exponent in EXPONENTS[dtype]:
        function = function_of(line, eps=1e-5 if exponent > 0 else 0)
        found = run(function, (base * 2.0**exponent).to(dtype).to(device))
        for order, (got, wanted) in enumerate(zip(found, exact, strict=False)):
            shift, wanted = exponent * (DEGREES[line] - order), as_array(wanted)
            if order == 0:
                with np.errstate(over="ignore"):
                    sizes = np.ldexp(abs(wanted), shift)
                if sizes.max() > limits.max or sizes.max() < limits.tiny:
                    break
            tolerance = limits.eps * (4 if dtype.itemsize == 2 else 64) * abs(wanted).max()
            if "2000" in line and order:  # the power magnifies the roundings of x / norm
                tolerance += 2000 * 2 * min(limits.eps, 2**-23) * abs(wanted).max()
            tolerance += 64 * math.ldexp(limits.tiny, -shift - int(-math.log2(limits.eps)))
            error = abs(np.ldexp(as_array(got), -shift) - wanted).max()
            assert error <= tolerance, (exponent, "gradient" if order else "value")


# Their results fit, but partial sums of values near the largest float do not.
MEANS = [
    "x.mean()",
    "x.mean(0)",
    "x.mean((1, 2))",
    "x[..., ::2].mean(2)",
    "x.mean(dtype=m.promote_types(x.dtype, m.float32)).to(x.dtype)",
    "x.where(x < x.amax(), math.nan).nanmean()",
    "m.cat([x, x / -2, x / -2]).sum(0) / 4096 + x[0]",
    "F.avg_pool2d(x, 3)",
    "F.adaptive_avg_pool2d(x, 1)",
    "F.l1_loss(x, x.detach() * 0)",
    "F.l1_loss(x, x.detach() * 0, weight=m.ones_like(x) / 2)",
    "F.kl_div(-x, m.ones_like(x) / x[0].numel(), reduction='batchmean')",
]


def check_mean(line, dtype, run, shape=(5, 4, 7), device="cpu"):
    """The lines are linear, so those of a small float64 input give the right values."""
    scale = 2.0 ** (math.frexp(m.finfo(dtype).max)[1] - 1)
    base = m.tensor(np.sin(noise(shape, 1)) * 0.4 + 1.5).to(dtype).double()
    value, gradient = with_gradient(function_of(line))(base * 2**60)
    found = run(function_of(line), (base * scale).to(dtype).to(device))
    tolerance = m.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 16)
    np.testing.assert_allclose(as_array(found[0]) / scale, as_array(value) / 2**60, tolerance)
    np.testing.assert_allclose(as_array(found[1]), as_array(gradient), tolerance)


# A line over the logits `x`, their values, its limit and that of its gradient. `T` makes a tensor.
LIMITS = [
    ("x.logsumexp(1).logsumexp(0)", [[-INF, -INF], [1, 1]], 1 + LOG2, [[0, 0], [0.5, 0.5]]),
    ("x.logsumexp(0)", [INF, 1, -INF], INF, [1, 0, 0]),
    ("x.logsumexp(1).exp().sum()", [[-INF, -INF], [0, -INF]], 1, [[0, 0], [1, 0]]),
    ("m.logaddexp(m.logaddexp(x[0], x[1]), x[2])", [-INF, -INF, 2], 2, [0, 0, 1]),
    ("x.softmax(0)[0]", [INF, 1, -INF], 1, [0, 0, 0]),
    ("x.repeat(1, 20).softmax(1)[0, 0]", [[INF, 1]], 0.05, [[0, 0]]),
    ("x.log_softmax(0)[0].sum()", [[INF, 0], [1, 0]], -LOG2, [[0, 0.5], [0, -0.5]]),
    ("F.cross_entropy(x, T([0]).long())", [[INF, 1, -INF]], 0, [[0, 0, 0]]),
    ("F.cross_entropy(x, T([[0.25, 0.75, 0]]))", [[0, 0, -INF]], LOG2, [[0.25, -0.25, 0]]),
    ("F.cross_entropy(x, T([[1, 0, 0]]))", [[INF, 0, -INF]], 0, [[0, 0, 0]]),
    ("F.cross_entropy(x, x.softmax(1))", [[0, 0, -INF]], LOG2, [[0, 0, 0]]),
    (
        "F.cross_entropy(x, T([0, -100]).long())",
        [[0, 0], [-INF, -INF]], LOG2, [[-0.5, 0.5], [0, 0]],
    ),
    (
        "F.cross_entropy(x, T([0, -100]).long(), label_smoothing=0.5)",
        [[0, 0], [-INF, -INF]], LOG2, [[-0.25, 0.25], [0, 0]],
    ),
    (
        "F.cross_entropy(x, T([0]).long(), T([1, 1, 0]), label_smoothing=0.75)",
        [[0, 0, -INF]], 0.75 * LOG2, [[-0.125, 0.125, 0]],
    ),
    (
        "F.cross_entropy(x, T([[1, 0, 0]]), T([1, 1, 0]), label_smoothing=0.75)",
        [[0, 0, -INF]], 0.75 * LOG2, [[-0.125, 0.125, 0]],
    ),
    ("F.cross_entropy(x, T([1]).long(), label_smoothing=1)", [[0, -INF]], INF, [[0.5, -0.5]]),
    ("F.nll_loss(x, T([0, 1]).long(), T([1, 0]))", [[-1, -INF]] * 2, 1, [[-1, 0], [0, 0]]),
    ("F.binary_cross_entropy_with_logits(x, T([1, 0]))", [INF, -INF], 0, [0, 0]),
    ("F.binary_cross_entropy_with_logits(x, x.sigmoid())", [INF, -INF], 0, [0, 0]),
    ("F.binary_cross_entropy_with_logits(x, T([0, 1]), T([0, 2]))", [INF, 0], LOG2, [0, -0.5]),
    (
        "F.binary_cross_entropy_with_logits(x, T([1, 0]), pos_weight=T([2, 3]))",
        [INF, -INF], 0, [0, 0],
    ),
    ("F.logsigmoid(x[0]) + F.softplus(x[1])", [INF, -INF], 0, [0, 0]),
    ("F.kl_div(x, T([1, 0]), reduction='sum')", [-1, -INF], 1, [-1, 0]),
    ("F.kl_div(x, T([1, 0]).log(), reduction='sum', log_target=True)", [-1, -INF], 1, [-1, 0]),
    ("F.kl_div(x.log_softmax(0), x.softmax(0))", [0, 0, -INF], 0, [0, 0, 0]),
    ("F.kl_div(x.log_softmax(0), x.log_softmax(0), log_target=True)", [0, 0, -INF], 0, [0, 0, 0]),
    ("D.Categorical(logits=x).entropy()", [0, 0, -INF], LOG2, [0, 0, 0]),
    ("D.Categorical(logits=x).entropy()", [INF, 0, -INF], 0, [0, 0, 0]),
    ("D.Bernoulli(logits=x).entropy().sum()", [INF, -INF], 0, [0, 0]),
    ("D.Bernoulli(logits=x).log_prob(T([1, 0])).sum()", [INF, -INF], 0, [0, 0]),
    ("D.kl_divergence(*[D.Bernoulli(logits=x)] * 2).sum()", [INF, -INF], 0, [0, 0]),
    (
        "D.kl_divergence(D.Bernoulli(logits=T([0, 0])), D.Bernoulli(logits=x)).sum()",
        [1000, -1000], 1000 - 2 * LOG2, [0.5, -0.5],
    ),
    (
        "D.kl_divergence(D.Categorical(logits=T([1, 1, 0]).log()), D.Categorical(logits=x))",
        [0, -1000, -INF], 500 - LOG2, [0.5, -0.5, 0],
    ),
]  # fmt: skip


def check_limit(case, dtype, run, device="cpu"):
    line, logits, *limits = case
    function = function_of(line, T=lambda data: m.tensor(data, dtype=dtype, device=device))
    found, tolerance = (
        run(function, m.tensor(logits, dtype=dtype, device=device)),
        4 * m.finfo(dtype).eps,
    )
    for got, wanted in zip(found, limits, strict=False):
        np.testing.assert_allclose(as_array(got), wanted, tolerance, tolerance, equal_nan=False)
