"""How the copies of a module follow its mode and its numbers. A trace observes this code."""

from __future__ import annotations

from minigrad._observing import trust
from minigrad.nn import Module


def take_settings(module: Module, *copies: Module) -> None:
    """Only what has changed since the last time, so that a copy may have settings of its own."""
    now = tuple(x for x in vars(module).items() if isinstance(x[1], (int, float, str)))
    for own in [vars(each) for each in copies]:
        if (taken := own.setdefault("_taken", now)) != now:
            for name, value in now:
                if (name, value) not in taken:
                    own[name] = value
            own["_taken"] = now


trust.declare(__name__, trust.OBSERVED)
