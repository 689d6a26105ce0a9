"""Keeping a batch that a rank has only borrowed out of the module's metric objects."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad._C import Tensor
from minigrad.nn import Module, Parameter


def is_metric(module: Module) -> bool:
    return hasattr(module, "compute") and hasattr(module, "reset")


def keep_metrics(module: Module) -> Callable[[], None]:
    """Gives a function that puts them back as they are now. Their tensors stay the same objects."""
    saved: dict[int, tuple[Any, Any]] = {}

    def note(value: Any) -> None:
        if id(value) in saved or value is module or isinstance(value, Parameter):
            return
        if isinstance(value, Module):
            note(vars(value))
        elif isinstance(value, Tensor | np.ndarray):
            saved[id(value)] = (
                value,
                value.detach().clone() if isinstance(value, Tensor) else value.copy(),
            )
        elif isinstance(value, list | dict | set):
            saved[id(value)] = value, copy.copy(value)
            for item in value.values() if isinstance(value, dict) else value:
                note(item)

    def restore() -> None:
        for value, before in saved.values():
            if isinstance(value, Tensor):
                if not value.equal(before):  # so one that cannot be written is left alone
                    value.detach().copy_(before)
            elif isinstance(value, np.ndarray):
                if not np.array_equal(value, before):
                    value[...] = before
            elif isinstance(value, list):
                value[:] = before
            else:
                value.clear()
                value.update(before)

    for part in filter(is_metric, module.modules()):
        note(part)
    return restore
