"""What the attributes of some objects hold at one moment, and how two such moments differ."""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import io
import operator
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad.autograd._handles import RemovableHandle
from minigrad.lr import LearningRateDecay
from minigrad.nn import Module
from minigrad.nn._registry import REGISTRIES
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import LRScheduler
from minigrad.train._module_hooks import DataHooks
from minigrad.train._random import MOST_BRANCHES, STREAMS
from minigrad.train.callbacks import Callback
from minigrad.train.loggers import Logger
from minigrad.utils.data import Dataset, Sampler

Place = tuple[Any, ...]  # the names and indices that lead to a value
Change = tuple[Place, str, Any]  # with one of the kinds below, and what that needs
SET, FILL, ORDER, DELETE, LOST = "set", "fill", "order", "delete", "lost"
REFILL = "refill"  # the contents of a container that no file can make, such as a deque

# In bytes. A larger value is data or a cache, and not state, unless it is a sampler's order.
_LIMIT, _SAMPLER_LIMIT = 1 << 20, 1 << 24
_SHARED_LIMIT = 1 << 23  # for one attribute of all the items of a container together
_CONTAINER_BYTES, _MOST_MEMBERS, _MOST_SAMPLES, _MOST_DEPTH = 100, 256, 1024, 32
_SCALARS = {type(None), bool, int, float, str, _C.dtype, _C.device, type(Path())}
_SEQUENCES = list, tuple, set
_FILLED = list, set, dict, collections.deque  # their subclasses too, if they exist already
_INTERNAL = {*REGISTRIES, "_training", "_trainer", "_toggles", "_idle_pools", "_seeds_each_pass"}
_OPEN = (Module, DataHooks, Callback, Dataset, Sampler, LRScheduler, argparse.Namespace,
         types.SimpleNamespace)  # fmt: skip
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Entry(NamedTuple):
    """`kind` says what `record` is: for "plain" a copy, and for "opaque" a sample of the value.

    An "owner" has entries for its members. What is "held" is in another part of a checkpoint.
    """

    kind: str
    value: Any
    record: Any = None
    items: list[Any] | None = None  # of a list, for telling a new order from new contents


Snapshot = dict[Place, Entry]


def take(roots: dict[str, Any], base: Snapshot) -> Snapshot:
    """An object that two places share belongs to the first, or to the one that it has in `base`."""
    homes = {id(entry.value): place for place, entry in base.items() if entry.kind == "owner"}
    found: Snapshot = {}

    def visit(place: Place, value: Any, limit: int, branches: int = 1) -> None:
        if type(value) in _SCALARS:
            found[place] = Entry("plain", value, value)
            return
        if isinstance(value, STREAMS) or (isinstance(value, Tensor) and _is_trained(value)):
            found[place] = Entry("held", None)
            return
        items = list(value) if isinstance(value, list) else None
        if _is_samples(place, value):
            found[place] = Entry("opaque", value, len(value), items)
            return
        size, is_record = _size(value, limit, True), _is_record(value)
        if not is_record and size is not None and size <= limit:
            found[place] = Entry("plain", value, copied(value), items)
            return
        is_sequence = isinstance(value, list | tuple) and len(value) <= _MOST_MEMBERS
        is_owner = is_record or (is_sequence and size is None) or _is_open(value)
        if is_owner and isinstance(value, dict | list | tuple):
            branches *= len(value) or 1
            is_owner = branches <= MOST_BRANCHES or (size is not None and size <= limit)
        if not is_owner or homes.setdefault(id(value), place) != place or len(place) > _MOST_DEPTH:
            found[place] = Entry("opaque", value, _sample(value), items)
            return
        found[place] = Entry("owner", value, None, items)
        if is_record and size is not None and size > limit:
            limit //= len(value)
        elif size is None:
            limit = min(limit, _SHARED_LIMIT // branches)
        for key, member in members(value, base.get(place)).items():
            if isinstance(value, Module) and _is_in_state_dict(value, key):
                found[(*place, key)] = Entry("held", None)
            else:
                is_sampler = key in ("sampler", "batch_sampler")
                visit((*place, key), member, _SAMPLER_LIMIT if is_sampler else limit, branches)

    for name, root in roots.items():
        visit((name,), root, 0 if isinstance(root, list | tuple) else _LIMIT)  # a list of batches
    return found


def members(owner: Any, base: Entry | None) -> dict[Any, Any]:
    """The items of a list keep the indices that they had in `base`, however it is shuffled."""
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, list | tuple):
        order = _order(list(owner), base) or []
        is_shuffled = len(set(order)) == len(owner)
        return dict(zip(order if is_shuffled else range(len(owner)), owner, strict=True))
    names = getattr(type(owner), "_run_attributes", None)
    own = vars(owner).items()
    return {k: v for k, v in own if (k not in _INTERNAL if names is None else k in names)}


def changes(old: Snapshot, new: Snapshot, base: Snapshot) -> Iterator[Change]:
    """What leads from `old` to `new`, owners before their members. An order is one of `base`."""
    made: set[Place] = set()
    for place, entry in new.items():
        before = None if place[:-1] in made else old.get(place)
        is_same = before is not None and before.value is entry.value
        if entry.kind == "plain":
            if before is None or before.kind != "plain" or not equal(before.record, entry.record):
                is_whole = _size(entry.value, sys.maxsize, False) is not None
                if is_same or is_whole:
                    yield place, FILL if is_same else SET, entry.record
                else:
                    yield from ((place, REFILL, entry.record), (place, LOST, None))
        elif entry.kind == "held":
            if before is None or before.kind != "held":
                yield place, LOST, None
        elif before is not None and before.kind == entry.kind and _is_kept(before, entry):
            continue
        elif before is not None and (order := _order(entry.items, base.get(place))):
            yield place, ORDER, np.array(order)
        elif entry.kind == "owner" and _is_record(entry.value):
            made.add(place)
            yield place, FILL if is_same else SET if type(entry.value) is dict else LOST, {}
        else:
            made.add(place)
            yield place, LOST, None
    for place in old:
        owner = new.get(place[:-1])
        if place not in new and owner and owner.kind == "owner" and place[:-1] not in made:
            yield place, DELETE, None


def apply(roots: dict[str, Any], change: Change, base: Snapshot) -> None:
    """Make the change, if what it belongs to exists."""
    place, kind, content = change
    owner: Any = None
    value: Any = roots
    for depth, key in enumerate(place):
        if not (isinstance(value, dict | list | tuple) or _is_open(value)):
            return
        owner, own = value, members(value, base.get(place[:depth]))
        value = own.get(key)
    if kind == ORDER:
        items = base[place].items if place in base else None
        if isinstance(value, list) and items is not None and len(items) == len(content):
            value[:] = [items[index] for index in content.tolist()]
    elif kind == REFILL:
        _fill(value, copied(content))
    elif kind == LOST or (kind == FILL and _fill(value, copied(content))):
        return
    elif isinstance(owner, list) and kind != DELETE and key in own:
        owner[list(own).index(key)] = copied(content)
    elif owner is not roots and not isinstance(owner, list | tuple):
        homes = [owner if isinstance(owner, dict) else vars(owner)]
        if isinstance(owner, Module) and key in owner._buffers:
            homes.append(owner._buffers)
        elif isinstance(owner, Module):  # a layer that the run has taken out
            homes += [r for name in REGISTRIES if key in (r := getattr(owner, name))]
        content = copied(content)
        for home in homes:
            if kind == DELETE:
                home.pop(key, None)
            else:
                home[key] = content


def size_of(change: Change) -> int:
    """About how many bytes it takes."""
    return _size(change[2], sys.maxsize, False) or 0


# ---- Kinds of values ----


def is_spent(value: Any) -> bool:
    """Whether it is a closed file or the handle of a removed hook, or has only those."""
    if isinstance(value, RemovableHandle):
        return value.id not in value._hooks
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        kinds = RemovableHandle, io.IOBase
        return bool(items) and all(isinstance(each, kinds) and is_spent(each) for each in items)
    return isinstance(value, io.IOBase) and value.closed


def overwrites(value: Any) -> bool:
    """Whether it is a file that would lose its content if it were opened again."""
    return isinstance(value, io.IOBase) and str(getattr(value, "mode", "")).startswith(("w", "x"))


def _is_open(value: Any) -> bool:
    kind: Any = type(value)
    return _is_open_kind(kind)


@functools.lru_cache(maxsize=1024)
def _is_open_kind(kind: type) -> bool:
    """Whether its attributes are the user's to set. A library's may stand for a file or a job."""
    closed = enum.Enum, type, Tensor, Optimizer, LearningRateDecay, Logger
    if issubclass(kind, closed) or not kind.__dictoffset__:
        return False
    if issubclass(kind, _OPEN) or hasattr(kind, "_run_attributes"):
        return True
    if kind.__module__.partition(".")[0] == "minigrad":
        return kind.__module__.startswith("minigrad.utils.data")
    source = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if source is None:
        return kind.__module__ not in sys.builtin_module_names
    return not source.startswith(_LIBRARIES)


def _is_record(value: Any) -> bool:
    """A dict whose entries change one by one, as attributes do."""
    is_small = isinstance(value, dict) and len(value) <= _MOST_MEMBERS
    return is_small and all(type(key) is str for key in value)


def _is_samples(place: Place, value: Any) -> bool:
    """A data set's many samples, which would take longer to look through than to train on."""
    if not isinstance(value, list | tuple | dict) or len(value) <= _MOST_SAMPLES:
        return False
    is_data = "dataset" in place and not {"sampler", "batch_sampler"}.intersection(place)
    return is_data and not _are_scalars(value.values() if isinstance(value, dict) else value)


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _is_in_state_dict(module: Module, name: str) -> bool:
    is_buffer = name in module._buffers and name not in module._unsaved_buffers
    return is_buffer or name in module._parameters


def _size(value: Any, limit: int, is_filled: bool, depth: int = 0) -> int | None:
    """In bytes, or any number over the limit, or None for what a file cannot hold exactly."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.bool_ | np.integer | np.float32 | np.float64):
        return 8
    if kind is Tensor:
        return None if _is_trained(value) else int(value.numel() * value.element_size())
    if kind is np.ndarray:
        return value.nbytes if value.dtype.kind in "biuf" and value.itemsize <= 8 else None
    is_container = kind in _SEQUENCES or kind is dict or (is_filled and isinstance(value, _FILLED))
    if not is_container or depth > _MOST_DEPTH:
        return None
    total = _CONTAINER_BYTES + 8 * len(value)
    if total > limit and len(value) > _MOST_MEMBERS:
        return total
    items = [*value, *value.values()] if isinstance(value, dict) else value
    for item in () if _are_scalars(items) else items:
        if (size := _size(item, limit - total, False, depth + 1)) is None:
            return None
        if (total := total + size) > limit:
            break
    return total


def _are_scalars(items: Any) -> bool:
    return _SCALARS.issuperset(map(type, items))


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        is_flat = _are_scalars(value.values())
        return dict(value) if is_flat else {key: copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | collections.deque):
        kind = next((each for each in _SEQUENCES if isinstance(value, each)), list)
        return kind(value if _are_scalars(value) else map(copied, value))
    return value


def equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and equal(_array(a), _array(b))
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict):
        return equal(list(a), list(b)) and equal(list(a.values()), list(b.values()))
    if isinstance(a, list | tuple) and not (_are_scalars(a) and _are_scalars(b)):
        return len(a) == len(b) and all(map(equal, a, b))
    return bool(a == b)


def _array(x: Tensor) -> Any:
    return (x.float() if x.dtype is _C.bfloat16 else x).cpu().numpy()


def _sample(value: Any) -> Any:
    """Enough to notice that something large was shuffled, scaled or extended in place."""
    if type(value) in (Tensor, np.ndarray) and value.ndim and _size(value, 0, False):
        rows = value[:: max(1, len(value) // 16)].reshape(-1)
        return copied(rows[:: max(1, len(rows) // 1024)])
    return len(value) if isinstance(value, _FILLED) else None


def _is_kept(before: Entry, entry: Entry) -> bool:
    """Whether an owner or an opaque value is what it was. An owner's members may differ."""
    a, b = before.value, entry.value
    if before.items is not None and entry.items is not None:
        if len(before.items) != len(entry.items):
            return False
        if all(map(operator.is_, before.items, entry.items)):
            return True
        # Other items in its places are changes of members, but another order is not.
        return entry.kind == "owner" and not _order(entry.items, before)
    if a is not b:
        return type(a) is type(b) is types.MethodType and bool(a == b)
    return equal(before.record, entry.record)


def _order(items: list[Any] | None, base: Entry | None) -> list[int] | None:
    """Where in `base` each of these very items was, if all were."""
    if items is None or base is None or base.items is None or len(items) != len(base.items):
        return None
    indices = {id(item): index for index, item in enumerate(base.items)}
    try:
        return [indices[id(item)] for item in items]
    except KeyError:
        return None


def _fill(target: Any, content: Any) -> bool:
    """Write in place, since others may share the target. Says whether it could."""
    if isinstance(content, Tensor | np.ndarray):
        if type(target) is not type(content):
            return False
        if (target.shape, target.dtype) != (content.shape, content.dtype):
            return False
        elements: Any = target.detach() if isinstance(target, Tensor) else target
        elements[...] = content
    elif isinstance(target, list | collections.deque) and isinstance(content, list):
        target.clear()
        target.extend(content)
    elif isinstance(target, set | dict) and isinstance(content, set | dict):
        target.clear()
        target.update(content)
    else:
        return False
    return True
