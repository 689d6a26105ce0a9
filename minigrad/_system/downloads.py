"""Fetching a URL in chunks, from a server that may stall, stop early or never end.

This module's imports are slow, so it is imported on first use.
"""

from __future__ import annotations

import http.client
import io
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Generator
from typing import Any

from tqdm import tqdm

_TIMEOUT_SECONDS = 30.0  # for each chunk, not for the whole transfer
_CHUNK_BYTES = 64 << 10
_MAX_PREAMBLE = 8 << 20  # for headers, and the body of a redirection, which is read into memory


class _Paced(io.RawIOBase):
    def __init__(self, raw: Any) -> None:
        self._raw, self._size, self._since = raw, 0, time.monotonic()
        self.is_content = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._raw.readinto(buffer)
        if self._size % _CHUNK_BYTES + count >= _CHUNK_BYTES:
            self._since = time.monotonic()
        self._size += count
        if self._size > _MAX_PREAMBLE and not self.is_content:
            raise OSError("the reply does not end")
        if time.monotonic() - self._since > _TIMEOUT_SECONDS:
            raise TimeoutError("timed out, since the reply only trickles")
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _Response(http.client.HTTPResponse):
    """A reply that must keep coming, and whose headers and redirections must end.

    A client's timeout is for one read, so a reply that trickles would never reach it.
    """

    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._paced = _Paced(self.fp.detach())
        self.fp = io.BufferedReader(self._paced)

    def begin(self) -> None:
        super().begin()
        self._paced.is_content = self.status == 200
        if not self._paced.is_content and (self.length or 0) > _MAX_PREAMBLE:
            raise OSError(f"the reply claims {self.length} bytes")


class _Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    def do_open(self, http_class: Any, req: Any, **options: Any) -> http.client.HTTPResponse:
        paced: Any = type("Connection", (http_class,), {"response_class": _Response})
        return super().do_open(paced, req, **options)


def fetch(url: str, label: str | None, limit: float = float("inf")) -> Generator[bytes, None, None]:
    """The whole content, of at most `limit` bytes, or else an OSError. A label shows progress."""
    opener, received = urllib.request.build_opener(_Handler), 0
    opener.addheaders = [("User-Agent", "minigrad")]  # some hosts turn away Python's own
    try:
        with opener.open(url, timeout=_TIMEOUT_SECONDS) as response:
            size = getattr(response, "length", None)
            if (size or 0) > limit:
                raise OSError(f"the reply claims {size} bytes")
            with tqdm(desc=label, total=size, unit="B", unit_scale=True, disable=not label) as bar:
                while chunk := response.read(_CHUNK_BYTES):
                    if (received := received + len(chunk)) > limit:
                        raise OSError("the reply does not end")
                    yield chunk
                    bar.update(len(chunk))
    except urllib.error.HTTPError as error:
        error.close()  # it holds the connection
        raise
    except http.client.HTTPException as error:
        raise OSError(f"the reply is broken: {error!r}") from None
    if received < (size or 0):
        raise OSError(f"the reply ends after {received} of {size} bytes")
