"""Random tensors. A draw depends on the seed and on the number of draws before it, and no more."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import CPU, DeviceLike, checked_device, finished, tensor
from minigrad._ops import ordering
from minigrad._ops.checks import checked
from minigrad._ops.creation import Shape, _made, made_like, shape_of
from minigrad._ops.definition import Operand, method, operation, whole
from minigrad._recording import _P, _R
from minigrad._system.lacking import explain_in_class

__all__ = [
    "Generator", "bernoulli", "default_generator", "get_rng_state", "initial_seed", "manual_seed",
    "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm", "seed", "set_rng_state",
]  # fmt: skip

_UNSEEDED = 67280421310721  # as in PyTorch, a new generator always starts alike
# How many integers from 0 on each dtype holds exactly.
_DISTINCT = {
    _C.bool: 2, _C.uint8: 2**8, _C.int8: 2**7, _C.int16: 2**15, _C.int32: 2**31,
    _C.int64: 2**63 - 1, _C.float16: 2**11 + 1, _C.bfloat16: 2**8 + 1, _C.float32: 2**24 + 1,
    _C.float64: 2**53 + 1,
}  # fmt: skip
_BYTE_VALUES = tuple(256**place for place in range(8))


def _restarts(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """It acts at once inside `program_guard`, unless the recording refuses that."""
    at_once = _recording.acts_at_once(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if recording := _recording.state.recording:
            recording.restart_stream()
        return at_once(*args, **kwargs)

    return call


class Generator:
    """A random stream of its own, for the `generator` argument of the random functions.

    It serves every device, with the same draws, whichever `device` it names.
    """

    @_restarts
    def __init__(self, device: DeviceLike = None) -> None:
        self.device = CPU if device is None else checked_device(device)
        self._state: Tensor = _C._random_state(_UNSEEDED, 0)
        if _recording.is_tracing():
            self._state = self._state.clone()  # every call starts it again

    @_restarts
    def manual_seed(self, seed: int) -> Generator:
        """Start the stream of this seed. Returns the generator."""
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: the seed must fit in 64 bits, got {seed}")
        self._state.copy_(_C._random_state(seed % 2**64, 0))
        return self

    def seed(self) -> int:
        """Start the stream of an unpredictable seed, and return that."""
        _recording.refuse_in_trace("choose a new seed", "Call seed() before it")
        return self.manual_seed(int.from_bytes(os.urandom(8), "little")).initial_seed()

    @_recording.acts_at_once
    def initial_seed(self) -> int:
        """The seed of the stream."""
        return int(self._state[0]) % 2**64

    @_recording.acts_at_once
    def get_state(self) -> Tensor:
        """The position in the stream, as 16 bytes for `set_state`."""
        places = tensor(_BYTE_VALUES, device=CPU)
        return (self._state.view(2, 1) // places % 256).to(_C.uint8).view(16)

    @_restarts
    def set_state(self, new_state: Tensor) -> Generator:
        """Go on from a position that `get_state` gave. Returns the generator."""
        if not isinstance(new_state, Tensor) or new_state.dtype != _C.uint8:
            raise TypeError("set_state: expected the uint8 tensor that get_state() returned")
        if new_state.shape != (16,):
            raise RuntimeError("set_state: expected the 16 bytes that get_state() returned")
        digits = new_state.cpu().reshape(2, 8).long()
        digits[:, -1] = digits[:, -1].to(_C.int8)  # the last has the sign
        self._state.copy_((digits * tensor(_BYTE_VALUES, device=CPU)).sum(1))
        return self


default_generator = Generator()
default_generator._state = _C._default_random_state()


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Seed the default generator unpredictably, and return the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed of the default generator."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The position of the default generator, for `set_rng_state`."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Let the default generator go on from a position that `get_rng_state` gave."""
    default_generator.set_state(new_state)


def state_of(generator: Generator | None) -> Tensor | None:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"expected a minigrad.Generator, got {type(generator).__name__}")
    return None if generator is None else generator._state


def _uniform(
    shape: Shape,
    low: float,
    high: float,
    dtype: _C.dtype,
    generator: Generator | None,
    device: _C.device,
) -> Tensor:
    draws = _C._uniform(shape, low, high, dtype, state_of(generator), device)
    if dtype.itemsize > 2:
        return draws
    # Rounding to 16 bits takes half a step's draws from `low`, and gives as many to `high`.
    return _C.where(draws == draws.new_full((), high), low, draws)


def _integers(
    shape: Shape,
    low: int,
    high: int,
    dtype: _C.dtype,
    generator: Generator | None,
    device: _C.device,
) -> Tensor:
    if dtype in (_C.float16, _C.bfloat16) and max(1 - low, high) > _DISTINCT[dtype]:
        raise RuntimeError(f"randint: {dtype} cannot hold all the numbers from {low} to {high}")
    return _C._randint(shape, low, high, dtype, state_of(generator), device)


def _floats(name: str, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError(f"{name}: expected a floating-point tensor, got {x.dtype}")
    return x.detach()


def _with_zero_gradient(draws: Tensor, *parameters: Operand) -> Tensor:
    """As in PyTorch, draws have a history if their parameters do, but pass back zeros."""
    for parameter in parameters:
        if isinstance(parameter, Tensor) and parameter.requires_grad:
            draws = _C.where(draws.new_ones((), dtype=_C.bool), draws, parameter.to(draws.dtype))
    return draws


def rand(
    *sizes: Any, size: Shape | None = None, generator: Generator | None = None, **options: Any
) -> Tensor:
    """Draws from the uniform distribution on [0, 1). The options are those of `full`."""

    def make(dtype: _C.dtype, device: _C.device) -> Tensor:
        return _uniform(shape_of(sizes, size), 0, 1, dtype, generator, device)

    return _made("rand", make, _C.get_default_dtype(), **options)


def randn(
    *sizes: Any, size: Shape | None = None, generator: Generator | None = None, **options: Any
) -> Tensor:
    """Draws from the standard normal distribution. The options are those of `full`."""

    def make(dtype: _C.dtype, device: _C.device) -> Tensor:
        return _C._normal(shape_of(sizes, size), 0, 1, dtype, state_of(generator), device)

    return _made("randn", make, _C.get_default_dtype(), **options)


@whole
def rand_like(input: Tensor, **options: Any) -> Tensor:
    """As `rand`, with the shape of `input` and by default its dtype and device."""
    return made_like(rand, input, **options)


@whole
def randn_like(input: Tensor, **options: Any) -> Tensor:
    """As `randn`, with the shape of `input` and by default its dtype and device."""
    return made_like(randn, input, **options)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Shape | None = None,
    *,
    generator: Generator | None = None,
    **options: Any,
) -> Tensor:
    """Integers from `low` up to but without `high`. `randint(high, size)` starts from 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint: expected a tuple of sizes last, got {size!r}")
    return _made(
        "randint",
        lambda dtype, device: _integers(size, low, high, dtype, generator, device),
        _C.int64,
        **options,
    )


@whole
def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    """As `randint`, with the shape of `input` and by default its dtype and device."""
    return made_like(lambda size, **rest: randint(low, high, size, **rest), input, **options)


def randperm(n: int, *, generator: Generator | None = None, **options: Any) -> Tensor:
    """The integers below `n` in a random order. The options are those of `full`."""

    def make(dtype: _C.dtype, device: _C.device) -> Tensor:
        if dtype is not _C.int64 and isinstance(n, int) and n > _DISTINCT[dtype]:
            raise RuntimeError(f"randperm: {dtype} cannot hold the numbers below {n}")
        return _C._cast(_C._randperm(n, state_of(generator), device), dtype)

    return _made("randperm", make, _C.int64, **options)


@operation(as_method=False)
def normal(
    mean: Operand,
    std: Operand = 1.0,
    size: Shape | None = None,
    *,
    generator: Generator | None = None,
    **options: Any,
) -> Tensor:
    """Draws from normal distributions. Two numbers need a `size`, and take `randn`'s options."""
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if (options or not tensors) if size is None else any(x.ndim for x in tensors):
        raise TypeError("normal: expected a tensor for `mean` or `std`, or two numbers and a size")
    if isinstance(std, Tensor):
        std = checked(std, std >= 0, RuntimeError, "normal: expected std >= 0 everywhere")
    elif not std >= 0:
        raise RuntimeError(f"normal: expected std >= 0, got {std}")
    if size is not None:
        requires_grad = options.pop("requires_grad", False)
        noise = randn(size=size, generator=generator, **options)
        return finished((noise * std + mean).detach(), requires_grad)
    dtype = _floats("normal", tensors[0]).dtype
    both = tensors[0] if len(tensors) == 1 else tensors[0] == tensors[1]
    noise = randn(
        size=both.shape,
        generator=generator,
        dtype=_C.promote_types(dtype, _C.float32),
        device=both.device,
    )
    return _with_zero_gradient((noise * std + mean).detach().to(dtype), mean, std)


def _trials(shape: Shape, p: Operand, generator: Generator | None, device: _C.device) -> Tensor:
    message = "bernoulli: expected probabilities between 0 and 1"
    if isinstance(p, Tensor):
        p = _C._transfer(p, device)
        p = checked(_floats("bernoulli", p), (p >= 0) & (p <= 1), RuntimeError, message)
    elif not 0 <= p <= 1:
        raise RuntimeError(f"{message}, got {p}")
    # In float32, nothing would be rarer than one in 2**24.
    return _uniform(shape, 0, 1, _C.float64, generator, device) < p


@operation()
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with the probabilities in `input`, or else with probability `p`, and zeros otherwise."""
    draws = _trials(input.shape, input if p is None else p, generator, input.device)
    return _with_zero_gradient(draws.to(input.dtype), input)


@operation()
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """For each row of weights, `num_samples` positions, drawn in proportion to their weights."""
    if input.ndim not in (1, 2) or not input.is_floating_point():
        raise RuntimeError(
            "multinomial: expected a vector or a matrix of floats, got "
            f"{input.dtype} {tuple(input.shape)}"
        )
    count = input.shape[-1]
    if isinstance(num_samples, int) and (
        num_samples < 1 or (isinstance(count, int) and count < (1 if replacement else num_samples))
    ):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} of {count} categories")
    weights = input.detach().double().contiguous()
    total = weights.sum(-1, keepdim=True)
    valid = (weights >= 0) & (total > 0) & total.isfinite()
    message = "multinomial: expected finite weights that are not negative, and not all zero"
    weights = checked(weights, valid, RuntimeError, message)
    if replacement or (isinstance(num_samples, int) and num_samples == 1):
        sums = weights.cumsum(-1)
        fractions = _uniform(
            (*input.shape[:-1], num_samples), 0, 1, _C.float64, generator, input.device
        )
        return ordering.searchsorted(sums / sums[..., -1:], fractions, right=True)
    # Categories arrive after exponential times, at rates that are their weights.
    times = -_uniform(input.shape, 0, 1, _C.float64, generator, input.device).log()
    return (weights.log() - times.log()).topk(num_samples).indices


@method
def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from the uniform distribution on [a, b)."""
    return self.copy_(_uniform(self.shape, a, b, self.dtype, generator, self.device))


@method
def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from a normal distribution."""
    return self.copy_(
        _C._normal(self.shape, mean, std, self.dtype, state_of(generator), self.device)
    )


@method
def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones with probability `p`, and with zeros otherwise."""
    return self.copy_(_trials(self.shape, p, generator, self.device))


@method
def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with draws from the exponential distribution of rate `lambd`."""
    if not lambd > 0:
        raise RuntimeError(f"exponential_: expected lambd > 0, got {lambd}")
    fractions = _uniform(
        _floats("exponential_", self).shape, 0, 1, _C.float64, generator, self.device
    )
    return self.copy_((1 - fractions).log() / -lambd)


@method
def random_(
    self: Tensor, *bounds: Any, to: int | None = None, generator: Generator | None = None
) -> Tensor:
    """Fill with integers: `random_(to)`, `random_(low, to)`, or all from 0 that the dtype holds."""
    if to is not None or not bounds:
        bounds = (*bounds, to)
    if len(bounds) > 2:
        raise TypeError(f"random_: expected at most two bounds, got {bounds}")
    low, high = (0, *bounds)[-2:]
    high = _DISTINCT[self.dtype] if high is None else high
    return self.copy_(_integers(self.shape, low, high, self.dtype, generator, self.device))


explain_in_class(Generator, ["clone_state", "get_offset", "set_offset"])
