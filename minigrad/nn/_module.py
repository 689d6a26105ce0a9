"""The base class of layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._formats import preserve_format
from minigrad._recording import acts_at_once
from minigrad._tensor import parse_to
from minigrad.autograd import no_grad
from minigrad.nn.parameter import Parameter

_M = TypeVar("_M", bound="Module")
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A part of a model. A subclass assigns its parts in `__init__`, and defines `forward`.

    Parameters, buffers and submodules are listed in registries, and are also ordinary attributes,
    so that reading one costs nothing.
    """

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Module | None]
    _transient: tuple[str, ...]  # the buffers that a state dict leaves out
    _training: bool

    def __new__(cls: type[_M], *args: Any, **kwargs: Any) -> _M:
        self = super().__new__(cls)
        if _recording.active and _recording.state.recording:
            _recording.state.recording.made(self)
        return self

    def __init__(self) -> None:
        vars(self).update(_parameters={}, _buffers={}, _modules={}, _transient=(), _training=True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("__init__", "reset_parameters"):
            if name in vars(cls):
                setattr(cls, name, acts_at_once(vars(cls)[name]))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's result. Call the module itself rather than this."""
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _recording.active and _recording.state.recording:
            _recording.state.recording.watch(self)
        return self.forward(*args, **kwargs)

    # ---- Attributes ----

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter):
            self._store(name, value, "_parameters")
        elif isinstance(value, Module):
            self._store(name, value, "_modules")
        elif registry := next((r for r in _REGISTRIES if name in own.get(r, ())), None):
            if value is not None and not (registry == "_buffers" and isinstance(value, Tensor)):
                raise TypeError(
                    f"'{name}' is one of the module's {registry[1:]}, "
                    f"and cannot be assigned a {type(value).__name__}"
                )
            self._store(name, value, registry)
        else:
            self._store(name, value, None)

    def _store(self, name: str, value: Any, registry: str | None) -> None:
        own = vars(self)
        if registry and registry not in own:
            raise AttributeError(f"cannot assign '{name}' before Module.__init__() is called")
        recording = _recording.state.recording if _recording.active else None
        if recording:
            recording.watch(self)
        if isinstance(value, Tensor) and value is not own.get(name):
            self._check_new_tensor(name, value, registry)
        if registry:
            for other in _REGISTRIES:
                if other != registry:
                    own[other].pop(name, None)
            own[registry][name] = own[name] = value
        else:
            object.__setattr__(self, name, value)
        if recording:
            recording.assigned(own, name)
            if registry:
                recording.assigned(own[registry], name)

    def _check_new_tensor(self, name: str, value: Tensor, registry: str | None) -> None:
        if not _C._recorder_of(value):
            if registry != "_parameters":
                _recording.note_created(value)
            return
        old = vars(self).get(name)
        if _recording.is_building() and isinstance(old, Tensor) and not _C._recorder_of(old):
            _recording.refuse(
                f"a program cannot replace the tensor '{name}' at each run. Change it in place "
                f"with self.{name}.copy_(...), or use minigrad.compile"
            )

    def __delattr__(self, name: str) -> None:
        for registry in _REGISTRIES:
            vars(self)[registry].pop(name, None)
        object.__delattr__(self, name)

    def _register(self, name: str, value: Any, registry: str, kind: type) -> None:
        if not name or "." in name:
            raise KeyError(f"expected a name without dots, got {name!r}")
        if hasattr(self, name) and name not in vars(self).get(registry, ()):
            raise KeyError(f"the attribute '{name}' already exists")
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"'{name}' must be a {kind.__name__} or None, got {type(value).__name__}"
            )
        self._store(name, value, registry)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or with None reserve its name."""
        self._register(name, param, "_parameters", Parameter)

    @acts_at_once
    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that belongs to the module's state but is not learned."""
        self._register(name, _recording.settled(tensor), "_buffers", Tensor)
        others = tuple(other for other in self._transient if other != name)
        self._transient = others if persistent else (*others, name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        self._register(name, module, "_modules", Module)

    # ---- The tree ----

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct submodule once, with its name."""
        return _distinct((name, m) for name, m in self._modules.items() if m is not None)

    def children(self) -> Iterator[Module]:
        """Each direct submodule once."""
        return (module for _, module in self.named_children())

    def _walk(
        self, prefix: str = "", above: tuple[Module, ...] = ()
    ) -> Iterator[tuple[str, Module]]:
        """Every path to a module, also several to the same one."""
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None and child is not self and child not in above:
                yield from child._walk(_joined(prefix, name), (*above, self))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once, with its path."""
        return _distinct(self._walk(prefix))

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def _members(self, registry: str, prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        return _distinct(
            (_joined(path, name), member)
            for path, module in (self._walk(prefix) if recurse else [(prefix, self)])
            for name, member in vars(module)[registry].items()
            if member is not None
        )

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, with its path."""
        return self._members("_parameters", prefix, recurse)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Each buffer once, with its path."""
        return self._members("_buffers", prefix, recurse)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    @acts_at_once
    def apply(self: _M, fn: Callable[[Module], object]) -> _M:
        """Call `fn` on every submodule, children first, and on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # ---- Modes ----

    @property
    def training(self) -> bool:
        """Whether dropout and batch normalization behave as in training."""
        if _recording.active and self._training and (recording := _recording.state.recording):
            recording.training_reads.append((_C._user_line(), len(recording.builder)))
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def train(self: _M, mode: bool = True) -> _M:
        """Put this module and all below it into training mode, or with False take them out."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: expected True or False, got {mode!r}")
        self._training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: _M) -> _M:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self: _M, requires_grad: bool = True) -> _M:
        """Freeze all parameters, or let them learn."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of all parameters."""
        _C._zero_grad(list(self.parameters()), set_to_none)

    @acts_at_once
    def to(self: _M, *args: Any, **options: Any) -> _M:
        """Convert the floating-point parameters and buffers, which stay the same objects."""
        dtype, layout = parse_to(args, options)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"to: a module takes only floating-point dtypes, got {dtype}")
        if dtype is None and layout is preserve_format:
            return self
        changes = []
        for tensor in (*self.parameters(), *self.buffers()):
            for part in (tensor, tensor.grad):
                if part is not None and part.is_floating_point():
                    format = layout if part.ndim == 4 else None
                    changes.append((part, part.data.to(dtype, memory_format=format)))
        for part, data in changes:
            part.data = data
        return self

    def float(self: _M) -> _M:
        """The same as `to(float32)`."""
        return self.to(_C.float32)

    def double(self: _M) -> _M:
        """The same as `to(float64)`."""
        return self.to(_C.float64)

    def cpu(self: _M) -> _M:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    # ---- State ----

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        for path, module in self._walk():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in module._transient:
                    yield _joined(path, name), tensor

    @acts_at_once
    def state_dict(self) -> OrderedDict[str, Tensor]:
        """The parameters and buffers by path. They share the module's memory."""
        return OrderedDict((name, tensor.detach()) for name, tensor in self._state())

    @acts_at_once
    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True
    ) -> _IncompatibleKeys:
        """Copy in the values of `state_dict`. If anything does not fit, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict, got {type(state_dict).__name__}")
        own = dict(self._state())
        given = {name: _recording.settled(state_dict[name]) for name in own if name in state_dict}
        keys = _IncompatibleKeys(
            [name for name in own if name not in given], [n for n in state_dict if n not in own]
        )
        problems = [
            f"{what} key(s): {', '.join(map(repr, names))}"
            for what, names in zip(("Missing", "Unexpected"), keys, strict=True)
            if strict and names
        ]
        for name, value in given.items():
            if not isinstance(value, Tensor):
                problems.append(f"'{name}' is a {type(value).__name__}, not a tensor")
            elif value.shape != own[name].shape:
                shapes = f"{tuple(value.shape)}, but the module's is {tuple(own[name].shape)}"
                problems.append(f"size mismatch for '{name}': its shape is {shapes}")
        if problems:
            raise RuntimeError(f"load_state_dict for {type(self).__name__}: {'; '.join(problems)}")
        with no_grad():
            for name, value in given.items():
                own[name].copy_(value)
        return keys

    # ---- Printing ----

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = [
            *self.extra_repr().splitlines(),
            *(f"({n}): {m!r}" for n, m in self._modules.items()),
        ]
        body = "\n".join(lines)
        if self._modules or len(lines) > 1:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({body})"


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in pairs:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item
