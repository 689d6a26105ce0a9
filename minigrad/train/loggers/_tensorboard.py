"""Metrics as TensorBoard's event files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from minigrad import _recording
from minigrad._system.lazy import import_extra
from minigrad._system.validation import plain
from minigrad.train.loggers._folder import FolderLogger


class TensorBoardLogger(FolderLogger):
    """Writes events and hparams.yaml in `save_dir/name/version_N/sub_dir`, through tensorboardX.

    `default_hp_metric` gives the hyperparameters a metric "hp_metric". `kwargs` go to the writer.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if log_graph:
            raise NotImplementedError("TensorBoardLogger: log_graph is not supported")
        _tensorboard()
        super().__init__(save_dir, name, version, prefix)
        self._default_hp_metric, self._sub_dir, self._options = default_hp_metric, sub_dir, kwargs
        self._writer: Any = None

    @property
    def experiment(self) -> Any:
        """The `utils.tensorboard.SummaryWriter`."""
        _recording.refuse_in_trace("write to TensorBoard", "Use self.log(), or a batch's hook")
        if self._writer is None:
            folder = self._file(os.fspath(self._sub_dir or ""))
            self._writer = _tensorboard().SummaryWriter(folder, **self._options)
        return self._writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if isinstance(value, str):
                self.experiment.add_text(self._prefix + name, value, step)
            else:
                self.experiment.add_scalar(self._prefix + name, float(value), step)

    def log_hyperparams(self, params: Any, metrics: Mapping[str, Any] | None = None) -> None:
        """Record the settings, and the first values of the metrics to compare runs by."""
        super().log_hyperparams(params)
        if metrics is None and self._default_hp_metric:
            metrics = {"hp_metric": -1}
        if metrics:
            self.log_metrics(metrics, 0)
            tags = {self._prefix + name: value for name, value in metrics.items()}
            for summary in _tensorboard().summary.hparams(dict(_flat(self.hparams)), tags):
                self.experiment._get_file_writer().add_summary(summary)

    def save(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _flat(values: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value := plain(value), Mapping):
            yield from _flat(value, f"{path}{name}/")
        else:
            yield f"{path}{name}", value if isinstance(value, int | float) else str(value)


def _tensorboard() -> Any:
    import_extra("tensorboardX", "TensorBoardLogger", "tensorboard", ModuleNotFoundError)
    from minigrad.utils import tensorboard

    return tensorboard
