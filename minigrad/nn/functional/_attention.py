"""Attention as a function of queries, keys and values."""

from __future__ import annotations

import math

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.creation import arange
from minigrad._ops.definition import operation, whole, widened
from minigrad._ops.shapes import broadcast_shapes

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def as_bias(forbidden: Tensor, dtype: _C.dtype) -> Tensor:
    """What to add to scores so that the softmax leaves out the places that are True."""
    return (
        _C._full((), 0, dtype, forbidden.device)
        .expand(forbidden.shape)
        .masked_fill(forbidden, -math.inf)
    )


def causal_bias(queries: int, keys: int, dtype: _C.dtype, device: _C.device) -> Tensor:
    """The bias with which query i sees the keys up to i."""
    return as_bias(arange(keys, device=device) > arange(queries, device=device).unsqueeze(1), dtype)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **settings: float
) -> Tensor:
    """The primitive, which takes exactly two dimensions for the batch and broadcasts none."""
    operands = [query, key, value]
    batch = query.shape[:-2]
    if _recording.is_building() or not batch == key.shape[:-2] == value.shape[:-2]:
        batch = broadcast_shapes(*(x.shape[:-2] for x in operands))
        operands = [x.expand(*batch, -1, -1) for x in operands]
    if bias is not None:
        bias = (
            bias
            if bias.dtype is query.dtype
            else bias.to(_C.promote_types(query.dtype, _C.float32))
        )
        bias = bias.expand(*batch, query.shape[-2], key.shape[-2])
    if len(batch) == 2 and "p" in settings:
        return _C._apply("dropout_attention", [*operands, bias, _C._random_tick()], **settings)[0]
    if len(batch) == 2:
        return _C._apply("attention", [*operands, bias], **settings)[0]
    query, key, value = (x.unsqueeze(0) for x in operands)
    return _C._as_new(_fused(query, key, value, bias, **settings)[0].contiguous())


@whole
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The mixed values and, on request, the weights. 16-bit floats are rounded only at the end."""
    if scale is None:
        scale = 1 / math.sqrt(max(1, int(query.shape[-1])))
    dropout = {"p": dropout_p} if dropout_p else {}
    if not need_weights and max(query.ndim, key.ndim, value.ndim) <= 4:
        return _fused(query, key, value, bias, is_causal=is_causal, scale=scale, **dropout), None
    dtype = query.dtype
    query, key, value = widened(query), widened(key), widened(value)
    scores = (query * scale) @ key.transpose(-2, -1)
    sizes = query.shape[-2], key.shape[-2]
    causal = causal_bias(*sizes, scores.dtype, scores.device) if is_causal else None
    blind = None
    if bias is not None:
        bias = bias.to(scores.dtype) if causal is None else bias + causal
        # The softmax of a row with no key would be NaN, so it sees them all and is zeroed after.
        blind = (bias == -math.inf).all(-1, keepdim=True)
        scores = scores + bias.masked_fill(blind, 0).expand(scores.shape)
    elif causal is not None:
        scores = scores + causal
    weights = _C._dropout(_C.softmax(scores, -1), dropout_p, True)

    def finished(rows: Tensor) -> Tensor:
        return (rows if blind is None else rows.masked_fill(blind, 0)).to(dtype)

    return finished(weights @ value), finished(weights) if need_weights else None


def _decodes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether one token attends, and nothing is broadcast but the heads."""
    if _recording.is_building() or not query.ndim == key.ndim == value.ndim == 4:
        return False
    fits = key.shape[:2] == value.shape[:2] and query.shape[0] == key.shape[0]
    return (
        fits
        and query.shape[2] == 1
        and 0 not in (*query.shape, key.shape[1])
        and query.shape[1] % key.shape[1] == 0
    )


def _shared_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = x.shape
    if not own or heads % own:
        raise RuntimeError(f"{_NAME}: {own} heads of keys or values cannot serve {heads} heads")
    repeated = x.unsqueeze(-3).expand(*batch, own, heads // own, length, width)
    return repeated.reshape(*batch, heads, length, width)


@operation(as_method=False)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, by default with a scale of 1/√width.

    A boolean mask is True where a query may see a key. A query that sees none gives zeros. With
    `enable_gqa`, each head of the keys and values (dimension -3) serves a group of query heads.
    """
    dtype = query.dtype
    if not dtype.is_floating_point or key.dtype is not dtype or value.dtype is not dtype:
        raise RuntimeError(
            f"{_NAME}: expected one floating-point dtype, got {dtype}, {key.dtype}, {value.dtype}"
        )
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise (IndexError if enable_gqa else RuntimeError)(f"{_NAME}: too few dimensions: {shapes}")
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"{_NAME}: expected a dropout_p between 0 and 1, got {dropout_p}")
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"{_NAME}: expected a tensor as a mask, got {type(attn_mask).__name__}")
        if attn_mask.dtype is _C.bool:
            attn_mask = as_bias(~attn_mask, dtype)
        elif attn_mask.dtype not in (dtype, _C.float32):
            raise RuntimeError(f"{_NAME}: expected a bool or {dtype} mask, got {attn_mask.dtype}")
    if enable_gqa and not (is_causal or dropout_p) and _decodes(query, key, value):
        # The heads of a group are the queries of one head, which reads its keys once, in place.
        grouped = query.reshape(query.shape[0], key.shape[1], -1, query.shape[3])
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
            attn_mask = attn_mask.reshape(*grouped.shape[:3], key.shape[2])
        mixed = attend(grouped, key, value, attn_mask, 0.0, False, scale)[0]
        return _C._as_new(mixed.reshape(*query.shape[:3], value.shape[3]))
    if enable_gqa:
        key, value = (_shared_heads(x, query.shape[-3]) for x in (key, value))
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale)[0]
