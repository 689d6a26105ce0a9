"""What a run has changed in the attributes of its module, its callbacks and its data.

Only changes count, so that a user can still give other settings before resuming. A checkpoint
holds the plain values. Other objects are made again by the `on_train_epoch_start` that made them.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from minigrad import _C
from minigrad._serialization import load, save
from minigrad.autograd._handles import RemovableHandle
from minigrad.train import _snapshots
from minigrad.train._snapshots import FILL, LOST, REFILL, SET, Change, Place, Snapshot

_MOST_BYTES = 1 << 25


class Attributes:
    """`roots` gives the objects by name. Those of the data come first, as they may be replaced."""

    def __init__(self, roots: Callable[[], dict[str, Any]], device: _C.device) -> None:
        self.roots, self._device = roots, device
        self._base = _snapshots.take(roots(), {})
        self._held: Snapshot | None = None
        # What `on_train_epoch_start` has changed: for what no file can hold, in which epoch.
        self._by_hook: dict[Place, int | None] = {}

    def snapshot(self, root: str | None = None) -> Snapshot:
        roots = self.roots()
        return _snapshots.take(roots if root is None else {root: roots[root]}, self._base)

    def rebase(self, is_data: Callable[[str], bool]) -> None:
        """Loaders that were asked for again are no change, but for the parts that they share."""
        old, new = self._base, _snapshots.take(self.roots(), {})

        def stays(place: Place) -> bool:
            a, b = old.get(place[:-1]), new.get(place[:-1])
            return not is_data(place[0]) or bool(a and b and a.value is b.value)

        self._base = {place: entry for place, entry in new.items() if not stays(place)}
        self._base |= {place: entry for place, entry in old.items() if stays(place)}

    def hold(self) -> None:
        """Ignore what follows, since a resumed run will do that itself."""
        self._held = self._held or self.snapshot()

    def release(self) -> None:
        self._held = None

    # ---- The hook ----

    def note_hook(self, before: Snapshot, epoch: int) -> tuple[bytes, bool, bool]:
        """Note what it has just done.

        Gives the way back, whether it has made anything opaque, and whether it has added to objects
        that its previous call had made.
        """
        after, is_opaque, follows = self.snapshot(), False, False
        for place, kind, _ in self._changes(before, after):
            if kind == LOST and self._by_hook.get(place) == epoch - 1 and place in before:
                follows |= before[place].value is after[place].value and bool(before[place].items)
            self._by_hook[place] = epoch if kind == LOST else None
            is_opaque |= kind == LOST and after[place].kind != "owner"
        return _packed(self._changes(after, before)), is_opaque, follows

    def epochs_that_made_objects(self) -> set[int]:
        return {epoch for epoch in self._by_hook.values() if epoch is not None}

    def remove_spent_hooks(self, before: Snapshot, epoch: int) -> None:
        """Those that a repeated call has registered, but that the run had removed again."""
        known = {id(entry.value) for entry in before.values()}
        for place, entry in self.snapshot().items():
            is_new = isinstance(entry.value, RemovableHandle) and id(entry.value) not in known
            if is_new and self._by_hook.get(place) != epoch:
                entry.value.remove()

    # ---- Saving and loading ----

    def state_dict(self, open_epoch: int | None) -> dict[str, Any]:
        """The hook is called again only for objects that are still in use."""
        now = self._held or self.snapshot()
        changes = self._changes(self._base, now)
        changes = [
            c for c in changes if not (c[1] == LOST and _snapshots.is_spent(now[c[0]].value))
        ]
        unsaved = {place for place, kind, _ in changes if kind == LOST}

        def repeats(place: Place, epoch: int | None) -> bool:
            if epoch == open_epoch:
                return True
            return place in unsaved and not _snapshots.overwrites(now[place].value)

        by_hook = {place: n if repeats(place, n) else None for place, n in self._by_hook.items()}
        lost = {place for place in unsaved if by_hook.get(place) is None}
        return {
            "changes": _packed(self._consistent(changes, lost)),
            "by_hook": by_hook,
            "lost": sorted((place for place in lost if not _is_in(place[:-1], lost)), key=str),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._by_hook = dict(state["by_hook"])
        self.load(state["changes"])

    def way_back(self, earlier: Snapshot, root: str) -> bytes:
        """What leads to this snapshot of one root, from its first state or from its present one."""
        base = {place: entry for place, entry in self._base.items() if place[0] == root}
        changes = self._changes(base, earlier)
        lost = self._lost(changes)
        places = {place for place, _, _ in changes}
        later = self._changes(self.snapshot(root), earlier)
        return _packed(
            [*self._consistent(changes, lost), *(c for c in later if c[0] not in places)]
        )

    def load(self, packed: bytes) -> None:
        if packed:
            device = self._device
            self._apply(load(io.BytesIO(packed), lambda x, at: x if at == "cpu" else x.to(device)))

    @contextlib.contextmanager
    def untouched(self, root: str | None = None, but: Iterable[Place] = ()) -> Iterator[None]:
        """Put back the plain values that the block changes. The objects that it makes stay."""
        before = self.snapshot(root)
        yield
        after = self.snapshot(root)
        made = {place for place, kind, _ in self._changes(before, after) if kind == LOST}
        spared = set(but)
        back = [each for each in self._changes(after, before) if not _is_in(each[0], spared)]
        self._apply(self._consistent(back, made))

    def _apply(self, changes: list[Change]) -> None:
        roots = self.roots()
        for change in changes:
            _snapshots.apply(roots, change, self._base)

    def _changes(self, old: Snapshot, new: Snapshot) -> list[Change]:
        """The largest count as lost, if all together would swell a checkpoint."""
        changes = list(_snapshots.changes(old, new, self._base))
        sizes, total = list(map(_snapshots.size_of, changes)), 0
        for index in sorted(range(len(changes)), key=sizes.__getitem__):
            has_content = changes[index][1] in (SET, FILL, REFILL)
            if has_content and (total := total + sizes[index]) > _MOST_BYTES:
                changes[index] = changes[index][0], LOST, None
        return changes

    def _lost(self, changes: list[Change]) -> set[Place]:
        """What neither a file nor the hook brings back."""
        unsaved = [place for place, kind, _ in changes if kind == LOST]
        return {place for place in unsaved if self._by_hook.get(place) is None}

    def _consistent(self, changes: list[Change], lost: set[Place]) -> list[Change]:
        """Without what may speak of something that is lost, as a flag that a file is open does."""
        owners = {place[:-1] for place in lost}
        return [
            (place, kind, content)
            for place, kind, content in changes
            if not _is_in(place, lost)
            and (place[:-1] not in owners or place in self._by_hook or type(content) is float)
        ]


def _is_in(place: Place, others: Collection[Place]) -> bool:
    return any(place[:length] in others for length in range(1, len(place) + 1))


def _packed(changes: Iterable[Change]) -> bytes:
    """As a file of its own, since long lists would fill the header of a checkpoint."""
    kept, file = [change for change in changes if change[1] != LOST], io.BytesIO()
    if kept:
        save(kept, file)
    return file.getvalue()
