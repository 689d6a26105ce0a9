"""Batches of sequences of different lengths. Packing reads the lengths, and so is eager only."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import CPU, DeviceLike, named_gpu, tensor

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """Sequences without padding, which the recurrent layers take.

    `data` has step 0 of all of them, longest first, then step 1, and so on. `batch_sizes` counts
    those at each step. `sorted_indices` are their places in the batch, or None if it was sorted.
    Those are on the device of `data`, and `batch_sizes` is always on the CPU.
    """

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> PackedSequence:
        if batch_sizes.is_cuda:
            raise ValueError("PackedSequence: batch_sizes must be on the CPU")
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **options: Any) -> PackedSequence:
        """The same sequences, with `data.to(...)`."""
        data = self.data.to(*args, **options)
        orders = (None if order is None else order.to(data.device) for order in self[2:])
        return type(self)(data, self.batch_sizes, *orders)

    def cpu(self) -> PackedSequence:
        """The same sequences on the host."""
        return self.to(CPU)

    def cuda(self, device: DeviceLike = None) -> PackedSequence:
        """The same sequences on that GPU, or on the current one."""
        return self.to(named_gpu(device))


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack (length, ...) tensors into one that is (longest, batch, ...), or batch first."""
    sequences = list(sequences)
    if not sequences or padding_side not in ("left", "right"):
        raise RuntimeError("pad_sequence: expected sequences, and a side of 'left' or 'right'")
    longest, dtype, rows = max(map(len, sequences)), sequences[0].dtype, []
    for x in sequences:
        parts = [
            x.to(dtype),
            x.new_full((longest - len(x), *x.shape[1:]), padding_value, dtype=dtype),
        ]
        rows.append(_C.cat(parts if padding_side == "right" else parts[::-1]))
    return _C.stack(rows, 0 if batch_first else 1)


def _places(batch_sizes: Tensor, order: Tensor | None, device: _C.device) -> tuple[Tensor, Tensor]:
    """The step and the sequence of each packed element."""
    counts = batch_sizes.numpy()
    steps, ranks = tensor(
        np.stack(np.nonzero(np.arange(counts[0]) < counts[:, None])), None, device
    )
    return steps, ranks if order is None else order[ranks]


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Drop the padding of a (longest, batch, ...) tensor. By default the lengths must descend."""
    sizes = tensor(lengths, _C.int64, CPU).numpy()
    input = input.transpose(0, 1) if batch_first else input
    steps, batch = input.size(0), input.size(1)
    if not batch or sizes.shape != (batch,) or sizes.min() < 1 or sizes.max() > steps:
        raise RuntimeError(
            f"pack_padded_sequence: expected {batch} lengths from 1 to {steps}, got {sizes}"
        )
    if enforce_sorted and (np.diff(sizes) > 0).any():
        raise RuntimeError(
            "pack_padded_sequence: the lengths must descend, or else pass enforce_sorted=False"
        )
    order = (
        None if enforce_sorted else tensor(np.argsort(-sizes, kind="stable"), None, input.device)
    )
    batch_sizes = tensor((np.arange(sizes.max())[:, None] < sizes).sum(1), None, CPU)
    return PackedSequence(input[_places(batch_sizes, order, input.device)], batch_sizes, order)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack (length, ...) tensors. By default their lengths must descend."""
    lengths = [len(x) for x in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: the padded tensor, in the batch's own order, and the lengths."""
    data, batch_sizes, order, _ = sequence
    length = len(batch_sizes) if total_length is None else total_length
    if length < len(batch_sizes):
        raise ValueError(f"pad_packed_sequence: {len(batch_sizes)} steps do not fit in {length}")
    steps, owners = _places(batch_sizes, order, data.device)
    lengths = tensor(np.bincount(owners.cpu().numpy()), None, CPU)
    padded = data.new_full((length, len(lengths), *data.shape[1:]), padding_value)
    padded[steps, owners] = data
    return padded.transpose(0, 1) if batch_first else padded, lengths
