"""One training step of a workload, as each engine runs it best."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from medium_models import MODELS
from workloads import WORKLOADS, Workload, initialize

REFERENCE = "torch-eager"
CONVOLUTIONAL = ("lenet", "resnet", "resnet18", "mobilenet", "unet")
LEARNING_RATE = 1e-3
STEPS_BEFORE_CAPTURE = 3
Step = Callable[[int], float]
GradientNorms = Callable[[], dict[str, float]]


def workload(name: str, fw: ModuleType, shape: dict[str, Any]) -> Workload:
    """A small one, or a medium model with its one batch, whose inputs are a tuple."""
    if name in WORKLOADS:
        return WORKLOADS[name](fw, **shape)
    case = MODELS[name](fw, **shape)
    initialize(fw, case.model)
    batches = [(case.inputs, case.target)]
    return Workload(case.model, lambda x, y: case.loss(case.model, x, y), batches, math.nan)


def as_one_graph(torch: Any, train: Callable[..., Any]) -> Callable[..., Any]:
    """The whole step as a CUDA graph, after the first steps have run on a stream of their own."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    calls, feeds, loss = 0, [], None

    def run(*batch: Any) -> Any:
        nonlocal calls, feeds, loss
        calls += 1
        if calls <= STEPS_BEFORE_CAPTURE:
            with torch.cuda.stream(side):
                result = train(*batch).detach()
            side.synchronize()
            return result
        if not feeds:
            feeds = [x.clone() for x in batch]
            with torch.cuda.graph(graph, stream=side):
                loss = train(*feeds)
        for feed, x in zip(feeds, batch, strict=True):
            feed.copy_(x)
        graph.replay()
        return loss

    torch.cuda.synchronize()
    return run


def torch_like(
    engine: str, name: str, shape: dict[str, Any], device: str, folder: Path, dtype: str = "float32"
) -> tuple[Step, GradientNorms, float]:
    framework, mode = engine.replace("release", "minigrad").split("-")
    fw = importlib.import_module(framework)
    work = workload(name, fw, shape)
    if engine == REFERENCE and name in WORKLOADS:  # for JAX
        np.savez(
            folder / "weights", **{n: p.detach().numpy() for n, p in work.model.named_parameters()}
        )
        np.savez(folder / "batches", *(array for batch in work.batches for array in batch))
    is_nhwc = framework == "torch" and mode != "eager" and name in CONVOLUTIONAL

    def placed(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(placed, x))
        x = fw.from_numpy(x).to(device)
        return x.to(memory_format=fw.channels_last) if is_nhwc and x.ndim == 4 else x

    work.model.to(device)
    batches = [placed(batch) for batch in work.batches]
    if device == "cuda":
        fw.backends.cudnn.benchmark = True
        fw.cuda.synchronize()
    if is_nhwc:
        work.model.to(memory_format=fw.channels_last)
    fastest_adam = {"fused": True, "capturable": mode == "graph"} if framework == "torch" else {}
    optimizer = fw.optim.Adam(work.model.parameters(), lr=LEARNING_RATE, **fastest_adam)
    graphs = {"mode": "reduce-overhead"} if (mode, device) == ("compile", "cuda") else {}
    loss_of = fw.compile(work.loss, **graphs) if mode == "compile" else work.loss
    if mode == "module":
        forward = work.model.forward  # PyTorch's `Module.compile` would pass over a Sequential
        work.model.forward = fw.compile(lambda *inputs: forward(*inputs))

    if dtype != "float32":
        loss_of = fw.autocast(device, getattr(fw, dtype), cache_enabled=mode != "graph")(loss_of)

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
        return {n: float(np.linalg.norm(p.grad.cpu().numpy().astype(float))) for n, p in parameters}

    run = fw.compile(train, fullgraph=True) if mode == "static" else train
    run = fw.compile(train) if mode == "step" else run
    run = as_one_graph(fw, train) if mode == "graph" else run
    return (lambda i: run(*batches[i % len(batches)]).item()), gradient_norms, work.flops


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
        state, loss = compiled(state, *batches[i % len(batches)])
        return float(loss)

    def gradient_norms() -> dict[str, float]:
        # After one update, Adam's first moment is a tenth of the gradient.
        return {n: 10 * float(np.linalg.norm(moment)) for n, moment in state[1][0].mu.items()}

    return step, gradient_norms, math.nan
