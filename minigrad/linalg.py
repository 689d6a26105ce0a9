"""Norms of vectors and matrices, under the names of `torch.linalg`."""

from __future__ import annotations

from collections.abc import Sequence

from minigrad import _C
from minigrad._C import Tensor
from minigrad._ops import reductions
from minigrad._ops.definition import Dims, operation
from minigrad._system.lacking import explain_in_module as _explain_in_module

__all__ = ["norm", "vector_norm"]


@operation(as_method=False)
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """The norm of the elements over these dimensions, or all. Its gradient at zero is zero."""
    if isinstance(ord, str):
        raise TypeError(f"vector_norm: expected a number for `ord`, got {ord!r}")
    return reductions.norm(x, ord, dim, keepdim, dtype)


@operation(as_method=False)
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """A vector norm over one dimension, or the Frobenius norm over two.

    With neither `ord` nor `dim`, it is the Euclidean norm of all elements.
    """
    rank = input.ndim if dim is None else len(dim) if isinstance(dim, Sequence) else 1
    if rank == 2 and ord not in (None, "fro"):
        raise NotImplementedError(f"linalg.norm: ord={ord!r} is not supported for matrices")
    is_vector = rank == 1 and not isinstance(ord, str)
    if not (is_vector or rank == 2 or (ord is None and dim is None)):
        raise RuntimeError(f"linalg.norm: ord={ord!r} defines no norm over {rank} dimensions")
    return reductions.norm(input, ord, dim, keepdim, dtype)


_explain_in_module(__name__)
