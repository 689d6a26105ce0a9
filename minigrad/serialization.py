"""`save` and `load`, and which classes and functions a file may use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from minigrad._serialization import load, objects, save
from minigrad._serialization.objects import Unknown
from minigrad._system import lacking

__all__ = [
    "Unknown", "add_safe_globals", "clear_safe_globals", "get_safe_globals", "load", "safe_globals",
    "save",
]  # fmt: skip


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` rebuild objects of these classes, and refer to these functions.

    Such a class's `__setstate__` runs on the file's data. An entry may be a pair of a class and the
    dotted name that it has in the file. Imported `Module` classes need no entry.
    """
    objects.allowed.extend(safe_globals)


def get_safe_globals() -> list[Any]:
    """All that has been allowed."""
    return list(objects.allowed)


def clear_safe_globals() -> None:
    """Take back all that has been allowed."""
    objects.allowed.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """Like `add_safe_globals`, within a `with` block."""
    add_safe_globals(added := list(safe_globals))
    try:
        yield
    finally:
        for entry in added:
            if entry in objects.allowed:
                objects.allowed.remove(entry)


lacking.explain_in_module(__name__)
