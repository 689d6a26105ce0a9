"""What a run has changed in all that its module, its callbacks and its data lead to.

One walk finds these objects. Those that the run began with are the *base*, which a resumed run has
as well: a checkpoint names them by their place, and holds only their changes, so that a user can
still give other settings. A new object is held whole, and once, however many others refer to it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from minigrad import _C
from minigrad.train import _changes, _parts
from minigrad.train._changes import State
from minigrad.train._parts import (
    ARRAYS,
    SCALARS,
    Graph,
    Node,
    Parts,
    checksum,
    is_huge,
    same,
)
from minigrad.train._recipes import CONTAINERS
from minigrad.utils.data import Dataset, IterableDataset

_MOST_SAMPLES = 1024  # Walking through more would take longer than training on them.
_PROBES = 16
_TABLES = list, tuple, dict
_EDITED = -1  # a digest that nothing has
_MOST_CACHED = 1 << 20  # bytes


class Attributes:
    """`roots` gives the objects by name. What is `held` is in other parts of a checkpoint."""

    def __init__(
        self,
        roots: Callable[[], dict[str, Any]],
        held: Callable[[], Iterable[Any]],
        device: _C.device,
    ) -> None:
        self.roots, self.held, self.device = roots, held, device
        homes = (type(root).__module__.partition(".")[0] for root in roots().values())
        self.packages = frozenset(homes) - {"builtins", "minigrad", "collections", "itertools"}
        self._caches: dict[int, tuple[Any, set[str]]] = {}  # by the id of a data set
        self._frozen: tuple[Graph, State] | None = None
        self.patience = 0  # the most items to take from an iterator in search of its position
        self.is_strict = True  # or else what is lost stays as the program has made it
        self.base: Graph = {}
        self._start_from(self.walk())

    def _start_from(self, graph: Graph) -> None:
        for key, node in graph.items():
            if old := self.base.get(key):
                node.checksum = old.checksum
            elif node.digest is None if node.probes else node.is_data and is_huge(node.value):
                node.checksum = self._checksum(node)
        self.base = graph

    def _checksum(self, node: Node) -> int:
        """Samples may lead back to their data set, which the walk sees to."""
        value, owners = node.value, set(map(id, self.roots().values()))
        if isinstance(value, list | dict):  # as in the base, since the walk sees a new order too
            value = [*node.parts.named.values(), *(node.parts.items or ())]
        while node.owner is not None:
            owners.add(id((node := node.owner).value))
        return int(checksum(value, self.packages, owners))

    def walk(
        self, only: str | None = None, known: Graph | None = None, reads: bool = True
    ) -> Graph:
        """Breadth first, from all roots or `only` one. Objects that are `known` stay as then.

        Unless it `reads` arrays, the result only tells which objects there are.
        """
        roots, held, graph = self.roots(), set(map(id, self.held())), Graph()
        ends = {id(root) for name, root in roots.items() if only not in (None, name)}
        waiting: list[Any] = [(v, None, k) for k, v in roots.items() if type(v) not in SCALARS]
        for value, owner, key in waiting:  # which grows meanwhile
            if (identity := id(value)) in graph or identity in ends:
                continue
            node = graph[identity] = Node(value, owner, key, Parts(None, {}))
            if owner is None:
                node.is_data = key.startswith(("train", "val", "data"))
            else:
                node.is_data = owner.is_data
            is_array = isinstance(value, ARRAYS)
            if old := known and known.get(identity):
                node.parts, node.digest = old.parts, old.digest
            elif identity in held:
                continue
            elif not is_array:
                node.parts = self.parts_of(value)
            else:
                node.parts = _parts.parts_of_array(value)
                if reads and node.parts.recipe:
                    node.digest = _parts.digest(value, node.is_data)
            if not is_array:  # whose recipe has only numbers and texts
                waiting += [(v, node, k) for k, v in self._members(node) if type(v) not in SCALARS]
        return graph

    def _members(self, node: Node) -> Iterable[tuple[Any, Any]]:
        """Those to visit. It sets the node's width, where 0 stands for all outside a data set."""
        value, owner = node.value, node.owner
        is_batches = owner is None and node.is_data and isinstance(value, list | tuple)
        node.width = owner.width if owner else 0
        node.width = node.width or int(
            is_batches or node.key == ".dataset" or isinstance(value, Dataset)
        )
        if isinstance(value, _TABLES):
            node.width *= len(value) or 1
            if probes := self._probe(node):
                return probes
        return node.parts.members()

    def _probe(self, node: Node) -> list[tuple[Any, Any]] | None:
        """The few members that a walk visits of a data set's samples, or of a long, plain table."""
        value, old = node.value, self.base.get(id(node.value))
        if old.probes is None if old else max(node.width, len(value)) <= _MOST_SAMPLES:
            return None
        if not node.width and node.digest is None:
            node.digest = _C._checksum(value)
        if old:
            node.probes = old.probes if node.digest == old.digest or node.width else None
        elif node.width or node.digest is not None:
            step = len(value) // _PROBES | 1  # odd, as a dict has keys and values in turn
            node.probes = list(itertools.islice(node.parts.members(), 0, None, step))
        return node.probes

    def parts_of(self, value: Any) -> Parts:
        parts = _parts.parts_of(value, self.packages)
        if names := self.cached(value):
            return parts._replace(named={k: v for k, v in parts.named.items() if k not in names})
        return parts

    def cached(self, value: Any) -> set[str]:
        """The attributes of a data set that a resumed run fills anew."""
        if id(value) not in self._caches:
            return set()
        _, names = self._caches[id(value)]
        size = sum(self._size(vars(value).get(name[1:])) for name in names)
        return names if size > _MOST_CACHED else set()

    def _size(self, value: Any, depth: int = 4) -> float:
        """In bytes, by the first few members. It is infinite if no file can hold them."""
        if type(value) in SCALARS or isinstance(value, (bytes, *ARRAYS)) or not depth:
            return value.nbytes if isinstance(value, ARRAYS) else sys.getsizeof(value)
        if isinstance(value, list | tuple | dict):
            members, count = value.values() if isinstance(value, dict) else value, len(value)
        elif (parts := _parts.parts_of(value, self.packages)).recipe:
            members = [*parts.named.values(), *(parts.items or ())]
            count = len(members)
        else:
            return math.inf
        first = itertools.islice((each for each in members if each is not None), 8)
        return count * max((self._size(each, depth - 1) for each in first), default=0)

    # ---- What is no change ----

    @contextlib.contextmanager
    def noting_caches(self, datasets: Iterable[Any]) -> Iterator[None]:
        """The block loads samples. What data sets fill meanwhile is a cache, once it is large."""

        def marks(dataset: Any) -> set[tuple[str, int, int]]:
            return {
                (f".{name}", id(each), _mark(each))
                for name, each in getattr(dataset, "__dict__", {}).items()
            }

        fresh = [each for each in datasets if id(each) not in self._caches]
        before = [(each, marks(each)) for each in fresh if not isinstance(each, IterableDataset)]
        yield
        for dataset, old in before:
            self._caches[id(dataset)] = dataset, {name for name, *_ in marks(dataset) - old}

    @contextlib.contextmanager
    def giving_settings(self) -> Iterator[None]:
        """A resumed run has the block too, so the numbers and texts that it sets are its own."""
        before = self.walk()
        yield
        for key in before.keys() & self.base.keys():
            old, named = before[key].parts.named, self.parts_of(before[key].value).named
            for name, new in named.items() if before[key].parts.recipe else ():
                if type(new) in SCALARS and name[0] != "#" and not same(old.get(name, ()), new):
                    self.base[key].parts.named[name] = new

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """The loaders that the block makes join the base, since a resumed run makes them too."""
        before = self.walk()
        yield
        walked = self.walk(known=self.base).items()
        self._start_from({k: node for k, node in walked if k in self.base or k not in before})

    def hold(self) -> None:
        """Ignore what follows, since a resumed run will do that itself."""
        if self._frozen is None:
            self._frozen = (graph := self.walk()), self._changes_in(graph)

    def release(self) -> None:
        self._frozen = None

    def present(self) -> Graph:
        return self._frozen[0] if self._frozen else self.walk()

    # ---- Saving and loading ----

    def notice_edits(self) -> None:
        """Read all of the data that a walk only samples. That is too slow to do at each walk."""
        watched = {key: node for key, node in self.base.items() if node.checksum is not None}
        graph = self.walk() if watched else {}
        keys, stale = _changes.changed(self.base, graph)
        for key, node in watched.items():
            is_seen = key not in graph or key in (stale if node.probes else keys)
            if not is_seen and node.checksum != self._checksum(node):
                node.digest, node.checksum = _EDITED, None
                if self._frozen:
                    self._frozen = self._frozen[0], self._changes_in(self._frozen[0])

    def _changes_in(self, graph: Graph) -> State:
        return _changes.Writer(self, dict(graph)).state()

    def state_dict(self, only: str | None = None, graph: Graph | None = None) -> State:
        if self._frozen and only is None:
            return self._frozen[1]
        return self._changes_in(graph or self.walk(only))

    def way_back(self, earlier: Graph, only: str) -> State:
        """What has changed since, as it was then: a loader may serve the resumed run as well."""
        now = self.walk(only)
        keys = {k for k in earlier.keys() & now.keys() if _changes.differs(earlier[k], now[k])}
        known = {key for key in keys if not isinstance(earlier[key].digest, int)}
        return _changes.Writer(self, dict(earlier)).state(known)

    def load(self, state: State, start: Graph | None = None, only: str | None = None) -> list[str]:
        """Go to this state, and give the places that could not be brought there.

        What the state leaves alone becomes as in `start`, by default the base.
        """
        graph = self.walk(only)
        try:
            return _changes.Reader(self, state, start or self.base).read(graph)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"fit: the checkpoint's attributes are damaged, or do not fit: {error!r}"
            ) from error


def _mark(value: Any) -> Any:
    """It changes when a container or an array gets other items."""
    if isinstance(value, ARRAYS):
        return checksum(value)
    if isinstance(value, CONTAINERS):
        return len(value) + sum(map(id, value.values() if isinstance(value, dict) else value))
    return 0
