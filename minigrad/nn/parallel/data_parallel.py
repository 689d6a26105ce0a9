"""PyTorch's wrapper for the GPUs of one process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad import _C
from minigrad._data import DeviceLike, checked_device, named_gpu
from minigrad._recording import tree
from minigrad.nn._module import Module

__all__ = ["DataParallel"]


def _moved(value: Any, device: _C.device) -> Any:
    structure = tree.flatten(value, tensors := list[_C.Tensor]())
    return tree.unflatten(structure, iter([x.to(device) for x in tensors]))


class DataParallel(Module):
    """Calls `module`, with its arguments on the first of `device_ids`. Without a GPU it just calls.

    The whole batch runs on that one GPU. To use several, see `distributed.Replicas`.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.dim = module, dim
        self.device_ids: list[int] = []
        if not _C._gpu_count():
            return
        named = range(_C._gpu_count()) if device_ids is None else device_ids
        self.device_ids = [checked_device(named_gpu(each)).index or 0 for each in named]
        if not self.device_ids:
            raise RuntimeError("DataParallel: expected at least one device")
        self.src_device_obj = checked_device(self.device_ids[0])
        self._target = checked_device(
            self.src_device_obj if output_device is None else output_device
        )
        self.output_device = self._target.index if self._target.type == "cuda" else -1
        if len(self.device_ids) == 1:
            module.to(self.src_device_obj)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """The module's result, which with several GPUs is on `output_device`."""
        if not self.device_ids:
            return self.module(*inputs, **kwargs)
        inputs, kwargs = _moved((inputs, kwargs), self.src_device_obj)
        result = self.module(*inputs, **kwargs)
        return result if len(self.device_ids) == 1 else _moved(result, self._target)
