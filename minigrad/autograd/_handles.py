"""The handle that every way to register a hook returns."""

from __future__ import annotations

import itertools
from typing import Any

_ids = itertools.count()


class RemovableHandle:
    """Removes the entry `id` from a dict of hooks: on `remove()`, or at the end of a `with`."""

    def __init__(self, hooks_dict: dict[int, Any]) -> None:
        self.id = next(_ids)
        self._hooks = hooks_dict

    def remove(self) -> None:
        """Remove the hook, if it is still there."""
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
