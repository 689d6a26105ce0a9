"""The curves behind both `minigrad.lr` and `optim.lr_scheduler`. `part` runs from 0 to 1."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence

# Up to here a product costs a few microseconds. Beyond it, a power is used.
_MAX_FACTORS = 1024


def progress(n: float, length: float) -> float:
    """How much of `length` has passed at `n`, at most 1. A length of 0 is over at once."""
    return n / length if n < length else 1.0


def linear(start: float, end: float, part: float) -> float:
    return end if part == 1 else start + (end - start) * part


def cosine(start: float, end: float, part: float) -> float:
    return start if part == 0 else end + (start - end) * (1 + math.cos(math.pi * part)) / 2


def polynomial(start: float, end: float, part: float, power: float) -> float:
    return (start - end) * math.pow(1 - part, power) + end


def geometric(start: float, factor: float, count: float) -> float:
    return start * math.pow(factor, count)


@functools.lru_cache(maxsize=64)
def multiplied(start: float, factor: float, count: int) -> float:
    """`geometric`, with the roundings of a rate that is multiplied once at each drop."""
    if count > _MAX_FACTORS:
        return geometric(start, factor, count)
    return math.prod(itertools.repeat(factor, count), start=float(start))


def passed(milestones: Sequence[float], n: float) -> int:
    """How many of the sorted milestones lie at or before `n`."""
    return bisect.bisect_right(milestones, n)


def stage(boundaries: Sequence[int], n: int) -> tuple[int, int]:
    """Which of the stages between the boundaries holds `n`, and how long ago that began."""
    index = passed(boundaries, n)
    return index, n - (boundaries[index - 1] if index else 0)


def restart(n: float, first: float, growth: float) -> tuple[float, float]:
    """The time since the latest restart and the length of that period, as periods grow."""
    if growth == 1:
        return n % first, first
    while n >= first:
        n, first = n - first, first * growth
    return n, first


def one_cycle(
    n: float, total: int, rise: float, levels: Sequence[float], strategy: str, three_phase: bool
) -> float:
    """From the first of three levels to the second, perhaps back, and on to the third."""
    start, peak, last = levels
    knots = [(0, start), (rise * total - 1, peak), (total - 1, last)]
    if three_phase:
        knots.insert(2, (2 * rise * total - 2, start))
    phase = next((i for i in range(1, len(knots)) if n <= knots[i][0]), len(knots) - 1)
    (begin, first), (end, second) = knots[phase - 1 : phase + 1]
    part = (n - begin) / (end - begin) if end != begin else 1.0
    return (cosine if strategy == "cos" else linear)(first, second, part)


def cyclic(
    n: float,
    up: float,
    down: float,
    mode: str,
    gamma: float,
    scale_fn: Callable[[float], float] | None,
    scale_mode: str,
) -> float:
    """The height of a triangular wave that rises from 0 to 1, times its envelope."""
    cycles, position = divmod(n, up + down)
    height = position / up if position <= up else (up + down - position) / down
    if scale_fn is not None:
        return height * scale_fn(int(cycles) + 1 if scale_mode == "cycle" else n)
    if mode == "triangular2":
        return geometric(height, 0.5, cycles)
    return geometric(height, gamma, n) if mode == "exp_range" else height


class Plateau:
    """Tells when a metric has stopped improving. The host class provides the settings."""

    mode: str
    factor: float
    patience: int
    threshold: float
    threshold_mode: str
    cooldown: int
    eps: float

    def _forget_metrics(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    def _has_stalled(self, metric: float) -> bool:
        """Take in one more value, and say whether the rate should drop now."""
        margin = -self.threshold if self.mode == "min" else self.threshold
        goal = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        if metric < goal if self.mode == "min" else metric > goal:
            self.best, self.num_bad_epochs = metric, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs <= self.patience:
            return False
        self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        return True

    def _reduced(self, rate: float, floor: float) -> float:
        lower = max(rate * self.factor, floor)
        return lower if rate - lower > self.eps else rate
