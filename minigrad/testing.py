"""Comparing tensors in tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import CPU, as_tensor
from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad._tensor.interop import Array, as_array, as_numbers, on_host

__all__ = ["assert_close"]

_TOLERANCES = {  # relative and absolute; other dtypes have to be equal
    _C.float16: (1e-3, 1e-5),
    _C.bfloat16: (1.6e-2, 1e-5),
    _C.float32: (1.3e-6, 1e-5),
    _C.float64: (1e-7, 1e-7),
}
_NUMBERS = (bool, int, float, np.bool_, np.number)


def _pairs(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[Any, Any, str]]:
    """The leaves of two nested containers, each with a sentence that says where it is."""
    place = f"\nThis is item {path}." if path else ""
    keys: Any
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if odd := actual.keys() ^ expected.keys():
            raise AssertionError(f"Only one side has the keys {sorted(odd, key=repr)}.{place}")
        keys = expected.keys()
    elif all(isinstance(x, Sequence) and not isinstance(x, str) for x in (actual, expected)):
        if len(actual) != len(expected):
            raise AssertionError(f"Expected length {len(expected)}, got {len(actual)}.{place}")
        keys = range(len(expected))
    else:
        yield actual, expected, place
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _are_related(actual: Any, expected: Any, allow_subclasses: bool) -> bool:
    if actual is None or expected is None:
        return True
    if isinstance(actual, _NUMBERS) and isinstance(expected, _NUMBERS):
        return isinstance(actual, bool | np.bool_) == isinstance(expected, bool | np.bool_)
    if not isinstance(actual, Tensor | np.ndarray):
        return False
    if allow_subclasses:
        return isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    return type(actual) is type(expected)


def _compared(value: Any) -> Tensor:
    """Numbers count as bool, int64 or float64."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Tensor):
        return value
    return as_tensor(value, _C.float64 if isinstance(value, float) else None, CPU)


def _differences(a: Array, b: Array, rtol: float, atol: float, equal_nan: bool) -> str | None:
    with np.errstate(all="ignore"):
        if "f" in (a.dtype.kind, b.dtype.kind):
            distance = np.abs(a.astype(np.float64) - b)
        else:  # exact, where float64 would round large integers
            distance = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
        scale = np.abs(b.astype(np.float64))
        close = (a == b) | (np.isfinite(distance) & (distance <= atol + rtol * scale))
        wrong = ~(close | (equal_nan & np.isnan(a) & np.isnan(b)))
        relative = distance / scale
    if not wrong.any():
        return None
    lines = [f"{wrong.sum()} of {wrong.size} elements are not close ({wrong.mean():.1%})."]
    for kind, errors, allowed in (("absolute", distance, atol), ("relative", relative, rtol)):
        at = tuple(map(int, np.unravel_index(np.where(wrong, errors, -1.0).argmax(), a.shape)))
        lines.append(
            f"The largest {kind} difference is {errors[at]:.4g} ({allowed:g} is allowed), "
            f"at index {at}: expected {b[at]!s}, got {a[at]!s}."
        )
    return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    It takes tensors, arrays, numbers and None, also in sequences and mappings. The tolerances are
    given together, or else follow the dtype. `msg` replaces the message, or is a function of it.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: expected both `rtol` and `atol`, or neither")

    def fault(*pair: Any) -> str | None:
        if pair[0] is None or pair[1] is None:
            return None if pair[0] is pair[1] else f"Expected {pair[1]!r}, got {pair[0]!r}."
        a, b = map(_compared, pair)
        checked: dict[str, tuple[Any, Any]] = {"shape": (a.shape, b.shape)}
        checked |= {"dtype": (a.dtype, b.dtype)} if check_dtype else {}
        checked |= {"device": (a.device, b.device)} if check_device else {}
        checked |= {"strides": (a.stride(), b.stride())} if check_stride else {}
        for name, (got, wanted) in checked.items():
            if got != wanted:
                return f"Expected the {name} {wanted}, got {got}."
        if rtol is None or atol is None:
            defaults = [_TOLERANCES.get(x.dtype, (0, 0)) for x in (a, b)]
            limits = max(r for r, _ in defaults), max(a for _, a in defaults)
        else:
            limits = rtol, atol
        name = "assert_close()"
        got_values, wanted_values = (as_numbers(as_array(on_host(x, name), name)) for x in (a, b))
        return _differences(got_values, wanted_values, *limits, equal_nan)

    for got, wanted, place in _pairs(actual, expected):
        if not _are_related(got, wanted, allow_subclasses):
            kinds = f"{type(got).__name__} with {type(wanted).__name__}"
            raise TypeError(f"assert_close: cannot compare {kinds}.{place}")
        if message := fault(got, wanted):
            message += place
            raise AssertionError(msg(message) if callable(msg) else msg or message)


_explain_in_module(__name__)
