"""Threads, devices, errors, and the settings that scripts make before they begin."""

from __future__ import annotations

from types import SimpleNamespace

from minigrad import _C
from minigrad._C import OutOfMemoryError, TraceError, device, get_num_threads, set_num_threads
from minigrad._data import CPU, DeviceLike, checked_device, default, named_device

__all__ = [
    "OutOfMemoryError", "TraceError", "are_deterministic_algorithms_enabled", "device",
    "get_default_device", "get_float32_matmul_precision", "get_num_interop_threads",
    "get_num_threads", "set_default_device", "set_float32_matmul_precision",
    "set_num_interop_threads", "set_num_threads", "use_deterministic_algorithms",
]  # fmt: skip

# These are only remembered. `precision` is the name to report while TF32 is allowed.
_settings = SimpleNamespace(precision="high", deterministic=False, interop_threads=1)


def set_float32_matmul_precision(precision: str) -> None:
    """Let cuBLAS multiply in TF32, with "high" or "medium". The CPU keeps full precision."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"expected the precision 'highest', 'high' or 'medium', got {precision!r}")
    _C._allow_tf32(precision != "highest")
    _settings.precision = "medium" if precision == "medium" else "high"


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` has allowed."""
    return str(_settings.precision) if _C._allows_tf32() else "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ask for the same results in every run, which every device always gives."""
    _settings.deterministic = mode


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` has asked for."""
    return bool(_settings.deterministic)


def set_num_interop_threads(count: int) -> None:
    """Allow this many operations of one program at once. They always run one after another."""
    if count < 1:
        raise RuntimeError(f"set_num_interop_threads: expected at least 1, got {count}")
    _settings.interop_threads = count


def get_num_interop_threads() -> int:
    """What `set_num_interop_threads` has allowed."""
    return int(_settings.interop_threads)


def set_default_device(device: DeviceLike) -> None:
    """Choose where this thread's new tensors live. `with minigrad.device(...)` does so briefly."""
    chosen = CPU if device is None else named_device(device)
    checked_device(chosen)
    default.device = CPU if chosen == CPU else chosen


def get_default_device() -> device:
    """Where new tensors live."""
    return checked_device(None)


def _enter(self: device) -> device:
    previous = default.device
    set_default_device(self)
    default.outer += (previous,)
    return self


def _exit(self: device, *error: object) -> None:
    default.device, default.outer = default.outer[-1], default.outer[:-1]


device.__enter__, device.__exit__ = _enter, _exit  # type: ignore[method-assign]
