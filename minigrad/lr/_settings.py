"""What the settings of schedules, schedulers and optimizers may be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minigrad._system.validation import (
    AT_LEAST_0,
    BELOW_1,
    CALLABLE,
    FRACTION,
    POSITIVE,
    POSITIVE_COUNT,
    RISING,
    SORTED,
    Rule,
    check,
    one_of,
    optional,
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


def check_all(owner: object, settings: Mapping[str, Any], own_rules: Mapping[str, Rule]) -> None:
    for name, value in settings.items():
        if rule := own_rules.get(name) or _BY_NAME.get(name):
            check(owner, name, value, rule)


def checked_rate(rate: Any, owner: object) -> float:
    """The rate as a float, if it is one that an update may use."""
    check(owner, "the learning rate", rate, AT_LEAST_0)
    return float(rate)
