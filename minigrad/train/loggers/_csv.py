"""Metrics as a table that a spreadsheet opens, and as curves."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from minigrad import _recording
from minigrad._system.files import write_all, write_atomically
from minigrad._system.lazy import import_extra
from minigrad._system.validation import POSITIVE_COUNT, check, plain
from minigrad.train.loggers._folder import FolderLogger

# Where a spreadsheet would see a formula begin. In some languages it splits cells at ";" or a tab.
# An apostrophe gets another one too, so that different names stay different.
_FORMULA = re.compile(r"""(^|(?<=[;\t]))(?=[\s"]*[=+\-@'])""")


class CSVLogger(FolderLogger):
    """Writes metrics.csv and hparams.yaml in `save_dir/name/version_N`.

    Without a `version` it takes the next number; with one, it appends to what is there.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        check(self, "flush_logs_every_n_steps", flush_logs_every_n_steps, POSITIVE_COUNT)
        self._flush_every = flush_logs_every_n_steps
        self._rows: list[dict[str, Any]] = []
        self._saved_step = self._step = -1

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        _recording.refuse_in_trace("call log_metrics()", "Use self.log()")
        row = {_cell(f"{self._prefix}{name}"): _cell(value) for name, value in metrics.items()}
        self._step = self._step + 1 if step is None else int(step)
        self._rows.append({**row, "step": self._step})
        if max(self._step - self._saved_step, len(self._rows)) >= self._flush_every:
            self.save()

    def save(self) -> None:
        if not self._rows:
            return
        names = {name for row in self._rows for name in row}
        header: list[str] = []
        place = os.path.join(str(self.log_dir), "metrics.csv")
        with contextlib.suppress(FileNotFoundError), open(place, "r+b", opener=_appending) as file:
            if names.issubset(header := _header_if_whole(file)):
                _append(file.raw, _encoded(header, self._rows))
        if not names.issubset(header):
            rows = [*_read(path := self._file("metrics.csv")), *self._rows]
            header = sorted(names.union(header, *rows[:1]))
            write_atomically(path, _encoded(header, [{name: name for name in header}, *rows]))
        self._rows, self._saved_step = [], self._step

    def plot(
        self, path: str | os.PathLike[str] | None = None, metrics: str | Iterable[str] | None = None
    ) -> Any:
        """Draw all metrics, or those named, by step. Returns the figure, and saves it to `path`."""
        figures = import_extra("matplotlib.figure", "plot()", extra="plot")
        self.save()
        curves: dict[str, dict[int, float]] = {}  # of a step that a resumed run repeats, the latest
        for row in _read(Path(str(self._planned_dir()), "metrics.csv")):
            for name in row.keys() - {"step", f"{self._prefix}epoch"}:
                with contextlib.suppress(ValueError):  # a gap, or text
                    step, value = int(row["step"]), float(row[name])
                    curves.setdefault(name, {})[step] = value
        names = [metrics] if isinstance(metrics, str) else metrics
        chosen = sorted(curves) if names is None else [_cell(name) for name in names]
        if not chosen or set(chosen) - curves.keys():
            raise ValueError(f"plot: cannot draw {chosen}; the logged metrics are {sorted(curves)}")
        across = math.ceil(math.sqrt(len(chosen)))
        down = math.ceil(len(chosen) / across)
        figure = figures.Figure((4.5 * across, 3 * down), layout="constrained")
        for number, name in enumerate(chosen, 1):
            axes, points = figure.add_subplot(down, across, number), sorted(curves[name].items())
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "")
            axes.set_title(name.removeprefix("'"), parse_math=False)
            axes.set_xlabel("step")
        if path is not None:
            figure.savefig(os.fspath(path))
        return figure


def _cell(value: Any) -> Any:
    """A number, or else text on one line that no spreadsheet runs."""
    value = plain(value)
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    if value is None or isinstance(value, int | float):
        return value
    text = str(value).replace("\r", r"\r").replace("\n", r"\n").replace("\0", r"\0")
    return _FORMULA.sub("'", text)


def _encoded(header: list[str], rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([row.get(name) for name in header] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _appending(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_APPEND)


def _append(file: Any, content: bytes) -> None:
    """Add all of it or nothing, so that the rows can be written again after a failure."""
    size = file.seek(0, os.SEEK_END)
    try:
        write_all(file, content)
    except BaseException:
        with contextlib.suppress(OSError):
            file.truncate(size)
        raise


def _header_if_whole(file: IO[bytes]) -> list[str]:
    """The columns, if the file ends with a whole row."""
    if first := file.readline():
        file.seek(-1, os.SEEK_END)
        if file.read() == b"\n":
            return next(csv.reader([first.decode("utf-8-sig")]))
    return []


def _read(path: Path) -> list[dict[str, str]]:
    """The rows, but for one that a kill has cut short."""
    content = path.read_bytes() if path.exists() else b""
    text = content[: content.rfind(b"\n") + 1].decode("utf-8-sig")
    limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        return list(csv.DictReader(io.StringIO(text, newline=""), restval=""))
    finally:
        csv.field_size_limit(limit)
