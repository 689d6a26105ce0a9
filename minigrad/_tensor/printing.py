"""Tensors as text, laid out as PyTorch lays them out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import method
from minigrad._tensor.interop import Array, as_array, as_numbers, on_host

__all__ = ["set_printoptions"]

_PROFILES: dict[str, dict[str, Any]] = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "linewidth": 80},
    "full": {"precision": 4, "threshold": math.inf, "edgeitems": 3, "linewidth": 80},
}
_options: dict[str, Any] = {**_PROFILES["default"], "sci_mode": None}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. With over `threshold` elements, only `edgeitems` at each end do.

    `profile` is "default", "short" or "full". With `sci_mode=None`, the values decide the notation.
    """
    _recording.refuse_in_trace("set the options for printing", "Set them outside")
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: expected one of {list(_PROFILES)}, got {profile!r}")
    given: dict[str, Any]
    given = dict(precision=precision, threshold=threshold, edgeitems=edgeitems, linewidth=linewidth)
    for name, value in given.items():
        if value is not None and not (value if name == "threshold" else operator.index(value)) >= 0:
            raise ValueError(f"set_printoptions: expected {name} of 0 or more, got {value}")
    _options.update(_PROFILES[profile] if profile else {}, sci_mode=sci_mode)
    _options.update({name: value for name, value in given.items() if value is not None})


def _notation(shown: Array) -> tuple[Callable[[Any], str], int]:
    """How to write each of these numbers, and the width of a column."""
    if shown.dtype.kind != "f":
        return str, max((len(str(number)) for number in shown.ravel().tolist()), default=1)
    telling = shown[np.isfinite(shown) & (shown != 0)].tolist()
    low, high = min(map(abs, telling), default=1), max(map(abs, telling), default=1)
    scientific = _options["sci_mode"]
    if scientific is None:
        scientific = high / low > 1e3 or high > 1e8 or low < 1e-4
    if scientific and telling:
        template = f"{{:.{_options['precision']}e}}"
    elif all(number.is_integer() for number in telling):
        template = "{:#.0f}"
    else:
        template = f"{{:.{_options['precision']}f}}"
    return template.format, max(map(len, map(template.format, telling)), default=1)


def _elements(array: Array, indent: int) -> str:
    """The nested brackets, for a place `indent` columns into the line."""
    edge = _options["edgeitems"]
    cut = [array.size > _options["threshold"] and size > 2 * edge for size in array.shape]
    kept = (
        np.r_[:edge, n - edge : n] if c else range(n) for c, n in zip(cut, array.shape, strict=True)
    )
    shown = as_numbers(array[np.ix_(*kept)] if any(cut) else array)
    (write, width), rank = _notation(shown), array.ndim  # `block` would keep the array on loan

    def block(part: Any, depth: int) -> str:
        if depth == rank:
            return write(part).rjust(width)
        items, below = [block(item, depth + 1) for item in part], rank - depth - 1
        if cut[depth]:
            items.insert(edge, "..." if below or not edge else " ...")
        if not below:
            count = max(1, (_options["linewidth"] - indent - depth) // (width + 2))
            items = [", ".join(items[i : i + count]) for i in range(0, len(items), count)]
        separator = "," + "\n" * max(below, 1) + " " * (indent + depth + 1)
        return f"[{separator.join(items)}]"

    return block(shown.tolist(), 0)


def describe(self: Tensor, name: str) -> str:
    """The text `name(elements, notes)`."""
    _recording.refuse_in_trace("turn a tensor into text", "Return it, and format it outside")
    if _C._recorder_of(self):
        return f"{name}(<no values>, shape={tuple(self.shape)}, dtype={self.dtype})"
    with _recording.using(None):
        array = as_array(on_host(self, "repr()"), "repr()")
    evident = _options["edgeitems"] if array.size else array.ndim == 1
    notes = [f"device='{self.device}'"] if self.is_cuda else []
    notes += [] if evident else [f"size={array.shape}"]
    implied = self.dtype in (_C.int64, _C.bool) and array.size
    if not implied and self.dtype is not _C.get_default_dtype():
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        notes.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")

    indent = len(name) + 1
    text = f"{name}({_elements(array, indent) if array.size else '[]'}"
    column = len(text) - text.rfind("\n") + 1
    for note in notes:
        column += len(note) + 2
        if column > _options["linewidth"]:
            text, column = f"{text},\n{' ' * indent}{note}", indent + len(note)
        else:
            text = f"{text}, {note}"
    return text + ")"


@method
def __repr__(self: Tensor) -> str:
    return describe(self, "tensor" if type(self) is Tensor else type(self).__name__)


@method
def __format__(self: Tensor, spec: str) -> str:
    if self.ndim == 0 and (spec or not _C._recorder_of(self)):
        return format(self.item(), spec)
    if spec:
        raise TypeError(f"the format {spec!r} needs a 0-d tensor, got shape {tuple(self.shape)}")
    return str(self)
