"""Why some code cannot be replayed, and at which of the user's lines."""

from __future__ import annotations

import inspect
import re
import sys
from typing import Any, NamedTuple, NoReturn

from minigrad import _C, _recording
from minigrad._observing import entry, trust

_WITH_LINE = re.compile(r"(.+?):(\d+): (.*)", re.DOTALL)


class Refusal(NamedTuple):
    path: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"

    def throw(self) -> NoReturn:
        """Raise it as a TraceError, which ends any trace around it, even if it is caught."""
        _recording.note_refusal(error := _C.TraceError(str(self)), is_here=False)
        raise error

    @classmethod
    def here(cls, reason: str) -> Refusal:
        """At the innermost line of the user's own, or else of an installed library."""
        frame, found = sys._getframe(), list[Refusal]()
        while frame := frame.f_back:  # type: ignore[assignment]
            module, path = frame.f_globals.get("__name__"), frame.f_code.co_filename
            if module == entry.__name__ and found:
                break
            if not trust.is_ours(module) and trust.standing_of(module, path) is trust.OBSERVED:
                found.append(cls(path, frame.f_lineno, reason))
        own = [each for each in found if not re.search(r"(site|dist)-packages", each.path)]
        return (own or found or [cls("<unknown>", 0, reason)])[0]

    @classmethod
    def of(cls, function: Any, reason: str) -> Refusal:
        """For what no single line does: where the function starts, or else where it is called."""
        function = inspect.unwrap(getattr(function, "forward", function))
        code = getattr(function, "__code__", None)
        if code is None or trust.is_ours(function.__module__):
            return cls.here(reason)
        return cls(code.co_filename, code.co_firstlineno, reason)

    @classmethod
    def from_error(cls, error: BaseException, is_here: bool = False) -> Refusal:
        parts = _WITH_LINE.fullmatch(str(error))
        if parts is None or is_here:
            return cls.here(parts[3] if parts else str(error))
        return cls(parts[1], int(parts[2]), parts[3])
