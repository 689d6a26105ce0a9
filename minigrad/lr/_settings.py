"""What the settings of schedules, schedulers and optimizers may be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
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

# A name means the same in each schedule and scheduler that has it, unless that gives its own rule.
_BY_NAME = {
    name: rule
    for rule, names in [
        (AT_LEAST_0, "learning_rate base_learning_rate max_learning_rate end_learning_rate"),
        (AT_LEAST_0, "start_lr end_lr min_lr eta_min decay_rate gamma exp_gamma power eps"),
        (AT_LEAST_0, "warmup_steps warmup_iter stable_steps total_iters patience cooldown"),
        (AT_LEAST_0, "threshold"),
        (POSITIVE, "decay_steps step_size step_each_epoch epochs num_iters d_model T_max"),
        (POSITIVE, "step_size_up divide_factor div_factor final_div_factor"),
        (POSITIVE_COUNT, "T_0 T_mult total_steps"),
        (FRACTION, "decay_ratio phase_pct pct_start end_factor"),
        (optional(AT_LEAST_0), "step_size_down"),
        (optional(CALLABLE), "scale_fn"),
        (CALLABLE, "lr_lambda"),
        (RISING, "boundaries"),
        (SORTED, "milestones"),
        (one_of("cos", "linear"), "anneal_strategy"),
        (one_of("cycle", "iterations"), "scale_mode"),
        (one_of("rel", "abs"), "threshold_mode"),
    ]
    for name in names.split()
}
CYCLIC_RULES = {"mode": one_of("triangular", "triangular2", "exp_range")}
PLATEAU_RULES = {"mode": one_of("min", "max"), "factor": BELOW_1}


def check(owner: object, name: str, value: Any, rule: Rule) -> None:
    """Raise ValueError unless the rule holds. `owner` is an object, or the name of a function."""
    try:
        if rule.holds(value):
            return
    except TypeError:
        pass
    source = owner if isinstance(owner, str) else type(owner).__name__
    raise ValueError(f"{source}: {name} must be {rule.expected}, got {value!r}")


def check_all(owner: object, settings: Mapping[str, Any], own_rules: Mapping[str, Rule]) -> None:
    for name, value in settings.items():
        if rule := own_rules.get(name) or _BY_NAME.get(name):
            check(owner, name, value, rule)


def checked_rate(rate: Any, owner: object) -> float:
    """The rate as a float, if it is one that an update may use."""
    check(owner, "the learning rate", rate, AT_LEAST_0)
    return float(rate)


def plain(value: Any) -> Any:
    """The value with Python's numbers and lists for those of NumPy, tensors and other sequences."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple | range) else value
