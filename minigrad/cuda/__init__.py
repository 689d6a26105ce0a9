"""The GPUs: which there are, which is current, and their memory.

Work on a GPU is queued, so a bad value such as an index out of range raises only when the host next
waits for the device. Importing this module does not start CUDA.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from minigrad import _C, _data
from minigrad._C import OutOfMemoryError, Tensor
from minigrad._data import DeviceLike
from minigrad._ops import random as _random
from minigrad._system import lazy
from minigrad._system.interrupts import Switch
from minigrad._tensor import typed

if TYPE_CHECKING:
    from minigrad.cuda import amp as amp

lazy.load_lazily(__name__, "amp")

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "OutOfMemoryError", "ShortTensor", "amp",
    "current_device", "device", "device_count", "empty_cache", "get_device_capability",
    "get_device_name", "get_device_properties", "get_rng_state", "get_rng_state_all",
    "initial_seed", "is_available", "is_bf16_supported", "is_initialized", "manual_seed",
    "manual_seed_all", "max_memory_allocated", "max_memory_reserved", "memory_allocated",
    "memory_reserved", "reset_peak_memory_stats", "seed", "seed_all", "set_device", "set_rng_state",
    "set_rng_state_all", "synchronize",
]  # fmt: skip

BoolTensor, ByteTensor, CharTensor, ShortTensor, IntTensor, LongTensor = (
    typed.TYPES[dtype, True] for dtype in (_C.bool, _C.uint8, _C.int8, _C.int16, _C.int32, _C.int64)
)
HalfTensor, BFloat16Tensor, FloatTensor, DoubleTensor = (
    typed.TYPES[dtype, True] for dtype in (_C.float16, _C.bfloat16, _C.float32, _C.float64)
)

# ---- Devices ----


def device_count() -> int:
    """The number of GPUs that can be used: 0 without the back end or the driver."""
    return _C._gpu_count()


def is_available() -> bool:
    """Whether a GPU can be used. If not, `python -m minigrad check` says what is missing."""
    return device_count() > 0


def is_initialized() -> bool:
    """Whether this process has used a GPU."""
    return _C._cuda_is_initialized()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether there is a GPU, since any can store bfloat16 and compute on it in float32."""
    return is_available()


def _index(device: DeviceLike) -> int:
    """That of a GPU that can be used. A negative number leaves the current one."""
    if isinstance(device, int) and device < 0:
        return _C._current_gpu()
    return _C._resolved(_data.named_gpu(device)).index or 0


def current_device() -> int:
    """The index of the GPU that "cuda" stands for on this thread."""
    return _index(None)


def set_device(device: DeviceLike) -> None:
    """Let "cuda" stand for this GPU on this thread. A negative index changes nothing."""
    _C._set_gpu(_index(device))


class device(Switch):
    """A context in which "cuda" stands for this GPU. None or a negative index changes nothing."""

    _setters = (_C._set_gpu,)

    def __init__(self, device: DeviceLike) -> None:
        self._device, self._previous = -1 if device is None else device, []

    @property
    def _values(self) -> tuple[int]:  # type: ignore[override]
        return (_index(self._device),)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all the work that is queued on a GPU, and raise the error that it met, if any."""
    _C._synchronize(_data.named_gpu(device))


class _Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: DeviceLike = None) -> _Properties:
    """A GPU's `name`, `major`, `minor`, `total_memory` in bytes and `multi_processor_count`."""
    return _Properties(*_C._gpu_properties(_data.named_gpu(device)))


def get_device_name(device: DeviceLike = None) -> str:
    """The name of a GPU's model."""
    return get_device_properties(device).name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """A GPU's compute capability, such as (9, 0)."""
    return get_device_properties(device)[1:3]


# ---- Memory ----


def _memory(device: DeviceLike) -> tuple[int, ...]:
    return _C._device_memory(_data.named_gpu(device)) if is_initialized() else (0, 0, 0, 0)


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes of a GPU that tensors and programs occupy."""
    return _memory(device)[0]


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes of `memory_allocated`, and those that are cached for reuse."""
    return _memory(device)[1]


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The peak of `memory_allocated`."""
    return _memory(device)[2]


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The peak of `memory_reserved`."""
    return _memory(device)[3]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Let the peaks start again from the present amounts."""
    _C._reset_peaks(_data.named_gpu(device))


def empty_cache() -> None:
    """Give back the memory that is cached for reuse: that of the host, and of every GPU."""
    _C._empty_cache()


# ---- Random numbers ----


def manual_seed(seed: int) -> None:
    """Seed the default generator, which all devices share, if this build has the back end."""
    if _C._cuda_version():  # asking for a GPU would start the driver, which a fork cannot inherit
        _random.default_generator.manual_seed(int(seed))


def seed() -> None:
    """As `manual_seed`, with an unpredictable seed."""
    if _C._cuda_version():
        _random.default_generator.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    """The seed of the default generator."""
    return _random.default_generator.initial_seed()


def get_rng_state(device: DeviceLike = None) -> Tensor:
    """The position of the default generator, whichever GPU is named."""
    return _random.default_generator.get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = None) -> None:
    """Let the default generator go on from a position that `get_rng_state` gave."""
    _random.default_generator.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    """`get_rng_state` for each GPU."""
    return [get_rng_state() for _ in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    """`set_rng_state` for each GPU."""
    for state in new_states:
        set_rng_state(state)
