"""What a resumed run has in place of an object that no checkpoint can hold.

Most such objects, like the latest plot or table, are replaced before anything reads them.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_OUTLETS = "matplotlib", "tqdm", "rich", "logging", "_thread", "threading", "concurrent"
_USES = "bool call len iter contains getitem setitem enter eq hash lt le gt ge str format"
_USES += " float index array setattr"


def is_outlet(value: Any) -> bool:
    """Whether it only shows results or guards them, so that no training depends on its state."""
    if isinstance(value, io.IOBase):
        return getattr(value, "mode", None) in ("a", "ab")
    return type(value).__module__.partition(".")[0] in _OUTLETS


def message(places: list[str]) -> str:
    return (
        f"fit: no checkpoint can hold what the run has put in {', '.join(places[:5])}. Make it "
        "again in on_load_checkpoint or on_train_start, or set the module's strict_loading to "
        "False to go on without it"
    )


class Lost:
    """Any use of it raises. `is_own` says whether a module is the user's."""

    def __init__(self, place: str, is_own: Callable[[str], bool]) -> None:
        vars(self).update(place=place, is_own=is_own)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(message([vars(self)["place"]]))

    def __getattribute__(self, name: str) -> Any:
        # Walks and copies may ask what it is. The user's `isinstance` would get a wrong answer.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not name.startswith("__") or (name == "__class__" and vars(self)["is_own"](caller)):
            Lost._refuse(self)
        return object.__getattribute__(self, name)


for _name in _USES.split():
    setattr(Lost, f"__{_name}__", Lost._refuse)
