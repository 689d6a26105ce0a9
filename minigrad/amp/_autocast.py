"""The switch of autocast, which belongs to one thread and one type of device."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._system.interrupts import Switch
from minigrad.amp._lists import floats_mapped


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.outer: list[tuple[Any, ...]] = []


def is_autocast_available(device_type: str) -> bool:
    """Whether this type of device has autocast."""
    return device_type in ("cpu", "cuda")


def _is_cuda(device_type: str) -> bool:
    if not isinstance(device_type, str):
        raise ValueError(f"autocast: expected a device_type such as 'cuda', got {device_type!r}")
    if not is_autocast_available(kind := device_type.partition(":")[0]):
        raise RuntimeError(f"autocast: unsupported device_type {device_type!r}")
    return kind == "cuda"


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on in this thread, for this type of device."""
    return _C._autocast(_is_cuda(device_type))[0]


def get_autocast_dtype(device_type: str) -> _C.dtype:
    """The innermost block's dtype. Outside any, bfloat16 for "cpu" and float16 for "cuda"."""
    return _C._autocast(_is_cuda(device_type))[1]


class autocast(Switch, contextlib.ContextDecorator):
    """Within it, products round to `dtype`, and what needs the range is computed in float32.

    It acts on the tensors of one type of device. A weight is cast once, and again only after it
    has changed, so `cache_enabled` makes no difference.
    """

    _blocks = _Blocks()  # threads may share a decorator
    _previous: Any = property(operator.attrgetter("_blocks.outer"))

    def __init__(
        self,
        device_type: str,
        dtype: _C.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        is_cuda = _is_cuda(device_type)
        if dtype is not None and not (isinstance(dtype, _C.dtype) and dtype.is_floating_point):
            raise TypeError(f"autocast: expected a floating-point dtype, got {dtype!r}")
        dtype = get_autocast_dtype(device_type) if dtype is None else dtype
        if enabled and is_cuda and not _C._gpu_count():
            warnings.warn("CUDA is not available. Disabling autocast", stacklevel=2)
            enabled = False
        elif enabled and not is_cuda and dtype not in (_C.float16, _C.bfloat16):
            warnings.warn(f"the CPU cannot autocast to {dtype}. Disabling autocast", stacklevel=2)
            enabled = False
        self._setters = (functools.partial(_C._set_autocast, is_cuda),)
        self._values = ((bool(enabled), dtype),)


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: _C.dtype | None = None
) -> Any:
    """Decorate a Function's `forward`. With `cast_inputs`, it gets that dtype and no autocast."""
    is_cuda = _is_cuda(device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(x: Tensor) -> Tensor:
        return x.to(cast_inputs) if x.is_cuda == is_cuda or _recording.is_building() else x

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled, dtype = _C._autocast(is_cuda)
        ctx._autocast = autocast(device_type, dtype, enabled and cast_inputs is None)
        if enabled and cast_inputs is not None:
            args, kwargs = floats_mapped(cast, (args, kwargs))
        with ctx._autocast:
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorate a Function's `backward`, which then has the autocast that `custom_fwd` had."""
    _is_cuda(device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward
