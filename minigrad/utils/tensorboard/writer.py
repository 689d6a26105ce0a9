"""tensorboardX's writer, with PyTorch's signatures and for minigrad's tensors."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad import _C, _recording
from minigrad._system.validation import plain
from minigrad.utils.tensorboard import summary
from minigrad.utils.tensorboard.summary import _x

__all__ = ["FileWriter", "SummaryWriter"]

FileWriter: Any = _x.FileWriter
_Writer: Any = _x.SummaryWriter


def _arrays(value: Any) -> Any:
    """The value with a copy in NumPy for each tensor in it."""
    if isinstance(value, _C.Tensor):
        wide = value.float() if value.dtype in (_C.bfloat16, _C.float16) else value
        return wide.numpy(force=True).copy()
    if isinstance(value, dict):
        return {key: _arrays(item) for key, item in value.items()}
    return [_arrays(item) for item in value] if isinstance(value, list | tuple) else value


def _pixels(images: Any) -> Any:
    """tensorboardX would wrap the values outside [0, 1] around."""
    images = np.asarray(_arrays(images))
    return images if images.dtype == np.uint8 else images.astype(np.float32).clip(0, 1)


def _taking_tensors(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def add(self: Any, *args: Any, **options: Any) -> None:
        method(self, *_arrays(args), **_arrays(options))

    return add


class SummaryWriter(_Writer):  # type: ignore[misc]
    """Writes event files in `log_dir`, by default `runs/` with the time, the host and `comment`.

    Events from `purge_step` on that an earlier run wrote there are hidden.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        **options: Any,
    ) -> None:
        self.max_queue, self.flush_secs = max_queue, flush_secs
        self.filename_suffix = filename_suffix
        folder = options.pop("logdir", log_dir)
        folder = folder and os.fspath(folder)
        super().__init__(folder, comment, purge_step, max_queue, flush_secs, **options)
        self.log_dir: str = self.logdir

    def _get_file_writer(self) -> Any:
        _recording.refuse_in_trace("write to TensorBoard", "Return the value, and write it then")
        if self.file_writer is None:
            # A file is named by the second, so the next writer would overwrite it.
            self._filename_suffix = f".{os.urandom(4).hex()}{self.filename_suffix}"
        writer = super()._get_file_writer()
        self.purge_step = None  # or writing after close() would hide this run's own events
        return writer

    def get_logdir(self) -> str:
        """The folder of the event files."""
        return self.log_dir

    def flush(self) -> None:
        """Return when all events so far are in the files."""
        for writer in (self.all_writers or {}).values():
            # tensorboardX leaves out what its thread has yet to take, unless that thread ends.
            events = getattr(writer, "event_writer", None)
            if events and events._worker and events._worker.is_alive():
                events._worker.stop()
                events._closed = True
                events.reopen()
        super().flush()

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
        **options: str,
    ) -> None:
        """Add one number. `new_style` stores it as a tensor, which may have `double_precision`."""
        value = np.asarray(_arrays(scalar_value), np.float64)
        if value.size != 1:
            raise ValueError(
                f"add_scalar: expected one number for {tag!r}, got shape {value.shape}"
            )
        if new_style:
            value = value.reshape(()).astype(np.float64 if double_precision else np.float32)
            record = summary._tensor(tag, value, "scalars")
        else:
            record = _x.summary.scalar(tag, value, **options)
            record.value[0].tag = tag  # which older versions of tensorboardX respell
        self._get_file_writer().add_summary(record, plain(global_step), walltime)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Add all the elements of a tensor."""
        record = summary._tensor(tag, np.asarray(_arrays(tensor)), "tensor")
        self._get_file_writer().add_summary(record, plain(global_step), walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        """Add settings and their results, as a run in the subfolder `run_name`, or `name`."""
        records = summary.hparams(hparam_dict, metric_dict, hparam_domain_discrete)
        folder = os.path.join(self.log_dir, run_name or name or str(time.time()))
        with SummaryWriter(folder, write_to_disk=self._write_to_disk) as run:
            for record in records:
                run.file_writer.add_summary(record, plain(global_step))
            for tag, value in metric_dict.items():
                run.add_scalar(tag, value, global_step)

    def add_image(self, tag: str, img_tensor: Any, *args: Any, **options: Any) -> None:
        """Add an image of `uint8`, or of floats from 0 to 1, by default in `dataformats="CHW"`."""
        super().add_image(tag, _pixels(img_tensor), *_arrays(args), **_arrays(options))

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Add a batch or a list of images, as one grid."""
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():
            dataformats = "N" + dataformats
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Sequence[str] | None = None,
    ) -> None:
        """Add an image with a frame for each row (left, top, right, bottom) of `box_tensor`."""
        image, boxes, step = _pixels(img_tensor), _arrays(box_tensor), plain(global_step)
        super().add_image_with_boxes(
            tag, image, boxes, step, walltime, dataformats, labels, rescale=rescale
        )

    def add_video(self, tag: str, vid_tensor: Any, *args: Any, **options: Any) -> None:
        """Add videos of shape (N, T, C, H, W). It needs moviepy."""
        super().add_video(tag, _pixels(vid_tensor), *_arrays(args), **_arrays(options))

    def add_onnx_graph(self, prototxt: str) -> None:
        """Add the graph of an ONNX file."""
        super().add_onnx_graph(prototxt)

    def add_graph(self, *args: Any, **options: Any) -> NoReturn:
        """Not supported, as it needs TorchScript."""
        raise NotImplementedError(
            "add_graph: minigrad has no TorchScript. Use onnx.export(), and then add_onnx_graph()"
        )

    add_audio = _taking_tensors(_Writer.add_audio)
    add_embedding = _taking_tensors(_Writer.add_embedding)
    add_figure = _taking_tensors(_Writer.add_figure)
    add_histogram = _taking_tensors(_Writer.add_histogram)
    add_histogram_raw = _taking_tensors(_Writer.add_histogram_raw)
    add_mesh = _taking_tensors(_Writer.add_mesh)
    add_pr_curve = _taking_tensors(_Writer.add_pr_curve)
    add_pr_curve_raw = _taking_tensors(_Writer.add_pr_curve_raw)
    add_scalars = _taking_tensors(_Writer.add_scalars)
    add_text = _taking_tensors(_Writer.add_text)
