"""Taking any object apart, and putting it together again without running code from a file."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import gc
import io
import itertools
import operator
import os
import types
import warnings
import zlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._serialization import can_save
from minigrad._tensor.interop import as_array
from minigrad.autograd._handles import RemovableHandle
from minigrad.nn import Module
from minigrad.nn._hooks import Hook
from minigrad.nn._registry import REGISTRIES, Registry
from minigrad.train import _recipes
from minigrad.train._random import STREAMS, set_state, state_of
from minigrad.train._recipes import CONTAINERS
from minigrad.utils.data import DataLoader, SequentialSampler
from minigrad.utils.data.dataloader import _Pass

SCALARS = {type(None), bool, int, float, str}
ARRAYS = Tensor, np.ndarray
_INTERNAL = {*REGISTRIES, "_trainer", "_toggles", "_idle_pools", "_seeds_each_pass"}
_MOST_COPIED = 1 << 16  # bytes. A larger array is known by its checksum.


class Parts(NamedTuple):
    """What an object consists of. Without a `recipe` it is *opaque*: no file can make it."""

    recipe: tuple[Any, ...] | None  # the name of one of `_recipes.MAKERS`, and its arguments
    named: dict[str, Any]  # ".name" for an attribute, "[key" for an entry, "#name" for the rest
    items: list[Any] | None = None  # a dict's are its keys and values in turn
    position: int | None = None  # of something opaque that can move on, such as a generator

    def members(self) -> Iterator[tuple[str | int, Any]]:
        """Each with its key. Those of the recipe count backwards."""
        made_of = zip(itertools.count(-1, -1), reversed(self.recipe or ()))
        return itertools.chain(self.named.items(), made_of, enumerate(self.items or ()))

    def member(self, key: str | int) -> Any:
        if isinstance(key, str):
            return self.named.get(key)
        sequence = (self.recipe if key < 0 else self.items) or ()
        return sequence[key] if -len(sequence) <= key < len(sequence) else None


@dataclasses.dataclass(slots=True)
class Node:
    """An object as a walk has found it."""

    value: Any
    owner: Node | None  # the first that leads to it, and under which key
    key: Any
    parts: Parts
    digest: Any = None  # of an array that no other entry of a checkpoint has, or of a long table
    checksum: int | None = None  # in the base, of all of what a walk only samples
    is_data: bool = False
    width: int = 1  # within a data set, the lengths of the containers so far, multiplied
    probes: list[tuple[Any, Any]] | None = None  # of many samples, the few that the walk visits


Graph = dict[int, Node]  # by the id of the value


def parts_of(value: Any, packages: frozenset[str]) -> Parts:
    """`packages` are installed ones that count as the user's own."""
    kind: Any = type(value)
    if isinstance(value, ARRAYS):
        return parts_of_array(value)
    if kind is types.CellType:
        try:
            return Parts(("cell",), {"#contents": value.cell_contents})
        except ValueError:
            return Parts(("cell",), {})
    if recipe := _recipes.recipe_of(value, packages):
        return Parts(recipe, {"#state": state_of(value)} if isinstance(value, STREAMS) else {})
    if isinstance(value, io.IOBase | RemovableHandle | enum.Enum):
        return Parts(None, {})
    if isinstance(value, dict) and type(next(iter(value.values()), None)) is Hook:
        return Parts(None, {}, position=len(value))  # their handles have this process's numbers
    if isinstance(value, Iterator) and not _recipes.is_open(kind, packages):
        return Parts(None, {}, position=zlib.crc32(repr(_position(value, 16)).encode()))
    if not is_made_empty(kind, packages) and not isinstance(value, CONTAINERS):
        with contextlib.suppress(TypeError, AttributeError):  # a method of another kind
            if hasattr(kind, "load_state_dict") and can_save(state := value.state_dict()):
                return Parts(None, {"#state_dict": state})
        return Parts(None, {})
    named, items = _attributes(value), None
    if isinstance(value, Module):
        named |= {f"#{name}": ".".join(vars(value).get(name, ())) for name in REGISTRIES}
    elif isinstance(value, dict) and all(type(key) is str for key in value):
        named |= {f"[{key}": item for key, item in dict.items(value)}
    elif isinstance(value, dict):
        items = list(itertools.chain.from_iterable(dict.items(value)))
    elif isinstance(value, CONTAINERS):
        items = list(value)
    if isinstance(value, collections.defaultdict):
        named["#default_factory"] = value.default_factory
    recipe = ("empty", kind) if is_made_empty(kind, packages) else None
    return Parts(("deque", value.maxlen) if kind is collections.deque else recipe, named, items)


def parts_of_array(value: Any) -> Parts:
    return Parts(_recipes.recipe_of_array(value), {})


def family(value: Any) -> str:
    """Objects of one family can take each other's members."""
    kinds = (*ARRAYS, dict, *CONTAINERS, Module, types.CellType, Iterator, object)
    return next(each.__name__ for each in kinds if isinstance(value, each))


def is_made_empty(kind: type, packages: frozenset[str]) -> bool:
    return kind in _recipes.EMPTY or _recipes.is_open(kind, packages)


def empty(packages: frozenset[str], kind: Any) -> Any:
    """None of the class's own code runs."""
    if not is_made_empty(kind, packages):
        raise LookupError(kind)
    made = next(each for each in kind.__mro__ if each in _recipes.EMPTY).__new__(kind)
    if isinstance(made, DataLoader):
        made._idle_pools = []
    return made


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {})) | {
        name: getattr(value, name) for name in _slots(value) if hasattr(value, name)
    }
    if (names := getattr(type(value), "_run_attributes", None)) is None:
        names = [name for name in found if name not in _INTERNAL]
    # A rank's shard stands for its sampler, so that any number of ranks has the same places.
    return {f".{n}": _unwrapped(found[n]) for n in names if n in found}


def _unwrapped(value: Any) -> Any:
    return value.sampler if hasattr(type(value), "_wraps_sampler") else value


def _slots(value: Any) -> list[str]:
    owners = (vars(each) for each in type(value).__mro__ if "__slots__" in vars(each))
    return [k for own in owners for k, v in own.items() if type(v) is types.MemberDescriptorType]


def _position(value: Any, depth: int) -> Any:
    """What tells one point of an iterator from another, in any process."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, ARRAYS):
        return digest(value, is_sampled=True) if _recipes.recipe_of_array(value) else None
    if not depth or not isinstance(value, Iterator | list | tuple):
        return None
    if isinstance(value, list | tuple):
        return len(value), [_position(each, depth - 1) for each in value[:16]]
    if isinstance(value, _Pass):  # every pass draws, but only some orders depend on that
        is_ordered = isinstance(value._loader.sampler, SequentialSampler | None)
        return value._count, is_ordered or _position([value._draws[1], value._batches], depth - 1)
    if isinstance(value, types.GeneratorType):
        if (frame := value.gi_frame) is None:
            return "ended"
        loops = [x for x in gc.get_referents(value, frame) if isinstance(x, Iterator)]
        known = {id(x): x for x in [*frame.f_locals.values(), *loops]}.values()
        return frame.f_lineno - frame.f_code.co_firstlineno, _position(list(known), depth - 1)
    with contextlib.suppress(TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # that of itertools
        inner = vars(value).values() if hasattr(value, "__dict__") else value.__reduce__()[1:]
        return _position(list(inner), depth - 1)
    # Python 3.14 has no `__reduce__` for itertools, and their counters are no referents.
    held = gc.get_referents(value)
    if type(value) is itertools.count:
        return repr(value)
    if type(value).__name__ == "_tee":  # nothing tells its place, so no two looks at it agree
        return os.urandom(8)
    if type(value) is itertools.cycle and not any(isinstance(x, Iterator) for x in held):
        (saved,) = (x for x in held if type(x) is list)
        numbers = {id(item): number for number, item in enumerate(saved)}
        return [numbers[id(item)] for item in itertools.islice(value, len(saved))]  # once around
    return operator.length_hint(value), _position(held, depth - 1)


# ---- Elements ----


def elements(value: Any) -> Any:
    """Those of a tensor or an array, as a flat array of bytes."""
    if isinstance(value, Tensor):
        own = value.detach().cpu() if value.is_cuda else value.detach()
        value = as_array(own, "save_checkpoint")
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def digest(value: Any, is_sampled: bool) -> Any:
    """The bytes of a small array, or else a checksum: of the whole, or of rows all over it."""
    if value.nbytes <= _MOST_COPIED:
        return elements(value).tobytes()
    if is_sampled and is_huge(value):
        value = value[:: max(1, len(value) // 256)]
    return checksum(value)


def checksum(value: Any, packages: frozenset[str] = frozenset(), ends: Container[int] = ()) -> Any:
    """That of an array, or of all that some samples lead to, up to the objects with these ids."""

    def stand_in(each: Any) -> Any:
        kind: Any = type(each)
        if isinstance(each, Tensor | np.ndarray | np.generic):
            is_held = isinstance(each, Tensor) or not (kind is np.memmap or each.dtype.hasobject)
            return elements(each) if is_held else None
        if isinstance(each, dict | list | tuple):
            return list(each.items() if isinstance(each, dict) else each)
        if id(each) not in ends and _recipes.is_open(kind, packages):
            return getattr(each, "__dict__", None) or parts_of(each, packages).named
        return None

    return _C._checksum(value, stand_in)


def is_huge(value: Any) -> bool:
    return isinstance(value, ARRAYS) and value.nbytes > 256 * _MOST_COPIED


def write(target: Any, data: Any) -> None:
    """Give a tensor or an array these bytes, in place, since others may share its memory."""
    if isinstance(target, np.ndarray):
        if target.flags.writeable:
            target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)
    elif target.numel():
        source = _C._full(target.shape, 0, target.dtype, _C.device("cpu"))
        elements(source)[:] = np.frombuffer(data, np.uint8)
        if 0 in target.stride():  # expanded
            target.data = source.to(target.device)
        else:
            target.detach().copy_(source)


# ---- Putting together ----


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)


def are_same(a: Any, b: Any) -> bool:
    """Whether two sequences, or None, have the very same items."""
    a, b = a or (), b or ()
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


def fill(value: Any, now: Parts, named: dict[str, Any], items: list[Any] | None) -> None:
    """Give the object these members in place of those that it has `now`."""
    for key in now.named.keys() - named.keys():
        if key[0] == ".":
            object.__delattr__(value, key[1:])
    for key, member in named.items():
        if key in now.named and same(member, now.named[key]):
            continue
        if key[0] == "." and key[1:] in _slots(value):
            object.__setattr__(value, key[1:], member)
        elif key[0] == ".":
            vars(value)[key[1:]] = member
        elif key == "#contents":
            value.cell_contents = member
        elif key == "#default_factory":
            value.default_factory = member
        elif key == "#state" and key in now.named:
            set_state(value, member)
        elif key == "#state_dict" and key in now.named:
            value.load_state_dict(member)
    if isinstance(value, Module):
        for name in REGISTRIES:
            listed = {key: named.get(f".{key}") for key in named[f"#{name}"].split(".") if key}
            registry = vars(value).setdefault(name, Registry(value))
            dict.clear(registry)
            dict.update(registry, listed)
    elif kind := next((each for each in CONTAINERS if isinstance(value, each)), None):
        container: Any = dict if kind is collections.Counter else kind  # its `update` would count
        if isinstance(value, dict):
            pairs = zip((items or [])[::2], (items or [])[1::2], strict=True)
            items = [*((key[1:], each) for key, each in named.items() if key[0] == "["), *pairs]
        container.clear(value)
        (container.update if hasattr(container, "update") else container.extend)(value, items or ())


def held_by(module: Module) -> list[Tensor]:
    """The tensors that its `state_dict` has."""
    buffers = (
        buffer
        for each in module.modules()
        for name, buffer in each._buffers.items()
        if buffer is not None and name not in each._unsaved_buffers
    )
    return [*module.parameters(), *buffers]
