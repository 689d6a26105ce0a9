"""Tables of text that hold labels and no images: one in each row, or all in one row."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sized
from typing import cast

import numpy as np

from minigrad.datasets import _arrays, _csv
from minigrad.datasets._archives import File, read
from minigrad.datasets._arrays import as_bytes

_HEAD_BYTES, _MOST_TITLES = 4096, 20
_NUMBERS = re.compile(r"""[\s.,;|"'\[\]eE+-]*\d[\d\s.,;|"'\[\]eE+\x1a-]*""")
_DECIMAL_COMMA = re.compile(r'\s*"?\d,0+([eE][+-]0+)?"?')
_Rows = dict[int, list[str]]  # by the number of the line


class OneHot(ValueError):
    """Its argument is the number of rows."""

    def __str__(self) -> str:
        return "its labels are one-hot (save their argmax)"


def count_in(file: File) -> int | None:
    """How many labels the file seems to have, whatever its name, and also if they are one-hot."""
    try:
        with file.open() as stream:
            head = stream.read(2 * _HEAD_BYTES)
        if head.startswith(tuple(_arrays.MAGICS.values())):
            shape = _arrays.read_header(head).shape
            return shape[0] if shape[1:] == (10,) else len(_arrays.parse(file))
        return len(cast(Sized, parse(file).labels))
    except OneHot as error:
        return int(error.args[0])
    except ValueError:
        return None


def is_column(head: bytes) -> bool:
    """Whether a file that starts so has a header that names labels, or mostly lines of numbers."""
    lines = list(_lines(head[:_HEAD_BYTES]).values())
    words = (word for line in lines[:_MOST_TITLES] for word in re.split(r'[,;|\t"]', line))
    numbers = sum(bool(_NUMBERS.fullmatch(line)) for line in lines)
    return any(map(_csv.is_label, words)) or 0 < len(lines) <= 2 * numbers


def parse(file: File) -> _csv.Table:
    """The labels, or a ValueError that says what is wrong, and in which line."""
    with file.open() as stream:
        if not is_column(stream.read(_HEAD_BYTES)):
            raise ValueError("it is no column of numbers")
        stream.seek(0)
        file.check_size(len(content := read(stream, file.limit + 1)))
    lines = _lines(content)
    between = _delimiter(list(lines.values()))
    rows = {number: _cells(line, between) for number, line in lines.items()}
    start, column = _named_column(rows) or _unnamed_column(rows)
    header = next((line for number, line in reversed(lines.items()) if number < start), "")
    first, *others = re.split(r"[,;|\t]", header.lower().replace('"', ""))
    if column == 0 and _csv.ROW_NUMBER.fullmatch(first) and any(map(_csv.is_label, others)):
        raise ValueError("its column of labels is empty")
    rows = {number: row for number, row in rows.items() if number >= start}
    if len(rows) == 1 and column is None:
        labels = np.array(list(map(_csv.number_in, rows[start])))
        return _csv.Table(None, as_bytes(labels, "labels"), None, header)
    labels = np.array([_csv.number_in("".join(row[column:][:1])) for row in rows.values()])
    if not (is_valid := np.isin(labels, range(10))).all():
        number = list(rows)[is_valid.argmin()]
        raise ValueError(f"line {number} has {lines[number][:30]!r}, and no label in 0..9")
    ids = np.array([_csv.number_in(row[0]) for row in rows.values()]) if column else None
    return _csv.Table(None, labels.astype(np.uint8), ids, header)


def _lines(content: bytes | bytearray) -> dict[int, str]:
    numbered = enumerate(_csv.text_of(io.BytesIO(content)), 1)
    return {number: cells for number, line in numbered if (cells := line.rstrip(_csv.PADDING))}


def _delimiter(lines: list[str]) -> str:
    if all(_DECIMAL_COMMA.fullmatch(line) for line in lines if "," in line):
        lines = [line.replace(",", ".") for line in lines]
    return next((mark for mark in ";\t|," if 2 * sum(mark in x for x in lines) >= len(lines)), " ")


def _cells(line: str, between: str) -> list[str]:
    if '"' not in line or between == " ":
        return [cell.strip("[]") for cell in _csv.fields_of(line, between)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=between))]
    except csv.Error as error:
        raise ValueError(f"it is no table ({error})") from None


def _usual(widths: Iterable[int]) -> int:
    """Of equally frequent ones the last, since a header comes first."""
    return Counter(reversed(list(widths))).most_common(1)[0][0]


def _named_column(rows: _Rows) -> tuple[int, int] | None:
    """The first line after a header that names the labels, and their column."""
    for number in reversed(list(rows)[:_MOST_TITLES]):
        named = [i for i, name in enumerate(rows[number]) if _csv.is_label(name)]
        widths = [len(row) for n, row in rows.items() if n > number]
        if len(named) == 1 and widths and named[0] < _usual(widths) <= len(rows[number]) + 1:
            return number + 1, named[0] + (_usual(widths) > len(rows[number]))  # a nameless index
    return None


def _unnamed_column(rows: _Rows) -> tuple[int, int | None]:
    """The first line of numbers, and the column of the labels unless they fill one row."""
    numbers = {n: [_csv.number_in(cell) for cell in row if cell] for n, row in rows.items()}
    numbers = {n: row for n, row in numbers.items() if row and not np.isnan(sum(row))}
    if not numbers:
        raise ValueError("it has no row of numbers")
    width = _usual(map(len, numbers.values()))
    start = next(n for n in numbers if len(numbers[n]) == width)
    table = np.array([row for row in numbers.values() if len(row) == width])
    if start == max(rows) and width > 2:
        return start, None
    for n in rows:
        if n > start and len(rows[n]) > len(rows[start]):
            raise ValueError(f"line {n} has more columns than line {start}")
    if width == 1 or (width == 2 and len(set(table[:, 0])) == len(table)):
        return start, len(rows[start]) - 1
    if width >= 10 and np.isin(table[len(table) > 1 :, -10:], (0, 1)).all():  # 0..9 may head it
        raise OneHot(len(table))
    raise ValueError(f"it has {width} columns{_csv.NAME_IT}")
