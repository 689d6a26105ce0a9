"""Look for cliffs: cases in which minigrad is more than 20% slower than eager PyTorch.

Each file in cliff_cases/ has a dict `CASES`, from a name to a function that takes the framework's
module and returns what to time. The frameworks take turns for short bursts and each keeps its
best, so that a drift in the machine's speed reaches both alike. Each has a process of its own,
which is suspended between its turns: an idle pool of threads spins, and would slow the other.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import re
import runpy
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

LIMIT = 1.2
BURST_SECONDS = 0.025
ROUNDS = 5  # and as many again before a case counts as a cliff

Case = Callable[[ModuleType], Callable[[], object]]


def all_cases() -> dict[str, Case]:
    return {
        f"{path.stem}: {name}": case
        for path in sorted((Path(__file__).parent / "cliff_cases").glob("*.py"))
        for name, case in runpy.run_path(str(path))["CASES"].items()
    }


def burst(call: Callable[[], object]) -> float:
    times: list[float] = []
    start = now = time.perf_counter()
    while now - start < BURST_SECONDS:
        call()
        before, now = now, time.perf_counter()
        times.append(now - before)
    return statistics.median(times)


def serve(framework_name: str, connection: Connection) -> None:
    framework, cases, prepared = importlib.import_module(framework_name), all_cases(), None
    while True:
        name = connection.recv()
        if name != prepared:
            framework.manual_seed(0)
            call, prepared = cases[name](framework), name
            call()
        connection.send(burst(call))


@contextmanager
def timer(framework_name: str) -> Iterator[Callable[[str], float]]:
    """Start a process, and give the function that times one burst of a case there."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(framework_name, theirs)
    )
    process.start()
    theirs.close()

    def seconds(name: str) -> float:
        assert process.pid is not None
        os.kill(process.pid, signal.SIGCONT)
        ours.send(name)
        try:
            result: float = ours.recv()
        except EOFError:
            sys.exit(f"{framework_name} failed in {name!r}")
        os.kill(process.pid, signal.SIGSTOP)
        return result

    try:
        yield seconds
    finally:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="regular expressions; a name must match one")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    names = [name for name in all_cases() if re.search("|".join(args.filters), name)]
    if not names or args.rounds < 1:
        parser.error("expected at least one case and one round")

    cliffs, width = 0, max(map(len, names))
    print(f"{'':{width}}{'minigrad us':>13}{'torch us':>11}{'x torch':>9}")
    with timer("minigrad") as time_ours, timer("torch") as time_theirs:
        for name in names:
            ours = theirs = float("inf")
            for done in range(2 * args.rounds):
                if done >= args.rounds and ours <= LIMIT * theirs:
                    break
                ours, theirs = min(ours, time_ours(name)), min(theirs, time_theirs(name))
            is_cliff = ours > LIMIT * theirs
            cliffs += is_cliff
            figures = f"{ours * 1e6:13.1f}{theirs * 1e6:11.1f}{theirs / ours:9.2f}"
            print(f"{name:{width}}{figures}{'  cliff' * is_cliff}", flush=True)
    if cliffs:
        sys.exit(f"{cliffs} of {len(names)} cases take over {LIMIT} times as long as in PyTorch")


if __name__ == "__main__":
    main()
