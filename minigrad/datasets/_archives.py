"""Files as streams of bytes, whether plain, gzipped or inside a zip archive. Bytes decide which.

The standard library opens nothing by its content, and `is_zipfile` misses an archive that is cut
short, so the first bytes are looked at here.
"""

from __future__ import annotations

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

# A file may unpack to the larger of these. Real data shrinks by 45 at most, as "%.18e" text.
_MAX_RATIO, _ALWAYS_ALLOWED = 100, 64 << 20
_MAX_MEMBERS = 100
ZIP_MAGIC = b"PK\3\4"
_IGNORED = re.compile(r"/$|(^|/)\.[^./]")  # folders, and what is hidden
# Members that show an archive to be something else.
_SIGNS = {"workbook.xml": "an Excel workbook (save it as CSV)", "data.pkl": "a file of torch.save"}


class File(NamedTuple):
    """A file's path, which leads through any archives, and the most bytes that it may unpack to."""

    path: Path
    limit: int
    source: Callable[[], IO[bytes]]

    @staticmethod
    def at(path: Path) -> File:
        limit = max(_ALWAYS_ALLOWED, _MAX_RATIO * path.stat().st_size)
        return File(path, limit, lambda: path.open("rb"))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The unpacked bytes. Damage raises a ValueError that says what is wrong."""
        with _explaining(), self.source() as stream:
            is_gzipped = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            with gzip.GzipFile(fileobj=stream) if is_gzipped else stream as unpacked:
                yield cast(IO[bytes], unpacked)

    def check_size(self, size: int) -> None:
        if size > self.limit:
            raise ValueError(
                f"it claims {size:,} bytes or more, so it is cut short, or compressed beyond "
                "belief (if you trust it, unpack it first)"
            )

    def members(self, depth: int = 2) -> list[File]:
        """The files in this zip archive and the archives in it, or else just this file."""
        with _explaining(), self.source() as stream:
            if not depth or stream.read(4) != ZIP_MAGIC:
                return [self]
        with _explaining(), self.source() as stream, zipfile.ZipFile(stream) as archive:
            entries = [e for e in archive.infolist() if not _IGNORED.search(e.filename)]
        for entry in entries:
            if kind := _SIGNS.get(entry.filename.rpartition("/")[2]):
                raise ValueError(f"it is {kind}")
        if len(entries) > _MAX_MEMBERS:
            raise ValueError(f"it is an archive of more than {_MAX_MEMBERS} files")
        self.check_size(sum(entry.file_size for entry in entries))
        # zipfile puts no bound on what it unpacks at once by the other methods.
        if any(e.flag_bits & 1 or e.compress_type not in (0, 8) for e in entries):
            raise ValueError("it is encrypted, or not compressed by Deflate (unpack it first)")
        files = [
            File(self.path / e.filename.lstrip("/"), self.limit, partial(self._open_member, e))
            for e in entries
        ]
        # To list an inner archive is to unpack it, so a large one stays shut.
        depths = [depth - 1 if e.file_size <= _ALWAYS_ALLOWED else 0 for e in entries]
        return [member for members in map(File.members, files, depths) for member in members]

    def _open_member(self, entry: zipfile.ZipInfo) -> IO[bytes]:
        if self.path.is_file():
            source: Path | IO[bytes] = self.path
        else:  # an archive in an archive, where each seek would unpack it again
            with self.source() as stream:
                source = io.BytesIO(read(stream, self.limit))
        with zipfile.ZipFile(source) as archive:
            return archive.open(entry)  # which keeps the archive's file open


def read(stream: IO[bytes], size: int) -> bytearray:
    """Up to `size` bytes, in memory that grows only as they turn out to exist."""
    content = bytearray()
    while chunk := stream.read(min(size - len(content), 1 << 20)):
        content += chunk
    return content


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise ValueError("it is cut short") from None
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"its archive is cut short or damaged ({error})") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"its compression is damaged ({error})") from None
    except (OSError, OverflowError) as error:  # also a seek to where a damaged archive points
        raise ValueError(f"reading it fails ({error})") from None
