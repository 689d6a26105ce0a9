"""Which functions autocast changes, by name: PyTorch's lists, and what it composes of them.

A rule runs with autocast off, and gets the 16-bit dtype for the CPU and for CUDA, or None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor

_Dtypes = tuple[_C.dtype | None, _C.dtype | None]
_ELIGIBLE = (_C.float32, _C.float16, _C.bfloat16)

_PRODUCTS = """addmm baddbmm bmm conv1d _conv2d conv_transpose1d conv_transpose2d einsum linear
    matmul mm prelu scaled_dot_product_attention"""
_LOSSES = """binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy huber_loss kl_div
    l1_loss margin_ranking_loss mse_loss nll_loss smooth_l1_loss triplet_margin_loss"""
_CPU = {
    "lower": f"{_PRODUCTS} inner tensordot",
    "float32": f"{_LOSSES} binary_cross_entropy cdist grid_sample pad prod quantile trace",
    "widest": "index_copy",
}
_CUDA = {
    "lower": f"{_PRODUCTS} mv",
    "float32": f"""{_LOSSES} acos asin cdist cosh cosine_similarity cumprod cumsum dist erfinv exp
        expm1 group_norm gumbel_softmax interpolate layer_norm log log10 log1p log2 log_softmax
        logsumexp norm normalize pairwise_distance pow prod reciprocal rms_norm rsqrt sinh softmax
        softplus square sum tan vector_norm""",
    "widest": "addcdiv addcmul atan2 cross dot grid_sample index_put inner scatter_add tensordot",
    "unsafe": "binary_cross_entropy",
}
_POLICIES = [
    {name: policy for policy, names in lists.items() for name in names.split()}
    for lists in (_CPU, _CUDA)
]


def floats_mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The value with each tensor in it replaced that autocast may change."""
    if isinstance(value, Tensor):
        return function(value) if value.dtype in _ELIGIBLE else value
    if isinstance(value, dict):
        return {key: floats_mapped(function, item) for key, item in value.items()}
    if type(value) in (list, tuple) or hasattr(value, "_make"):
        return getattr(value, "_make", type(value))(floats_mapped(function, x) for x in value)
    return value


def is_on_cuda(x: Tensor, dtypes: _Dtypes) -> bool:
    """An explicit program knows no devices, so its tensors count as on the one that is named."""
    if not (_recording.active and _recording.is_building()):
        return x.is_cuda
    if None not in dtypes:
        _recording.refuse("a Program knows no devices, so autocast can be on for only one of them")
    return dtypes[0] is None


def _is_exempt(name: str, on_cuda: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether PyTorch serves this call with an operation that is on no list."""
    if name == "pad":
        return kwargs.get("mode", args[2] if args[2:] else "constant") in ("constant", "circular")
    if name == "interpolate":
        return bool(kwargs.get("mode", args[3] if args[3:] else None) == "area")
    if name == "einsum" and not on_cuda and isinstance(args[0], str):  # unless it contracts
        left, _, right = args[0].partition("->")
        shared = (c for c in left if c.isalpha() and sum(c in t for t in left.split(",")) > 1)
        return all(letter in right for letter in shared)
    return False


def _listed(function: Callable[..., Any], dtypes: _Dtypes, /, *args: Any, **kwargs: Any) -> Any:
    name, given = function.__name__, (*args, *kwargs.values())

    def cast(x: Tensor) -> Tensor:
        on_cuda = is_on_cuda(x, dtypes)
        lower, policy = dtypes[on_cuda], _POLICIES[on_cuda].get(name)
        if lower is None or policy is None or _is_exempt(name, on_cuda, args, kwargs):
            return x
        if policy == "unsafe":
            raise RuntimeError(
                f"{name} and BCELoss are unsafe to autocast, since their gradients overflow 16 "
                "bits. Drop the sigmoid, and use binary_cross_entropy_with_logits"
            )
        if policy == "widest":
            others = (t.dtype for t in given if isinstance(t, Tensor) and t.dtype in _ELIGIBLE)
            return x if all(dtype is x.dtype for dtype in others) else _C._cast(x, _C.float32)
        return _C._cast_argument(x, lower if policy == "lower" else _C.float32)

    if kwargs.get("out") is not None or any(isinstance(x, _C.dtype) for x in given):
        return function(*args, **kwargs)
    return function(*floats_mapped(cast, args), **floats_mapped(cast, kwargs))


def _recurrent(
    function: Callable[..., Any], dtypes: _Dtypes, cell: Any, x: Tensor, state: Any, *rest: Any
) -> Any:
    """Round once on the way in and out, or else each step would widen and save the weights."""
    on_cuda = is_on_cuda(x, dtypes)
    if (lower := dtypes[on_cuda]) is None or x.dtype not in _ELIGIBLE:
        return function(cell, x, state, *rest)
    cell, x = floats_mapped(lambda t: t.to(lower).float(), (cell, x))
    results = function(cell, x, floats_mapped(Tensor.float, state), *rest)
    # PyTorch composes these on the CPU, so the state takes part in promotion.
    if not on_cuda and (cell.mode == "GRU" or (cell.mode == "LSTM" and not rest)):
        lower = _C.promote_types(lower, state[-1].dtype)
    return floats_mapped(lambda t: t.to(lower), results)


_C._set_autocast_rules(
    dict.fromkeys([*_POLICIES[0], *_POLICIES[1]], _listed)
    | dict.fromkeys(["through_sequence", "through_element"], _recurrent)
)
