"""The ranges of the dtypes, and the constants of mathematics."""

from __future__ import annotations

import math
import sys
from math import e, inf, nan, pi
from types import SimpleNamespace
from typing import Any

from minigrad import _C
from minigrad._data import checked_dtype, dtype_name

__all__ = ["e", "finfo", "iinfo", "inf", "nan", "newaxis", "pi"]

newaxis = None

sys.modules["minigrad._limits"] = sys.modules[__name__]  # the name in older pickles

_FRACTION_BITS = {_C.float16: 10, _C.bfloat16: 7, _C.float32: 23, _C.float64: 52}


class finfo(SimpleNamespace):
    """The limits of a floating-point dtype, or of the default one."""

    bits: int
    eps: float
    min: float
    max: float
    tiny: float
    smallest_normal: float
    resolution: float
    dtype: str

    def __init__(self, type: Any = None) -> None:
        dtype = checked_dtype(type) or _C.get_default_dtype()
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: expected a floating-point dtype, got {dtype}; use iinfo()")
        self.bits, self.dtype = 8 * dtype.itemsize, dtype_name(dtype)
        top_exponent = 2 ** (self.bits - _FRACTION_BITS[dtype] - 2) - 1
        self.eps = 2.0 ** -_FRACTION_BITS[dtype]
        self.max = math.ldexp(2 - self.eps, top_exponent)
        self.min = -self.max
        self.tiny = self.smallest_normal = 2.0 ** (1 - top_exponent)
        self.resolution = 10.0 ** math.ceil(math.log10(self.eps))


class iinfo(SimpleNamespace):
    """The limits of an integer dtype."""

    bits: int
    min: int
    max: int
    dtype: str

    def __init__(self, type: Any) -> None:
        dtype = checked_dtype(type)
        if dtype is None or dtype is _C.bool or dtype.is_floating_point:
            raise TypeError(f"iinfo: expected an integer dtype, got {dtype}")
        self.bits, self.dtype = 8 * dtype.itemsize, dtype_name(dtype)
        self.min = -(2 ** (self.bits - 1)) if dtype.is_signed else 0
        self.max = self.min + 2**self.bits - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (getattr(_C, self.dtype),)
