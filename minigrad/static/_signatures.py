"""The primitives that a saved model may hold, and what each takes.

Files name these for ever, so a row may be added or widened but never changed. A shape rule trusts
its caller with the number and ranks of the inputs, and with attributes that are not sizes; here
those are checked. Sizes are left to the shape rules, which see them again at each run.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad import _C
from minigrad._C import Tensor

_Test = Callable[[Any, int], bool]  # of an item, given the rank of the first input
_Rule = Callable[[Sequence[Any], list[Any], int], bool]  # of the inputs, the ints and that rank


def _between(low: float, high: float, *kinds: type) -> _Test:
    return lambda n, _: type(n) in (int, *kinds) and low <= n <= high


_INPUTS: dict[str, Callable[[Tensor], bool]] = {
    "any": lambda x: True,
    "float": lambda x: x.is_floating_point(),
    "wide": lambda x: x.is_floating_point() or x.dtype is _C.int64,
    "index": lambda x: x.dtype is _C.int64,
    "key": lambda x: x.dtype is _C.int64 and [type(n) is int and n for n in x.shape] == [2],
    "rows": lambda x: x.ndim == 2,
    "matrix": lambda x: x.ndim >= 2,
    "image": lambda x: x.ndim == 4,
}
_ATTRIBUTES: dict[str, _Test] = {
    "size": lambda n, _: type(n) in (int, _C._FreeDim),
    "number": lambda n, _: type(n) in (bool, int, float, _C._FreeDim),
    "axis": lambda n, rank: type(n) is int and 0 <= n < rank,
    "int": _between(-(2**63), 2**63),
    "step": _between(1, 2**61),
    "window": _between(1, 2**29 - 1),
    "padding": _between(0, 2**29 - 1),
    "flag": _between(0, 1),
    "zero": _between(0, 0),
    "one": _between(1, 1),
    "of3": _between(0, 2),
    "of5": _between(0, 4),
    "of7": _between(0, 6),
    "real": lambda n, _: type(n) is float,
    "chance": _between(0, 1, float),
    "scale": lambda n, _: type(n) in (int, float) and (n == 0 or 2**-24 <= n <= 2**24),
}
_MAX_ATTRIBUTES = 80  # a shape of the highest rank, and a few more


class Signature(NamedTuple):
    """Words from the tables above. `*` repeats the last, and `?` marks an optional input."""

    inputs: str
    ints: str = ""
    scalars: str = ""
    rule: _Rule = lambda inputs, ints, rank: True
    dtypes: str = ""  # a pattern for those that it can be told to give, if it can


def _is_order(inputs: object, ints: list[int], rank: int) -> bool:
    return sorted(ints) == list(range(rank))


def _is_reduction(inputs: object, ints: list[int], rank: int) -> bool:
    return ints[1:] == sorted(set(ints[1:])) and (len(ints) > 1 or rank == 0)


def _is_one_axis_or_all(inputs: object, ints: list[int], rank: int) -> bool:
    return len(ints) == 2 or ints[1:] == list(range(rank))


def _has_statistics(inputs: Sequence[Any], ints: list[int], rank: int) -> bool:
    return (inputs[3] is None) == (inputs[4] is None) and (ints[0] == 1 or inputs[3] is not None)


def _pads_within(inputs: object, ints: list[int], rank: int) -> bool:
    return ints[4] <= ints[0] // 2 and ints[5] <= ints[1] // 2


_CONVOLUTION = "window window padding padding window window window"
_ROWS = {
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac "
    "gelu gelu_tanh hardsigmoid hardswish lgamma log log10 log1p log2 neg relu relu6 "
    "relu6_in_place round rsqrt sigmoid sign silu sin sinh sqrt square tan tanh trunc "
    "identity detach_": Signature("any"),
    "add atan2 bitwise_and bitwise_or bitwise_xor celu div elu eq floor_divide fmod gate hardtanh "
    "huber le leaky_relu logaddexp logistic_loss lt maximum minimum mul ne polygamma pow "
    "remainder softplus sub checked weigh excess": Signature("any any"),
    "clamp leak lerp where rescale": Signature("any any any"),
    "view reshape expand": Signature("any", "size*"),
    "permute contiguous": Signature("any", "axis*", rule=_is_order),
    "cast": Signature("any", "axis*", "", lambda x, n, r: not n or _is_order(x, n, r), ".*"),
    "arranged_like": Signature("any any", rule=lambda x, n, rank: x[1].ndim == rank),
    "slice": Signature("any", "axis size size step"),
    "select": Signature("any", "axis size"),
    "diagonal": Signature("any", "axis axis size", rule=lambda x, n, rank: n[0] != n[1]),
    "unfold": Signature("any", "axis size size"),
    "flip": Signature("any", "flag*", rule=lambda x, n, rank: len(n) == rank),
    "detach requires_grad_": Signature("any", "flag"),
    "copy_": Signature("any any", "one*"),
    "full": Signature("", "size*", "number", dtypes=".*"),
    "arange": Signature("", "size", "number number", dtypes="(?!bool).*"),
    "cat": Signature("any any*", "axis"),
    "gather": Signature("any index", "axis flag"),
    "scatter": Signature("any index any", "axis flag"),
    "wrap_index": Signature("index", "size int flag"),
    "matmul": Signature("matrix matrix any?", "zero flag"),
    "conv2d": Signature("image image any?", _CONVOLUTION),
    "conv2d_input_grad": Signature("image image", _CONVOLUTION + " size" * 4),
    "max_pool2d": Signature(
        "image", "window window window window padding padding window window flag", rule=_pads_within
    ),
    "avg_pool": Signature("matrix", "axis window window padding flag of3"),
    "resize": Signature("matrix", "axis size of5 flag", "scale"),
    "batch_norm": Signature("matrix any? any? any? any?", "flag", "number", _has_statistics),
    "layer_norm": Signature("any any? any?", "flag size size*", "number"),
    "attention": Signature("image image image image?", "flag", "number"),
    "lstm_cell": Signature("rows rows rows"),
    "softmax log_softmax": Signature("any", "axis"),
    "nll_loss": Signature("rows index any?", "of3 int"),
    "sum": Signature("any", "flag axis*", "size*", _is_reduction),
    "count_nonzero amax amin": Signature("any", "flag axis*", rule=_is_reduction),
    "statistic": Signature("float", "flag axis*", "of7 real", _is_reduction, "float(32|64)"),
    "argmax argmin": Signature("any", "flag axis"),
    "prod": Signature("any", "one axis*", rule=_is_one_axis_or_all),
    "scan": Signature("wide? wide?", "axis flag flag"),
    "argsort": Signature("any", "axis flag size size"),
    "searchsorted": Signature("any any", "flag"),
    "random_tick": Signature("key?"),
    "uniform normal": Signature("key", "size*", "number number", dtypes="b?float.*"),
    "randint": Signature("key", "size*", "size size", dtypes=".*"),
    "randperm": Signature("key", "size", dtypes="int64"),
    "dropout": Signature("any key", "", "chance"),
    "cond": Signature("any"),
    "while_loop": Signature("any any*"),
    # The targets, an optional seed for each, and at least one input.
    "gradients": Signature(
        "float any?*",
        "step",
        rule=lambda x, n, rank: (
            len(x) > 2 * n[0]
            and all(t is not None and t.is_floating_point() for t in (*x[: n[0]], *x[2 * n[0] :]))
        ),
    ),
}
SIGNATURES = {name: signature for names, signature in _ROWS.items() for name in names.split()}


def _matches(pattern: str, items: Sequence[Any], test: Callable[[str, Any], bool]) -> bool:
    words = pattern.split()
    if pattern.endswith("*"):
        words[-1:] = [words[-1][:-1]] * (len(items) - len(words) + 1)
    return len(words) == len(items) and all(map(test, words, items))


def check_call(
    op: str, inputs: Sequence[Tensor | None], ints: list[Any], scalars: list[Any], dtype: str
) -> None:
    """Raise ValueError unless the primitive's shape rule and kernels are safe with these."""
    signature = SIGNATURES[op]
    rank = next((x.ndim for x in inputs if x is not None), 0)

    def is_input(word: str, x: Tensor | None) -> bool:
        return word.endswith("?") if x is None else _INPUTS[word.rstrip("?")](x)

    if not _matches(signature.inputs, inputs, is_input):
        raise ValueError(f"its inputs do not fit '{signature.inputs}'")
    for pattern, items in (signature.ints, ints), (signature.scalars, scalars):
        fits = _matches(pattern, items, lambda word, n: _ATTRIBUTES[word](n, rank))
        if not fits or len(items) > _MAX_ATTRIBUTES:
            raise ValueError(f"the attributes {items!r:.200} do not fit '{pattern}'")
    if not signature.rule(inputs, ints, rank):
        raise ValueError(f"the attributes {ints} do not fit its inputs")
    if signature.dtypes and not re.fullmatch(signature.dtypes, dtype):
        raise ValueError(f"it cannot give {dtype}")
