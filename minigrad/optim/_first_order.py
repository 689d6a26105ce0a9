"""The built-in first-order optimizers. Each follows PyTorch's algorithm of the same name."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from minigrad.lr import LearningRateDecay
from minigrad.optim._fused import FusedOptimizer

_Rate = float | LearningRateDecay


def _check_range(name: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        raise ValueError(f"expected 0 <= {name} < {below}, got {value}")


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    _kernel, _slots = "sgd", ("momentum_buffer",)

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
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")
        settings = dict(momentum=momentum, dampening=dampening, nesterov=nesterov)
        super().__init__(
            params, dict(lr=lr, **settings, weight_decay=weight_decay, maximize=maximize)
        )

    @staticmethod
    def _settings(g: dict[str, Any]) -> tuple[float, ...]:
        return g["weight_decay"], g["maximize"], g["momentum"], g["dampening"], g["nesterov"]

    @staticmethod
    def _check_group(settings: dict[str, Any]) -> None:
        for name in ("momentum", "weight_decay"):
            _check_range(name, settings[name])

    @staticmethod
    def _needs(slot: str, group: dict[str, Any]) -> bool:
        return bool(group["momentum"])


class Adam(FusedOptimizer):
    """Steps by the running mean of the gradient over the root of that of its square."""

    _kernel, _slots = "adam", ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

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
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = dict(betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(
            params,
            dict(
                lr=lr, **settings, maximize=maximize, decoupled_weight_decay=decoupled_weight_decay
            ),
        )

    @staticmethod
    def _settings(g: dict[str, Any]) -> tuple[float, ...]:
        beta1, beta2 = g["betas"]
        return (
            g["weight_decay"],
            g["maximize"],
            beta1,
            beta2,
            g["eps"],
            g["amsgrad"],
            g["decoupled_weight_decay"],
        )

    @staticmethod
    def _check_group(settings: dict[str, Any]) -> None:
        for name in ("eps", "weight_decay"):
            _check_range(name, settings[name])
        for beta in settings["betas"]:
            _check_range("beta", beta, below=1)

    @staticmethod
    def _needs(slot: str, group: dict[str, Any]) -> bool:
        return slot != "max_exp_avg_sq" or bool(group["amsgrad"])
