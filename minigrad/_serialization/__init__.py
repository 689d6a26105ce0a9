"""Saving and loading, in PyTorch's format and as safetensors."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._serialization import container, pytorch, structure
from minigrad._serialization.pickling import Pickler
from minigrad._system import files

MapLocation = _data.DeviceLike | Mapping[Any, Any] | Callable[[Tensor, str], Tensor | None]
_VERSION, _STRUCTURE, _CHECKSUM = "minigrad.version", "minigrad.structure", "minigrad.crc32"


@_recording.acts_at_once
def can_save(value: object) -> bool:
    """Whether `save_safetensors` takes this value, with all that it contains."""
    with suppress(TypeError, ValueError):
        return bool(structure.Encoder(value))
    return False


@_recording.acts_at_once
def save(
    obj: object,
    f: files.File,
    *,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write tensors, modules and plain values to a binary file, or atomically to a path.

    The file is PyTorch's zip archive, whatever the options say, or safetensors if its name ends in
    `.safetensors`.
    """
    _recording.refuse_in_trace("save a file", "Save it outside the function")
    path = files.path_of(f, "save", "write")
    if str(path or getattr(f, "name", "")).lower().endswith(".safetensors"):
        return save_safetensors(obj, f)
    pickler = Pickler(obj)
    with _writing(f, path) as file:
        pytorch.write(pickler, file)


@_recording.acts_at_once
def save_safetensors(obj: object, f: files.File) -> None:
    """Whatever the file's name is."""
    _recording.refuse_in_trace("save a file", "Save it outside the function")
    path, encoded = files.path_of(f, "save", "write"), structure.Encoder(obj)
    entries, text = encoded.entries, json.dumps(encoded.structure, separators=(",", ":"))
    metadata = {"format": "pt", _VERSION: "1", _STRUCTURE: text}
    with _writing(f, path) as file:
        # Only a file of our own is sure to go back, so for others the checksum takes a first pass.
        goes_back = path is not None and file.seekable()
        crc = "0" * 8 if goes_back else container.stream(entries, text, lambda *_: None)
        files.write_all(file, container.header(entries, metadata | {_CHECKSUM: crc}))
        crc = container.stream(
            entries, text, lambda _, array: files.write_all(file, array.ravel().view("u1").data)
        )
        if goes_back:
            file.seek(0)
            files.write_all(file, container.header(entries, metadata | {_CHECKSUM: crc}))


@contextmanager
def _writing(f: Any, path: str | None) -> Iterator[Any]:
    with nullcontext(f) if path is None else files.replacing(path) as file:
        yield file
        if hasattr(file, "flush"):
            file.flush()


@_recording.acts_at_once
def load(
    f: files.File,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = None,
    skip_unknown: bool = False,
) -> Any:
    """What `save` or `torch.save` wrote, or any other safetensors file as a dict.

    `map_location` is a device, a dict from saved devices to new ones, or a function of a CPU tensor
    and its saved device. No code from the file ever runs, whatever `weights_only` is, and all of it
    is read at once, whatever `mmap` is. A bad file raises ValueError.

    Whole modules need their classes imported. With `skip_unknown`, no class is needed: a module
    comes as a bare `Module` for its `state_dict()`, and other objects as `serialization.Unknown`.
    """
    _recording.refuse_in_trace("load a file", "Load it before the call")
    with reading(f, "load") as (file, label), _refusing(label):
        origin, start = file.tell(), file.read(32)
        file.seek(origin)
        is_pickle = pytorch.recognizes(start)
        made, devices, build = pytorch.read(file, skip_unknown) if is_pickle else _read(file)
    for name, device in devices.items():
        made[name] = _placed(made[name], device, map_location)
    with _refusing(label):
        return build()


@contextmanager
def reading(f: Any, caller: str) -> Iterator[tuple[Any, object]]:
    """A file that can seek, and what messages call it."""
    path = files.path_of(f, caller, "read")
    with nullcontext(f) if path is None else open(path, "rb") as file:
        can_seek = isinstance(file, io.IOBase) and file.seekable()
        yield file if can_seek else io.BytesIO(file.read()), path or getattr(f, "name", "the file")


def _read(file: IO[bytes]) -> structure.Contents:
    (entries, metadata), arrays = container.read(file), dict[str, Any]()
    crc = container.stream(entries, metadata.get(_STRUCTURE, ""), arrays.__setitem__)
    if metadata.get(_CHECKSUM, crc) != crc:
        raise ValueError("it fails its checksum: it is corrupt, or another tool has changed it")
    known = structure.TENSOR_DTYPES
    dtypes = {name: known[code] for name, (code, *_) in entries.items() if code in known}
    is_ours = _VERSION in metadata or _STRUCTURE in metadata
    ours = container.parse_json(metadata[_STRUCTURE]) if is_ours else {}
    devices = ours["devices"] if is_ours else dict.fromkeys(dtypes, "cpu")
    devices = {name: str(_C.device(device)) for name, device in devices.items()}
    made = {name: _C._share_array(arrays.pop(name), dtypes[name]).clone() for name in devices}
    if is_ours:
        return made, devices, lambda: structure.decode(ours["value"], arrays, made)
    return made, devices, lambda: made | arrays


@contextmanager
def _refusing(label: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError) as e:
        if isinstance(e, MemoryError | OSError):
            raise
        reason = e if type(e) is ValueError else f"its header is corrupt ({e!r:.200})"
        raise ValueError(f"load: cannot read {label}: {reason}") from None


def _placed(x: Tensor, saved: str, target: Any) -> Tensor:
    if isinstance(target, Mapping):
        target = {str(old): new for old, new in target.items()}.get(saved)
    elif callable(target) and isinstance(target := target(x, saved), Tensor):
        return target
    try:
        return x.to(_data.checked_device(saved if target is None else target))
    except RuntimeError as error:
        raise type(error)(f"load: {error}. map_location='cpu' needs no GPU") from None
