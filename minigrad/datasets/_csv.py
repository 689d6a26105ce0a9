"""Tables of text with an image in each row: 784 pixels, and usually a label."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minigrad.datasets._archives import File
from minigrad.datasets._arrays import as_bytes

_MAX_LINE = 1 << 16  # a row of "%.18e" has 20,000 characters
_MAX_SHORT_LINES = 10_000  # beyond a few for each image
_ROWS_AT_ONCE = 256
PADDING = " \t\r\n,;|\x1a"
NAME_IT = ' (add a header that calls the right column "label")'
_WORDY = re.compile(r'[^\d\s.,;|"eE+-]')  # what no row of numbers has
_LABEL = re.compile(r"labels?|class(es)?|targets?|digits?|category|y")
ROW_NUMBER = re.compile(r"|(image|row)?[ _]?(id|index)|unnamed: 0")


_Rows = tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[Any]]  # images, labels, row numbers


class Table(NamedTuple):
    """What a file holds."""

    images: NDArray[np.uint8] | None
    labels: NDArray[np.uint8] | None
    ids: NDArray[Any] | None = None
    header: str = ""


class _Columns(NamedTuple):
    width: int
    pixels: list[int]
    label: int | None
    is_label_assumed: bool
    id: int | None


def is_table(head: bytes) -> bool:
    """Whether a file that starts so has a row of about 784 numbers."""
    return any(
        len(line) > 1400 and _delimiter(line) and len(_WORDY.findall(line)) < 200
        for line in text_of(io.BytesIO(head))
    )


def is_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(name.lower()))


def parse(file: File) -> Table:
    """The images and any labels, or a ValueError that says what is wrong, and in which line."""
    with file.open() as stream, text_of(stream) as text:
        lines = _lines(text, file)
        for number, line in lines:
            if delimiter := _delimiter(line):
                break
            if not _WORDY.search(line) and len(re.findall(r"\d+", line)) > 3:
                raise ValueError(f"line {number} is neither a title nor a row of 784 pixels")
        else:
            raise ValueError("it has no row of 784 pixels")
        names = fields_of(line, delimiter)
        # Names differ from one another and are no pixels; even most of pandas's 0, 1, ..., 784.
        words = {name for name in names if not 0 <= number_in(name) <= 255}
        header = line if len(words) >= len(names) / 2 else ""
        if not header:
            lines = itertools.chain([(number, line)], lines)
            names = [f"pixel{i}" for i in range(len(names))]
        columns = _columns([name.lower() for name in names])
        parts = []
        while rows := list(itertools.islice(lines, _ROWS_AT_ONCE)):
            try:
                parts.append(_convert([line for _, line in rows], delimiter, columns))
            except ValueError:
                parts += [_convert_one(number, line, delimiter, columns) for number, line in rows]
            number, line = rows[-1]
    if not parts:
        raise ValueError("it has a header and no rows")
    # A cut anywhere else in a row leaves too few cells, or changes no value.
    ends_open = line[-1] != "\n" and columns.pixels[-1] == columns.width - 1
    if ends_open and 0 < number_in(fields_of(line, delimiter)[-1]) <= 25:
        raise ValueError(f"line {number} may be cut short in its last pixel (if not, end the line)")
    images, labels, ids = map(np.concatenate, zip(*parts, strict=True))
    first, last = images[:, 0, 0], images[:, -1, -1]  # corners, which are nearly always blank
    if columns.label is None and first.max() <= 9 and (first > 0).mean() > 0.5:
        raise ValueError("its first column looks like the label, but only 783 pixels follow")
    if columns.is_label_assumed and last.max() <= 9 and (last > 0).sum() > (labels > 0).sum():
        raise ValueError("its last column looks more like the label than its first" + NAME_IT)
    numbers = None if columns.id is None else ids
    return Table(images, None if columns.label is None else labels, numbers, header)


def text_of(stream: IO[bytes]) -> io.TextIOWrapper[IO[bytes]]:
    encoding = json.detect_encoding(stream.read(4))  # any UTF; what differs in others is no number
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _lines(text: IO[str], file: File) -> Iterator[tuple[int, str]]:
    """The lines that hold anything, with their numbers. One newline stands for any padding."""
    size = short = 0
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
        size, short = size + len(line), short + (len(line) < 784)
        file.check_size(size)
        if len(line) == _MAX_LINE or short > _MAX_SHORT_LINES + size // 784:
            raise ValueError(f"line {number} is too long, or follows too many that hold no image")
        if cells := line.rstrip(PADDING):
            yield number, cells + "\n" * (cells != line)


def _delimiter(line: str) -> str | None:
    # The comma comes late, since it may be a decimal mark, and a space may follow any of them.
    return next((d for d in ";\t|, " if 700 < len(_split(line, d)) < 900), None)


def _split(line: str, delimiter: str) -> list[str]:
    return line.split(delimiter.strip(" ") or None)


def fields_of(line: str, delimiter: str) -> list[str]:
    return [field.strip().strip("\"'") for field in _split(line, delimiter)]


def number_in(field: str) -> float:
    try:
        return float(field.replace(",", "."))
    except ValueError:
        return np.nan


def _columns(names: list[str]) -> _Columns:
    labels = [i for i, name in enumerate(names) if is_label(name)]
    pixels = [i for i, n in enumerate(names) if i not in labels and not ROW_NUMBER.fullmatch(n)]
    if is_label_assumed := not labels and len(pixels) == 785:
        labels = [pixels.pop(0)]
    if len(pixels) != 784 or len(labels) > 1:
        raise ValueError(
            f"it has {len(names)} columns, {len(labels)} of them named as labels, where 784 pixels "
            'and at most a "label" and an "id" are expected'
        )
    # Tools that sort columns by name put pixel10 before pixel2.
    places = {tuple(map(int, re.findall(r"\d{1,9}", names[i]))): i for i in pixels}
    if len(places) == 784 and () not in places:
        if list(places) == sorted(places, key=lambda place: place[::-1]) != sorted(places):
            raise ValueError("its pixels' names may put the row or the column first (drop them)")
        pixels = [places[place] for place in sorted(places)]
    ids = next((i for i, name in enumerate(names) if ROW_NUMBER.fullmatch(name)), None)
    return _Columns(len(names), pixels, labels[0] if labels else None, is_label_assumed, ids)


def _convert(lines: list[str], delimiter: str, columns: _Columns) -> _Rows:
    if delimiter != ",":
        lines = [line.replace(",", ".") for line in lines]
    # Integers parse faster, but older NumPy would cut a fraction off to make one.
    has_floats = any(mark in line for line in lines for mark in ".eEnN")
    dtype, between = np.float64 if has_floats else np.int32, delimiter.strip(" ") or None
    table = np.loadtxt(lines, dtype, comments=None, delimiter=between, quotechar='"', ndmin=2)
    if table.shape != (len(lines), columns.width):
        raise ValueError("it is not a row of numbers")
    labels = np.zeros(len(table)) if columns.label is None else table[:, columns.label]
    images = table.take(columns.pixels, axis=1).reshape(-1, 28, 28)
    return as_bytes(images, "images"), as_bytes(labels, "labels"), table[:, columns.id or 0].copy()


def _convert_one(number: int, line: str, delimiter: str, columns: _Columns) -> _Rows:
    if len(fields := fields_of(line, delimiter)) != columns.width:
        raise ValueError(f"line {number} has {len(fields)} columns, not {columns.width}")
    for column, field in enumerate(fields, 1):
        if np.isnan(number_in(field)):
            raise ValueError(f"line {number} has {field[:20]!r} in column {column}, not a number")
    try:
        return _convert([line], delimiter, columns)
    except ValueError as problem:
        hint = NAME_IT if columns.is_label_assumed and "label" in str(problem) else ""
        raise ValueError(f"in line {number}, {problem}{hint}") from None
