"""What every function on tensors has in common, so that each body is only its formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from minigrad import _C, _recording
from minigrad._C import Tensor

Operand = Tensor | float
Dims = int | Sequence[int] | None
_F = TypeVar("_F", bound=Callable[..., Any])

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def method(function: _F) -> _F:
    """Attach a function to Tensor under its own name."""
    setattr(Tensor, function.__name__, function)
    return function


def attribute(function: _F) -> _F:
    """Attach a function to Tensor as a property."""
    setattr(Tensor, function.__name__, property(function))
    return function


def operation(
    *,
    as_method: bool = True,
    in_place: bool = False,
    widen: bool = False,
    native: Callable[..., Any] | None = None,
    unless: tuple[str, ...] = (),
) -> Callable[[_F], _F]:
    """Make a public function, which takes `out=`, `axis=` and `keepdims=` too.

    A parameter that is annotated as `Tensor` raises TypeError for anything else. With `in_place`,
    Tensor also gets `name_`. With `widen`, the body sees 16-bit floats as float32, and its results
    are rounded once. A `native` function serves the calls that use no keyword in `unless`.
    """

    def define(function: _F) -> _F:
        tensors = _tensor_parameters(function)
        positions = sum(1 << position for position in tensors.values() if position >= 0)
        public = _C._Operation(function, native or function, (*unless, *tensors), positions, widen)
        functools.update_wrapper(public, function)
        if as_method:
            method(public)
        if in_place:
            method(_changing(public, function.__name__ + "_"))
        return cast(_F, public)

    return define


def whole(function: _F) -> _F:
    """Make autocast see one operation of this name, and none of those that it is composed of."""
    return cast(_F, functools.wraps(function)(_C._Operation(function, function, (), 0, False)))


def _tensor_parameters(function: Callable[..., Any]) -> dict[str, int]:
    """Their positions, or -1 for those that are keywords only."""
    code = getattr(function, "__code__", None)
    if code is None:
        return {}
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {
        name: position if position < code.co_argcount else -1
        for position, name in enumerate(names)
        if function.__annotations__.get(name) in ("Tensor", Tensor)
    }


def _changing(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    def change(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The backward pass may need the elements that are about to be overwritten.
        operands = (self, *args, *kwargs.values()) if _C.is_grad_enabled() else ()
        old = self.clone() if any(getattr(x, "requires_grad", False) for x in operands) else self
        result = function(*(old if x is self else x for x in (self, *args)), **kwargs)
        if result.ndim > self.ndim or not _C.can_cast(result.dtype, self.dtype):
            raise RuntimeError(
                f"{name}: cannot store {result.dtype} {tuple(result.shape)} in {self.dtype} "
                f"{tuple(self.shape)}"
            )
        return self.copy_(result)

    change.__name__, change.__doc__ = name, "The same operation in place. Returns the tensor."
    return whole(change)


def is_half(x: Tensor) -> bool:
    return x.dtype is _C.float16 or x.dtype is _C.bfloat16


def widened(x: Tensor) -> Tensor:
    return x.float() if is_half(x) else x


def _in_float32(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    floats = [x for x in tensors if x.dtype.is_floating_point]
    dtypes = {x.dtype for x in [x for x in floats if x.ndim] or floats}

    def wide(x: Any) -> Any:
        return widened(x) if isinstance(x, Tensor) else x

    def rounded(x: Any) -> Any:
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(rounded, x))
        return x.to(*dtypes) if isinstance(x, Tensor) and x.dtype is _C.float32 else x

    result = function(*map(wide, args), **{key: wide(x) for key, x in kwargs.items()})
    return rounded(result) if len(dtypes) == 1 and kwargs.get("dtype") is None else result


def _into(name: str, result: Any, out: Any) -> Any:
    if isinstance(result, tuple) and isinstance(out, tuple | list) and len(result) == len(out):
        parts = (_into(name, part, target) for part, target in zip(result, out, strict=True))
        return getattr(result, "_make", tuple)(parts)
    if not isinstance(result, Tensor) or not isinstance(out, Tensor):
        raise TypeError(f"{name}: expected a tensor in `out` for each result")
    if _C.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{name}: `out` takes no part in gradients; use the result instead")
    if result.get_device() != out.get_device() and not _recording.is_building():
        raise RuntimeError(f"{name}: `out` is on {out.device}, but the result on {result.device}")
    resized = out.shape != result.shape
    if out.dtype is not result.dtype or (resized and _C._describe_memory(out, "resizing")[0]):
        raise RuntimeError(
            f"{name}: `out` is {out.dtype} {tuple(out.shape)}, but the result is {result.dtype} "
            f"{tuple(result.shape)}. Only an `out` without memory is resized"
        )
    if resized:
        out.data = result.clone()
        return out
    return out.copy_(result)


def call_in_full(function: Callable[..., Any], widen: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Serve a call that `_C._Operation` cannot simply pass on."""
    name, out = function.__name__, kwargs.pop("out", None)
    for spelling, ours in _NUMPY_SPELLINGS.items():
        if spelling in kwargs and ours not in kwargs:
            kwargs[ours] = kwargs.pop(spelling)
    for parameter, position in _tensor_parameters(function).items():
        given = args[position : position + 1] if position >= 0 else ()
        for value in given or ([kwargs[parameter]] if parameter in kwargs else ()):
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"{name}: expected a tensor for `{parameter}`, got {type(value).__name__}"
                )
    result = _in_float32(function, args, kwargs) if widen else function(*args, **kwargs)
    return result if out is None else _into(name, result, out)


_C._callbacks["call_in_full"] = call_in_full
