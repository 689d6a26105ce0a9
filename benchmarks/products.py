"""Time matrix products in minigrad and in NumPy's OpenBLAS, in GFLOP/s.

The libraries take turns for short bursts and the round with the median ratio is reported, so that
a drift in the machine's speed reaches both alike. Both allocate their result. In a layout, T marks
a transposed operand.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import timeit
from typing import Any

import numpy as np

import minigrad

SHAPES = ["32x64x64", "64x256x784", "1024x16x144", "768x128x512", "1024x1024x1024"]
LAYOUTS = ["NN", "NT", "TN", "TT"]
DTYPES = ["float32", "float64"]
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
BURST_FLOPS = 3e8  # a few milliseconds


def parse_shape(text: str) -> tuple[int, int, int]:
    rows, columns, depth = map(int, text.split("x"))
    if min(rows, columns, depth) < 1:
        raise ValueError(text)
    return rows, columns, depth


def spread_threads() -> None:
    """Keep the pools off the caller's core, where Linux tends to wake a thread that has slept."""
    if sys.platform == "linux" and len(CORES) > 1:
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, CORES[:1] if thread == os.getpid() else CORES[1:])


def speeds(shape: tuple[int, int, int], layout: str, dtype: str, rounds: int) -> list[float]:
    """GFLOP/s of minigrad and of NumPy, once their results are seen to agree."""
    rows, columns, depth = shape
    rng = np.random.default_rng(0)
    ours: list[Any] = []
    for size, order in zip([(rows, depth), (depth, columns)], layout, strict=True):
        values = rng.standard_normal(size[::-1] if order == "T" else size)
        stored = minigrad.tensor(values.astype(dtype))
        ours.append(stored.t() if order == "T" else stored)
    theirs = [x.numpy() for x in ours]  # the same memory, so the same alignment
    tolerance = 8 * depth * np.finfo(dtype).eps
    np.testing.assert_allclose((ours[0] @ ours[1]).numpy(), theirs[0] @ theirs[1], 0, tolerance)
    spread_threads()

    flops = 2 * rows * columns * depth
    calls = min(max(1, int(BURST_FLOPS / flops)), 1000)
    timers = [timeit.Timer("a @ b", globals={"a": a, "b": b}) for a, b in (ours, theirs)]
    pairs = [[flops * calls / timer.timeit(calls) / 1e9 for timer in timers] for _ in range(rounds)]
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[rounds // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, metavar="MxNxK")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.rounds, *args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    if args.child is None:
        header = "".join(f"{layout:>21}" for layout in args.layouts)
        print(f"{'minigrad / OpenBLAS = ratio':33}{header}", flush=True)
        for threads in map(str, args.threads):
            # OpenBLAS reads these as it loads. Its idle threads spin for 2^19 cycles, like ours.
            settings = {"OPENBLAS_NUM_THREADS": threads, "OPENBLAS_THREAD_TIMEOUT": "19"}
            command = [sys.executable, *sys.argv, "--child", threads]
            subprocess.run(command, env=os.environ | settings, check=True)
        return

    minigrad.set_num_threads(args.child)
    for dtype, shape in itertools.product(args.dtypes, args.shapes or map(parse_shape, SHAPES)):
        pairs = [speeds(shape, layout, dtype, args.rounds) for layout in args.layouts]
        cells = "".join(f"{f'{a:.0f} / {b:.0f} = {a / b:.2f}':>21}" for a, b in pairs)
        print(f"threads {args.child} {dtype} {'x'.join(map(str, shape)):15}{cells}", flush=True)


if __name__ == "__main__":
    main()
