"""Loading a state dict. A load that fails leaves the module as it was.

Usually all is checked before anything is written. But hooks and overrides of
`_load_from_state_dict` expect each module to be loaded in its turn, so a load with those is undone
from a copy.
"""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._tensor.interop import address_of
from minigrad.autograd import no_grad
from minigrad.nn import _hooks
from minigrad.nn._registry import REGISTRIES, Registry
from minigrad.nn._state import EXTRA, joined, saved_tensors
from minigrad.nn.parameter import Parameter

if TYPE_CHECKING:
    from minigrad.nn._module import Module

_State = Mapping[str, Any]
_ASSIGN = "assign_to_params_buffers"  # PyTorch's key for `assign` in a module's metadata


class IncompatibleKeys(NamedTuple):
    """The keys that only the module has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def load(root: Module, state: _State, strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected a dict, got {type(state).__name__}")
    keys, problems = IncompatibleKeys([], []), list[str]()

    def check() -> None:
        found = [
            f"{what} key(s): {', '.join(map(repr, names))}"
            for what, names in zip(("Missing", "Unexpected"), keys, strict=True)
            if strict and names
        ]
        if found := found + problems:
            raise RuntimeError(f"load_state_dict for {type(root).__name__}: {'; '.join(found)}")

    parts = dict(root.named_modules(remove_duplicate=False))
    if not any(_hooks.customizes(part, "_load_from_state_dict") for part in parts.values()):
        write = _prepare(parts, state, assign, keys, problems)
        check()
        write()
        return keys

    metadata: Any = getattr(state, "_metadata", None) or {}

    def visit(module: Module, own: dict[str, Any], prefix: str) -> None:
        local = {**metadata.get(prefix[:-1], {}), **({_ASSIGN: True} if assign else {})}
        module._load_from_state_dict(own, prefix, local, True, keys[0], keys[1], problems)
        by_child = defaultdict[str, dict[str, Any]](dict)
        for key, value in own.items():
            by_child[_child_of(key, prefix)][key] = value
        for name, child in module._modules.items():
            if child is not None:
                visit(child, by_child[name], f"{prefix}{name}.")
        for hook in _hooks.state_hooks(module, "load"):
            if hook.function(module, keys) is not None:
                raise AssertionError("a load_state_dict post-hook must return None")

    given: Any = OrderedDict(state)  # the user's code may edit it
    given._metadata = metadata
    places = [(part, name, x) for part in root.modules() for name, x in saved_tensors(part)]
    with _undone_on_failure(root):
        visit(root, given, "")
        check()
        if assign:  # each module has replaced its own, so tie those again that were tied
            now = [(id(old), vars(part).get(name)) for part, name, old in places]
            last = {old: x for old, x in now if x is not None and id(x) != old}
            _replace(root.modules(), {id(x): last[old] for old, x in now if old in last})
    return keys


def load_own(
    module: Module,
    state: _State,
    prefix: str,
    metadata: _State,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    problems: list[str],
) -> None:
    """Load the module's own entries, and leave those of its children."""
    for hook in _hooks.state_hooks(module, "load_pre"):
        hook.function(module, state, prefix, metadata, strict, missing, unexpected, problems)
    own = {
        key: value
        for key, value in state.items()
        if key.startswith(prefix) and module._modules.get(_child_of(key, prefix)) is None
    }
    keys = IncompatibleKeys(missing, unexpected) if strict else IncompatibleKeys([], [])
    _prepare({prefix[:-1]: module}, own, metadata.get(_ASSIGN, False), keys, problems)()


def _child_of(key: str, prefix: str) -> str:
    """The name that follows the prefix, if more follows that."""
    name, dot, _ = key[len(prefix) :].partition(".")
    return name if dot and key.startswith(prefix) else ""


def _prepare(
    parts: dict[str, Module],
    state: _State,
    assign: bool,
    keys: IncompatibleKeys,
    problems: list[str],
) -> Callable[[], None]:
    """Note what does not fit the modules at these paths. The result writes what does."""
    tensors, setters, given = {}, {}, {}
    for path, module in parts.items():
        tensors.update({joined(path, name): tensor for name, tensor in saved_tensors(module)})
        if set_extra_state := getattr(module, "set_extra_state", None):
            setters[joined(path, EXTRA)] = set_extra_state
        if (count := joined(path, "num_batches_tracked")) not in state:
            tensors.pop(count, None)  # published weights may be older than batch norm's counter
    keys.missing_keys.extend(name for name in (*tensors, *setters) if name not in state)
    keys.unexpected_keys.extend(x for x in state if x not in tensors and x not in setters)
    for name, value in {name: _as_tensor(state[name]) for name in tensors if name in state}.items():
        if not isinstance(value, Tensor):
            problems.append(f"'{name}' is a {type(value).__name__}, not a tensor")
        elif value.shape != tensors[name].shape:
            shapes = f"{tuple(value.shape)}, but the module's is {tuple(tensors[name].shape)}"
            problems.append(f"size mismatch for '{name}': its shape is {shapes}")
        elif assign and tensors[name].requires_grad and not value.is_floating_point():
            problems.append(f"'{name}' requires a gradient, and so cannot be {value.dtype}")
        else:
            given[name] = value

    def write() -> None:
        for name, set_extra_state in setters.items():  # first, since the user's code may fail
            if name in state:
                set_extra_state(state[name])
        if assign:
            new = {id(tensors[name]): _like(tensors[name], x) for name, x in given.items()}
            _replace(parts.values(), new)
        else:
            with no_grad():
                for name, value in given.items():
                    tensors[name].copy_(value)

    return write


@contextlib.contextmanager
def _undone_on_failure(root: Module) -> Iterator[None]:
    """That covers each module's attributes, the elements of its tensors, and its extra state."""
    before = [
        (part, vars(part) | {name: dict(vars(part)[name]) for name in REGISTRIES})
        for part in root.modules()
    ]
    tensors = {x for _, own in before for x in own.values() if isinstance(x, Tensor)}
    elements = [(x, x.data, x.data.to("cpu", copy=True)) for x in tensors]
    extras = [
        (part.set_extra_state, copy.deepcopy(part.get_extra_state()))
        for part, _ in before
        if hasattr(part, "get_extra_state") and hasattr(part, "set_extra_state")
    ]
    try:
        yield
    except BaseException:
        for part, own in before:
            vars(part).clear()
            vars(part).update(own, **{name: Registry(part, own[name]) for name in REGISTRIES})
        for x, data, saved in elements:
            if (address_of(x), x.shape, x.dtype) != (address_of(data), data.shape, data.dtype):
                x.data = data
            if not data.cpu().equal(saved):  # others may be read-only
                data.copy_(saved)
        for set_extra_state, extra in extras:
            set_extra_state(extra)
        raise


def _as_tensor(value: Any) -> Any:
    """A tensor, if the value is one or an array of another library."""
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return _recording.settled(value)
    if not hasattr(value, "detach"):
        return _data.tensor(value, device=_data.CPU)
    value = value.detach().cpu()
    if str(value.dtype).endswith("bfloat16"):  # which NumPy lacks
        return _data.tensor(value.float().numpy(), _C.bfloat16, _data.CPU)
    return _data.tensor(value.numpy(), device=_data.CPU)


def _like(old: Tensor, new: Tensor) -> Tensor:
    if not isinstance(old, Parameter):
        return new.detach() if isinstance(new, Parameter) else new
    if isinstance(new, Parameter):
        return new.requires_grad_(old.requires_grad)
    return Parameter(new, old.requires_grad)


def _replace(modules: Iterable[Module], replacements: dict[int, Tensor]) -> None:
    for module in modules:
        for name, old in (*module._parameters.items(), *module._buffers.items()):
            if old is not None and id(old) in replacements:
                setattr(module, name, replacements[id(old)])
