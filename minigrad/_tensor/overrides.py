"""Subclasses of Tensor that take over their operations, by PyTorch's `__torch_function__`.

Plain tensors pay nothing. Native functions look for such a class only once there is one, and the
class gets its own copy of each other method and operator.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import method

# As in PyTorch, the class sees these operators as the methods that they stand for.
_OPERATORS = {"__truediv__": "div"} | {
    f"__{name}__": name
    for name in ("add", "sub", "mul", "matmul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
}
# They concern the object and not its elements, or native code hands them over.
_LEFT_ALONE = {
    "__copy__", "__deepcopy__", "__delattr__", "__dir__", "__getitem__", "__hash__", "__iadd__",
    "__iand__", "__ifloordiv__", "__imod__", "__imul__", "__ior__", "__ipow__", "__isub__",
    "__iter__", "__itruediv__", "__ixor__", "__setattr__", "__setitem__", "__delitem__",
    "_copy_elements", "as_subclass",
}  # fmt: skip
_OPERANDS = Tensor, int, float, np.ndarray, np.generic, _C._FreeDim
_overriding: set[type] = set()


class DisableTorchFunctionSubclass:
    """Inside this context, the thread's operations call no `__torch_function__`."""

    def __enter__(self) -> None:
        self._before = _C._enable_overrides(False)

    def __exit__(self, *error: object) -> None:
        _C._enable_overrides(self._before)


def without_override(data: Tensor, cls: type[Tensor]) -> Tensor:
    """The data for a new object of `cls`, in which its own class would be lost."""
    if type(data) in _overriding and not issubclass(cls, type(data)):
        raise NotImplementedError(
            f"{cls.__name__}: cannot keep the __torch_function__ of {type(data).__name__}; pass "
            "x.as_subclass(minigrad.Tensor)"
        )
    return data


def _overriders(values: tuple[Any, ...]) -> list[Any]:
    """A tensor of each overriding class, from left to right, but each before its base classes."""
    found: list[Any] = []
    for value in values:
        for x in value if isinstance(value, tuple | list) else (value,):
            if type(x) in _overriding and type(x) not in map(type, found):
                bases = (i for i, other in enumerate(found) if isinstance(x, type(other)))
                found.insert(next(bases, len(found)), x)
    return found


def call_override(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Offer the call to each overriding class among its arguments."""
    tensors = _overriders((*args, *kwargs.values()))
    classes = tuple(map(type, tensors))
    _recording.refuse_in_trace("call __torch_function__", "Pass x.as_subclass(minigrad.Tensor)")
    for x in tensors:
        if (result := x.__torch_function__(function, classes, args, kwargs)) is not NotImplemented:
            return result
    names = ", ".join(cls.__name__ for cls in classes)
    raise TypeError(f"{function.__name__}: the __torch_function__ of {names} declines this call")


_C._callbacks["call_override"] = call_override


def _handing_over(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    """The member of an overriding class that stands for this one of Tensor."""
    forward = name.replace("__r", "__", 1) if name.replace("__r", "__", 1) in _OPERATORS else name
    function = getattr(Tensor, _OPERATORS[forward]) if forward in _OPERATORS else plain
    is_operator = isinstance(plain, types.WrapperDescriptorType)

    @functools.wraps(plain)
    def member(*args: Any, **kwargs: Any) -> Any:
        if not _C._overrides_enabled():
            return plain(*args, **kwargs)
        if is_operator and not all(isinstance(x, _OPERANDS) for x in args):
            return NotImplemented
        return call_override(function, *(args if forward == name else args[::-1]), **kwargs)

    return member


def _init_subclass(cls: type[Tensor], /, **options: Any) -> None:
    super(Tensor, cls).__init_subclass__(**options)
    if hasattr(cls, "__torch_dispatch__"):
        raise NotImplementedError(f"{cls.__name__}: minigrad lacks PyTorch's __torch_dispatch__")
    if inspect.getattr_static(cls, "__torch_function__") is _DEFAULT:
        return
    _overriding.add(cls)
    _C._note_overriding(cls)
    for name, plain in vars(Tensor).items():
        is_method = isinstance(plain, types.FunctionType | types.WrapperDescriptorType)
        if is_method and name not in _LEFT_ALONE and getattr(cls, name) is plain:
            setattr(cls, name, _handing_over(name, plain))


def _converted(value: Any, cls: type[Tensor]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_converted(x, cls) for x in value)
    is_other = isinstance(value, Tensor) and not isinstance(value, cls)
    return value.as_subclass(cls) if is_other else value


def _keeping_class(
    cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """What `super().__torch_function__` does: the plain call, with results of this class."""
    if not all(issubclass(cls, kind) for kind in types):
        return NotImplemented
    with DisableTorchFunctionSubclass():
        return _converted(func(*args, **kwargs or {}), cls)


_DEFAULT: Any = classmethod(_keeping_class)
_tensor: Any = Tensor
_tensor.__torch_function__, _tensor.__init_subclass__ = _DEFAULT, classmethod(_init_subclass)


@method
def as_subclass(self: Tensor, cls: type[Tensor]) -> Any:
    """A view of the tensor, with its history, that is an object of this class."""
    return _C._as_subclass(cls, self)
