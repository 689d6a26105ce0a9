"""Telling weights that training has ruined."""

from __future__ import annotations

from collections.abc import Iterable

from minigrad._C import Tensor
from minigrad.nn import Module
from minigrad.optim import Optimizer


def nonfinite(module: Module, optimizers: Iterable[Optimizer]) -> list[str]:
    """Which parameters, saved buffers and optimizer states have NaN, and which only infinities.

    Of buffers, only running statistics count for their infinities. Others may be masks or bounds.
    """
    buffers = [
        (f"{path}.{name}".lstrip("."), x)
        for path, each in module.named_modules()
        for name, x in each._buffers.items()
        if x is not None
        and (name.startswith("running_") or (name not in each._unsaved_buffers and x.isnan().any()))
    ]
    states = [
        (f"optimizer {i} {key}", x)
        for i, optimizer in enumerate(optimizers)
        for state in optimizer.state.values()
        for key, x in (state.items() if isinstance(state, dict) else ())
        if isinstance(x, Tensor)
    ]
    return [
        f"{name}: {'nan' if x.isnan().any() else 'inf'}"
        for name, x in (*module.named_parameters(), *buffers, *states)
        if x.is_floating_point() and not x.isfinite().all()
    ]
