"""Time `a + b` on 16 floats in minigrad and PyTorch: the fixed cost of one eager operation.

The frameworks take turns for many short rounds and each keeps its best, so that a drift in the
machine's speed reaches both alike. The times include the loop's few nanoseconds.
"""

from __future__ import annotations

import argparse
import timeit
from types import ModuleType

import numpy as np
import torch

import minigrad

CALLS_PER_ROUND = 20_000  # a few milliseconds, so that some rounds escape every interruption


def addition_timer(framework: ModuleType, requires_grad: bool) -> timeit.Timer:
    x, y = np.random.default_rng(0).standard_normal((2, 16), np.float32)
    a, b = (framework.tensor(values, requires_grad=requires_grad) for values in (x, y))
    total = a + b
    np.testing.assert_array_equal(total.detach().numpy(), x + y)
    assert total.requires_grad == requires_grad
    return timeit.Timer("a + b", setup="a, b = operands", globals={"operands": (a, b)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")

    print(f"{'a + b on 16 floats':20}{'minigrad ns':>13}{'torch ns':>10}{'x torch':>9}")
    for label, requires_grad in (("without a gradient", False), ("with a gradient", True)):
        timers = [addition_timer(framework, requires_grad) for framework in (minigrad, torch)]
        rounds = [[timer.timeit(CALLS_PER_ROUND) for timer in timers] for _ in range(args.rounds)]
        ours, theirs = np.min(rounds, axis=0) / CALLS_PER_ROUND * 1e9
        print(f"{label:20}{ours:13.0f}{theirs:10.0f}{theirs / ours:9.2f}")


if __name__ == "__main__":
    main()
