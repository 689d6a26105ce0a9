"""A walk's differences from the base as a list of records, and back.

A record is about one object. It is "at" a key of another record's object, or of the roots. In it,
a reference is a scalar, or a list with the index of a record.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import itertools
import json
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad._data import CPU
from minigrad._tensor.interop import address_of
from minigrad.train import _lost, _parts, _recipes
from minigrad.train._parts import ARRAYS, SCALARS, Graph, Node, Parts, are_same, same

if TYPE_CHECKING:
    from minigrad.train._attributes import Attributes

State = dict[str, Any]  # the "records" as JSON, the "elements" of arrays, and the open "files"
_Record = dict[str, Any]
_KEPT: list[int] = []  # in place of a reference: the member is still that of the base
_MISSING: Any = object()
_BY_NAME: dict[str, Any] = {"name": _recipes.named, "function": _recipes.function}
_BY_NAME["empty"] = _parts.empty


def differs(old: Node, new: Node) -> bool:
    a, b = old.parts, new.parts
    return not (
        list(a.named) == list(b.named)
        and are_same(list(a.named.values()), list(b.named.values()))
        and are_same(a.items, b.items)
        and (a.position, old.digest) == (b.position, new.digest)
        and (not isinstance(new.value, Iterator) or are_same(a.recipe, b.recipe))
    )


def changed(base: Graph, graph: Graph) -> tuple[set[int], set[int]]:
    """The objects that differ, and among them the *stale* ones, whose unvisited members may too."""
    keys = {key for key in base.keys() & graph.keys() if differs(base[key], graph[key])}
    stale = {k for k in keys if base[k].probes is not None and base[k].digest != graph[k].digest}
    for node in (base[key] for key in keys):
        while node.owner is not None:  # where one sample has changed, all others may have
            if (node := node.owner).probes is not None:
                stale.add(id(node.value))
    return keys | stale, stale


class Writer:
    def __init__(self, attributes: Attributes, graph: Graph) -> None:
        self._attributes, self._graph, self._base = attributes, graph, attributes.base
        self._records: list[_Record] = []
        self._indices: dict[tuple[int, bool], int] = {}
        self._unwritten: list[tuple[_Record, Node, Node | None]] = []
        self._elements = io.BytesIO()
        self._stale: set[int] = set()

    def state(self, chosen: set[int] | None = None) -> State:
        """That of the objects that differ from the base, or all members of the `chosen` ones."""
        base, values = self._base, [node.value for node in self._graph.values()]
        keys, self._stale = changed(base, self._graph)
        self._is_explicit = chosen is not None
        if chosen is not None:  # the graph is an earlier one, but unvisited samples are as now
            keys, self._stale = chosen, set()
        for key in (key for key in self._graph if key in base and key in keys):
            record = self._records[self._index(base[key], True)]
            self._unwritten.append((record, self._graph[key], base[key]))
        for each in self._unwritten:  # which grows meanwhile
            self._write(*each)
        files = (each for each in values if isinstance(each, io.IOBase) and not each.closed)
        return {
            "records": json.dumps(self._records, separators=(",", ":")).encode(),
            "elements": self._elements.getvalue(),
            "files": [str(getattr(each, "name", "")) for each in files],
        }

    def _index(self, node: Node, is_base: bool) -> int:
        if (index := self._indices.get((id(node.value), is_base))) is None:
            if is_base or node.owner is None:
                owner = node.owner and self._index(node.owner, True)
            else:
                (owner,) = self._reference(node.owner.value, node.owner.owner, node.owner.key)
            index = self._indices[id(node.value), is_base] = len(self._records)
            is_base |= node.owner is None  # a root is always there
            self._records.append({"at": (owner, node.key), "is_base": is_base})
            if not is_base:
                self._unwritten.append((self._records[-1], node, None))
        return index

    @functools.cached_property
    def _samples(self) -> dict[int, tuple[Node, Any]]:
        """The places of those that the walk has passed over."""
        wide = (node for node in self._base.values() if node.probes is not None)
        return {id(each): (node, key) for node in wide for key, each in node.parts.members()}

    @functools.cached_property
    def _wholes(self) -> list[tuple[int, int, Node]]:
        """By address, the tensors that lie within no other, with where they start and end."""
        found = [
            (address_of(x), address_of(x) + x.nbytes, node)
            for node in self._graph.values()
            if isinstance(x := node.value, Tensor) and x.numel() and x.is_contiguous()
        ]
        found.sort(
            key=lambda x: (
                x[0],
                -x[1],
                id(x[2].value) not in self._base,
                type(x[2].value) is Tensor,
            )
        )
        wholes: list[tuple[int, int, Node]] = []
        for each in found:
            if not wholes or each[1] > wholes[-1][1]:
                wholes.append(each)
        return wholes

    def _view(self, x: Any) -> list[Any] | None:
        """The recipe of a tensor that shares another's memory, as those of a `state_dict` do."""
        if type(x) is not Tensor or not x.numel() or (x.requires_grad and x.is_leaf):
            return None
        if not (index := bisect.bisect(self._wholes, address_of(x), key=lambda each: each[0])):
            return None
        start, _, node = self._wholes[index - 1]
        offset, whole = (address_of(x) - start) // x.element_size(), node.value
        last = offset + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        if (
            whole is x
            or (whole.dtype, whole.device) != (x.dtype, x.device)
            or last >= whole.numel()
        ):
            return None
        parts = whole, offset, tuple(x.shape), tuple(x.stride())
        return ["view", *(self._reference(each, node, "") for each in parts)]

    def _reference(self, value: Any, owner: Node | None, key: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if old := self._base.get(id(value)):
            return [self._index(old, True)]
        if place := self._samples.get(id(value)):
            # One that may have changed is written whole, but goes back into the same object.
            is_stale = id(place[0].value) in self._stale
            index = self._index(Node(value, *place, Parts(None, {})), not is_stale)
            self._records[index]["is_sample"] = True
            return [index]
        node = self._graph.setdefault(id(value), Node(value, owner, key, Parts(None, {})))
        return [self._index(node, False)]

    def _write(self, record: _Record, node: Node, old: Node | None) -> None:
        value, before = node.value, old.parts.named if old else {}
        if old is None and (view := self._view(value)):
            record["recipe"] = view
            return
        parts = node.parts if node.parts.recipe else self._attributes.parts_of(value)
        if parts.recipe and (old is None or isinstance(value, (*ARRAYS, Iterator))):
            keyed = enumerate(parts.recipe, -len(parts.recipe))
            record["recipe"] = [self._reference(each, node, key) for key, each in keyed]
        record["type"], record["family"] = type(value).__name__, _parts.family(value)
        kept = {} if self._is_explicit or id(value) in self._stale else before
        record["named"] = {
            key: _KEPT if same(kept.get(key, _MISSING), x) else self._reference(x, node, key)
            for key, x in parts.named.items()
        }
        if gone := before.keys() - parts.named.keys() - self._attributes.cached(value):
            record["gone"] = sorted(gone)
        if not parts.recipe and _lost.is_outlet(value):
            record["is_outlet"] = True
        if parts.items is not None:
            record["items"] = [self._reference(x, node, i) for i, x in enumerate(parts.items)]
        if parts.position is not None:
            record["position"] = parts.position
        if isinstance(value, ARRAYS) and parts.recipe:
            start = self._elements.tell()
            data = node.digest if isinstance(node.digest, bytes) else _parts.elements(value)
            record["data"] = start, start + self._elements.write(data)


class Reader:
    """A new object that is at its place already, as after a hook that made it, is used again."""

    def __init__(self, attributes: Attributes, state: State, start: Graph) -> None:
        self._attributes, self._base, self._start = attributes, attributes.base, start
        self._records: list[_Record] = json.loads(state["records"])
        self._elements, self._roots = memoryview(state["elements"]), attributes.roots()
        self._found: dict[int, Any] = {}
        self._made: dict[int, Any] = {}
        self._present: dict[int, Parts] = {}
        self._used: set[int] = set()
        self._lost: list[str] = []

    def read(self, graph: Graph) -> list[str]:
        written = [i for i, record in enumerate(self._records) if "type" in record]
        for index in range(len(self._records)):  # before any place changes
            self._find(index)
        values = {index: self._value(index) for index in written}
        for key in (graph.keys() & self._start.keys()) - set(map(id, values.values())):
            if differs(old := self._start[key], graph[key]) and not old.parts.position:
                self._take_back(old, graph[key])
        # Keys need their attributes for their hashes, and a `state_dict` needs its entries.
        ranks = {i: self._rank(self._records[i]) for i in written}
        for index in sorted(reversed(written), key=ranks.__getitem__):
            if values[index] is not _MISSING and type(values[index]) is not _lost.Lost:
                self._fill(index, values[index])
        return list(dict.fromkeys(self._lost))

    @staticmethod
    def _rank(record: _Record) -> int:
        is_state = "#state" in record["named"] or "#state_dict" in record["named"]
        return 3 if "position" in record else 2 if is_state else int("items" in record)

    def _take_back(self, old: Node, now: Node) -> None:
        if isinstance(old.digest, bytes) and len(old.digest) == old.value.nbytes:
            _parts.write(old.value, old.digest)
        elif not isinstance(old.value, (*ARRAYS, Iterator)) and (
            now.parts.recipe or old.parts.named
        ):
            _parts.fill(old.value, now.parts, old.parts.named, old.parts.items)

    def _find(self, index: int) -> Any:
        """What is at a record's place: in the base, or for a new object now."""
        if index not in self._found:
            (owner, key), found = self._records[index]["at"], None
            if owner is None:
                found = self._roots.get(key)
            elif self._records[index]["is_base"] or "is_sample" in self._records[index]:
                node = self._base.get(id(self._find(owner)))
                found = node and node.parts.member(key)
            elif type(holder := self._find(owner)) not in SCALARS:
                if id(holder) not in self._present:
                    self._present[id(holder)] = self._attributes.parts_of(holder)
                found = self._present[id(holder)].member(key)
            self._found[index] = found
        return self._found[index]

    def _value(self, index: int) -> Any:
        if index not in self._made:
            self._made[index] = _MISSING
            record, found = self._records[index], self._find(index)
            is_alike = type(found).__name__ == record.get("type")
            is_free = (
                found is not None and id(found) not in self._base and id(found) not in self._used
            )
            if record["is_base"]:
                is_alike = record.get("family") in (None, _parts.family(found))
                made = found if found is not None and is_alike else _MISSING
            elif is_free and is_alike and self._can_become(found, record):
                made = found
            else:
                made = self._make(record)
                if made is _MISSING:
                    made = found if is_free else self._stand_in(index)
            self._made[index] = made
            self._used.add(id(made))
        return self._made[index]

    def _stand_in(self, index: int) -> Any:
        """Not for what has a state to load, or acts unasked, as a registered hook does."""
        record, attributes = self._records[index], self._attributes
        acts = record["named"] or "position" in record or record["type"] == "RemovableHandle"
        if acts or "recipe" in record or "items" in record or not attributes.is_strict:
            return _MISSING
        return _lost.Lost(
            self._place(index), lambda name: _recipes.is_own(name, attributes.packages)
        )

    def _can_become(self, found: Any, record: _Record) -> bool:
        maker = record.get("recipe", ["empty"])[0]
        if maker in ("tensor", "array", "deque"):
            return bool(list(self._attributes.parts_of(found).recipe or ()) == record["recipe"])
        return maker in ("empty", "cell") or "#state" in record["named"]

    def _make(self, record: _Record) -> Any:
        maker, *arguments = map(self._member, record.get("recipe", [None]))
        packages = self._attributes.packages
        if maker is None or any(each is _MISSING for each in arguments):
            return _MISSING
        if maker == "tensor":
            device = self._attributes.device if arguments.pop(3) else CPU
            return _recipes.tensor(*arguments, device=device)
        with contextlib.suppress(LookupError, TypeError):  # the program is another one now
            if maker in _BY_NAME:
                return _BY_NAME[maker](packages, *arguments)
            return _recipes.MAKERS[maker](*arguments)
        return _MISSING

    def _member(self, reference: Any) -> Any:
        return self._value(reference[0]) if type(reference) is list else reference

    def _fill(self, index: int, value: Any) -> None:
        record, now = self._records[index], self._attributes.parts_of(value)
        if "data" in record:
            if not self._can_become(value, record):  # of the base, and resized or converted
                if not isinstance(value, Tensor):
                    return self._lose(index)
                value.data = self._make(record).detach()
            return _parts.write(value, self._elements[slice(*record["data"])])
        if "position" in record or (record["is_base"] and "recipe" in record):
            return None if self._advance(value, record) else self._lose(index)
        start = self._start.get(id(value)) if record["is_base"] else None
        first = start.parts.named if start else now.named if record["is_base"] else {}
        left_out = {*record["named"], *record.get("gone", ())}
        named = {key: each for key, each in first.items() if key not in left_out}
        for key, reference in record["named"].items():
            member = first.get(key, _MISSING) if reference == _KEPT else self._member(reference)
            if member is _MISSING and reference != _KEPT:
                self._lose(reference[0])
                member = now.named.get(key, _MISSING)
            elif type(member) is _lost.Lost and key[0] == "." and self._is_outlet(reference):
                member = now.named.get(key, _MISSING)  # the program makes another if it needs one
            if member is not _MISSING:
                named[key] = member
        items = list(map(self._member, record.get("items", ())))
        if missing := [
            r for r, x in zip(record.get("items", ()), items, strict=True) if x is _MISSING
        ]:
            return self._lose(missing[0][0])
        _parts.fill(value, now, named, items)

    def _is_outlet(self, reference: Any) -> bool:
        return reference != _KEPT and "is_outlet" in self._records[reference[0]]

    def _advance(self, value: Any, record: _Record) -> bool:
        """Bring an iterator to its position, and say whether it got there."""
        if "recipe" in record:
            if hasattr(made := self._make(record), "__dict__"):
                vars(value).update(vars(made))
            while not hasattr(made, "__dict__") and operator.length_hint(
                value
            ) > operator.length_hint(made):
                next(value)
            return made is not _MISSING
        for _ in itertools.repeat(None, self._attributes.patience):
            if self._attributes.parts_of(value).position == record["position"]:
                return True
            if not isinstance(value, Iterator) or next(value, _MISSING) is _MISSING:
                break
        return bool(self._attributes.parts_of(value).position == record["position"])

    def _lose(self, index: int) -> None:
        self._lost.append(self._place(index))

    def _place(self, index: int | None) -> str:
        steps: list[str] = []
        while index is not None:
            index, key = self._records[index]["at"]
            steps.insert(0, str(key).lstrip(".[#"))
        return ".".join(steps)
