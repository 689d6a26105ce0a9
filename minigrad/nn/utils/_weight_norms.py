"""Weights that a module computes from other parameters whenever it reads them.

A write to such a weight, as by `nn.init`, goes on to those parameters.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from minigrad import _C
from minigrad._C import Tensor
from minigrad._recording import acts_at_once
from minigrad.autograd import no_grad
from minigrad.nn import init
from minigrad.nn._module import Module
from minigrad.nn.parameter import Parameter

__all__ = ["remove_weight_norm", "spectral_norm", "weight_norm"]

_M = TypeVar("_M", bound=Module)
_FIRST_ITERATIONS = 15


class _Formula(NamedTuple):
    """`read` and `write` take the name, the dimension and the module first."""

    name: str
    dim: int | None
    read: Callable[..., Tensor]
    write: Callable[..., None]
    parts: tuple[str, ...]  # the suffixes of the parameters behind the weight

    def __call__(self, module: Module) -> Tensor:
        return self.read(self.name, self.dim, module)

    def sources(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.name + part) for part in self.parts]


class _WithFormulas(Module):
    """A `__getattr__` would slow down every module if `Module` had it."""

    def __init_subclass__(cls) -> None:
        """The user's own is not run: it may register the class, and a file may have named that."""

    def __getattr__(self, name: str) -> Any:
        if formula := vars(self).get("_formulas", {}).get(name):
            weight = formula(self)
            _C._on_write(weight, _WriteBack(formula, self))
            return weight
        return getattr(super(), "__getattr__", super().__getattribute__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_formulas", ()):
            raise TypeError(f"'{name}' is computed from other parameters; assign to its .data")
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__[1:], vars(self)


@functools.cache
def _with_formulas(base: type) -> type[Module]:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (_WithFormulas, base), names)


class _WriteBack:
    """Once the parameters have moved on, as by training, a weight that was kept is a mere copy."""

    def __init__(self, formula: _Formula, module: Module) -> None:
        self._formula, self._module = formula, weakref.ref(module)
        self._stamp = _C._Stamp(formula.sources(module))

    @no_grad()
    def __call__(self, weights: list[Tensor], masks: list[Tensor]) -> list[Tensor | None]:
        formula, module = self._formula, self._module()
        if module is not None and self._stamp.holds(formula.sources(module)):
            formula.write(formula.name, formula.dim, module, *weights, *masks)
            self._stamp = _C._Stamp(formula.sources(module))
        return []


def _blank(base: type) -> Module:
    return object.__new__(_with_formulas(base))


def _weight_of(module: Module, name: str) -> Parameter:
    if name in vars(module).get("_formulas", ()):
        raise RuntimeError(f"'{name}' is already normalized")
    return module.get_parameter(name)


def _compute(module: Module, formula: _Formula) -> None:
    module._parameters.pop(formula.name, None)
    vars(module).pop(formula.name, None)
    if "_formulas" not in vars(module):
        object.__setattr__(module, "__class__", _with_formulas(cast(type, type(module))))
    vars(module).setdefault("_formulas", {})[formula.name] = formula


def _norm_per_slice(weight: Tensor, dim: int | None) -> Tensor:
    if dim is None or dim == -1:  # PyTorch's two spellings of the whole tensor
        return weight.norm()
    shape = [1] * weight.ndim
    shape[dim] = weight.shape[dim]
    return _as_matrix(weight, dim).norm(dim=1).view(shape)


def _as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def _rescaled(name: str, dim: int | None, module: Module) -> Tensor:
    length, direction = (getattr(module, name + part) for part in ("_g", "_v"))
    return direction * (length / _norm_per_slice(direction, dim))  # type: ignore[no-any-return]


def _set_rescaled(name: str, dim: int | None, module: Module, weight: Tensor, _: Tensor) -> None:
    length, direction = (getattr(module, name + part) for part in ("_g", "_v"))
    length.copy_(_norm_per_slice(weight, dim))
    direction.copy_(_C.where(length != 0, weight, direction))  # zeros have no direction


@acts_at_once
def weight_norm(module: _M, name: str = "weight", dim: int | None = 0) -> _M:
    """Learn each slice of a weight along `dim` as a length `name_g` and a direction `name_v`."""
    weight = _weight_of(module, name).detach()
    module.register_parameter(f"{name}_g", Parameter(_norm_per_slice(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    compute_from_parts(module, name, dim)
    return module


def compute_from_parts(module: Module, name: str, dim: int | None) -> None:
    _compute(module, _Formula(name, dim, _rescaled, _set_rescaled, ("_g", "_v")))


@acts_at_once
def remove_weight_norm(module: _M, name: str = "weight") -> _M:
    """Undo `weight_norm`, and keep the present value of the weight."""
    if f"{name}_g" not in module._parameters:
        raise ValueError(f"remove_weight_norm: '{name}' has no weight_norm")
    weight = Parameter(vars(module)["_formulas"].pop(name)(module).detach())
    delattr(module, f"{name}_g")
    delattr(module, f"{name}_v")
    module.register_parameter(name, weight)
    return module


def _unit(vector: Tensor, eps: float) -> Tensor:
    return vector / vector.norm().clamp(min=eps)


def _spectral_parts(name: str, module: Module) -> list[Tensor]:
    return [getattr(module, name + part) for part in ("_orig", "_u", "_v")]


@no_grad()
def _iterate(name: str, dim: int, count: int, eps: float, module: Module, args: Any) -> None:
    weight, u, v = _spectral_parts(name, module)
    matrix = _as_matrix(weight, dim)
    for _ in range(count if module.training else 0):
        v.copy_(_unit(u @ matrix, eps))
        u.copy_(_unit(matrix @ v, eps))


def _of_unit_gain(name: str, dim: int, module: Module) -> Tensor:
    weight, u, v = _spectral_parts(name, module)
    # Copies, as a second call changes the vectors before this one's backward pass reads them.
    return weight / (u.clone() @ (_as_matrix(weight, dim) @ v.clone()))


def _set_of_unit_gain(name: str, dim: int, module: Module, weight: Tensor, mask: Tensor) -> None:
    original = getattr(module, f"{name}_orig")
    original.copy_(_C.where(mask, weight, original))
    _settle(name, dim, module)


@no_grad()
def _settle(name: str, dim: int, module: Module) -> None:
    """Find the vectors of a new weight, so that reading it gives a sensible scale at once."""
    weight, u, v = _spectral_parts(name, module)
    matrix = _as_matrix(weight, dim)
    for _ in range(_FIRST_ITERATIONS):
        for vector, side, other in (v, matrix.T, u), (u, matrix, v):
            size = (found := side @ other).norm()
            vector.copy_(_C.where(size > 0, found / size, vector))


@acts_at_once
def spectral_norm(
    module: _M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _M:
    """Divide a weight, which becomes `name_orig`, by its largest singular value.

    Each call in training improves the singular vectors, the buffers `name_u` and `name_v`. `dim`
    is that of the outputs: by default 1 for a transposed convolution, and otherwise 0.
    """
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: expected at least 1 iteration, got {n_power_iterations}")
    weight = _weight_of(module, name)
    dim = int(getattr(module, "transposed", False)) if dim is None else dim
    sizes = _as_matrix(weight, dim).shape
    module.register_parameter(f"{name}_orig", weight)
    for part, size in zip(("_u", "_v"), sizes, strict=True):
        module.register_buffer(name + part, _unit(init.normal_(weight.new_empty(size)), eps))
    _settle(name, dim, module)
    _compute(module, _Formula(name, dim, _of_unit_gain, _set_of_unit_gain, ("_orig",)))
    module.register_forward_pre_hook(
        functools.partial(_iterate, name, dim, n_power_iterations, eps)
    )
    return module
