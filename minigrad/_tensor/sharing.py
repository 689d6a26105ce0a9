"""Tensors in memory that processes share.

That memory is a file without a name, so the system frees it with its last user, however that ends.
A fork inherits it, and the pickler of `multiprocessing` sends its descriptor.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Any

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._ops.definition import method
from minigrad._tensor.interop import _array_over

_ALIGNMENT = 64
_segments: weakref.WeakValueDictionary[bytes, _Segment] = weakref.WeakValueDictionary()


class _Segment:
    """One file, mapped once in each process. It takes over the descriptor."""

    def __init__(self, file: int, size: int, key: bytes) -> None:
        weakref.finalize(self, os.close, file).atexit = False
        os.set_inheritable(file, False)
        self.file, self.size, self.key = file, size, key
        self.mapping = _C._Mapping(file, size)
        _segments[key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _received_segment, (DupFd(self.file), self.size, self.key)


def _new_segment(size: int) -> _Segment:
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("minigrad")
    else:
        import tempfile

        with tempfile.TemporaryFile() as unnamed:
            file = os.dup(unnamed.fileno())
    try:
        os.ftruncate(file, size)
    except BaseException:
        os.close(file)
        raise
    return _Segment(file, size, os.urandom(16))


def _received_segment(offer: Any, size: int, key: bytes) -> _Segment:
    if (known := _segments.get(key)) is not None:
        with contextlib.suppress(OSError, EOFError):  # this only relieves the sender of its copy
            os.close(offer.detach())
        return known
    try:
        file = offer.detach()
    except (ConnectionError, FileNotFoundError, EOFError) as error:
        raise RuntimeError(
            "the process that sent a shared tensor has ended before it was received. Keep that "
            "process alive until then, or send a clone()"
        ) from error
    return _Segment(file, size, key)


class _Block:
    """The part of a segment that one tensor and its views use. It is received as their bytes."""

    def __init__(self, segment: _Segment, start: int, size: int) -> None:
        self.segment, self.start, self.size = segment, start, size
        self.former: Tensor | None = None  # the memory before, while NumPy may point into it

    def as_tensor(self) -> Tensor:
        address = self.segment.mapping.address() + self.start
        return _C._share_array(
            _array_over(_C.uint8, (self.size,), address, False, None, self), _C.uint8
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_block, (self.segment, self.start, self.size)


def _received_block(segment: _Segment, start: int, size: int) -> Tensor:
    _teach_pickler()
    return _Block(segment, start, size).as_tensor()


def _block_of(tensor: Tensor) -> _Block | None:
    owner = getattr(getattr(_C._array_behind(tensor), "base", None), "owner", None)
    return owner if isinstance(owner, _Block) else None


def _reduce(tensor: Tensor) -> Any:
    if (block := _block_of(tensor)) is None:
        return tensor.__reduce_ex__(4)
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _received, (type(tensor), block, layout, tensor.requires_grad), vars(tensor) or None


def _received(cls: type[Tensor], memory: Tensor, layout: Any, requires_grad: bool) -> Tensor:
    return _data.finished(_C._subclass(cls, _C._laid_over(memory, *layout)), requires_grad)


def _teach_pickler() -> None:
    """It goes by exact types. Plain `pickle` and `deepcopy` go on making private copies."""
    from multiprocessing.reduction import ForkingPickler

    classes = [Tensor]
    for cls in classes:
        classes += cls.__subclasses__()
        ForkingPickler.register(cls, _reduce)


@_recording.acts_at_once
def share(tensors: Iterable[Tensor]) -> None:
    """Move these into one segment, so that a model of any size takes one file descriptor."""
    _recording.refuse_in_trace("move a tensor to shared memory", "Do it before the first call")
    private = {_C._storage_id(x): x for x in tensors if _block_of(x) is None}.values()
    if any(x.is_cuda for x in private):
        raise NotImplementedError("share_memory: processes can share only tensors on the CPU")
    if not private:
        return
    sizes = [max(_C._bytes_behind(x), 1) for x in private]
    rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    segment, start = _new_segment(sum(rooms)), 0
    _teach_pickler()
    for x, size, room in zip(private, sizes, rooms, strict=True):
        block, start = _Block(segment, start, size), start + room
        block.former = _C._move_into(x, block.as_tensor())


@method
def share_memory_(self: Tensor) -> Tensor:
    """Move the tensor, with all its views, to memory that child processes and queues share."""
    share([self])
    return self


@method
def is_shared(self: Tensor) -> bool:
    """Whether it is in memory that processes share."""
    _recording.refuse_in_trace("ask whether a tensor is shared", "Ask before the call")
    return _block_of(self) is not None
