"""What the layers share: keeping their settings, showing them, and passing them on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from minigrad._C import Tensor
from minigrad.nn._module import Module


class Layer(Module):
    """Keeps its keyword arguments as attributes.

    Its repr is the format `_shown`, then the attributes that differ from their `_usual` values.
    """

    _shown = ""
    _usual: ClassVar[dict[str, Any]] = {"inplace": False}

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def extra_repr(self) -> str:
        own = vars(self)
        unusual = [
            f"{k}={own[k]}" for k, usual in self._usual.items() if own.get(k, usual) != usual
        ]
        shown = self._shown.format_map(own | {"has_bias": own.get("bias") is not None})
        return ", ".join(filter(None, [shown, *unusual]))


class Call(Layer):
    """Calls the `function` that its class names, with its settings as they are at that time."""

    _function: Callable[..., Any]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function = staticmethod(function)

    def _apply_to(self, *inputs: Tensor) -> Any:
        return self._function(*inputs, **{name: getattr(self, name) for name in self._settings})


class Unary(Call):
    def forward(self, input: Tensor) -> Any:
        return self._apply_to(input)
