"""Medium models as people write them, against the API that minigrad shares with PyTorch.

Each builder takes the framework module and sizes, and returns a Case.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np


@dataclass
class Case:
    model: Any
    inputs: tuple[np.ndarray, ...]
    target: np.ndarray
    loss: Callable[[Any, tuple[Any, ...], Any], Any]  # (model, inputs, target)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _labels(classes: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).integers(0, classes, shape)


def _classify(fw: ModuleType) -> Callable[..., Any]:
    return lambda model, inputs, y: fw.nn.functional.cross_entropy(
        model(*inputs).flatten(0, -2), y.flatten()
    )


def _conv_bn(nn: Any, a: int, b: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Any]:
    return [
        nn.Conv2d(a, b, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(b),
    ]


def _residual(nn: Any, body: Any, skip: Any, after: Any) -> Any:
    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.skip, self.after = body, skip, after

        def forward(self, x: Any) -> Any:
            return self.after(self.body(x) + self.skip(x))

    return Residual()


def resnet18(fw: ModuleType, batch: int = 16, side: int = 128, width: int = 64) -> Case:
    """The usual backbone for fine-tuning."""
    nn, a = fw.nn, width
    layers = [*_conv_bn(nn, 3, a, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for b in [width * 2 ** (i // 2) for i in range(8)]:
        stride = b // a
        body = nn.Sequential(
            *_conv_bn(nn, a, b, 3, stride), nn.ReLU(inplace=True), *_conv_bn(nn, b, b, 3)
        )
        skip = nn.Sequential(*_conv_bn(nn, a, b, 1, stride)) if stride > 1 else nn.Identity()
        layers.append(_residual(nn, body, skip, nn.ReLU(inplace=True)))
        a = b
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(a, 100))
    return Case(model, (_normal(batch, 3, side, side),), _labels(100, batch), _classify(fw))


def mobilenet(fw: ModuleType, batch: int = 16, side: int = 128, expand: int = 6) -> Case:
    """Inverted residuals: depthwise and 1x1 convolutions, bound by memory."""
    nn, a = fw.nn, 16
    layers = [*_conv_bn(nn, 3, a, 3, 2), nn.ReLU6(inplace=True)]
    for b, repeats, first_stride in (
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = a * expand
            body = nn.Sequential(
                *_conv_bn(nn, a, wide, 1), nn.ReLU6(inplace=True),
                *_conv_bn(nn, wide, wide, 3, stride, wide), nn.ReLU6(inplace=True),
                *_conv_bn(nn, wide, b, 1),
            )  # fmt: skip
            layers.append(_residual(nn, body, nn.Identity(), nn.Identity()) if a == b else body)
            a = b
    head = [
        *_conv_bn(nn, a, 1280, 1),
        nn.ReLU6(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(1280, 100),
    ]
    return Case(
        nn.Sequential(*layers, *head),
        (_normal(batch, 3, side, side),),
        _labels(100, batch),
        _classify(fw),
    )


def unet(fw: ModuleType, batch: int = 8, side: int = 32, width: int = 64) -> Case:
    """A diffusion model's denoiser: group normalization, SiLU, resampling and skips."""
    nn, F, w = fw.nn, fw.nn.functional, width

    def block(a: int, b: int) -> Any:
        halves = [
            m
            for c in (a, b)
            for m in (nn.GroupNorm(8, c), nn.SiLU(), nn.Conv2d(c, b, 3, padding=1))
        ]
        return _residual(nn, nn.Sequential(*halves), nn.Conv2d(a, b, 1), nn.Identity())

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.last = nn.Conv2d(3, w, 3, padding=1), nn.Conv2d(w, 3, 3, padding=1)
            self.down = nn.ModuleList([block(w, w), block(w, 2 * w)])
            self.middle = block(2 * w, 2 * w)
            self.up = nn.ModuleList([block(4 * w, w), block(2 * w, w)])

        def forward(self, x: Any) -> Any:
            x, skips = self.first(x), []
            for down in self.down:
                skips.append(down(x))
                x = F.avg_pool2d(skips[-1], 2)
            x = self.middle(x)
            for up in self.up:
                x = up(fw.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
            return self.last(x)

    x = _normal(batch, 3, side, side)
    return Case(
        Net(), (x,), x[::-1].copy(), lambda model, inputs, y: F.mse_loss(model(*inputs).float(), y)
    )


def llama(
    fw: ModuleType,
    batch: int = 4,
    length: int = 256,
    dim: int = 288,
    heads: int = 6,
    depth: int = 6,
    vocab: int = 8000,
) -> Case:
    """A decoder with hand-written RMS norm, rotary positions and gate. A cache grows by `cat`."""
    nn, F, size = fw.nn, fw.nn.functional, dim // heads

    class Norm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(fw.ones(dim))

        def forward(self, x: Any) -> Any:
            return x * fw.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight

    def rotate(x: Any, cos: Any, sin: Any) -> Any:
        a, b = x.chunk(2, dim=-1)
        return (x * cos + fw.cat((-b, a), dim=-1) * sin).to(x.dtype)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            hidden = dim * 8 // 3
            self.norm1, self.norm2 = Norm(), Norm()
            self.q, self.k, self.v, self.out = (nn.Linear(dim, dim, bias=False) for _ in range(4))
            self.gate, self.up = (nn.Linear(dim, hidden, bias=False) for _ in range(2))
            self.down = nn.Linear(hidden, dim, bias=False)

        def forward(self, x: Any, cos: Any, sin: Any, past: Any) -> Any:
            h, (n, t, _) = self.norm1(x), x.shape
            q, k, v = (
                f(h).view(n, t, heads, size).transpose(1, 2) for f in (self.q, self.k, self.v)
            )
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            if past is not None:
                k, v = fw.cat((past[0], k), 2), fw.cat((past[1], v), 2)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
            x = x + self.out(mixed.transpose(1, 2).reshape(n, t, dim))
            h = self.norm2(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h)), (k, v)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.token, self.norm, self.head = (
                nn.Embedding(vocab, dim),
                Norm(),
                nn.Linear(dim, vocab, bias=False),
            )
            self.blocks = nn.ModuleList(Block() for _ in range(depth))
            angles = fw.outer(fw.arange(1024.0), 1e4 ** -(fw.arange(0.0, size, 2) / size)).repeat(
                1, 2
            )
            self.register_buffer("cos", angles.cos())
            self.register_buffer("sin", angles.sin())

        def forward(self, ids: Any, cache: Any = None) -> Any:
            start = cache[0][0].shape[2] if cache else 0
            cos, sin = (table[start : start + ids.shape[1]] for table in (self.cos, self.sin))
            x, grown = self.token(ids), []
            for i, block in enumerate(self.blocks):
                x, pair = block(x, cos, sin, cache[i] if cache else None)
                grown.append(pair)
            logits = self.head(self.norm(x))
            return logits if cache is None else (logits, grown)

    ids = _labels(vocab, batch, length)
    return Case(Net(), (ids,), np.roll(ids, -1, 1), _classify(fw))


def encoder(
    fw: ModuleType,
    batch: int = 16,
    length: int = 64,
    dim: int = 384,
    heads: int = 12,
    depth: int = 6,
) -> Case:
    """A sentence classifier from the built-in layers, with their dropout and a padding mask."""
    nn, vocab = fw.nn, 8000

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layer = nn.TransformerEncoderLayer(
                dim, heads, 4 * dim, activation="gelu", batch_first=True
            )
            self.token, self.head = nn.Embedding(vocab, dim), nn.Linear(dim, 4)
            self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

        def forward(self, ids: Any) -> Any:
            return self.head(self.layers(self.token(ids), src_key_padding_mask=ids == 0)[:, 0])

    ids = 1 + _labels(vocab - 1, batch, length)
    ids[::2, length * 3 // 4 :] = 0
    return Case(Net(), (ids,), _labels(4, batch), _classify(fw))


def lstm(
    fw: ModuleType, batch: int = 20, length: int = 35, hidden: int = 200, vocab: int = 10000
) -> Case:
    """A word-level language model."""
    nn = fw.nn

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.token, self.drop = nn.Embedding(vocab, hidden), nn.Dropout(0.2)
            self.rnn, self.head = nn.LSTM(hidden, hidden, 2, dropout=0.2), nn.Linear(hidden, vocab)

        def forward(self, ids: Any) -> Any:
            return self.head(self.drop(self.rnn(self.drop(self.token(ids)))[0]))

    ids = _labels(vocab, length, batch)
    return Case(Net(), (ids,), np.roll(ids, -1, 0), _classify(fw))


def pinn(fw: ModuleType, points: int = 4000, width: int = 50, depth: int = 5) -> Case:
    """Burgers' equation: the loss holds first and second derivatives of the network."""
    nn = fw.nn
    hidden = [m for a in [2] + [width] * (depth - 1) for m in (nn.Linear(a, width), nn.Tanh())]

    def loss(model: Any, inputs: Any, y: Any) -> Any:
        x = inputs[0].detach().requires_grad_()
        u = model(x)[:, 0]
        (du,) = fw.autograd.grad(u.sum(), x, create_graph=True)
        (ddu,) = fw.autograd.grad(du[:, 0].sum(), x, create_graph=True)
        return (du[:, 1] + u * du[:, 0] - 0.01 / math.pi * ddu[:, 0]).pow(2).mean() + (u - y).pow(
            2
        ).mean()

    return Case(
        nn.Sequential(*hidden, nn.Linear(width, 1)), (_normal(points, 2),), _normal(points), loss
    )


def gnn(fw: ModuleType, nodes: int = 10000, edges: int = 100000, width: int = 64) -> Case:
    """Message passing: a gather, a weight per edge and a scatter."""
    nn = fw.nn

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers, self.head = (
                nn.ModuleList(nn.Linear(width, width) for _ in range(3)),
                nn.Linear(width, 7),
            )

        def forward(self, x: Any, links: Any, weights: Any) -> Any:
            for layer in self.layers:
                h = layer(x).float()
                x = fw.zeros_like(h).index_add(0, links[1], h[links[0]] * weights[:, None]).relu()
            return self.head(x)

    inputs = _normal(nodes, width), _labels(nodes, 2, edges), _normal(edges) / 3
    return Case(Net(), inputs, _labels(7, nodes), _classify(fw))


MODELS = {f.__name__: f for f in (resnet18, mobilenet, unet, llama, encoder, lstm, pinn, gnn)}
WITH_DROPOUT = "encoder", "lstm"  # frameworks draw differently, so they agree only roughly
