"""The error for a name that minigrad lacks, which points to the nearest that it has."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from minigrad import _recording

# Where a likeness of spelling would not find it.
_IN_PLACE_OF = {
    "fx": "static.Program",
    "jit": "compile",
    "trace": "compile",
    "export": "static.save_inference_model",
    "SyncBatchNorm": "nn.BatchNorm2d",
    "NAdam": "optim.Adam",
    "RAdam": "optim.Adam",
}


@functools.lru_cache(maxsize=256)  # libraries ask again and again whether a name exists
def _message(owner: str, name: str, known: tuple[str, ...]) -> str:
    text = f"minigrad lacks PyTorch's {owner}.{name}"
    if owner.startswith("minigrad"):
        text = f"module {owner!r} has no attribute {name!r}. If PyTorch has one, minigrad lacks it"
    if name.startswith("_"):  # such as the `__path__` that each import asks a module for
        return text
    with _recording.using(None):
        import difflib
    nearest = [f"{owner}.{x}" for x in difflib.get_close_matches(name, known, 1, 0.6)]
    if name in _IN_PLACE_OF:
        nearest = [f"minigrad.{_IN_PLACE_OF[name]}"]
    return f"{text}. The nearest that it has is {nearest[0]}" if nearest else text


def message(owner: str, name: str, known: Iterable[str] = ()) -> str:
    public = () if name.startswith("_") else (x for x in known if x != name and x[0] != "_")
    return _message(owner, name, tuple(public))


def error(owner: str, name: str, known: Iterable[str]) -> Exception:
    """For a module's `__getattr__`. `from ... import` would drop the text of an AttributeError."""
    import opcode

    caller = sys._getframe(2)
    is_import = opcode.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    return (ImportError if is_import else AttributeError)(message(owner, name, known))


def explain_in_module(module: str) -> None:
    members = vars(sys.modules[module])

    def __getattr__(name: str) -> NoReturn:
        raise error(module, name, members.get("__all__", members))

    members["__getattr__"] = __getattr__


class Lacking:
    """Stands in a class for a member that it lacks. A `__getattr__` would slow all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(message(owner.__name__, self._name, present(owner, dir(owner))))


def explain_in_class(cls: Any, names: Iterable[str]) -> None:
    for name in set(names).difference(dir(cls)):
        setattr(cls, name, Lacking(name))
    cls.__dir__ = lambda self: present(type(self), object.__dir__(self))


def present(cls: type, names: Iterable[str]) -> list[str]:
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    return [name for name in names if not isinstance(members.get(name), Lacking)]
