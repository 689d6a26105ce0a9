"""A search along a line for a point that meets the strong Wolfe conditions.

It follows algorithms 3.5 and 3.6 of Nocedal and Wright's Numerical Optimization, with the constants
and safeguards that PyTorch uses, so that both try the same points.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from minigrad._C import Tensor

_DECREASE = 1e-4  # the loss must fall by this much of what the first slope promises
_CURVATURE = 0.9  # the slope must shrink to this much of the first
_MARGIN = 0.1  # of the bracket: trials that keep landing this near its ends are moved inwards
_MIN_WIDTH = 1e-9  # of the bracket, as a change of one parameter


class Point(NamedTuple):
    distance: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Where between `low` and `high` the cubic with both points' losses and slopes is least."""
    a, b = (a, b) if a.distance <= b.distance else (b, a)
    width = b.distance - a.distance
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = math.sqrt(bend * bend - a.slope * b.slope)
        best = b.distance - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        best = math.nan
    return (low + high) / 2 if math.isnan(best) else min(max(best, low), high)


def strong_wolfe(
    evaluate: Callable[[float], Point], start: Point, guess: float, scale: float, budget: int
) -> Point:
    """The best point within `budget` trials after the guess.

    `scale` is the largest change of one parameter per unit of distance.
    """

    def is_too_high(point: Point) -> bool:
        return not point.loss <= start.loss + _DECREASE * point.distance * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Go further and further, until a minimum lies between the last two points.
    behind, point, trials = start, evaluate(guess), 0
    while True:
        if trials >= budget:
            behind = start
            break
        if is_too_high(point) or (trials > 1 and point.loss >= behind.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        least = point.distance + 0.01 * (point.distance - behind.distance)
        behind, point = point, evaluate(_cubic_minimum(behind, point, least, 10 * point.distance))
        trials += 1

    # Narrow the bracket between the best point and the other one.
    best, other = (point, behind) if point.loss < behind.loss else (behind, point)
    was_near_end = False
    for _ in range(trials, budget):
        low, high = sorted((best.distance, other.distance))
        if (high - low) * scale < _MIN_WIDTH:
            break
        distance, margin = _cubic_minimum(best, other, low, high), _MARGIN * (high - low)
        is_near_end = min(high - distance, distance - low) < margin
        if is_near_end and (was_near_end or distance in (low, high)):
            distance, is_near_end = min(max(distance, low + margin), high - margin), False
        was_near_end, point = is_near_end, evaluate(distance)
        if is_too_high(point) or point.loss >= best.loss:
            best, other = (point, best) if point.loss < best.loss else (best, point)
        elif is_flat(point):
            return point
        else:
            overshot = point.slope * (other.distance - best.distance) >= 0
            best, other = point, best if overshot else other
    return best
