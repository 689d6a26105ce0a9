"""The first code that an observer sees, so that it judges a function as it does any other call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad._observing import trust


def enter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def probe() -> object:
    """Has an instruction to show, and no effect."""
    return len(())


trust.declare(__name__, trust.OBSERVED)
