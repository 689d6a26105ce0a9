"""Whole modules and what they hold: which names a file may use, and PyTorch's form of their state.

A module is saved with the attributes that PyTorch's would have, so either side reads the other's.
Nothing here imports a module that a file names, or calls what it names unless the user allowed it.
"""

import abc
import enum
import inspect
import re
import sys
from collections import OrderedDict
from typing import Any

from minigrad import nn
from minigrad._C import Tensor
from minigrad.nn import modules as layers
from minigrad.nn._layers._base import Call
from minigrad.nn._layers._linear import _Convolution, _Transposed
from minigrad.nn._registry import REGISTRIES
from minigrad.nn.utils import _weight_norms

allowed: list[Any] = []  # by the user: classes and functions, or pairs of one and its name

_LAYER = re.compile(r"torch\.nn(?:\.modules\.\w+)?\.(\w+)")
_FUNCTIONAL = re.compile(r"torch\.(?:nn\.functional|_C\._nn)\.(\w+)")
_OPERATION = re.compile(r"torch(?:\._C\._VariableFunctionsClass)?\.(\w+)")
_RENAMED = {"log_sigmoid": "logsigmoid"}
_HOOKS = "_backward _backward_pre _forward _forward_pre _state_dict _state_dict_pre"
_HOOK_TABLES = [
    f"{x}_hooks" for x in f"{_HOOKS} _load_state_dict_pre _load_state_dict_post".split()
]
_HOOK_TABLES += ["_forward_hooks_with_kwargs", "_forward_hooks_always_called"]
_HOOK_TABLES += ["_forward_pre_hooks_with_kwargs"]
# The attributes that loading looks into, with the types that they may have.
_INTERPRETED: dict[str, tuple[type, ...]] = dict.fromkeys(_HOOK_TABLES, (dict, OrderedDict, set))
_INTERPRETED |= {"training": (bool, int), "_non_persistent_buffers_set": (set,)}
_UNSAVED = dict.fromkeys(["_call_hooks", "_state_hooks"], "hooks or a spectral_norm")
_WEIGHT_NORM = "torch.nn.utils.weight_norm", "WeightNorm"
# PyTorch's bookkeeping, which would go stale here.
_THEIRS_ONLY = {
    nn.Module: ["_is_full_backward_hook"],
    nn.RNNBase: ["_all_weights", "_flat_weights", "_flat_weights_names", "_flat_weight_refs"],
    nn.ParameterList: ["_size"],
    nn.ParameterDict: ["_keys"],
}


class Unknown:
    """Stands for what `load(skip_unknown=True)` did not make, with the data that the file gave it.

    `name` is that of the class or function, and `args` is None if the file only mentions it.
    `state` usually has an object's attributes, and `items` are those of a list.
    """

    def __init__(self, name: str) -> None:
        self.name, self.items = name, list[Any]()
        self.args: Any = None
        self.state: Any = None

    def __repr__(self) -> str:
        return f"Unknown({self.name!r})"


class WeightNorm:
    """In a file, a `weight_norm` is a hook of this class, as it is in PyTorch."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim


def _is_class(value: object, base: type) -> bool:
    return issubclass(type(value), type) and base in inspect.getmro(value)  # type: ignore[arg-type]


def _allowed_names() -> dict[str, Any]:
    pairs = (x if isinstance(x, tuple) else (x, ".".join(_home(x))) for x in allowed)
    return {name: value for value, name in pairs}


def _home(value: Any) -> tuple[str, str]:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return str(getattr(value, "__module__", "")), name


def _imported(name: str) -> Any:
    """What has this dotted name already. No `__getattr__` is asked, since it might import."""
    steps = name.split(".")
    count = max((n for n in range(1, len(steps)) if ".".join(steps[:n]) in sys.modules), default=0)
    value: Any = sys.modules.get(".".join(steps[:count]))
    for step in steps[count:]:
        value = value if value is None else inspect.getattr_static(value, step, None)
    return value.__func__ if type(value) is staticmethod else value


def _ours(name: str) -> Any:
    """Our layer, or function of tensors, for PyTorch's name."""
    last = _RENAMED.get(last := name.rpartition(".")[2], last)
    if name == ".".join(_WEIGHT_NORM):
        return WeightNorm
    if _LAYER.fullmatch(name):
        return kind if _is_class(kind := vars(layers).get(last), nn.Module) else None
    if _FUNCTIONAL.fullmatch(name) and last[0] != "_":
        return function if callable(function := vars(nn.functional).get(last)) else None
    if _OPERATION.fullmatch(name) and last[0] != "_" and last in vars(Tensor):
        return function if callable(function := _imported(f"minigrad.{last}")) else None
    return None


def find(name: str) -> Any:
    """The class or function that a file may mean by this name, or None."""
    if (value := _ours(name) or _allowed_names().get(name)) is not None:
        return value
    return kind if _is_class(kind := _imported(name), nn.Module) else None


def name_of(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a file can mention this class or function."""
    if value is WeightNorm:
        return _WEIGHT_NORM
    (module, name), short = _home(value), getattr(value, "__name__", "")
    files = [f"torch.nn.modules.{x}" for x in layers._FILES if short in vars(vars(layers)[x])]
    for home in *files, "torch.nn.functional", "torch":
        if _ours(f"{home}.{short}") is value:
            return home, short
    return (module, name) if _imported(f"{module}.{name}") is value else None


def has_own_hash(key: object) -> bool:
    """Whether putting it in a dict would run its class's code, while it still lacks attributes."""
    kind = type(key)
    if kind in (tuple, frozenset):
        return any(map(has_own_hash, key))  # type: ignore[call-overload]
    is_made_blank = _is_only_attributes(kind) and not issubclass(kind, enum.Enum)
    return is_made_blank and kind.__hash__ is not object.__hash__


def is_allowed(value: object) -> bool:
    return any(value is known for known in _allowed_names().values())


def class_of(value: object) -> type | None:
    """The class of an object whose attributes are all of it. A compiled module counts as plain."""
    kind = _imported(".".join(_home(type(value))))
    if not (_is_class(kind, object) and isinstance(value, kind) and hasattr(value, "__dict__")):
        return None
    is_usual = all(getattr(kind, x) is getattr(object, x) for x in ("__reduce__", "__reduce_ex__"))
    return kind if is_usual and _is_only_attributes(kind) else None


def _is_only_attributes(kind: type) -> bool:
    """Whether it has no slots, and derives from no native class but `object`."""
    makers = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not has_slots and not any(map(inspect.isbuiltin, makers))


def state_of(value: Any) -> dict[str, Any]:
    """The attributes to save. A TypeError says what stands in the way."""
    state = value.__getstate__() if hasattr(value, "__getstate__") else vars(value)
    if not isinstance(state, dict | None):
        raise TypeError("its __getstate__ gives no dict")
    state = dict(state or {})
    if not isinstance(value, nn.Module):
        return state
    for name, what in _UNSAVED.items():
        if state.pop(name, None):
            raise TypeError(f"it has {what}")
    for registry in REGISTRIES:
        state[registry] = dict(state[registry])
        for name in state[registry]:
            state.pop(name, None)
    state["training"] = state.pop("_training")
    state["_non_persistent_buffers_set"] = set(state.pop("_unsaved_buffers", ()))
    state |= {table: OrderedDict() for table in _HOOK_TABLES}
    for number, formula in enumerate(state.pop("_formulas", {}).values()):
        state["_forward_pre_hooks"][-1 - number] = WeightNorm(formula.name, formula.dim)
    return state | {"_is_full_backward_hook": None} | _for_pytorch(value)


def _for_pytorch(module: Any) -> dict[str, Any]:
    """What PyTorch's layer keeps beyond ours."""
    match module:
        case nn.RNNBase():
            names = {id(weight): name for name, weight in module._parameters.items()}
            groups = [[names[id(weight)] for weight in group] for group in module.all_weights]
            flat = [name for group in groups for name in group]
            weights = [module._parameters[name] for name in flat]
            return {"_all_weights": groups, "_flat_weights_names": flat, "_flat_weights": weights}
        case _Convolution():
            is_transposed = isinstance(module, _Transposed)
            given, sides = module.padding, list[int]()
            for d, (size, step) in enumerate(zip(module.kernel_size, module.dilation, strict=True)):
                total = (
                    step * (size - 1) * (given == "same") if type(given) is str else 2 * given[d]
                )
                sides[:0] = total // 2, total - total // 2
            return {"_reversed_padding_repeated_twice": tuple(sides), "transposed": is_transposed}
        case nn.MultiheadAttention():
            return {"_qkv_same_embed_dim": module.in_proj_weight is not None}
        case nn.TransformerEncoderLayer():
            return {"activation_relu_or_gelu": 0}  # which keeps it from its fused path
        case nn.ZeroPad1d() | nn.ZeroPad2d():
            return {"value": 0.0}
        case nn.ParameterList():
            return {"_size": len(module)}
        case nn.ParameterDict():
            return {"_keys": dict.fromkeys(module)}
    return {}


def blank(kind: Any, args: tuple[Any, ...]) -> Any:
    """An object of a class that `find` gave, which `fill` completes; or None."""
    if _is_class(kind, enum.Enum):
        return next((x for x in kind if args == (x.value,)), None)
    if args or not (_is_class(kind, object) and _is_only_attributes(kind)):
        return None
    usual = None, nn.Module.__setstate__
    if getattr(kind, "__setstate__", None) not in usual and not is_allowed(kind):
        raise ValueError(
            f"its {kind.__name__} needs its own __setstate__ to run, and no code from a file is "
            f"run. Allow it with minigrad.serialization.safe_globals([{kind.__name__}])"
        )
    return object.__new__(kind)


def fill(target: Any, state: Any, is_strict: bool = True) -> None:
    """Give a blank object its attributes. Unless it is strict, a module's hooks are left out."""
    if type(state) is not dict or not all(type(name) is str for name in state):
        raise ValueError(f"it has a {type(target).__name__} that is corrupt or not supported")
    norms = list[WeightNorm]()
    if isinstance(target, nn.Module):
        state = _for_us(target, dict(state), is_strict, norms)
    if hasattr(type(target), "__setstate__"):
        type(target).__setstate__(target, state)
    else:
        vars(target).update(state)
    if norms and type(kind := type(target)) not in (type, abc.ABCMeta) and not is_allowed(kind):
        raise ValueError(
            f"its weight_norm needs the metaclass of {kind.__name__} to run. Allow that with "
            f"minigrad.serialization.safe_globals([{kind.__name__}])"
        )
    for norm in norms:
        if type(norm.name) is not str or type(norm.dim) is not int:
            raise ValueError("it has a corrupt weight_norm")
        _weight_norms.compute_from_parts(target, norm.name, norm.dim)


def _for_us(
    module: nn.Module, state: dict[str, Any], is_strict: bool, norms: list[WeightNorm]
) -> dict[str, Any]:
    title = type(module).__name__
    for name, kinds in _INTERPRETED.items():
        if name in state and type(state[name]) not in kinds:
            raise ValueError(f"it has a {title} with a corrupt {name}")
    tables = [state.pop(table, ()) for table in _HOOK_TABLES]
    hooks = [x for table in tables for x in (table.values() if isinstance(table, dict) else table)]
    norms += [hook for hook in hooks if type(hook) is WeightNorm]
    if is_strict and len(hooks) > len(norms):
        raise ValueError(f"its {title} has hooks, which would be lost. Pass skip_unknown=True")
    for kind, names in _THEIRS_ONLY.items():
        for name in names if isinstance(module, kind) else ():
            state.pop(name, None)
    for registry, kind in zip(REGISTRIES, (Tensor, Tensor, nn.Module), strict=True):
        members: Any = state.get(registry)
        if type(members) not in (dict, OrderedDict) or not all(
            type(name) is str and isinstance(member, kind | Unknown | None)
            for name, member in members.items()
        ):
            raise ValueError(f"it has a {title} with corrupt {registry[1:]}")
        state.update(members)
    state["_training"] = bool(state.pop("training"))
    if unsaved := state.pop("_non_persistent_buffers_set", ()):
        state["_unsaved_buffers"] = tuple(sorted(x for x in unsaved if type(x) is str))
    return _beyond_pytorch(module, state) | state


def _beyond_pytorch(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """What our layer keeps beyond PyTorch's."""
    match module:
        case Call():
            ours: list[Any] = [
                x for x in type(module).__mro__ if x.__module__.startswith("minigrad.")
            ]
            taken = {name for x in ours for name in inspect.signature(x.__init__).parameters}
            found: dict[str, Any] = {"_settings": tuple(name for name in state if name in taken)}
            if isinstance(module, nn.Upsample):
                given = "size" if state["scale_factor"] is None else "scale_factor"
                found["_shown"] = f"{given}={{{given}}}, mode={{mode!r}}"
            return found
        case nn.RNNCell():
            return {"mode": "RNN_" + str.upper(state["nonlinearity"]), "proj_size": 0}
        case nn.RNNBase() | nn.GRUCell() | nn.LSTMCell():
            return {"proj_size": 0}
        case nn.ParameterList() | nn.ParameterDict():
            if any(name[:1] != "_" and name not in state["_parameters"] for name in state):
                raise ValueError(f"its {type(module).__name__} holds what is no parameter")
    return {}
