"""Losses. `reduction` is "mean", "sum", or "none" for the loss of each element or sample."""

from __future__ import annotations

import math
import warnings

from minigrad import _C
from minigrad._C import Tensor, _excess, _weigh, where
from minigrad._ops.arithmetic import _as_float
from minigrad._ops.checks import checked
from minigrad._ops.reductions import shrunk_norm
from minigrad._ops.shapes import differ
from minigrad.nn.functional._activations import primitive
from minigrad.nn.functional._arguments import composed, function
from minigrad.nn.functional._distances import pairwise_distance

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "cross_entropy", "huber_loss", "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss",
    "nll_loss", "smooth_l1_loss", "triplet_margin_loss",
]  # fmt: skip

# PyTorch's bounds in binary_cross_entropy, on a logarithm and on the slope's denominator p(1 - p).
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """`reduction`, unless one of the two arguments that it replaced is given."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is None or reduce:
        reduction = "mean" if size_average is None or size_average else "sum"
    else:
        reduction = "none"
    warnings.warn(f"size_average and reduce are outdated; pass {reduction=}", stacklevel=3)
    return reduction


def _known(reduction: str) -> str:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"expected a reduction of 'none', 'mean' or 'sum', got {reduction!r}")
    return reduction


def _mean_by(total_weight: Tensor, losses: Tensor) -> Tensor:
    """Their sum over the total weight, though that sum might not fit."""
    return losses.mean() / (total_weight / losses.numel())


def _reduced(losses: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
    """With a weight, the mean is a weighted one."""
    if weight is not None:
        losses = _weigh(weight, losses)
    if _known(reduction) == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if weight is None else _mean_by(weight.sum(), losses)


def _require_shape(name: str, what: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is not None and differ(tensor.shape, input.shape):
        raise ValueError(
            f"{name}: expected a {what} of shape {tuple(input.shape)}, got {tuple(tensor.shape)}"
        )


@function
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability, in (N, C, ...) `input`, of each class in (N, ...) `target`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _C._nll_loss(input, target, weight, _known(reduction), ignore_index)


@composed
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of (N, C, ...) scores against (N, ...) class indices, or against probabilities.

    `label_smoothing` is the share of each target that is spread evenly over the classes.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    if not label_smoothing <= 1:
        raise RuntimeError(f"cross_entropy: label_smoothing={label_smoothing} exceeds 1")
    dim = 1 if input.ndim > 1 else 0
    logs, share = _C.log_softmax(input, dim), max(label_smoothing, 0)
    if target.dtype.is_floating_point and not differ(target.shape, input.shape):
        if ignore_index >= 0:
            raise RuntimeError("cross_entropy: probabilities as a target take no ignore_index")
        terms = _by_class(logs, weight)
        losses = -_weigh(target, terms).sum(dim)
        return _reduced(
            _weigh(1 - share, losses) - terms.mean(dim) * share if share else losses, reduction
        )

    loss = _C._nll_loss(logs, target, weight, _known(reduction), ignore_index)
    if not share:
        return loss
    evenly = -_by_class(logs, weight).mean(dim)
    evenly = where(target.reshape(evenly.shape) == ignore_index, 0, evenly)
    if reduction == "mean":  # over the weights of the targets, as the other part is
        minus_ones = _C._full((), -1, logs.dtype, logs.device).expand(logs.shape)
        total_weight = _C._nll_loss(minus_ones, target, weight, "sum", ignore_index)
        evenly = _mean_by(total_weight, evenly)
    return _weigh(1 - share, loss) + (evenly.sum() if reduction == "sum" else evenly) * share


def _by_class(logs: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return logs
    if differ(weight.shape, logs.shape[:2][-1:]):
        raise RuntimeError(f"cross_entropy: expected a weight per class, got {tuple(weight.shape)}")
    return _weigh(weight.view(-1, *[1] * (logs.ndim - 2)), logs)


def _error(name: str, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    _require_shape(name, "weight", weight, input)
    if differ(input.shape, target.shape):
        warnings.warn(
            f"{name}: the shapes {tuple(input.shape)} and {tuple(target.shape)} are broadcast, "
            "which is rarely what is meant",
            stacklevel=3,
        )
    return input - target


@composed
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference."""
    losses = _error("mse_loss", input, target, weight) ** 2
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction), weight)


@composed
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute difference."""
    losses = _error("l1_loss", input, target, weight).abs()
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction), weight)


def _huber(error: Tensor, delta: float) -> Tensor:
    return primitive("huber", error if error.dtype.is_floating_point else error * 1.0, delta)


@composed
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to a difference of `delta`, and a straight line beyond."""
    if not delta > 0:
        raise RuntimeError(f"huber_loss: expected delta > 0, got {delta}")
    losses = _huber(_error("huber_loss", input, target, weight), delta)
    return _reduced(losses if weight is None else _weigh(weight, losses), reduction)


@composed
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` with a delta of `beta`, scaled so that its lines have slope 1."""
    if not beta >= 0:
        raise RuntimeError(f"smooth_l1_loss: expected beta >= 0, got {beta}")
    error = _error("smooth_l1_loss", input, target)
    losses = _huber(error, beta) if beta else error.abs()
    losses = losses if beta in (0, 1) else losses / beta
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction))


@composed
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`. "batchmean" reduces to the divergence per sample."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    if log_target:
        losses = _weigh(target.exp(), _excess(target, input))
    else:
        losses = _weigh(target, where(_C.eq(target, 0), 1, target).log() - input)
    if reduction == "batchmean":
        samples = input.shape[0] if input.ndim else 1
        return _C._apply("sum", [losses], dims=tuple(range(losses.ndim)), divisor=samples)[0]
    return _reduced(losses, reduction)


def _weighted_by(weight: Tensor | None, losses: Tensor) -> Tensor:
    return (
        losses if weight is None else _weigh(weight.expand(losses.shape).to(losses.dtype), losses)
    )


@composed
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss of probabilities. It and its gradient stay finite at 0 and 1."""
    name = "binary_cross_entropy"
    _require_shape(name, "target", target, input)
    if target.dtype is not input.dtype or not input.dtype.is_floating_point:
        raise RuntimeError(
            f"{name}: expected one float dtype, got {input.dtype} and {target.dtype}"
        )
    fixed, wanted = input.detach(), target.detach()
    variance = fixed * (1 - fixed)
    valid = variance.minimum(wanted * (1 - wanted)) >= 0
    input = checked(input, valid, RuntimeError, f"{name}: expected values between 0 and 1")

    # Next to 0 and 1 the logarithms give only the value, and a straight line gives the slope.
    extreme, zero, one = variance < _LEAST_VARIANCE, fixed < math.exp(_LEAST_LOG), fixed == 1
    p = where(extreme, fixed, input)
    log_yes = where(zero, _LEAST_LOG, where(zero, 1, p).log())
    log_no = where(one, _LEAST_LOG, where(one, 0, -p).log1p())
    line = (input - p) * ((fixed - wanted) / _LEAST_VARIANCE)
    losses = where(extreme, line, 0) - target * log_yes - (1 - target) * log_no
    return _reduced(_weighted_by(weight, losses), chosen_reduction(size_average, reduce, reduction))


@composed
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of the sigmoid, computed stably. `pos_weight` scales the 1s' term."""
    name = "binary_cross_entropy_with_logits"
    _require_shape(name, "target", target, input)
    if not target.dtype.is_floating_point:
        raise RuntimeError(f"{name}: expected a floating-point target, got {target.dtype}")
    dtype = _C.promote_types(input.dtype, target.dtype)
    x = input.to(dtype)
    if pos_weight is None:
        losses = primitive("logistic_loss", x, target.to(dtype))
    else:
        yes, no = (primitive("logistic_loss", x, label) for label in (1, 0))
        losses = _weigh(_weighted_by(pos_weight, target), yes) + _weigh(1 - target, no)
    losses = _weighted_by(weight, losses.to(target.dtype))
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction))


def _require_one_rank(name: str, *tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise RuntimeError(f"{name}: expected one number of dimensions, got shapes {shapes}")


@composed
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far `input1` is from leading by `margin`, or from trailing where `target` is -1."""
    _require_one_rank("margin_ranking_loss", input1, input2, target)
    losses = (margin - target * (input1 - input2)).clamp_min(0)
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction))


@composed
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far `positive` is from being nearer to the anchor than `negative`, by `margin`."""
    if not margin > 0:
        raise ValueError(f"triplet_margin_loss: expected margin > 0, got {margin}")
    _require_one_rank("triplet_margin_loss", anchor, positive, negative)
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    losses = (margin + pairwise_distance(anchor, positive, p, eps) - far).clamp_min(0)
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction))


def _length(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The root of the sum of squares and 1e-12, times a factor that makes it fit; that factor."""
    length, factor = shrunk_norm(rows, 2, -1, True)
    # Only a short length is squared. Beside a longer one, the root of 1e-12 is nothing.
    short = length * (length < 2.0**40)
    return length - short + _C.sqrt(short * short + 1e-12), factor.detach()


@composed
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """One minus the cosine where `target` is 1, and its excess over `margin` where that is -1."""
    if target.ndim > 1:
        raise RuntimeError(f"cosine_embedding_loss: expected a target per row, got {target.shape}")
    _require_one_rank("cosine_embedding_loss", input1, input2, target.unsqueeze(-1))
    dtype = _C.promote_types(_as_float(input1).dtype, _as_float(input2).dtype)
    a, b = _C._cast(input1, dtype), _C._cast(input2, dtype)
    (first, factor), (second, other_factor) = _length(a), _length(b)
    # One direction is enough to keep the products in range.
    (direction,) = _C._apply("rescale", [a, first, factor * other_factor])
    cosine = (direction * b).sum(-1) / second.squeeze(-1)
    excess = cosine - margin
    losses = where(target == 1, 1 - cosine, where((target != -1) | (excess < 0), 0, excess))
    return _reduced(losses, chosen_reduction(size_average, reduce, reduction))
