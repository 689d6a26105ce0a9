"""The base class of layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import DeviceLike, named_gpu
from minigrad._formats import preserve_format
from minigrad._ops.creation import empty_like
from minigrad._recording import acts_at_once
from minigrad._system.lacking import explain_in_class
from minigrad._tensor import parse_to
from minigrad._tensor.sharing import share
from minigrad.autograd._handles import RemovableHandle
from minigrad.nn import _hooks, _loading, _state
from minigrad.nn._registry import (
    REGISTRIES,
    Registry,
    distinct,
    member_at,
    members,
    register,
    store,
)
from minigrad.nn.parameter import Buffer, Parameter

__all__ = ["Module"]

_M = TypeVar("_M", bound="Module")


class Module:
    """A part of a model. A subclass assigns its parts in `__init__`, and defines `forward`.

    Parameters, buffers and submodules are listed in registries, and are also ordinary attributes,
    so that reading one costs nothing. Internals are functions rather than methods, so that they
    cannot clash with the names that a subclass picks.
    """

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Module | None]
    _training: bool
    _unsaved_buffers: tuple[str, ...] = ()
    _version = 1  # of its entries in a state dict, whose `_metadata` records it
    _state_hooks: OrderedDict[int, _hooks.Hook] | None = None
    _call_hooks: OrderedDict[int, _hooks.Hook] | None = None
    # Precedes the hooks. It may give a `with` block for the call, and inside that gives None.
    _call_block: Callable[[], Any] | None = None

    def __new__(cls: type[_M], *args: Any, **kwargs: Any) -> _M:
        self = super().__new__(cls)
        if _recording.active and _recording.state.recording:
            _recording.state.recording.made(self)
        return self

    def __init__(self) -> None:
        vars(self).update({name: Registry(self) for name in REGISTRIES}, _training=True)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if "_own_forward" in state:  # what the attribute was before `compile`, if there was one
            state.pop("forward", None)
            if (own := state.pop("_own_forward")) is not None:
                state["forward"] = own
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: Registry(self, state[name]) for name in REGISTRIES})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_call_impl" in vars(cls):
            raise NotImplementedError(f"{cls.__name__} overrides _call_impl, which is never called")
        for name in ("__init__", "reset_parameters"):
            if name in vars(cls):
                setattr(cls, name, acts_at_once(vars(cls)[name]))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's result. Call the module itself rather than this."""
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _recording.active and (observed := _recording.enter(self)):
            return observed(Module.__call__, (self, *args), kwargs)
        if self._call_hooks is None:
            return self.forward(*args, **kwargs)
        if self._call_block and (block := self._call_block()):
            with block:
                return Module.__call__(self, *args, **kwargs)
        if self._call_hooks:
            return _hooks.call(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compile `forward` in place, with the options of `minigrad.compile`. Hooks stay outside.

        Copies and pickles of the module are not compiled.
        """
        from minigrad._compile.compiled import compile

        vars(self).setdefault("_own_forward", vars(self).get("forward"))
        self.forward = compile(self.forward, **options)  # type: ignore[method-assign]

    # ---- Hooks ----

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each call. It may return other arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return both.
        """
        return _hooks.add(self, _hooks.Hook("forward_pre", hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, result)` after each call. It may return another result.

        With `with_kwargs`, `kwargs` follows `args`. With `always_call` it also follows a failure.
        """
        return _hooks.add(self, _hooks.Hook("forward", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` on the results' gradients. It may return others."""
        return _hooks.add(self, _hooks.Hook("backward_pre", hook), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return another `grad_input`.

        The tuples have a gradient, or None, for each positional argument and each result.
        """
        return _hooks.add(self, _hooks.Hook("backward", hook), prepend)

    # ---- Attributes ----

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter):
            store(self, name, value, "_parameters")
        elif isinstance(value, Module):
            store(self, name, value, "_modules")
        elif isinstance(value, Buffer) and value is not own.get(name):
            self.register_buffer(name, value, value.persistent)
        elif registry := next((r for r in REGISTRIES if name in own.get(r, ())), None):
            if value is not None and not (registry == "_buffers" and isinstance(value, Tensor)):
                raise TypeError(
                    f"'{name}' is one of the module's {registry[1:]}, "
                    f"and cannot be assigned a {type(value).__name__}"
                )
            store(self, name, value, registry)
        elif name in REGISTRIES and name in own:
            entries = dict(value)
            own[name].clear()
            own[name].update(entries)
        else:
            store(self, name, value, None)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        for registry in REGISTRIES:
            vars(self)[registry].pop(name, None)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or with None reserve its name."""
        register(self, name, param, "_parameters", Parameter)

    @acts_at_once
    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is not learned. The state dict has it if it is `persistent`."""
        register(self, name, _recording.settled(tensor), "_buffers", Tensor)
        if persistent == (name in self._unsaved_buffers):
            self._unsaved_buffers = tuple(sorted({*self._unsaved_buffers} ^ {name}))

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        register(self, name, module, "_modules", Module)

    register_module = add_module

    # ---- The tree ----

    def get_submodule(self, target: str) -> Module:
        """The module at a path such as "encoder.layers.0"; this one for ""."""
        return member_at(self, target, "_modules") if target else self

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a path. With `strict`, it must replace one."""
        path, _, name = target.rpartition(".")
        if strict:
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a path such as "head.weight"."""
        return member_at(self, target, "_parameters")  # type: ignore[no-any-return]

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a path such as "norm.running_mean"."""
        return member_at(self, target, "_buffers")  # type: ignore[no-any-return]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct submodule once, with its name."""
        return distinct((name, m) for name, m in self._modules.items() if m is not None)

    def children(self) -> Iterator[Module]:
        """Each direct submodule once."""
        return (module for _, module in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their paths, except those in `memo`."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _state.joined(prefix, name), remove_duplicate)

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their paths. By default a tied one comes once."""
        return members(self, "_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their paths. By default a shared one comes once."""
        return members(self, "_buffers", prefix, recurse, remove_duplicate)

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
            recording.read_flag(self)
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

    # ---- Conversions ----

    @acts_at_once
    def _apply(self: _M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _M:
        """Every conversion goes through this. Override it to convert other tensors too."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        _state.replace_elements(self, fn)
        return self

    @acts_at_once
    def to(self: _M, *args: Any, **options: Any) -> _M:
        """Move parameters and buffers, and convert those of floats. They stay the same objects."""
        dtype, device, layout = parse_to(args, options)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"to: a module takes only floating-point dtypes, got {dtype}")

        def converted(x: Tensor) -> Tensor:
            format = layout if x.ndim == 4 else None
            return x.to(device, dtype if x.is_floating_point() else None, memory_format=format)

        if dtype is not None or device is not None or layout is not preserve_format:
            _state.convert(self, converted, "to")
        return self

    @acts_at_once
    def type(self: _M, dst_type: Any) -> _M:
        """Convert all parameters and buffers, also those that are not floating-point."""
        _state.convert(self, lambda x: x.type(dst_type), "type")
        return self

    @acts_at_once
    def to_empty(self: _M, *, device: DeviceLike, recurse: bool = True) -> _M:
        """Give parameters and buffers new memory on the device, without their values."""
        return self._apply(lambda x: empty_like(x, device=device), recurse=recurse)

    def half(self: _M) -> _M:
        """The same as `to(float16)`."""
        return _cast(self, _C.float16, "half")

    def bfloat16(self: _M) -> _M:
        """The same as `to(bfloat16)`."""
        return _cast(self, _C.bfloat16, "bfloat16")

    def float(self: _M) -> _M:
        """The same as `to(float32)`."""
        return _cast(self, _C.float32, "float")

    def double(self: _M) -> _M:
        """The same as `to(float64)`."""
        return _cast(self, _C.float64, "double")

    def share_memory(self: _M) -> _M:
        """Move parameters and buffers to memory that child processes and queues share."""
        share([*self.parameters(), *self.buffers()])
        return self

    def cpu(self: _M) -> _M:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self: _M, device: DeviceLike = None) -> _M:
        """The same as `to("cuda")`, or for that device."""
        return self.to(named_gpu(device))

    # ---- State ----

    @acts_at_once
    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> OrderedDict[str, Any]:
        """The parameters and buffers by path. They share the module's memory.

        It also has the result of `get_extra_state()`, for each module that defines that.
        """
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = metadata
        if has_hooks := self._state_hooks:
            for hook in _hooks.state_hooks(self, "save_pre"):
                hook.function(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        for hook in _hooks.state_hooks(self, "save") if has_hooks else ():
            if (other := hook.function(self, destination, prefix, metadata)) is not None:
                destination = other
        return destination  # type: ignore[no-any-return]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Add this module's own entries, and not those of its children."""
        for name, tensor in _state.saved_tensors(self):
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if get_extra_state := getattr(self, "get_extra_state", None):
            destination[prefix + _state.EXTRA] = get_extra_state()

    @acts_at_once
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _loading.IncompatibleKeys:
        """Copy in the values of `state_dict`. If anything does not fit, nothing changes.

        The values are tensors, NumPy arrays or PyTorch's tensors. With `assign` they replace the
        module's own, which then have their dtypes. Tied weights stay tied.
        """
        return _loading.load(self, state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries. Override it to read those of an older `_version`."""
        faults = missing_keys, unexpected_keys, error_msgs
        _loading.load_own(self, state_dict, prefix, local_metadata, strict, *faults)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict`."""
        return _hooks.add(self, _hooks.Hook("save_pre", hook))

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)`, which may edit the dict."""
        return self._register_state_dict_hook(partial(_hooks.in_place, hook))

    def _register_state_dict_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _hooks.add(self, _hooks.Hook("save", hook))

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook` before loading, with the module and `_load_from_state_dict`'s arguments."""
        return _hooks.add(self, _hooks.Hook("load_pre", hook))

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        hook = hook if with_module else partial(_hooks.without_module, hook)
        return self.register_load_state_dict_pre_hook(hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading. It may edit those two lists."""
        return _hooks.add(self, _hooks.Hook("load", hook))

    # ---- Printing ----

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def _child_lines(self) -> Iterable[str]:
        return (f"({name}): {child!r}" for name, child in self._modules.items())

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *self._child_lines()]
        body = "\n".join(lines)
        if self._modules or len(lines) > 1:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({body})"


@acts_at_once
def _cast(module: _M, dtype: _C.dtype, method: str) -> _M:
    _state.convert(module, lambda x: x.to(dtype) if x.is_floating_point() else x, method)
    return module


explain_in_class(Module, ["register_backward_hook", "xpu"])
