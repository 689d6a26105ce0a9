"""What a script calls the modules and tensors of an explicit program, such as `self.encoder`.

A state file numbers them by their first use. These labels tell when that order has changed.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from minigrad._C import Tensor
from minigrad._observing import trust
from minigrad.nn import Module
from minigrad.nn._registry import REGISTRIES

# These keep the search to the way in which scripts hold models, and out of their data.
_DEPTH, _LONGEST, _MOST = 3, 1000, 20_000


def users_frame() -> FrameType:
    """The innermost one outside this package."""
    frame = sys._getframe()
    while frame.f_back and is_ours(frame):
        frame = frame.f_back
    return frame


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("minigrad", "contextlib")


def add_labels(labels: dict[str, Any], frames: Iterable[FrameType], wanted: list[Any]) -> None:
    """A label that stands for something else already, as in another call of a helper, gets a '."""
    ids = set(map(id, wanted))
    for frame in frames:
        for label, value in _reachable(_variables(frame)):
            while id(value) in ids and labels.setdefault(label, value) is not value:
                label += "'"


def _variables(frame: FrameType) -> dict[str, Any]:
    used = {
        name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals
    }
    variables = used | dict(own := frame.f_locals)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()  # it is a copy, which would keep the values alive after a `del`
    return variables


def _reachable(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    pending = collections.deque((label, value, 0) for label, value in variables.items())
    seen: set[int] = set()
    count = 0
    while pending:
        label, value, depth = pending.popleft()
        yield label, value
        if depth < _DEPTH and count < _MOST and id(value) not in seen:
            seen.add(id(value))
            pending += (parts := [(label + way, x, depth + 1) for way, x in _parts(value)])
            count += len(parts)


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        if len(value) > _LONGEST:
            return []
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return [(f"[{key!r}]", x) for key, x in items if type(key) in (int, str)]
    is_ours = trust.is_ours(kind.__module__) and not issubclass(kind, Module)
    if is_ours or issubclass(kind, Tensor | type | ModuleType | FunctionType):
        return []
    with contextlib.suppress(AttributeError):  # not `vars`, which may wake a lazy proxy
        attributes = object.__getattribute__(value, "__dict__")
        return [(f".{name}", x) for name, x in attributes.items() if name not in REGISTRIES]
    return []
