"""Training workloads, written once against the API that minigrad shares with PyTorch.

Each builder takes the framework module and returns a Workload. Inputs and initial weights come
from NumPy, so every framework starts from the same numbers and must reach the same loss.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

N_BATCHES = 8


@dataclass
class Workload:
    model: Any
    loss: Callable[[Any, Any], Any]
    batches: list[tuple[Any, np.ndarray]]
    flops: float  # multiply-add work of one forward and backward pass, two per multiply-add


def initial_weight(index: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, 1.0 if name.endswith("weight") else 0.0, np.float32)
    fan_in = int(np.prod(shape[1:]))
    return (np.random.default_rng(index).standard_normal(shape) / fan_in**0.5).astype(np.float32)


def _batches(
    x_shape: tuple[int, ...], y_shape: tuple[int, ...], classes: int, tokens: bool = False
):
    rng = np.random.default_rng(0)

    def draw_x() -> np.ndarray:
        return (
            rng.integers(0, classes, x_shape)
            if tokens
            else rng.standard_normal(x_shape, np.float32)
        )

    return [(draw_x(), rng.integers(0, classes, y_shape)) for _ in range(N_BATCHES)]


def initialize(fw: ModuleType, model: Any) -> None:
    with fw.no_grad():
        for index, (name, p) in enumerate(model.named_parameters()):
            p.copy_(fw.from_numpy(initial_weight(index, name, tuple(p.shape))))


def _classifier(fw: ModuleType, model: Any, batches: list, flops: float) -> Workload:
    initialize(fw, model)
    cross_entropy = fw.nn.functional.cross_entropy
    return Workload(model, lambda x, y: cross_entropy(model(x), y), batches, flops)


def _dense(fw: ModuleType, batch: int, widths: list[int], activation: type) -> Workload:
    pairs = list(pairwise(widths))
    layers = [m for a, b in pairs for m in (fw.nn.Linear(a, b), activation())][:-1]
    flops = 2 * batch * (3 * sum(a * b for a, b in pairs) - widths[0] * widths[1])
    return _classifier(
        fw, fw.nn.Sequential(*layers), _batches((batch, widths[0]), (batch,), widths[-1]), flops
    )


def policy(fw: ModuleType, batch: int = 32, widths: tuple[int, ...] = (16, 64, 64, 4)) -> Workload:
    """A control-sized network: overhead decides."""
    return _dense(fw, batch, list(widths), fw.nn.Tanh)


def mlp(fw: ModuleType, batch: int = 64, widths: tuple[int, ...] = (784, 256, 128, 10)) -> Workload:
    """The MNIST perceptron: small matrix products and the optimizer decide."""
    return _dense(fw, batch, list(widths), fw.nn.ReLU)


def lenet(fw: ModuleType, batch: int = 128, c1: int = 20, c2: int = 50) -> Workload:
    """The MNIST convolutional network: two 5x5 convolutions, each pooled, and a linear layer."""
    nn = fw.nn
    model = nn.Sequential(
        nn.Conv2d(1, c1, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(c1, c2, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(c2 * 16, 10),
    )  # fmt: skip
    flops = 2 * batch * (2 * 24 * 24 * 25 * c1 + 3 * 8 * 8 * 25 * c1 * c2 + 3 * c2 * 160)
    return _classifier(fw, model, _batches((batch, 1, 28, 28), (batch,), 10), flops)


def resnet(fw: ModuleType, batch: int = 32, width: int = 16, side: int = 32) -> Workload:
    """An eight-layer residual network with batch normalization."""
    nn, relu = fw.nn, fw.nn.functional.relu

    def conv_bn(a: int, b: int, kernel: int, stride: int) -> Any:
        return nn.Sequential(
            nn.Conv2d(a, b, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(b)
        )

    class Block(nn.Module):
        def __init__(self, a: int, b: int, stride: int) -> None:
            super().__init__()
            self.first, self.second = conv_bn(a, b, 3, stride), conv_bn(b, b, 3, 1)
            self.skip = conv_bn(a, b, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return relu(self.second(relu(self.first(x))) + self.skip(x))

    w = width
    model = nn.Sequential(
        conv_bn(3, w, 3, 1), nn.ReLU(), Block(w, w, 1), Block(w, 2 * w, 2), Block(2 * w, 4 * w, 2),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * w, 10),
    )  # fmt: skip
    flops = 2 * batch * side * side * (2 * 27 * w + 3 * (18 + 14 + 14) * w * w)
    return _classifier(fw, model, _batches((batch, 3, side, side), (batch,), 10), flops)


def gpt(
    fw: ModuleType,
    batch: int = 12,
    length: int = 64,
    dim: int = 128,
    heads: int = 4,
    depth: int = 4,
) -> Workload:
    """A character-level transformer with causal attention."""
    nn, F, vocab = fw.nn, fw.nn.functional, 65

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.qkv, self.out = (
                nn.LayerNorm(dim),
                nn.Linear(dim, 3 * dim),
                nn.Linear(dim, dim),
            )
            self.norm2, self.up, self.down = (
                nn.LayerNorm(dim),
                nn.Linear(dim, 4 * dim),
                nn.Linear(4 * dim, dim),
            )

        def forward(self, x: Any) -> Any:
            parts = self.qkv(self.norm1(x)).split(dim, dim=2)
            q, k, v = (t.view(batch, length, heads, dim // heads).transpose(1, 2) for t in parts)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, dim))
            return x + self.down(F.gelu(self.up(self.norm2(x))))

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.token, self.position = nn.Embedding(vocab, dim), nn.Embedding(length, dim)
            self.blocks = nn.Sequential(*[Block() for _ in range(depth)])
            self.norm, self.head = nn.LayerNorm(dim), nn.Linear(dim, vocab)

        def forward(self, ids: Any) -> Any:
            x = self.token(ids) + self.position(fw.arange(length, device=ids.device))
            return self.head(self.norm(self.blocks(x))).reshape(-1, vocab)

    flops = 6 * batch * length * (depth * (12 * dim * dim + length * dim) + dim * vocab)
    return _classifier(
        fw, Net(), _batches((batch, length), (batch * length,), vocab, tokens=True), flops
    )


def rnn(fw: ModuleType, batch: int = 16, length: int = 28, hidden: int = 64) -> Workload:
    """A gated recurrent cell written out by hand and unrolled in Python: many small operations."""
    nn, features = fw.nn, 28

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.from_x, self.from_h = (
                nn.Linear(features, 3 * hidden),
                nn.Linear(hidden, 3 * hidden),
            )
            self.head = nn.Linear(hidden, 10)

        def forward(self, x: Any) -> Any:
            h = fw.zeros(batch, hidden, dtype=x.dtype, device=x.device)
            for t in range(length):
                xr, xz, xn = self.from_x(x[:, t]).chunk(3, dim=1)
                hr, hz, hn = self.from_h(h).chunk(3, dim=1)
                z = fw.sigmoid(xz + hz)
                h = (1 - z) * fw.tanh(xn + fw.sigmoid(xr + hr) * hn) + z * h
            return self.head(h)

    flops = 2 * batch * length * 3 * hidden * (2 * features + 3 * hidden)
    return _classifier(fw, Net(), _batches((batch, length, features), (batch,), 10), flops)


WORKLOADS = {f.__name__: f for f in (policy, mlp, lenet, rnn, gpt, resnet)}
