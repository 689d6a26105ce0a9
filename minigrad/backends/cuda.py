"""Flags for CUDA."""

from minigrad import _C

__all__ = ["is_built", "matmul"]


def is_built() -> bool:
    """Whether this build has the CUDA back end, though there may be no GPU to use it with."""
    return _C._cuda_version() > 0


class _Matmul:
    """Two other names for the setting of `minigrad.set_float32_matmul_precision`."""

    @property
    def allow_tf32(self) -> bool:
        """Whether cuBLAS may round the operands of a float32 product to 10 bits."""
        return _C._allows_tf32()

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        _C._allow_tf32(bool(allowed))

    @property
    def fp32_precision(self) -> str:
        """Either "tf32" or "ieee"."""
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        if precision not in ("tf32", "ieee", "none"):
            raise ValueError(f"fp32_precision: expected 'tf32' or 'ieee', got {precision!r}")
        self.allow_tf32 = precision == "tf32"


matmul = _Matmul()
