"""The built-in first-order optimizers. Each follows PyTorch's algorithm of the same name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from minigrad.lr import LearningRateDecay
from minigrad.optim._fused import FusedOptimizer

_Rate = float | LearningRateDecay
_SHARED = ("weight_decay", "maximize")  # the first settings of every kernel


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    _kernel, _settings = "sgd", (*_SHARED, "momentum", "dampening", "nesterov")
    _slots: ClassVar = {"momentum_buffer": "momentum"}
    _shows_step = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")
        own = dict(lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov)
        super().__init__(params, dict(own, weight_decay=weight_decay, maximize=maximize), options)


class Adam(FusedOptimizer):
    """Steps by the running mean of the gradient over the root of that of its square."""

    _kernel, _settings = "adam", (*_SHARED, "betas", "eps", "amsgrad", "decoupled_weight_decay")
    _slots: ClassVar = {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"}

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        own = dict(lr=lr, betas=betas, eps=eps, amsgrad=amsgrad)
        own["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, dict(own, weight_decay=weight_decay, maximize=maximize), options)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, rather than through the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        settings = lr, betas, eps, weight_decay, amsgrad
        super().__init__(
            params, *settings, maximize=maximize, decoupled_weight_decay=True, **options
        )

    def _check_saved_group(self, settings: dict[str, Any]) -> None:
        super()._check_saved_group(settings)
        settings["decoupled_weight_decay"] = True  # also when it goes on from an Adam


class RMSprop(FusedOptimizer):
    """Steps by the gradient over the root of the running mean of its square, or its variance."""

    _kernel, _settings = "rmsprop", (*_SHARED, "alpha", "eps", "momentum", "centered")
    _slots: ClassVar = {"square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"}

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        own = dict(lr=lr, alpha=alpha, eps=eps, momentum=momentum, centered=centered)
        super().__init__(params, dict(own, weight_decay=weight_decay, maximize=maximize), options)


class Adagrad(FusedOptimizer):
    """Steps by the gradient over the root of the sum of all its squares so far."""

    _kernel, _settings = "adagrad", (*_SHARED, "lr_decay", "eps")
    _slots: ClassVar = {"sum": None}
    _filled_with = "initial_accumulator_value"

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        own = dict(lr=lr, lr_decay=lr_decay, eps=eps)
        own["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, dict(own, weight_decay=weight_decay, maximize=maximize), options)


class Adadelta(FusedOptimizer):
    """Scales the gradient by the size of the recent steps over that of the recent gradients."""

    _kernel, _settings = "adadelta", (*_SHARED, "rho", "eps")
    _slots: ClassVar = {"square_avg": None, "acc_delta": None}

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        own = dict(lr=lr, rho=rho, eps=eps)
        super().__init__(params, dict(own, weight_decay=weight_decay, maximize=maximize), options)


class Adamax(FusedOptimizer):
    """Adam that divides by a decaying maximum of the gradient's size."""

    _kernel, _settings = "adamax", (*_SHARED, "betas", "eps")
    _slots: ClassVar = {"exp_avg": None, "exp_inf": None}

    def __init__(
        self,
        params: Iterable[Any],
        lr: _Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        own = dict(lr=lr, betas=betas, eps=eps)
        super().__init__(params, dict(own, weight_decay=weight_decay, maximize=maximize), options)
