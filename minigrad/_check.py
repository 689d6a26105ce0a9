"""`python -m minigrad check`: what this installation has, and whether it trains."""

from __future__ import annotations

from collections.abc import Callable

import minigrad
from minigrad import _C, Tensor, cuda, nn, optim, static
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
    program, executor = static.Program(), static.Executor(minigrad.get_default_device())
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


def _describe_cuda() -> None:
    try:
        _C._resolved(minigrad.device("cuda"))
    except RuntimeError as error:
        return print(f"cuda: {str(error).partition(': ')[2]}")
    libraries = (
        f"{name} {'found' if _C._has_cuda_library(file) else 'missing'}"
        for name, file in (("cuBLASLt", "cublasLt"), ("NVRTC", "nvrtc"))
    )
    print(f"cuda: built with {minigrad.version.cuda}, {', '.join(libraries)}")
    for index in range(cuda.device_count()):
        name, major, minor, memory, _ = cuda.get_device_properties(index)
        print(f"cuda:{index}: {name}, sm_{major}{minor}, {memory / 2**30:.1f} GiB")


# What each library computes, if it is there.
_PATHS: dict[str, Callable[[Tensor], Tensor]] = {
    "products (cuBLASLt)": lambda x: x.mT @ x,
    "products with a bias (cuBLASLt)": lambda x: nn.functional.linear(x, x[1], x[0, 0, :24]),
    "fused groups (NVRTC)": lambda x: (x * x[0] + 1).relu() - x,
}


def _agrees(name: str, function: Callable[[Tensor], Tensor]) -> bool:
    """With the CPU, on small whole numbers, whose sums are exact in every dtype."""
    values = (minigrad.arange(2 * 24 * 32) ** 2 % 5 - 2).view(2, 24, 32)
    faults = []
    for dtype in _C.float32, _C.float64, _C.float16, _C.bfloat16:
        try:
            result = minigrad.compile(function)(values.to("cuda", dtype)).cpu()
            faults += [] if result.equal(function(values.to(dtype))) else [f"{dtype} differs"]
        except RuntimeError as error:
            faults.append(f"{dtype}: {error}")
    print(f"{name}: {'FAILED: ' + '; '.join(faults) if faults else 'ok'}")
    return not faults


def _trains(device: str) -> bool:
    with minigrad.device(device):
        eager, recorded = _losses(_eager), _losses(_static)
    healthy = True
    for name, losses in ("eager", eager), ("static", recorded):
        works = losses[-1] < losses[0] / 2 and abs(losses[-1] - eager[-1]) < 1e-3
        mode = f"{name} mode" if device == "cpu" else f"{name} mode on {device}"
        print(f"{mode}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, {'ok' if works else 'FAILED'}")
        healthy &= works
    return healthy


def check() -> bool:
    print(f"minigrad {minigrad.__version__}")
    print(f"instruction set: {_C._active_isa()} (available: {', '.join(_C._supported_isas())})")
    print(f"threads: {minigrad.get_num_threads()}")
    print("devices:", ", ".join(["cpu", *(f"cuda:{i}" for i in range(cuda.device_count()))]))
    _describe_cuda()
    results = [_trains("cpu")]
    if cuda.is_available():
        results += [*(_agrees(*path) for path in _PATHS.items()), _trains("cuda")]
    return all(results)
