"""How the functions of this package read and check their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import operation

Sizes = int | Sequence[int]

function = operation(as_method=False)
composed = operation(as_method=False, widen=True)


def repeated(value: Any, count: int) -> tuple[Any, ...]:
    """A sequence as it is, or one value `count` times."""
    # Unlike tuple() from Python 3.14 on, list() refuses a huge range before it fills the memory.
    return tuple(list(value)) if isinstance(value, Sequence) else (value,) * count


def per_dimension(name: str, value: Sizes, count: int) -> tuple[int, ...]:
    """A setting for each of `count` dimensions, from one or from that many."""
    values = repeated(value, 1)
    if len(values) not in (1, count):
        raise RuntimeError(f"{name}: expected a setting for {count} dimensions, got {value}")
    return values * (count // len(values))


def spatial_dims(name: str, input: Tensor, count: int) -> range:
    """The last `count` dimensions, which follow the channels and perhaps a batch."""
    if input.ndim - count not in (1, 2):
        raise RuntimeError(
            f"{name}: expected {count + 1} dimensions, or {count + 2} with a batch, "
            f"got shape {tuple(input.shape)}"
        )
    return range(input.ndim - count, input.ndim)


def are_known(*sizes: int) -> bool:
    """Whether these can be compared, which the free sizes of an explicit program cannot."""
    return _recording.is_tracing() or not any(isinstance(size, _C._FreeDim) for size in sizes)


def delivered(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    """A result that was computed from `input`, or with `inplace` that tensor, overwritten by it."""
    if not inplace or result is input:
        return result
    # Unlike `copy_()`, this sends back no zeros.
    _C._apply("copy_", [input, result], from_target=True)
    return input


def takes_training_flag() -> None:
    """`training=self.training` in this very call is no branch: a test program can switch it."""
    if _recording.active and (recording := _recording.state.recording):
        recording.take_flag()
