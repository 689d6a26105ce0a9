"""How items, which may be nested containers, become tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minigrad._C import Tensor, float64, stack
from minigrad._data import CPU, as_tensor, tensor

_NUMERIC_KINDS = "biufc"


def default_collate(batch: Sequence[Any]) -> Any:
    """Join a list of items into one batch, along a new first dimension.

    Tensors, NumPy arrays and numbers become a tensor (of float64 for Python floats), and strings
    stay as they are. Mappings and sequences are joined field by field; a plain tuple gives a list.
    """
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray | np.generic):
        if first.dtype.kind not in _NUMERIC_KINDS:
            raise TypeError(f"default_collate: cannot make a tensor of NumPy's {first.dtype}")
        if len(shapes := {np.shape(item) for item in batch}) > 1:
            raise RuntimeError(f"default_collate: arrays differ in shape: {sorted(shapes)}")
        return as_tensor(np.stack(batch), device=CPU)
    if isinstance(first, float):
        return tensor(list(batch), float64, CPU)
    if isinstance(first, int):
        return tensor(list(batch), device=CPU)
    if isinstance(first, Mapping):
        fields = {key: default_collate([item[key] for item in batch]) for key in first}
        return _mapping_like(first, fields)
    if isinstance(first, Sequence):
        if len(lengths := {len(item) for item in batch}) > 1:
            raise RuntimeError(
                f"default_collate: items differ in length: {sorted(lengths)}; "
                "pass a collate_fn that pads them"
            )
        return _sequence_like(first, [default_collate(field) for field in zip(*batch, strict=True)])
    raise TypeError(
        f"default_collate: cannot batch a {type(first).__name__}; items must hold tensors, NumPy "
        "arrays, numbers, strings, mappings or sequences, unless you pass a collate_fn"
    )


def default_convert(data: Any) -> Any:
    """Turn the NumPy numbers and arrays in one item into tensors, for `batch_size=None`."""
    if isinstance(data, np.ndarray | np.generic):
        return (
            as_tensor(np.asarray(data), device=CPU) if data.dtype.kind in _NUMERIC_KINDS else data
        )
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(field) for field in data])
    return data


def _mapping_like(model: Mapping[Any, Any], fields: dict[Any, Any]) -> Mapping[Any, Any]:
    # A copy keeps the type and its attributes, whatever its constructor takes. Only a dict's copy
    # is sure not to share its contents with the original, which must not change.
    if isinstance(model, dict):
        result = copy.copy(model)
        result.update(fields)
        return result
    try:
        return type(model)(fields)  # type: ignore[call-arg]
    except TypeError:
        return fields


def _sequence_like(model: Sequence[Any], fields: list[Any]) -> Sequence[Any]:
    is_named_tuple = isinstance(model, tuple) and hasattr(model, "_fields")
    return type(model)(*fields) if is_named_tuple else fields
