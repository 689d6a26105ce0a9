"""Time one whole training step (forward, backward, Adam) in minigrad and its peers, side by side.

    python benchmarks/compare.py                                    # every workload, every engine
    python benchmarks/compare.py mlp lenet -e minigrad-static jax   # a subset
    python benchmarks/compare.py mlp --shape batch=100              # other sizes of a network
    python benchmarks/compare.py --device cuda                      # on a GPU, without JAX

Needs `pip install torch==2.13.0 jax optax`. Each engine runs in a process of its own, so that no
thread pool spins beside another. The engines take turns for several rounds and each keeps its best
median, since a shared machine's speed drifts by half. A time counts only if the engine's first
gradients and first losses match PyTorch's. Convolutional networks get channels-last in
`torch-nhwc`, `torch-compile` and `jax`.

On a GPU the batches are there beforehand, TF32 is off, and `torch-compile` uses CUDA graphs. Each
step ends by reading its loss, which waits for all its work, and the peak is the allocator's.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import N_BATCHES, WORKLOADS

REFERENCE = "torch-eager"
ENGINES = (REFERENCE, "torch-nhwc", "torch-compile", "jax", "minigrad-eager", "minigrad-static")
GPU_ENGINES = (REFERENCE, "torch-compile", "minigrad-eager", "minigrad-static")
GPU_TARGETS = {"policy": 5, "mlp": 5, "rnn": 5}  # of static mode over the reference; otherwise 1
CONVOLUTIONAL = ("lenet", "resnet")
CHECKED_STEPS = 12
LOSS_TOLERANCE = 5e-4  # another summation order moves these losses by up to 8e-5
GRADIENT_TOLERANCE = 1e-3
LEARNING_RATE = 1e-3
Step = Callable[[int], float]
GradientNorms = Callable[[], dict[str, float]]
Result = dict[str, Any]


def torch_like(
    engine: str, name: str, shape: dict[str, Any], device: str, folder: Path
) -> tuple[Step, GradientNorms, float]:
    framework, mode = engine.split("-")
    fw = importlib.import_module(framework)
    work = WORKLOADS[name](fw, **shape)
    if engine == REFERENCE:
        np.savez(
            folder / "weights", **{n: p.detach().numpy() for n, p in work.model.named_parameters()}
        )
        np.savez(folder / "batches", *(array for batch in work.batches for array in batch))
    work.model.to(device)
    batches = [(fw.from_numpy(x).to(device), fw.from_numpy(y).to(device)) for x, y in work.batches]
    if device == "cuda":
        fw.backends.cuda.matmul.allow_tf32 = fw.backends.cudnn.allow_tf32 = False
        fw.backends.cudnn.benchmark = True
        fw.cuda.synchronize()
    if mode in ("nhwc", "compile") and name in CONVOLUTIONAL:
        work.model.to(memory_format=fw.channels_last)
        batches = [(x.to(memory_format=fw.channels_last), y) for x, y in batches]
    fastest_adam = {"fused": True} if framework == "torch" else {}
    optimizer = fw.optim.Adam(work.model.parameters(), lr=LEARNING_RATE, **fastest_adam)
    graphs = {"mode": "reduce-overhead"} if (mode, device) == ("compile", "cuda") else {}
    loss_of = fw.compile(work.loss, **graphs) if mode == "compile" else work.loss

    def train(x: Any, y: Any) -> Any:
        if graphs:
            fw.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    def gradient_norms() -> dict[str, float]:
        parameters = work.model.named_parameters()
        return {n: float(np.linalg.norm(p.grad.cpu().numpy())) for n, p in parameters}

    run = fw.compile(train) if mode == "static" else train
    return (lambda i: run(*batches[i % N_BATCHES]).item()), gradient_norms, work.flops


def jax_twin(name: str, folder: Path) -> tuple[Step, GradientNorms, float]:
    import jax
    import jax_twins
    import optax

    forward = getattr(jax_twins, name)
    weights = {
        n: jax.numpy.array(jax_twins.to_jax_layout(n, w))
        for n, w in np.load(folder / "weights.npz").items()
    }
    arrays = jax.device_put(list(np.load(folder / "batches.npz").values()))
    batches = list(zip(arrays[::2], arrays[1::2], strict=True))
    adam = optax.adam(LEARNING_RATE)
    state = (weights, adam.init(weights))

    def train(state: Any, x: Any, y: Any) -> Any:
        def loss_of(w: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(forward(w, x), y).mean()

        loss, grads = jax.value_and_grad(loss_of)(state[0])
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    compiled = jax.jit(train, donate_argnums=0)

    def step(i: int) -> float:
        nonlocal state
        state, loss = compiled(state, *batches[i % N_BATCHES])
        return float(loss)

    def gradient_norms() -> dict[str, float]:
        # After one update, Adam's first moment is a tenth of the gradient.
        return {n: 10 * float(np.linalg.norm(moment)) for n, moment in state[1][0].mu.items()}

    return step, gradient_norms, math.nan


def measure(
    engine: str, name: str, shape: dict[str, Any], device: str, seconds: float, folder: str
) -> Result:
    step, gradient_norms, flops = (
        jax_twin(name, Path(folder))
        if engine == "jax"
        else torch_like(engine, name, shape, device, Path(folder))
    )
    losses: list[float] = []
    times: list[float] = []

    def timed_step() -> None:
        start = time.perf_counter()
        losses.append(step(len(losses)))
        times.append(time.perf_counter() - start)

    timed_step()
    gradients = gradient_norms()
    while len(times) < CHECKED_STEPS:
        timed_step()
    deadline = time.perf_counter() + seconds
    while len(times) < 2 * CHECKED_STEPS or time.perf_counter() < deadline:
        timed_step()
    median = statistics.median(times[CHECKED_STEPS:])
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if device == "cuda":
        peak_mb = sys.modules[engine.split("-")[0]].cuda.max_memory_reserved() / 2**20
    return {
        "step_ms": median * 1e3,
        "warmup_s": max(0.0, times[0] + times[1] - 2 * median),
        "flops": flops,
        "peak_mb": peak_mb,
        "losses": losses[:CHECKED_STEPS],
        "gradients": gradients,
    }


def measure_apart(
    engine: str, name: str, shape: dict[str, Any], device: str, seconds: float, folder: str
) -> Result:
    """Run `measure` in a fresh process. The compile cache in `folder` is cold in round one."""
    task = json.dumps([engine, name, shape, device, seconds, folder])
    done = subprocess.run(
        [sys.executable, __file__, "--worker", task],
        env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": folder},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def disagreement(result: Result, reference: Result) -> str | None:
    for name, want in reference["gradients"].items():
        if not math.isclose(got := result["gradients"][name], want, rel_tol=GRADIENT_TOLERANCE):
            return f"the gradient of {name} has norm {got:.6g}, PyTorch has {want:.6g}"
    for i, (got, want) in enumerate(zip(result["losses"], reference["losses"], strict=True)):
        if not math.isclose(got, want, rel_tol=LOSS_TOLERANCE):
            return f"loss {got:.5f} at step {i}, PyTorch has {want:.5f}"
    return None


def compare(
    name: str, engines: list[str], shape: dict[str, Any], device: str, seconds: float, rounds: int
) -> dict[str, Result]:
    wanted = [
        e
        for e in dict.fromkeys([REFERENCE, *engines])
        if e != "torch-nhwc" or name in CONVOLUTIONAL
    ]
    with tempfile.TemporaryDirectory() as folder:
        results = {
            engine: measure_apart(engine, name, shape, device, seconds, folder) for engine in wanted
        }
        for engine in wanted * (rounds - 1):
            if "error" not in results[engine]:
                again = measure_apart(engine, name, shape, device, seconds, folder)
                best = min(results[engine]["step_ms"], again.get("step_ms", math.inf))
                results[engine] = (
                    again if "error" in again else {**results[engine], "step_ms": best}
                )
    if "error" in results[REFERENCE]:
        sys.exit(f"the PyTorch reference failed: {results[REFERENCE]['error']}")
    for result in results.values():
        if "error" not in result and (problem := disagreement(result, results[REFERENCE])):
            result["error"] = problem
    return results


def row(result: Result, reference: Result) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    ms = result["step_ms"]
    speedup, gflops = reference["step_ms"] / ms, reference["flops"] / ms / 1e6
    return f"{ms:9.3f}{speedup:9.2f}{gflops:9.1f}{result['warmup_s']:11.3f}{result['peak_mb']:9.0f}"


def real_gpu() -> str:
    """The GPU's name. Exits if there is none that is worth timing."""
    try:
        name = importlib.import_module("minigrad").cuda.get_device_name()
    except RuntimeError as error:
        sys.exit(str(error))
    if "emulat" in name.lower():
        sys.exit(f"'{name}' is not a real GPU, so its times would mean nothing")
    return name


def verdict(speedups: dict[str, dict[str, float]]) -> str:
    lines, missed = [], []
    for name, by_engine in speedups.items():
        got, wanted = by_engine.get("minigrad-static", math.nan), GPU_TARGETS.get(name, 1)
        lines.append(f"{name:9}static is {got:.2f} x PyTorch eager; the target is {wanted}")
        missed += [] if got >= wanted else [name]
    last = f"targets missed: {', '.join(missed)}" if missed else "these targets hold"
    return "\n".join([*lines, last])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("-e", "--engines", nargs="+", choices=ENGINES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--shape", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE", help="also draw the results; needs matplotlib")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(*json.loads(args.worker))))
        return
    engines = args.engines or list(GPU_ENGINES if args.device == "cuda" else ENGINES)
    if args.device == "cuda":
        if "jax" in engines:
            parser.error("jax is timed only on the CPU")
        print(real_gpu())
    shape = {
        key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in args.shape)
    }
    print(
        f"{'workload':9}{'engine':17}{'step ms':>9}{'x torch':>9}"
        f"{'GFLOP/s':>9}{'warm-up s':>11}{'peak MB':>9}"
    )
    failed, speedups = False, {}
    for name in args.workloads:
        results = compare(name, engines, shape, args.device, args.seconds, args.rounds)
        for engine, result in results.items():
            print(f"{name:9}{engine:17}{row(result, results[REFERENCE])}", flush=True)
            failed |= "error" in result
        times = {engine: r["step_ms"] for engine, r in results.items() if "error" not in r}
        speedups[name] = {engine: times[REFERENCE] / ms for engine, ms in times.items()}
    if args.device == "cuda" and "minigrad-static" in engines and not shape:
        print(verdict(speedups))
    if args.chart:
        importlib.import_module("chart").draw(speedups, args.chart)
    sys.exit(failed)


if __name__ == "__main__":
    main()
