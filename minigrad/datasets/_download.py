"""Downloads that land whole and verified, or not at all.

This module's imports are slow, so it is imported on first use.
"""

from __future__ import annotations

import hashlib
import http.client
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from minigrad._files import write_atomically
from minigrad.datasets._idx import decompress

_TIMEOUT_SECONDS = 30.0  # of silence, not for the whole transfer
_MAX_BYTES = 64 << 20  # above the largest file, unpacked, so that an endless reply ends
_CHUNK_BYTES = 64 << 10


def download(mirrors: Sequence[str], path: Path, sha256: str) -> None:
    """Make `path` hold the file of that name whose decompressed bytes have this checksum."""
    if path.is_file() and _is_intact(path.read_bytes(), sha256):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = ""
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        try:
            content = _fetch(url, path.name)
        except (OSError, http.client.HTTPException) as error:
            failures += f"\n  {url}: {error}"
            continue
        if _is_intact(content, sha256):
            write_atomically(path, content)
            return
        failures += f"\n  {url}: the {len(content)} bytes received fail the checksum"
    raise RuntimeError(
        f"cannot download {path.name}:{failures}\n"
        f"Try again, or fetch the file in another way and put it in {path.parent}"
    )


def _fetch(url: str, label: str) -> bytes:
    try:
        response = urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()  # it holds the connection
        raise
    content = bytearray()
    size = getattr(response, "length", None)
    with response, tqdm(desc=label, total=size, unit="B", unit_scale=True) as progress:
        while len(content) <= _MAX_BYTES and (chunk := response.read(_CHUNK_BYTES)):
            content += chunk
            progress.update(len(chunk))
    return bytes(content)


def _is_intact(content: bytes, sha256: str) -> bool:
    try:
        return hashlib.sha256(decompress(content)).hexdigest() == sha256
    except ValueError:
        return False
