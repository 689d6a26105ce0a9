"""`python -m minigrad check`: what this installation has, and whether it trains."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import minigrad
from minigrad import _C, Tensor, nn, optim, static
from minigrad.nn.functional import cross_entropy

_STEPS = 60
_Step = Callable[[Tensor, Tensor], Tensor]


def _eager(model: nn.Module, optimizer: optim.Optimizer) -> _Step:
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def _static(model: nn.Module, optimizer: optim.Optimizer) -> _Step:
    program, executor = static.Program(), static.Executor()
    with static.program_guard(program):
        scores = model(static.data("x", [None, 1, 8, 8]))
        loss = cross_entropy(scores, static.data("y", [None], "int64"))
        optimizer.minimize(loss)
    return lambda x, y: minigrad.as_tensor(executor.run(program, {"x": x, "y": y}, [loss])[0])


def _losses(mode: Callable[[nn.Module, optim.Optimizer], _Step]) -> list[float]:
    """Learn whether random images are bright or dark."""
    minigrad.manual_seed(0)
    x = minigrad.randn(64, 1, 8, 8)
    y = (x.sum((1, 2, 3)) > 0).long()
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2)
    )
    step = mode(model, optim.Adam(model.parameters(), lr=0.02))
    return [float(step(x, y)) for _ in range(_STEPS)]


def _check() -> bool:
    print(f"minigrad {minigrad.__version__}")
    print(f"instruction set: {_C._active_isa()} (available: {', '.join(_C._supported_isas())})")
    print(f"threads: {minigrad.get_num_threads()}")
    print("devices: cpu")
    eager = _losses(_eager)
    healthy = True
    for name, losses in ("eager", eager), ("static", _losses(_static)):
        works = losses[-1] < losses[0] / 2 and abs(losses[-1] - eager[-1]) < 1e-3
        print(
            f"{name} mode: loss {losses[0]:.3f} -> {losses[-1]:.3f}, {'ok' if works else 'FAILED'}"
        )
        healthy &= works
    return healthy


if __name__ == "__main__":
    _parser = argparse.ArgumentParser(prog="python -m minigrad", description=__doc__)
    _parser.add_argument("command", choices=["check"])
    _parser.parse_args()
    sys.exit(0 if _check() else 1)
