"""Norms and least squares, under the names of `torch.linalg`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import tensor
from minigrad._data.limits import finfo
from minigrad._ops import reductions
from minigrad._ops.definition import Dims, operation
from minigrad._system.lacking import explain_in_module as _explain_in_module

__all__ = ["lstsq", "norm", "vector_norm"]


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


class _LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@operation(as_method=False)
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> _LeastSquares:
    """The shortest X that minimizes `A @ X - B`. NumPy factors A, eagerly and without a gradient.

    Singular values below `rcond` times the largest count as zero. As in PyTorch, `driver` decides
    which results besides the solution are left empty.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"linalg.lstsq: expected gels, gelsy, gelsd or gelss, got {driver!r}")
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    b = B[..., None] if is_vector else B
    if min(A.ndim, b.ndim) < 2 or A.shape[-2] != b.shape[-2] or A.dtype is not B.dtype:
        raise RuntimeError(
            f"linalg.lstsq: expected matrices with the same rows and dtype, got {A.dtype} "
            f"{tuple(A.shape)} and {B.dtype} {tuple(B.shape)}"
        )
    if A.requires_grad and _C.is_grad_enabled():
        raise NotImplementedError("linalg.lstsq: A gets no gradient; detach() it")
    (rows, columns), driver = A.shape[-2:], driver or ("gels" if A.is_cuda else "gelsy")
    rcond = finfo(A.dtype).eps * max(rows, columns) if rcond is None else rcond
    u, s, vh = np.linalg.svd(A.double().numpy(force=True), full_matrices=False)
    kept = s > s[..., :1] * (0 if driver == "gels" else rcond)
    inverse = vh.swapaxes(-1, -2) / np.where(kept, s, np.inf)[..., None, :] @ u.swapaxes(-1, -2)
    x = (tensor(inverse, device=A.device) @ b.double()).to(A.dtype)
    has_residuals = rows > columns and kept.all() and driver != "gelsy"
    return _LeastSquares(
        x[..., 0] if is_vector else x,
        (A @ x - b).square().sum(-2) if has_residuals else A.new_empty(0),
        tensor(kept.sum(-1) if driver != "gels" else [], _C.int64, A.device),
        tensor(s if driver in ("gelsd", "gelss") else [], A.dtype, A.device),
    )


_explain_in_module(__name__)
