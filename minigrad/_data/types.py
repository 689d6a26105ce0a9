"""The types of tensors and of their elements."""

from minigrad._C import (
    Size,
    Tensor,
    bfloat16,
    bool,
    can_cast,
    dtype,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
)

__all__ = [
    "Size", "Tensor", "bfloat16", "bool", "can_cast", "double", "dtype", "float", "float16",
    "float32", "float64", "get_default_dtype", "half", "int", "int8", "int16", "int32", "int64",
    "long", "promote_types", "set_default_dtype", "short", "uint8",
]  # fmt: skip

short, int, long, half, float, double = int16, int32, int64, float16, float32, float64

dtype.is_floating_point.__doc__ = "Whether it is one of the four float dtypes."
dtype.is_complex.__doc__ = "Always False, since there are no complex dtypes."
dtype.is_signed.__doc__ = "Whether it has negative values."
dtype.itemsize.__doc__ = "The bytes of one element."
