"""The built-in schedules."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

from minigrad.lr._decay import LearningRateDecay, checked_rate


class PiecewiseDecay(LearningRateDecay):
    """`values[i]` for the first `i` whose boundary lies ahead, and then the last value."""

    def __init__(self, boundaries: Sequence[int], values: Sequence[float], **clock: Any) -> None:
        super().__init__(**clock)
        if any(a >= b for a, b in itertools.pairwise(boundaries)):
            raise ValueError(f"PiecewiseDecay: the boundaries must rise, got {list(boundaries)}")
        if len(values) != len(boundaries) + 1:
            raise ValueError(
                f"PiecewiseDecay: expected {len(boundaries) + 1} values, got {len(values)}"
            )
        self.boundaries = list(boundaries)
        self.values = [checked_rate(value, "PiecewiseDecay") for value in values]

    def value_at(self, n: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, n)]


class CosineAnnealingDecay(LearningRateDecay):
    """Half a cosine from `learning_rate` down to `eta_min` at `T_max`, where it stays."""

    def __init__(self, learning_rate: float, T_max: int, eta_min: float = 0, **clock: Any) -> None:
        super().__init__(**clock)
        if not T_max > 0:
            raise ValueError(f"CosineAnnealingDecay: T_max must be positive, got {T_max}")
        self.learning_rate = checked_rate(learning_rate, "CosineAnnealingDecay")
        self.eta_min = checked_rate(eta_min, "CosineAnnealingDecay")
        self.T_max = T_max

    def value_at(self, n: int) -> float:
        remaining = (1 + math.cos(math.pi * min(n, self.T_max) / self.T_max)) / 2
        return self.eta_min + (self.learning_rate - self.eta_min) * remaining
