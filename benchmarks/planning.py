"""How long large programs take to record and to plan.

Each kind is built at two sizes, a factor of ten apart, so a step that is not near-linear shows as
a growth well above ten. Planning is all that the first run takes beyond recording and a later
run. Times are CPU seconds.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import minigrad as mg
from minigrad import Tensor, static

Step = Callable[[Tensor], list[Tensor]]
KINDS: dict[str, Callable[[int], Step]] = {}


def kind(make: Callable[[int], Step]) -> Callable[[int], Step]:
    """Register a function that makes a step of about so many operations."""
    KINDS[make.__name__] = make
    return make


def repeated(layer: Callable[[Tensor], Tensor], times: int, x: Tensor) -> Tensor:
    for _ in range(times):
        x = layer(x)
    return x


@kind
def chain(nodes: int) -> Step:
    return lambda x: [repeated(mg.sin, nodes, x)]


@kind
def views(nodes: int) -> Step:
    return lambda x: [repeated(mg.t, nodes, x) + 1]


@kind
def fan(nodes: int) -> Step:
    """One tensor feeds many, which all live until one sum takes them."""
    return lambda x: [sum([x * float(i) for i in range(nodes // 3)], x)]


@kind
def concatenation(nodes: int) -> Step:
    return lambda x: [mg.cat([x * float(i) for i in range(nodes // 4)])]


@kind
def writes(nodes: int) -> Step:
    table = mg.zeros(nodes // 4, 4)

    def step(x: Tensor) -> list[Tensor]:
        for i in range(len(table)):
            table[i] = table[i - 1] + x[0]
        return [table.sum()]

    return step


@kind
def checks(nodes: int) -> Step:
    """Operations that can fail, which nothing may move across."""
    index = mg.zeros(4, 4, dtype=mg.int64)
    return lambda x: [repeated(lambda y: y.gather(1, index).sin(), nodes // 2, x)]


@kind
def branches(nodes: int) -> Step:
    flag = mg.tensor(True)
    return lambda x: [repeated(lambda y: mg.cond(flag, y.sin, y.cos), nodes // 10, x)]


@kind
def fetches(nodes: int) -> Step:
    return lambda x: [x * float(i) for i in range(nodes // 2)]


@kind
def inputs(nodes: int) -> Step:
    """Outside tensors, which are the interleaved columns of one table."""
    columns = list(mg.ones(4, nodes // 2).T)
    return lambda x: [sum(columns, x)]


@kind
def backward(nodes: int) -> Step:
    weight = mg.nn.Parameter(mg.rand(4, 4))
    optimizer = mg.optim.SGD([weight], lr=0.1)

    def step(x: Tensor) -> list[Tensor]:
        loss = repeated(lambda y: (y @ weight).tanh(), nodes // 8, x).sum()
        optimizer.minimize(loss)
        return [loss.detach()]

    return step


@kind
def parameters(nodes: int) -> Step:
    biases = [mg.nn.Parameter(mg.zeros(4)) for _ in range(nodes // 5)]
    optimizer = mg.optim.Adam(biases)

    def step(x: Tensor) -> list[Tensor]:
        loss = sum(biases, x).sum()
        optimizer.minimize(loss)
        return [loss.detach()]

    return step


def timed(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def explicit(step: Step) -> tuple[float, float]:
    """The seconds to record and to plan."""
    program, results = static.Program(), list[Tensor]()
    with static.program_guard(program):
        recording = timed(lambda: results.extend(step(static.data("x", [None, 4]))))

    def run() -> None:
        static.Executor().run(program, {"x": mg.ones(4, 4)}, results, return_numpy=False)

    return recording, timed(run) - timed(run)


def traced(step: Step) -> tuple[float, float]:
    """The seconds to record and to plan."""
    recording: list[float] = []

    @mg.compile
    def timed_step(x: Tensor) -> list[Tensor]:
        start = time.process_time()
        results = step(x)
        recording.append(time.process_time() - start)
        return results

    first, second = (timed(lambda: timed_step(mg.ones(4, 4))) for _ in range(2))
    return recording[0], first - second - recording[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(KINDS)}; by default all")
    parser.add_argument("--nodes", type=int, default=50_000, help="the larger size")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"unknown kinds: {', '.join(sorted(unknown))}")
    mg.set_num_threads(1)
    sizes = options.nodes // 10, options.nodes
    header = "".join(f"{f'{what} {size}':>14}" for what in ("record", "plan") for size in sizes)
    print(f"{'':24}{header}")
    for name in options.kinds or KINDS:
        for mode in explicit, traced:
            small, large = (mode(KINDS[name](size)) for size in sizes)
            times = small[0], large[0], small[1], large[1]
            print(f"{name:14}{mode.__name__:10}" + "".join(f"{t:14.3f}" for t in times), flush=True)


if __name__ == "__main__":
    main()
