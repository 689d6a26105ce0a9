"""Which sizes of a compiled function's tensors the next trace leaves free."""

from __future__ import annotations

from collections.abc import Iterable

Shape = tuple[int, ...]
Axis = tuple[str, int]  # the place of a tensor, as the user would write it, and a dimension


class Sizes:
    """`dynamic` is that of `compile`."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._before: dict[Axis, int] = {}  # those that have changed, and from what
        self._fixed: set[Axis] = set()  # leaving these free has not helped
        self.obstacle: str | None = None  # the latest reason for that
        # If set, all arguments but those in these places have free sizes before any has changed.
        self._known: set[str] | None = set() if dynamic else None

    def are_varying(self) -> bool:
        has_changed = not self._before.keys() <= self._fixed
        return self._dynamic is not False and (has_changed or self._known is not None)

    def compare(self, traced: dict[str, Shape], given: dict[str, Shape]) -> None:
        for place, shape in given.items():
            if len(old := traced.get(place, ())) == len(shape):
                pairs = enumerate(zip(old, shape, strict=True))
                self._before |= {(place, dim): was for dim, (was, now) in pairs if was != now}

    def expect_growth(self, known: Iterable[str]) -> None:
        """Tensors have joined the arguments, as those of a cache do after the first call."""
        if self._known is None and self.obstacle is None:
            self._known = set(known)

    def kinds(self, place: str, shape: Shape, is_argument: bool) -> list[tuple[int, int] | None]:
        """None for a fixed size. Sizes that have been equal so far are of one kind."""
        at_once = is_argument and self._known is not None and place not in self._known
        axes = [(place, dim) for dim in range(len(shape))]
        return [
            (self._before.get(axis, size), size)
            if size and (at_once or axis in self._before) and axis not in self._fixed
            else None
            for axis, size in zip(axes, shape, strict=True)
        ]

    def fix(self, axes: Iterable[Axis], obstacle: str) -> None:
        """If sizes were free on trust, those may be at fault, and the others get another try."""
        if self._known is None:
            self._fixed |= set(axes)
        self._known, self.obstacle = None, obstacle
