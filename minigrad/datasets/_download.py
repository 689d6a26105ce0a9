"""Downloads that land whole and verified, or not at all.

This module's imports are slow, so it is imported on first use.
"""

from __future__ import annotations

import hashlib
import http.client
import io
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minigrad._system.files import write_atomically
from minigrad.datasets._archives import File, read

_TIMEOUT_SECONDS = 30.0  # for each chunk, not for the whole transfer
_CHUNK_BYTES = 64 << 10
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
            content = _fetch(url, path.name)
        except (OSError, ValueError, http.client.HTTPException) as error:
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


class _Response(http.client.HTTPResponse):
    """A reply that must keep coming and must end, in its headers and redirections too.

    A client's timeout is for one read, so a reply that trickles would never reach it.
    """

    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_Paced(self.fp.detach()))

    def begin(self) -> None:
        super().begin()
        if (self.length or 0) > _MAX_BYTES:
            raise OSError(f"the reply claims {self.length} bytes")


class _Paced(io.RawIOBase):
    def __init__(self, raw: Any) -> None:
        self._raw, self._size, self._since = raw, 0, time.monotonic()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._raw.readinto(buffer)
        if self._size % _CHUNK_BYTES + count >= _CHUNK_BYTES:
            self._since = time.monotonic()
        self._size += count
        if self._size > _MAX_BYTES:
            raise OSError("the reply does not end")
        if time.monotonic() - self._since > _TIMEOUT_SECONDS:
            raise TimeoutError("timed out, since the reply only trickles")
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    def do_open(self, http_class: Any, req: Any, **options: Any) -> http.client.HTTPResponse:
        paced: Any = type("Connection", (http_class,), {"response_class": _Response})
        return super().do_open(paced, req, **options)


def _fetch(url: str, label: str) -> bytes:
    try:
        response = urllib.request.build_opener(_Handler).open(url, timeout=_TIMEOUT_SECONDS)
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


def _is_intact(content: bytes, checksum: str) -> bool:
    """A checksum is the MD5 of a file as it was published, or the SHA-256 of its unpacked bytes."""
    if len(checksum) == 32:
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == checksum
    try:
        with File(Path(), _MAX_BYTES, lambda: io.BytesIO(content)).open() as stream:
            return hashlib.sha256(read(stream, _MAX_BYTES)).hexdigest() == checksum
    except ValueError:
        return False
