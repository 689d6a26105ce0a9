"""Downloading published weights, into the cache that PyTorch uses too."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import zipfile
from contextlib import closing
from typing import Any
from urllib.parse import urlparse as urlparse  # timm takes it from here

from minigrad import _recording, _serialization
from minigrad._system import downloads, files, lacking

__all__ = ["download_url_to_file", "get_dir", "load_state_dict_from_url", "set_dir"]

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # as in resnet18-f37072fd.pth
_chosen_dir: str | None = None


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"))


def get_dir() -> str:
    """The cache: what `set_dir` chose, or `hub` in `$TORCH_HOME` or in `$XDG_CACHE_HOME/torch`."""
    return os.path.join(_get_torch_home(), "hub") if _chosen_dir is None else _chosen_dir


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose the cache's folder, for this process."""
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


@_recording.acts_at_once
def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Make `dst` hold all that is at `url`, or leave it as it was and raise.

    The content's SHA-256, in hex digits, must start with `hash_prefix`.
    """
    _recording.refuse_in_trace("download a file", "Download it before the call")
    path, digest = os.path.expanduser(dst), hashlib.sha256()
    chunks = downloads.fetch(url, os.path.basename(path) if progress else None)
    with files.replacing(path) as file, closing(chunks):
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        if not (found := digest.hexdigest()).startswith((hash_prefix or "").lower()):
            raise RuntimeError(f'invalid hash value (expected "{hash_prefix}", got "{found}")')


@_recording.acts_at_once
def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: _serialization.MapLocation = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    """`load` the file at `url`, which is downloaded unless `model_dir` has one of that name.

    That folder is `checkpoints` in `get_dir()` by default. With `check_hash`, a name such as
    `resnet18-f37072fd.pth` gives the start of the download's SHA-256.
    """
    _recording.refuse_in_trace("load a file", "Load it before the call")
    folder = os.path.join(get_dir(), "checkpoints") if model_dir is None else model_dir
    if not (name := file_name or os.path.basename(urlparse(url).path)):
        raise ValueError(f"load_state_dict_from_url: {url} names no file; pass file_name")
    if not os.path.exists(path := os.path.join(os.path.expanduser(folder), name)):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        digits = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, digits[1] if digits else None, progress)
    if zipfile.is_zipfile(path):  # before PyTorch 1.6, people zipped their files themselves
        with zipfile.ZipFile(path) as archive:
            if len(members := archive.infolist()) == 1:
                with archive.open(members[0]) as member:
                    return _serialization.load(member, map_location, weights_only=weights_only)
    return _serialization.load(path, map_location, weights_only=weights_only)


lacking.explain_in_module(__name__)
