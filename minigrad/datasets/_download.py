"""Downloads that land whole and verified, or not at all.

This module's imports are slow, so it is imported on first use.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from minigrad._system.downloads import fetch
from minigrad._system.files import write_atomically
from minigrad.datasets._archives import File, read

_MAX_BYTES = 64 << 20  # above the largest file, unpacked, so that an endless reply ends


def download(mirrors: Sequence[str], path: Path, checksum: str) -> None:
    """Make `path` hold the file of that name, which has this checksum."""
    if path.is_file() and _is_intact(path.read_bytes(), checksum):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = ""
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        try:
            content = b"".join(fetch(url, path.name, _MAX_BYTES))
        except (OSError, ValueError) as error:
            failures += f"\n  {url}: {error}"
            continue
        if _is_intact(content, checksum):
            write_atomically(path, content)
            return
        failures += f"\n  {url}: the {len(content)} bytes received fail the checksum"
    raise RuntimeError(
        f"cannot download {path.name}:{failures}\n"
        f"Try again, or fetch the file in another way and put it in {path.parent}"
    )


def _is_intact(content: bytes, checksum: str) -> bool:
    """A checksum is the MD5 of a file as it was published, or the SHA-256 of its unpacked bytes."""
    if len(checksum) == 32:
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == checksum
    try:
        with File(Path(), _MAX_BYTES, lambda: io.BytesIO(content)).open() as stream:
            return hashlib.sha256(read(stream, _MAX_BYTES)).hexdigest() == checksum
    except ValueError:
        return False
