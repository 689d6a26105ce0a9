"""The workloads in JAX. Each twin maps (weights by PyTorch name, inputs) to logits."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

Weights = dict[str, Any]


def _linear(w: Weights, name: str, x: Any) -> Any:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def _conv(w: Weights, name: str, x: Any, stride: int = 1, pad: int = 0) -> Any:
    return jax.lax.conv_general_dilated(
        x,
        w[f"{name}.weight"],
        (stride, stride),
        [(pad, pad)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def _norm(w: Weights, name: str, x: Any, axes: tuple[int, ...]) -> Any:
    scale = jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
    return (x - x.mean(axes, keepdims=True)) * scale * w[f"{name}.weight"] + w[f"{name}.bias"]


def to_jax_layout(name: str, value: Any) -> Any:
    """The layouts that XLA is fastest with: (in, out) matrices and HWIO filters."""
    if value.ndim == 4:
        return value.transpose(2, 3, 1, 0)
    return value.T if value.ndim == 2 and not name.startswith(("token", "position")) else value


def _dense(w: Weights, x: Any, activation: Any) -> Any:
    last = len(w) - 2
    for i in range(0, last, 2):
        x = activation(_linear(w, str(i), x))
    return _linear(w, str(last), x)


def policy(w: Weights, x: Any) -> Any:
    return _dense(w, x, jnp.tanh)


def mlp(w: Weights, x: Any) -> Any:
    return _dense(w, x, jax.nn.relu)


def lenet(w: Weights, x: Any) -> Any:
    x = x.transpose(0, 2, 3, 1)
    for name in ("0", "3"):
        x = jax.nn.relu(_conv(w, name, x) + w[f"{name}.bias"])
        n, h, _, c = x.shape
        x = x.reshape(n, h // 2, 2, h // 2, 2, c).max((2, 4))
    return _linear(w, "7", x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def resnet(w: Weights, x: Any) -> Any:
    def conv_bn(name: str, x: Any, stride: int, pad: int) -> Any:
        return _norm(w, f"{name}.1", _conv(w, f"{name}.0", x, stride, pad), (0, 1, 2))

    x = jax.nn.relu(conv_bn("0", x.transpose(0, 2, 3, 1), 1, 1))
    for name, stride in (("2", 1), ("3", 2), ("4", 2)):
        skip = conv_bn(f"{name}.skip", x, stride, 0) if stride > 1 else x
        inner = jax.nn.relu(conv_bn(f"{name}.first", x, stride, 1))
        x = jax.nn.relu(conv_bn(f"{name}.second", inner, 1, 1) + skip)
    return _linear(w, "7", x.mean((1, 2)))


def gpt(w: Weights, ids: Any, heads: int = 4) -> Any:
    batch, length = ids.shape
    x = (w["token.weight"][ids] + w["position.weight"]).reshape(batch * length, -1)
    for i in range(sum(name.endswith("qkv.weight") for name in w)):
        b = f"blocks.{i}"
        qkv = _linear(w, f"{b}.qkv", _norm(w, f"{b}.norm1", x, (-1,)))
        q, k, v = (t.reshape(batch, length, heads, -1) for t in jnp.split(qkv, 3, -1))
        x += _linear(
            w, f"{b}.out", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        )
        up = _linear(w, f"{b}.up", _norm(w, f"{b}.norm2", x, (-1,)))
        x += _linear(w, f"{b}.down", jax.nn.gelu(up, approximate=False))
    return _linear(w, "head", _norm(w, "norm", x, (-1,)))


def rnn(w: Weights, x: Any) -> Any:
    def cell(h: Any, x_t: Any) -> tuple[Any, None]:
        xr, xz, xn = jnp.split(_linear(w, "from_x", x_t), 3, 1)
        hr, hz, hn = jnp.split(_linear(w, "from_h", h), 3, 1)
        z = jax.nn.sigmoid(xz + hz)
        return (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h, None

    h, _ = jax.lax.scan(cell, jnp.zeros((len(x), len(w["head.weight"]))), x.swapaxes(0, 1))
    return _linear(w, "head", h)
