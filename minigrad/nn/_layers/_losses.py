"""The losses and distances of `functional`, as modules."""

from __future__ import annotations

from typing import Any

from minigrad._C import Tensor
from minigrad.nn import functional as F
from minigrad.nn._layers._base import Call, Layer
from minigrad.nn.functional._losses import chosen_reduction

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CosineEmbeddingLoss", "CosineSimilarity", "CrossEntropyLoss",
    "HuberLoss", "KLDivLoss", "L1Loss", "MSELoss", "MarginRankingLoss", "NLLLoss",
    "PairwiseDistance", "SmoothL1Loss", "TripletMarginLoss",
]  # fmt: skip


class _Loss(Call):
    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        **settings: Any,
    ) -> None:
        weights = {
            name: settings.pop(name) for name in ("weight", "pos_weight") if name in settings
        }
        super().__init__(reduction=chosen_reduction(size_average, reduce, reduction), **settings)
        self._settings += tuple(weights)
        for name, weight in weights.items():
            self.register_buffer(name, weight)


class _WeightedLoss(_Loss):
    """PyTorch's base class, which custom losses extend."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight)


class _AgainstTarget(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._apply_to(input, target)


class NLLLoss(_AgainstTarget, function=F.nll_loss):
    """Minus the log-probability of the target class. See `functional.nll_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight, ignore_index=ignore_index)


class CrossEntropyLoss(_AgainstTarget, function=F.cross_entropy):
    """The loss of scores against classes or probabilities. See `functional.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        settings = dict(weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing)
        super().__init__(size_average, reduce, reduction, **settings)


class _Difference(_AgainstTarget):
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(size_average, reduce, reduction)


class MSELoss(_Difference, function=F.mse_loss):
    """The squared difference."""


class L1Loss(_Difference, function=F.l1_loss):
    """The absolute difference."""


class HuberLoss(_AgainstTarget, function=F.huber_loss):
    """Half the squared difference up to a difference of `delta`, and a straight line beyond."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(None, None, reduction, delta=delta)


class SmoothL1Loss(_AgainstTarget, function=F.smooth_l1_loss):
    """`HuberLoss` with a delta of `beta`, scaled so that its lines have slope 1."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction, beta=beta)


class KLDivLoss(_AgainstTarget, function=F.kl_div):
    """The divergence of log-probabilities from a target. See `functional.kl_div`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_target=log_target)


class BCELoss(_AgainstTarget, function=F.binary_cross_entropy):
    """The binary cross entropy of probabilities."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight)


class BCEWithLogitsLoss(_AgainstTarget, function=F.binary_cross_entropy_with_logits):
    """`BCELoss` of the sigmoid, computed stably. `pos_weight` scales the term of the 1s."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight, pos_weight=pos_weight)


class _OfPairs(_Loss):
    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, margin=margin)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Any:
        return self._apply_to(input1, input2, target)


class MarginRankingLoss(_OfPairs, function=F.margin_ranking_loss):
    """Asks for an order within each pair. See `functional.margin_ranking_loss`."""


class CosineEmbeddingLoss(_OfPairs, function=F.cosine_embedding_loss):
    """Asks for pairs to be alike or unlike. See `functional.cosine_embedding_loss`."""


class TripletMarginLoss(_Loss, function=F.triplet_margin_loss):
    """Asks for one vector to be nearer than another. See `functional.triplet_margin_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, margin=margin, p=p, eps=eps, swap=swap)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Any:
        return self._apply_to(anchor, positive, negative)


class CosineSimilarity(Call, function=F.cosine_similarity):
    """The cosine of the angle between vectors along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)

    def forward(self, x1: Tensor, x2: Tensor) -> Any:
        return self._apply_to(x1, x2)


class PairwiseDistance(Layer):
    """The `p`-norm of the difference along the last dimension."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
