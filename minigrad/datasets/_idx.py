"""IDX, MNIST's file format: a type code, a rank, big-endian sizes, then the elements."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = b"\x00\x00\x08"


def decompress(content: bytes) -> bytes:
    """Undo gzip, if it was applied. Browsers unpack files and keep their names, so bytes decide."""
    if not content.startswith(_GZIP_MAGIC):
        return content
    import gzip
    import zlib

    try:
        return gzip.decompress(content)
    except EOFError:
        raise ValueError("it is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"its compression is damaged ({error})") from None


def parse(content: bytes, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """The `[N, *item_shape]` bytes in an IDX file, or a ValueError that says what is wrong."""
    content = decompress(content)
    if content[:64].lstrip().startswith(b"<"):
        raise ValueError("it is a web page")
    if len(content) < 4 or not content.startswith(_UNSIGNED_BYTES_MAGIC):
        raise ValueError("it is not an IDX file of bytes" if content else "it is empty")
    start = 4 + 4 * content[3]
    if len(content) < start:
        raise ValueError("it is cut short")
    shape = tuple(int.from_bytes(content[i : i + 4], "big") for i in range(4, start, 4))
    if not shape or shape[1:] != item_shape:
        expected = ", ".join(map(str, ("N", *item_shape)))
        raise ValueError(f"its shape is {list(shape)}, not [{expected}]")
    if (size := len(content) - start) != (promised := math.prod(shape)):
        problem = "cut short" if size < promised else "too long"
        raise ValueError(f"it is {problem}: {size} bytes of data, where its header says {promised}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy()


def find(folders: list[Path], name: str) -> Path | None:
    """The file called `name` in the first folder that has it, under any of its usual spellings."""
    for folder in filter(Path.is_dir, folders):
        matches = [path for path in sorted(folder.iterdir()) if standard_name(path) == name]
        # The spelling that a download writes comes first, so that it replaces a damaged copy.
        for path in (folder / f"{name}.gz", *matches):
            # Some archivers unpack each file into a folder of its own name.
            if found := path if path.is_file() else find([path], name):
                return found
    return None


def standard_name(path: Path) -> str:
    """The name that `path` stands for, whatever its case, its separators and its `.gz`."""
    return path.name.lower().removesuffix(".gz").replace(".", "-")
