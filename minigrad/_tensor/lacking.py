"""PyTorch's members of Tensor that may be missing here, so that the error can say so."""

from minigrad._C import Tensor
from minigrad._system.lacking import explain_in_class

# Each has its in-place form too. Those for other layouts and devices get Python's own error.
_NAMES = """
    H addbmm addmv addr adjoint angle apply arccosh arcsinh as_strided cauchy cdouble cfloat
    cholesky cholesky_inverse cholesky_solve coalesce conj copysign corrcoef cov cummax cummin
    deg2rad dequantize det diagflat diagonal_scatter dim_order dsplit fix fliplr flipud float_power
    fmax fmin frexp gcd geometric ger hardshrink heaviside histogram hsplit hypot i0 igamma igammac
    imag index_reduce inverse is_inference is_nonzero is_pinned is_same_size is_set_to is_shared
    is_signed isreal istft kron lcm ldexp log_normal logaddexp2 logcumsumexp logdet lu lu_solve mH
    matrix_exp matrix_power mode msort mvlgamma nanmedian nanquantile narrow_copy new_empty_strided
    nonzero_static pinverse polygamma positive prelu put qr rad2deg real record_stream renorm resize
    resize_as resolve_conj resolve_neg select_scatter set share_memory signbit sinc slice_scatter
    slogdet split_with_sizes stft storage sum_to_size svd swapaxes swapdims to_dense to_sparse
    triangular_solve untyped_storage vdot vsplit
"""


def explain() -> None:
    """Call it once all the members are there."""
    explain_in_class(Tensor, [name + suffix for name in _NAMES.split() for suffix in ("", "_")])
