"""Time one whole training step (forward, backward, Adam) in minigrad and its peers, side by side.

    python benchmarks/compare.py                                    # the small workloads
    python benchmarks/compare.py medium                             # the medium models
    python benchmarks/compare.py mlp lenet -e minigrad-static jax   # a subset
    python benchmarks/compare.py mlp --shape batch=100              # other sizes of a network
    python benchmarks/compare.py --device cuda                      # on a GPU

Needs `pip install torch==2.13.0 jax optax`. Each engine runs in a process of its own, so that no
thread pool spins beside another. The engines take turns for several rounds and each keeps its best
median, since a shared machine's speed drifts by half. A time counts only if the engine's first
gradients and first losses match PyTorch's. Convolutional networks get channels-last in
every peer but `torch-eager`. The ratios are to that, and to the fastest peer.

`torch.compile` is tried on the model (`torch-module`), on the loss (`torch-compile`) and on the
whole step (`torch-step`). `minigrad-module` is our `compile(model)`, and `minigrad-static` our
whole step. `release-static` is another build, which `pip install --no-deps --target $RELEASE` has
put in that folder.

`--dtype bfloat16` runs the forward pass under autocast. It leaves out JAX, as a GPU and the medium
models do.

On a GPU the batches are there beforehand, and each step ends by reading its loss, which waits for
all its work. PyTorch keeps its default of TF32 in convolutions. `torch-graph` replays the whole
step as one CUDA graph, and `torch-compile` uses graphs too. The peak is the allocator's. Results
are always checked against PyTorch's in float32 on the CPU.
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
from pathlib import Path
from typing import Any

from engines import CONVOLUTIONAL, REFERENCE, STEPS_BEFORE_CAPTURE, jax_twin, torch_like
from medium_models import MODELS, WITH_DROPOUT
from workloads import WORKLOADS

OURS = ("minigrad-eager", "minigrad-module", "minigrad-static")
RELEASE = "release-static"
COMPILERS = ("torch-module", "torch-compile", "torch-step")
ENGINES = {
    "cpu": (REFERENCE, "torch-nhwc", *COMPILERS, "jax", *OURS),
    "cuda": (REFERENCE, "torch-nhwc", "torch-graph", "torch-compile", *OURS),
}
# Rounding soon takes the losses of a medium model apart, and its steps are long.
CHECKED_STEPS = dict.fromkeys(WORKLOADS, 12) | dict.fromkeys(MODELS, 1)
# Of a loss and of a gradient's norm. Another summation order moves these losses by up to 8e-5.
FLOAT32_TOLERANCES = 5e-4, 1e-3
# Where operands are rounded, to bfloat16 or TF32. PyTorch's own bfloat16 is off by 1e-3 and 4e-2.
ROUNDED_TOLERANCES = 5e-3, 1e-1
# The gradients of a deep network feel each unit that rounding moves across a kink.
DEEP_TOLERANCES = 5e-4, 2e-2
DROPOUT_TOLERANCES = 0.2, 0.5
Result = dict[str, Any]


def measure(
    engine: str,
    name: str,
    shape: dict[str, Any],
    device: str,
    seconds: float,
    folder: str,
    dtype: str = "float32",
) -> Result:
    step, gradient_norms, flops = (
        jax_twin(name, Path(folder))
        if engine == "jax"
        else torch_like(engine, name, shape, device, Path(folder), dtype)
    )
    losses: list[float] = []
    times: list[float] = []

    def timed_step() -> None:
        start = time.perf_counter()
        losses.append(step(len(losses)))
        times.append(time.perf_counter() - start)

    timed_step()
    gradients = gradient_norms()
    # In bfloat16, PyTorch's own gradient of one deep layer may be off by 20%.
    whole = {"the whole model": math.hypot(*gradients.values())}
    gradients = whole if name in MODELS and dtype != "float32" else gradients | whole
    warm = max(CHECKED_STEPS[name], STEPS_BEFORE_CAPTURE + 1)
    while len(times) < warm:
        timed_step()
    deadline = time.perf_counter() + seconds
    while len(times) < 2 * warm or time.perf_counter() < deadline:
        timed_step()
    median = statistics.median(times[warm:])
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 1024
    )
    if device == "cuda":
        peak_mb = sys.modules[engine.split("-")[0]].cuda.max_memory_reserved() / 2**20
    first = times[: STEPS_BEFORE_CAPTURE + 1]
    uses_tf32 = device == "cuda" and engine not in OURS and name in CONVOLUTIONAL
    exact = DEEP_TOLERANCES if name in MODELS else FLOAT32_TOLERANCES
    tolerances = ROUNDED_TOLERANCES if dtype != "float32" or uses_tf32 else exact
    return {
        "tolerances": DROPOUT_TOLERANCES if name in WITH_DROPOUT else tolerances,
        "noise": 1e-3 if name in MODELS else 0,  # some of a deep model's gradients are no more
        "step_ms": median * 1e3,
        "warmup_s": max(0.0, sum(first) - len(first) * median),
        "flops": flops,
        "peak_mb": peak_mb,
        "losses": losses[: CHECKED_STEPS[name]],
        "gradients": gradients,
    }


def measure_apart(folder: str, **task: Any) -> Result:
    """Run `measure` in a fresh process. A compile cache in `folder` is cold in round one."""
    other = {"PYTHONPATH": os.environ["RELEASE"]} if task["engine"] == RELEASE else {}
    done = subprocess.run(
        [sys.executable, __file__, "--worker", json.dumps({**task, "folder": folder})],
        env={"TORCHINDUCTOR_CACHE_DIR": folder, **os.environ, **other},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def disagreement(result: Result, reference: Result) -> str | None:
    of_loss, of_gradient = result["tolerances"]
    least = of_gradient * result["noise"] * max(reference["gradients"].values())
    for name, got in result["gradients"].items():
        want = reference["gradients"][name]
        if not math.isclose(got, want, rel_tol=of_gradient, abs_tol=least):
            return f"the gradient of {name} has norm {got:.6g}, PyTorch has {want:.6g}"
    for i, (got, want) in enumerate(zip(result["losses"], reference["losses"], strict=True)):
        if not math.isclose(got, want, rel_tol=of_loss):
            return f"loss {got:.5f} at step {i}, PyTorch has {want:.5f}"
    return None


def compare(engines: list[str], rounds: int, **task: Any) -> dict[str, Result]:
    """`task` has the arguments of `measure`, but for the engine and the folder."""
    wanted = [e for e in engines if e != "torch-nhwc" or task["name"] in CONVOLUTIONAL]
    wanted = [e for e in wanted if e != "jax" or task["name"] in WORKLOADS]
    with tempfile.TemporaryDirectory() as folder:
        exact = {**task, "device": "cpu", "dtype": "float32", "seconds": 0}
        reference = measure_apart(folder, engine=REFERENCE, **exact)
        if "error" in reference:
            sys.exit(f"the PyTorch reference failed: {reference['error']}")
        results = {engine: measure_apart(folder, engine=engine, **task) for engine in wanted}
        for engine in wanted * (rounds - 1):
            if "error" not in results[engine]:
                again = measure_apart(folder, engine=engine, **task)
                best = min(results[engine]["step_ms"], again.get("step_ms", math.inf))
                results[engine] = (
                    again if "error" in again else {**results[engine], "step_ms": best}
                )
    for result in results.values():
        if "error" not in result and (problem := disagreement(result, reference)):
            result["error"] = problem
        result["flops"] = reference["flops"]
    return results


def row(result: Result, eager_ms: float, peer_ms: float) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    ms = result["step_ms"]
    speeds = f"{ms:9.3f}{eager_ms / ms:9.2f}{peer_ms / ms:9.2f}{result['flops'] / ms / 1e6:9.1f}"
    return f"{speeds}{result['warmup_s']:11.3f}{result['peak_mb']:9.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("-e", "--engines", nargs="+", metavar="ENGINE")
    parser.add_argument("--device", choices=ENGINES, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--shape", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE", help="also draw the results; needs matplotlib")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(**json.loads(args.worker))))
        return
    known = [e for e in ENGINES[args.device] if e != "jax" or args.dtype == "float32"]
    # On the CPU, the reference is always timed. On a GPU, it may be a PyTorch without CUDA.
    first = [REFERENCE] if args.device == "cpu" else []
    engines = list(dict.fromkeys([*first, *(args.engines or known)]))
    if unknown := [engine for engine in engines if engine not in (*known, RELEASE)]:
        parser.error(f"expected engines among {', '.join(known)}, got {unknown[0]}")
    if args.device == "cuda":
        try:
            print(importlib.import_module("minigrad").cuda.get_device_name())
        except RuntimeError as error:
            sys.exit(str(error))
    shape = {
        key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in args.shape)
    }
    print(
        f"{'workload':10}{'engine':17}{'step ms':>9}{'x torch':>9}{'x peer':>9}"
        f"{'GFLOP/s':>9}{'warm-up s':>11}{'peak MB':>9}"
    )
    task = {"shape": shape, "device": args.device, "dtype": args.dtype, "seconds": args.seconds}
    failed, speedups = False, {}
    for name in MODELS if args.workloads == ["medium"] else args.workloads:
        results = compare(engines, args.rounds, name=name, **task)
        times = {engine: r["step_ms"] for engine, r in results.items() if "error" not in r}
        eager_ms = times.get(REFERENCE, math.nan)
        peer_ms = min(
            (ms for e, ms in times.items() if e not in (*OURS, RELEASE)), default=math.nan
        )
        for engine, result in results.items():
            print(f"{name:10}{engine:17}{row(result, eager_ms, peer_ms)}", flush=True)
            may_refuse = engine in COMPILERS and name in MODELS  # as for second derivatives
            failed |= "error" in result and not may_refuse
        speedups[name] = {engine: eager_ms / ms for engine, ms in times.items()}
    if args.chart:
        importlib.import_module("chart").draw(speedups, args.chart)
    sys.exit(failed)


if __name__ == "__main__":
    main()
