"""All the random streams of a run: seeding them, saving them and putting them back."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from minigrad._observing.trust import is_ours
from minigrad._ops.random import Generator, default_generator, manual_seed
from minigrad.nn import Module
from minigrad.nn._registry import REGISTRIES

STREAMS = Generator, random.Random, np.random.RandomState, np.random.Generator
_SCALARS = {type(None), bool, int, float, str}
_MOST_ITEMS, _MOST_DEPTH = 256, 8  # a longer list is data
_MOST_BRANCHES = 1024  # and so are containers in containers, if their lengths multiply to more


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed minigrad, `random` and NumPy, and return the seed.

    The default is `PL_GLOBAL_SEED`, or 0. A loader's workers always follow from it.
    """
    seed = int(os.environ.get("PL_GLOBAL_SEED", "0") if seed is None else seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed_everything: the seed must be from 0 to 2**32 - 1, got {seed}")
    random.seed(seed)
    np.random.seed(seed)
    manual_seed(seed)
    return seed


class Streams:
    """The three global streams, and the generators that some objects lead to."""

    def __init__(self, holders: Iterable[tuple[str, object]]) -> None:
        self._streams = {"minigrad": default_generator, "random": random, "numpy": np.random}
        level = [(*each, 1) for each in holders if not isinstance(each[1], list | tuple)]
        seen = {id(holder): holder for _, holder, _ in level}
        for _ in range(_MOST_DEPTH):
            reached = [(f"{path}.{k}", v, n) for path, each, n in level for k, v in _parts(each)]
            level = []
            for path, value, branches in reached:
                if isinstance(value, STREAMS):
                    if not isinstance(value, random.SystemRandom):
                        self._streams[path] = value
                elif id(value) not in seen:
                    seen[id(value)] = value
                    branches *= len(value) if isinstance(value, list | tuple | dict) else 1
                    if branches <= _MOST_BRANCHES:
                        level.append((path, value, branches))

    def state_dict(self) -> dict[str, Any]:
        return {name: state_of(stream) for name, stream in self._streams.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, stream in self._streams.items():
            if name in states:
                set_state(stream, states[name])

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Whatever the block draws, later draws are as if it had not run."""
        states = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(states)


def _parts(holder: Any) -> list[tuple[Any, Any]]:
    """What a transform may be made of, and the generators that its code may name."""
    parts: Iterable[tuple[Any, Any]] = ()
    home = type(holder).__module__
    if isinstance(holder, list | tuple | dict):
        if len(holder) <= _MOST_ITEMS:
            parts = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
    elif isinstance(holder, functools.partial):
        parts = [("func", holder.func), *enumerate(holder.args), *holder.keywords.items()]
    elif isinstance(holder, types.MethodType):
        parts = [("self", holder.__self__), ("func", holder.__func__)]
    elif isinstance(holder, types.BuiltinMethodType):
        parts = [("self", holder.__self__)]
    elif isinstance(holder, types.FunctionType):
        parts = [*enumerate(holder.__defaults__ or ()), *_streams_in(holder.__globals__)]
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                parts.append((name, cell.cell_contents))
    elif isinstance(holder, type):
        parts = _streams_in(vars(holder))
        if not is_ours(holder.__module__):
            parts += _streams_in(getattr(sys.modules.get(holder.__module__), "__dict__", {}))
    elif isinstance(holder, Module | types.SimpleNamespace) or not (
        home.partition(".")[0] in sys.stdlib_module_names or (is_ours(home) and ".data" not in home)
    ):
        own = list(getattr(holder, "__dict__", {}).items())  # a library's thread may change it
        parts = [*(each for each in own if each[0] not in REGISTRIES), ("class", type(holder))]
    return [each for each in parts if type(each[1]) not in _SCALARS]


def _streams_in(names: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    return [(name, value) for name, value in list(names.items()) if type(value) in STREAMS]


def state_of(stream: Any) -> Any:
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    return stream.getstate() if hasattr(stream, "getstate") else stream.get_state()


def set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    else:
        stream.setstate(state) if hasattr(stream, "setstate") else stream.set_state(state)
