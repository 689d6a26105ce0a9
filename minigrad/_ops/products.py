"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from minigrad._C import Tensor, matmul
from minigrad._ops.arithmetic import _require_one_dtype
from minigrad._ops.definition import operation

__all__ = ["dot", "matmul", "mm"]


@operation()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    if input.ndim != 2 or mat2.ndim != 2:
        raise RuntimeError(
            f"mm: expected matrices, got {tuple(input.shape)} and {tuple(mat2.shape)}"
        )
    return input @ mat2


@operation()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    if input.ndim != 1 or tensor.ndim != 1:
        raise RuntimeError(
            f"dot: expected vectors, got {tuple(input.shape)} and {tuple(tensor.shape)}"
        )
    _require_one_dtype("dot", input, tensor)
    return input @ tensor
