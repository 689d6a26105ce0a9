"""Whole training steps of the workloads: at odd sizes, at ten times the work, and in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from workloads import WORKLOADS

VARIANTS: dict[str, list[dict[str, Any]]] = {
    "policy": [{"batch": 1}, {"batch": 7}, {"batch": 320}, {"widths": (17, 50, 300, 3)}],
    "mlp": [
        *({"batch": 1}, {"batch": 7}, {"batch": 100, "widths": (784, 300, 50, 10)}),
        *({"batch": 640}, {"widths": (784, 2000, 300, 10)}),
    ],
    "lenet": [{"batch": 1}, {"batch": 7}, {"batch": 100, "c1": 7, "c2": 13}, {"batch": 1280}],
    "rnn": [{"batch": 1}, {"batch": 7, "hidden": 50}, {"batch": 100, "hidden": 300}],
    "gpt": [
        *({"batch": 1}, {"batch": 7, "length": 50, "dim": 100, "heads": 2}),
        *({"batch": 4, "length": 300, "dim": 300, "heads": 6}, {"batch": 120}),
    ],
    "resnet": [
        *({"batch": 1}, {"batch": 7, "width": 10, "side": 50}, {"batch": 100, "side": 28}),
        {"width": 50},
    ],
}


def step(
    name: str, shape: dict[str, Any], double: bool, compiled: bool, fw: ModuleType
) -> Callable[[], object]:
    work = WORKLOADS[name](fw, **shape)
    x, y = map(fw.from_numpy, work.batches[0])
    if double:
        work.model.double()
        x = x.double() if x.is_floating_point() else x
    # So small a rate keeps the step as it is, however often it is repeated on one batch.
    optimizer = fw.optim.Adam(work.model.parameters(), lr=1e-7, fused=True)

    def train() -> Any:
        optimizer.zero_grad()
        loss = work.loss(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return fw.compile(train) if compiled and fw.__name__ == "minigrad" else train


CASES = {
    f"{name} {shape or 'float64'}, {mode}": functools.partial(
        step, name, shape, not shape, mode == "static"
    )
    for name, shapes in VARIANTS.items()
    for shape in [*shapes, {}]
    for mode in ("eager", "static")
}
