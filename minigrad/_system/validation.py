"""Rules for what a setting may be, and the one error for a setting that breaks its rule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


def one_of(*choices: object) -> Rule:
    return Rule(f"one of {', '.join(map(repr, choices))}", lambda x: x in choices)


def each(rule: Rule) -> Rule:
    return Rule(f"a list, each item {rule.expected}", lambda xs: all(map(rule.holds, xs)))


def optional(rule: Rule) -> Rule:
    return Rule(f"None or {rule.expected}", lambda x: x is None or rule.holds(x))


def int_at_least(least: int) -> Rule:
    return Rule(f"an int of at least {least}", lambda x: isinstance(x, int) and x >= least)


NOT_NEGATIVE = Rule("at least 0", lambda x: x >= 0)  # infinity too
AT_LEAST_0 = Rule("a finite number of at least 0", lambda x: 0 <= x < math.inf)
POSITIVE = Rule("a finite number above 0", lambda x: 0 < x < math.inf)
COUNT = Rule("a whole number of at least 0", lambda x: 0 <= x < math.inf and x == int(x))
POSITIVE_COUNT = Rule("a whole number of at least 1", lambda x: x >= 1 and COUNT.holds(x))
FRACTION = Rule("from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_1 = Rule("at least 0 and below 1", lambda x: 0 <= x < 1)
CALLABLE = Rule("a function", callable)
SORTED = Rule(
    "a sorted list of numbers of at least 0",
    lambda xs: all(a <= b for a, b in itertools.pairwise([0, *xs])),
)
RISING = Rule(
    "a rising list of numbers of at least 0",
    lambda xs: SORTED.holds(xs) and len(set(xs)) == len(xs),
)


def check(owner: object, name: str, value: Any, rule: Rule) -> None:
    """Raise ValueError unless the rule holds. `owner` is an object, or the name of a function."""
    try:
        if rule.holds(value):
            return
    except TypeError:
        pass
    source = owner if isinstance(owner, str) else type(owner).__name__
    raise ValueError(f"{source}: {name} must be {rule.expected}, got {value!r}")


def plain(value: Any) -> Any:
    """The value with Python's numbers and lists for those of NumPy, tensors and other sequences."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple | range) else value
