"""Modules that hold other modules, or parameters, as a list or a dict does."""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from minigrad._C import Tensor
from minigrad.nn._module import Module
from minigrad.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]

_S = TypeVar("_S", bound="_List")


class _Container(Module):
    """Its entries are those of one registry."""

    def _entries(self) -> dict[str, Any]:
        return self._modules

    def _checked(self, entry: Any) -> Any:
        if entry is not None and not isinstance(entry, Module):
            raise TypeError(f"{type(self).__name__}: expected a module, got {type(entry).__name__}")
        return entry

    def _put(self, name: str, entry: Any) -> None:
        self.add_module(name, entry)

    def __len__(self) -> int:
        return len(self._entries())


class _OfParameters(_Container):
    def _entries(self) -> dict[str, Any]:
        return self._parameters

    def _checked(self, entry: Any) -> Any:
        if not isinstance(entry, Tensor | None):
            raise TypeError(f"{type(self).__name__}: expected a tensor, got {type(entry).__name__}")
        return entry if isinstance(entry, Parameter | None) else Parameter(entry)

    def _put(self, name: str, entry: Any) -> None:
        self.register_parameter(name, self._checked(entry))

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): Parameter containing: [{p.dtype} of size {'x'.join(map(str, p.shape))}]"
            for name, p in self._parameters.items()
            if p is not None
        )


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} entries")
        return list(self._entries())[index]

    def _renumber(self, entries: list[Any]) -> None:
        for name in list(self._entries()):
            delattr(self, name)
        self.extend(entries)

    def _of(self: _S, entries: Iterable[Any]) -> _S:
        """A plain container of the same kind, as a subclass's constructor may take anything."""
        kind: Any = next(cls for cls in type(self).__mro__ if _List in cls.__bases__)
        return kind().extend(entries)  # type: ignore[no-any-return]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._of(list(self)[index])
        return self._entries()[self._name_at(index)]

    def __setitem__(self, index: int, entry: Any) -> None:
        self._put(self._name_at(index), entry)

    def __delitem__(self, index: int | slice) -> None:
        entries = list(self)
        del entries[index]
        self._renumber(entries)

    def __add__(self: _S, other: Iterable[Any]) -> _S:
        return self._of([*self, *other])

    def __iadd__(self: _S, other: Iterable[Any]) -> _S:
        return self.extend(other)

    def append(self: _S, module: Any) -> _S:
        """Add an entry at the end."""
        number = len(self)
        while str(number) in self._entries():  # a slice of a Sequential keeps its names
            number += 1
        self._put(str(number), module)
        return self

    def extend(self: _S, modules: Iterable[Any]) -> _S:
        """Add entries at the end."""
        for entry in list(map(self._checked, modules)):
            self.append(entry)
        return self

    def insert(self: _S, index: int, module: Any) -> _S:
        """Add an entry before the one at `index`, and number them all anew."""
        entries = list(self)
        entries.insert(index, self._checked(module))
        self._renumber(entries)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        """Remove and return an entry, and number the others anew."""
        entry = self[key]
        del self[key]
        return entry


class Sequential(_List):
    """Feeds each module the result of the one before. Takes modules, or one dict of them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._modules.items())[index]))
        return super().__getitem__(index)

    def __mul__(self, count: int) -> Sequential:
        if operator.index(count) < 1:
            raise ValueError(f"Sequential: expected a positive number of repeats, got {count}")
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)  # type: ignore[misc]
        return input


class ModuleList(_List):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _child_lines(self) -> Iterator[str]:
        for text, run in itertools.groupby(self._modules, lambda name: repr(self._modules[name])):
            first, *others = run
            repeats = f"({first}-{others[-1]}): {len(others) + 1} x" if others else f"({first}):"
            yield f"{repeats} {text}"


class ParameterList(_OfParameters, _List):
    """A list whose parameters are registered. A plain tensor becomes a parameter."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class _Dict(_Container, MutableMapping[str, Any]):
    __eq__, __hash__ = object.__eq__, object.__hash__  # a module counts by identity

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._entries())

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, entry: Any) -> None:
        self._put(key, entry)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        delattr(self, key)

    def popitem(self) -> tuple[str, Any]:
        """Remove and return the last key with its entry."""
        key = next(reversed(self), "")
        return key, self.pop(key)


class ModuleDict(_Dict):
    """A dict whose modules are registered."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        if modules is not None:  # a subclass may give `update` another meaning
            self.update(modules)


class ParameterDict(_OfParameters, _Dict):
    """A dict whose parameters are registered. A plain tensor becomes a parameter."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def update(self, parameters: Any) -> None:  # type: ignore[override]
        """Add or replace entries. Those of a plain dict are added in the order of their keys."""
        if isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict | _Dict):
            parameters = {key: parameters[key] for key in sorted(parameters)}
        super().update(parameters)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The parameter at `key`, which is made from `default` if there is none."""
        super().setdefault(key, default)
        return self[key]

    def copy(self) -> ParameterDict:
        """Another dict of the same parameters."""
        return ParameterDict(self)
