"""Paths and binary files as arguments, and writing so that a failure leaves the old file whole."""

import errno
import fcntl
import fnmatch
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

File = str | os.PathLike[str] | IO[bytes]

_PARTIAL = ".minigrad-{}.part"
# Listing a folder at each write would make filling it quadratic, so a large one is swept once.
_LARGE_FOLDER = 500
_swept: set[Path] = set()
_PIECE_BYTES = 1 << 20
_DESCRIPTORS = "/dev/fd"  # on macOS too


def path_of(file: object, caller: str, method: str) -> str | None:
    """The path that was given, or None for a binary file that has this method."""
    if isinstance(file, str | bytes | os.PathLike):
        return os.fsdecode(file)
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"{caller}: expected a path or a binary file, got {type(file).__name__}")
    return None


def write_all(file: IO[bytes], content: bytes | memoryview) -> None:
    while content:  # an unbuffered file may take only a part
        count = file.write(content)
        content = content[count if isinstance(file, io.RawIOBase) else len(content) :]


@contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what it links to, if the block ends well."""
    try:
        old = os.stat(path) if os.path.exists(path) else None
        target = Path(os.path.realpath(path))
        # A pipe or a device must stay one, /dev/fd/N may have no name, and open() refuses "new/".
        is_special = old and not (stat.S_ISREG(old.st_mode) and target.exists())
        if is_special or not os.path.basename(path):
            with open(path, "wb") as stream:
                yield stream
            return
        if old and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        _remove_abandoned(target.parent)
        with _partial_file(target.parent) as file:
            if old:
                with suppress(OSError):  # not every user and file system can set these
                    os.fchmod(file.fileno(), old.st_mode & 0o777)
                    os.fchown(file.fileno(), -1, old.st_gid)
                    os.fchown(file.fileno(), old.st_uid, -1)
            yield file
            file.flush()
            os.fsync(file.fileno())
            # An empty file is one that somebody, maybe another process, has made to be filled.
            if old and (not old.st_size or _is_open_for_writing(old)):
                _replace_for_handles(Path(file.name), target)
            else:
                os.replace(file.name, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def _is_open_for_writing(file: os.stat_result) -> bool:
    """In this process. One that only reads, or has mapped the file, is to keep the old content."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir(_DESCRIPTORS)):
            with suppress(OSError):
                is_same = os.path.samestat(os.fstat(descriptor), file)
                if is_same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                    return True
    return False


def _replace_for_handles(new: Path, target: Path) -> None:
    """Like `os.replace`, but those who hold `target`, as of a temporary file, see the content too.

    The new file stands in while the old one is refilled, so the path always has a whole one.
    """
    with open(new, "rb") as source, open(target, "r+b", buffering=0) as old:
        # Only one save can make this link. A lock would not tell another save from the user.
        aside = target.parent / _PARTIAL.format(f"inode-{os.fstat(old.fileno()).st_ino}")
        with suppress(OSError):  # anybody's lock keeps the link from counting as abandoned
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            os.link(target, aside)
        except FileExistsError:
            return os.replace(new, target)
        except OSError:  # not every file system has hard links
            pass
        try:
            os.replace(new, target)
            old.truncate(0)
            while piece := source.read(_PIECE_BYTES):
                write_all(old, piece)
            os.fsync(old.fileno())
            if aside.exists() and os.path.samestat(aside.stat(), os.fstat(old.fileno())):
                os.replace(aside, target)
        finally:
            aside.unlink(missing_ok=True)


@contextmanager
def _partial_file(folder: Path) -> Iterator[BinaryIO]:
    """A new file, locked for as long as its writer lives."""
    while True:
        path = folder / _PARTIAL.format(os.urandom(8).hex())
        try:
            with path.open("xb") as file:
                with suppress(OSError):  # where there are no locks, nothing counts as abandoned
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # until it was locked, another writer could remove it
                    yield file
                    return
        finally:
            path.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    with suppress(OSError):  # a folder may be writable and not readable
        names = [] if folder in _swept else os.listdir(folder)
        if len(names) > _LARGE_FOLDER:
            _swept.add(folder)
        for name in fnmatch.filter(names, _PARTIAL.format("*")):
            with suppress(OSError), open(folder / name, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(file.name)
