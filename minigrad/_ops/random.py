"""Random tensors. A draw depends on the seed and on the number of draws before it, and no more."""

from __future__ import annotations

import operator
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import DeviceLike, checked_device, finished
from minigrad._ops.creation import Shape, made_like, shape_of
from minigrad._ops.definition import method

__all__ = [
    "Generator", "default_generator", "manual_seed", "rand", "rand_like", "randint", "randn",
    "randn_like", "randperm",
]  # fmt: skip

_UNSEEDED = 67280421310721  # as in PyTorch, a new generator always starts alike
# How many integers from 0 on each narrow dtype holds exactly.
_DISTINCT = {
    _C.bool: 2, _C.uint8: 2**8, _C.int8: 2**7, _C.int16: 2**15, _C.int32: 2**31,
    _C.float32: 2**24 + 1,
}  # fmt: skip


class Generator:
    """A random stream of its own, for the `generator` argument of the random functions."""

    def __init__(self, device: DeviceLike = None) -> None:
        self.device = checked_device(device)
        self._state = _C._random_state(_UNSEEDED, 0)
        if _recording.is_tracing():
            self._state = self._state.clone()  # every call starts it again

    @_recording.acts_at_once
    def manual_seed(self, seed: int) -> Generator:
        """Start the stream of this seed. Returns the generator."""
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: the seed must fit in 64 bits, got {seed}")
        return self.set_state(_C._random_state(seed % 2**64, 0))

    @_recording.acts_at_once
    def initial_seed(self) -> int:
        """The seed of the stream."""
        return int(self._state[0]) % 2**64

    @_recording.acts_at_once
    def get_state(self) -> Tensor:
        """The position in the stream, for `set_state`."""
        return self._state.clone()

    @_recording.acts_at_once
    def set_state(self, new_state: Tensor) -> Generator:
        """Go on from a position that `get_state` gave. Returns the generator."""
        if new_state.shape != (2,) or new_state.dtype != _C.int64:
            raise RuntimeError("set_state: expected what get_state() returned")
        self._state.copy_(new_state)
        return self


default_generator = Generator()
default_generator._state = _C._default_random_state()


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(seed)


def state_of(generator: Generator | None) -> Tensor | None:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"expected a minigrad.Generator, got {type(generator).__name__}")
    return None if generator is None else generator._state


def rand(
    *sizes: Any,
    size: Shape | None = None,
    generator: Generator | None = None,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Draws from the uniform distribution on [0, 1)."""
    checked_device(device)
    result = _C._uniform(shape_of(sizes, size), 0, 1, dtype or _C.float32, state_of(generator))
    return finished(result, requires_grad)


def randn(
    *sizes: Any,
    size: Shape | None = None,
    generator: Generator | None = None,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Draws from the standard normal distribution."""
    checked_device(device)
    result = _C._normal(shape_of(sizes, size), 0, 1, dtype or _C.float32, state_of(generator))
    return finished(result, requires_grad)


def rand_like(input: Tensor, **options: Any) -> Tensor:
    """As `rand`, with the shape of `input` and by default its dtype."""
    return made_like(rand, input, **options)


def randn_like(input: Tensor, **options: Any) -> Tensor:
    """As `randn`, with the shape of `input` and by default its dtype."""
    return made_like(randn, input, **options)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Shape | None = None,
    *,
    generator: Generator | None = None,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Integers from `low` up to but without `high`. `randint(high, size)` starts from 0."""
    checked_device(device)
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint: expected a tuple of sizes last, got {size!r}")
    result = _C._randint(size, low, high, dtype or _C.int64, state_of(generator))
    return finished(result, requires_grad)


def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: _C.dtype | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """The integers below `n` in a random order."""
    checked_device(device)
    if dtype is not None and isinstance(n, int) and n > _DISTINCT.get(dtype, n):
        raise RuntimeError(f"randperm: {dtype} cannot hold the numbers below {n}")
    return _C._cast(_C._randperm(n, state_of(generator)), dtype or _C.int64)


@method
def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from the uniform distribution on [a, b)."""
    return self.copy_(_C._uniform(self.shape, a, b, self.dtype, state_of(generator)))


@method
def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from a normal distribution."""
    return self.copy_(_C._normal(self.shape, mean, std, self.dtype, state_of(generator)))
