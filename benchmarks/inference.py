"""Time inference in minigrad, onnxruntime and OpenVINO, side by side.

    python benchmarks/inference.py                             # every model, at batch 1
    python benchmarks/inference.py resnet18 --shape batch=32 side=160
    python benchmarks/inference.py decode                      # 64 tokens, with a cache

Needs `pip install torch==2.13.0 onnx onnxruntime` and `pip install --no-deps openvino`, which
leaves out its telemetry. The runtimes get PyTorch's export of the model, with fixed sizes, and as
many threads as there are cores. A time counts only if the result agrees with PyTorch's: to 1e-4 of
its size, or in bfloat16 to 2e-2, or twice the error of PyTorch's own autocast.

Each engine has a process of its own. They take short turns, and the others are stopped meanwhile,
so that no thread pool spins beside another and all meet the same drift of a shared machine. A
figure is the median over the turns. The ratio is to the faster runtime in the same turn and
precision.

`minigrad-static` is `compile`, and `minigrad-bf16` that under autocast, or with bfloat16 weights
when it decodes. `minigrad-loaded` is a saved model, whose batch is free. "Ready" is the time from
the file, or from the built model, to the first result.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from medium_models import MODELS
from workloads import WORKLOADS

REFERENCE = "torch-eager"
RUNTIMES = ("onnxruntime", "openvino", "openvino-bf16")
OURS = ("minigrad-eager", "minigrad-static", "minigrad-loaded", "minigrad-bf16")
SHAPES: dict[str, dict[str, int]] = {
    "resnet18": {"side": 224},
    "mobilenet": {"side": 224},
    "unet": {},
    "encoder": {},
    "llama": {},
    "policy": {},
    "decode": {"length": 8, "vocab": 32000},
}
TOKENS = 64
Run = Callable[[], Any]


def built(fw: Any, name: str, shape: dict[str, int]) -> tuple[Any, list[np.ndarray]]:
    if name in WORKLOADS:
        work = WORKLOADS[name](fw, **shape)
        return work.model, [work.batches[0][0]]
    case = MODELS["llama" if name == "decode" else name](fw, **shape)
    return case.model, list(case.inputs)


def framework(engine: str, name: str, shape: dict[str, int], folder: Path) -> Callable[[], Run]:
    package, mode = engine.split("-")
    fw = importlib.import_module(package)
    fw.manual_seed(0)
    model, arrays = built(fw, name, shape)
    inputs = tuple(map(fw.from_numpy, arrays))
    if engine == REFERENCE:
        for layer in model.modules():  # untrained statistics would fade the input to nothing
            if isinstance(layer, fw.nn.BatchNorm2d):
                layer.momentum = 1.0
        model(*inputs)
        np.savez(folder / "weights", **{n: t.numpy() for n, t in model.state_dict().items()})
        np.savez(folder / "inputs", *arrays)
        if name != "decode":
            fw.onnx.export(model.eval(), inputs, folder / "model.onnx", dynamo=False)
    model.load_state_dict({n: fw.from_numpy(a) for n, a in np.load(folder / "weights.npz").items()})
    model.eval()
    fw.set_grad_enabled(False)
    if engine == REFERENCE:
        np.save(folder / "rounded", fw.autocast("cpu")(model)(*inputs).float().numpy())

    def load() -> Run:
        executor = fw.static.Executor()
        program, names, fetches = fw.static.load_inference_model(folder / "saved", executor)
        feed = dict(zip(names, arrays, strict=True))
        return lambda: executor.run(program, feed, fetches)[0]

    if mode == "loaded":
        fw.static.save_inference_model(folder / "saved", inputs, model)
        return load
    if mode == "bf16":
        model = model.bfloat16() if name == "decode" else fw.autocast("cpu")(model)
    predict = model if mode == "eager" else fw.compile(model, fullgraph=True)

    def decode() -> Any:
        ids, cache, scores = inputs[0], [], []
        for _ in range(TOKENS):
            logits, cache = predict(ids, cache)
            ids = logits[:, -1:].argmax(-1)
            scores.append(logits)
        return scores[0]  # rounding soon picks another token

    return lambda: decode if name == "decode" else lambda: predict(*inputs)


def runtime(engine: str, folder: Path) -> Callable[[], Run]:
    inputs, path = list(np.load(folder / "inputs.npz").values()), str(folder / "model.onnx")
    package, threads = importlib.import_module(engine.split("-")[0]), len(os.sched_getaffinity(0))

    def session() -> Run:
        package.disable_telemetry_events()
        options = package.SessionOptions()
        options.intra_op_num_threads = threads
        made = package.InferenceSession(path, options)
        feed = {given.name: x for given, x in zip(made.get_inputs(), inputs, strict=True)}
        return lambda: made.run(None, feed)[0]

    def request() -> Run:
        precision = "bf16" if "bf16" in engine else "f32"
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        made = package.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda: made.infer(inputs, share_inputs=True, share_outputs=True)[0]

    return session if engine == "onnxruntime" else request


def serve(line: Connection, engine: str, name: str, shape: dict[str, int], folder: Path) -> None:
    """Send the first result, and then the median time of each turn that is asked for."""
    start = (
        runtime(engine, folder) if engine in RUNTIMES else framework(engine, name, shape, folder)
    )
    np.ones(2**26)  # a virtual machine is slow to hand out memory that it has not used of late
    began = time.perf_counter()
    run = start()
    first = run()
    ready = time.perf_counter() - began
    line.send((ready, first if isinstance(first, np.ndarray) else first.float().numpy()))
    while seconds := line.recv():
        timer = timeit.Timer(run)
        calls = 100 if min(timer.repeat(2, 1)) < 1e-4 else 1  # the clock takes its time too
        times = timer.repeat(2, calls)
        while sum(times) < seconds:
            times.append(timer.timeit(calls))
        line.send(np.median(times) / calls)


def compare(
    name: str, engines: list[str], shape: dict[str, int], seconds: float, turns: int
) -> bool:
    """Print a row for each engine, and say whether all agree with PyTorch."""
    context, workers, firsts = multiprocessing.get_context("spawn"), {}, {}
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for engine in dict.fromkeys([REFERENCE, *engines]):
                line, theirs = context.Pipe()
                arguments = theirs, engine, name, shape, Path(folder)
                (process := context.Process(target=serve, args=arguments)).start()
                theirs.close()
                workers[engine] = process.pid or 0, line
                firsts[engine] = line.recv()
                os.kill(workers[engine][0], signal.SIGSTOP)
            rounded = np.load(Path(folder) / "rounded.npy")
            for engine in engines * turns:
                pid, line = workers[engine]
                os.kill(pid, signal.SIGCONT)
                line.send(seconds)
                times[engine].append(line.recv())
                os.kill(pid, signal.SIGSTOP)
        finally:
            for child in context.active_children():
                child.kill()
    expected, agree = firsts[REFERENCE][1], True

    def error_of(result: np.ndarray) -> float:
        return float(np.abs(result - expected).max() / np.abs(expected).max())

    for engine, own in times.items():
        ready, first = firsts[engine]
        off = error_of(first)
        peers = [times[e] for e in RUNTIMES if e in times and ("bf16" in e) == ("bf16" in engine)]
        ratio = np.median(np.min(peers or [times[engines[0]]], 0) / own)
        row = f"{np.median(own) * 1e3:10.4g}{ratio:11.2f}{ready * 1e3:10.0f}{off:9.0e}"
        if not off <= (max(2e-2, 2 * error_of(rounded)) if "bf16" in engine else 1e-4):
            row, agree = f"FAILED: the result is off by {off:.1e} of its size", False
        print(f"{name:10}{engine:17}{row}", flush=True)
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(SHAPES))
    known = [REFERENCE, *RUNTIMES, *OURS]
    parser.add_argument("-e", "--engines", nargs="+", choices=known, default=known)
    parser.add_argument("--shape", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--seconds", type=float, default=0.1, help="of one turn")
    parser.add_argument("--turns", type=int, default=11)
    args = parser.parse_args()
    given = {key: ast.literal_eval(value) for key, value in (x.split("=") for x in args.shape)}
    print(f"{'model':10}{'engine':17}{'ms':>10}{'x runtime':>11}{'ready ms':>10}{'error':>9}")
    agree = True
    for name in args.models:
        cannot = (*RUNTIMES, "minigrad-loaded") if name == "decode" else ()
        engines = [engine for engine in args.engines if engine not in cannot]
        shape = {"batch": 1, **SHAPES.get(name, {}), **given}
        agree &= compare(name, engines, shape, args.seconds, args.turns)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
