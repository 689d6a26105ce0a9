"""The files of `torch.save`: a pickle whose tensors are views of storages that lie beside it."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

from minigrad import _C, _data
from minigrad._C import Tensor
from minigrad._serialization import container
from minigrad._serialization.objects import Unknown
from minigrad._serialization.pickling import Pickler
from minigrad._serialization.storages import CODES, unchecked_view
from minigrad._serialization.structure import TENSOR_DTYPES, Contents
from minigrad._serialization.unpickling import REFERENCE, Pickle
from minigrad._system import files
from minigrad._tensor.interop import Array
from minigrad.nn import Parameter

_ZIP, _MAGIC = b"PK\x03\x04", (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NEWEST = {"version": 10, ".data/version": 10, ".format_version": 1}  # as of PyTorch 2.13
_STREAM_VERSION = 1001
_ALIGNMENT = 64  # of each record, for `torch.load(mmap=True)`
_MAX_ELEMENTS = 2**56  # so that no count of bytes overflows, even for an expanded view

_TENSOR, _FROM_TYPE = "torch._utils._rebuild_tensor_v2", "torch._tensor._rebuild_from_type_v2"
_BUILDERS = [f"torch._utils._rebuild_{x}" for x in ("tensor", "parameter", "parameter_with_state")]
_NAMES: dict[str, Any] = {name: name for name in (_TENSOR, _FROM_TYPE, *_BUILDERS)}
_NAMES |= {f"torch.{name}Storage": code for name, code in CODES.items()}
_NAMES |= {str(dtype).replace("minigrad", "torch"): dtype for dtype in TENSOR_DTYPES.values()}
_NAMES |= {"torch.Tensor": Tensor, "torch.Size": _C.Size, "torch.device": _C.device}
_NAMES["torch.torch_version.TorchVersion"] = str
_REMEDIES = {
    "torch._utils._rebuild_sparse_tensor": "Sparse tensors are not supported; save x.to_dense()",
    "torch._utils._rebuild_qtensor": "Quantized tensors are not supported; save x.dequantize()",
    "torch._utils._rebuild_tensor_v3": "minigrad lacks that dtype; convert the tensor",
    "torch.ComplexFloatStorage": "Complex tensors are not supported; save view_as_real(x)",
}
_REMEDIES["torch.ComplexDoubleStorage"] = _REMEDIES["torch.ComplexFloatStorage"]
_REMEDY = (
    "Import it first if it is a Module, or else allow it with minigrad.serialization.safe_globals. "
    "load(..., skip_unknown=True) gives just the tensors and plain values"
)

# By key and dtype's code: the device, and the number of elements.
_Storages = dict[tuple[str, str], tuple[str, int]]
# By key: the number of bytes, and a function that reads them.
_Records = dict[str, tuple[int, Callable[[], Array]]]


def recognizes(start: bytes) -> bool:
    """Whether a file whose first 32 bytes are these is a zip archive or the older stream."""
    return start[8:9] != b"{" and (start.startswith(_ZIP) or _MAGIC in start)


def write(pickler: Pickler, file: IO[bytes]) -> None:
    """In one pass, without seeking, so that any file gets the same bytes."""
    position = 0

    def take(data: bytes | memoryview) -> int:
        nonlocal position
        files.write_all(file, data)
        position += len(data)
        return len(data)

    def record(name: str, pieces: Iterable[bytes | memoryview]) -> None:
        info = zipfile.ZipInfo(f"archive/{name}")
        padding = -(position + 30 + len(info.filename) + 4 + 20) % _ALIGNMENT  # 20 for zip64
        info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        with archive.open(info, "w", force_zip64=True) as stream:
            for piece in pieces:
                stream.write(piece)

    sink: Any = SimpleNamespace(write=take, flush=lambda: None)
    with zipfile.ZipFile(sink, "w") as archive:
        record("data.pkl", pickler.pieces())
        record("byteorder", [b"little"])
        for key, stretch in enumerate(pickler.storages.stretches):
            record(f"data/{key}", stretch.pieces())
        record("version", [b"3\n"])


def read(file: IO[bytes], is_lenient: bool) -> Contents:
    """The storages as flat tensors, their devices, and a function that builds the value on them."""
    origin, is_zip, end = file.tell(), file.read(4) == _ZIP, file.seek(0, 2)
    made, swapped = dict[Any, Any](), False

    def parse(source: IO[bytes], end: int) -> Pickle:
        pickle = Pickle(source, end, _NAMES, partial(_make, made), is_lenient)
        if names := pickle.unknown:
            remedy = next((_REMEDIES[name] for name in names[:3] if name in _REMEDIES), _REMEDY)
            shown = ", ".join(map(repr, names[:3]))
            raise ValueError(f"it needs {shown}, and no code from a file is run. {remedy}")
        return pickle

    def plain() -> Any:
        return (pickle := parse(file, end)).plain_value(pickle.root)

    file.seek(origin)
    if is_zip:
        records = _archive(file, origin, end)
        if "byteorder" in records:
            swapped = {b"little": False, b"big": True}[records["byteorder"][1]().tobytes()]
        length, fetch = records["data.pkl"]
        storages = _storages(pickle := parse(io.BytesIO(fetch().data), length))
        records = {name[5:]: record for name, record in records.items() if name[:5] == "data/"}
    else:
        _, version = plain(), plain()
        if type(version) is not int or version != _STREAM_VERSION:
            raise ValueError("it is corrupt, or has a format version that needs a newer minigrad")
        plain()  # the writer's byte order and sizes, which the data does not depend on
        storages = _storages(pickle := parse(file, end))
        records = _stream(file, end, plain(), storages)
        end = file.tell()  # another save may follow

    sizes = {name: n * container.DTYPES[name[1]].itemsize for name, (_, n) in storages.items()}
    for (key, _), size in sizes.items():
        if key not in records or records[key][0] != size:
            raise ValueError(f"it is corrupt: it lacks the {size} bytes of storage {key!r:.40}")
    if sum(sizes.values()) > end - origin:
        raise ValueError("it is corrupt: its storages claim more bytes than it has")
    for key, code in storages:
        data = records[key][1]()
        array = data != 0 if code == "BOOL" else data.view(container.DTYPES[code])
        array = array.byteswap() if swapped else array
        made[key, code] = _C._share_array(array, TENSOR_DTYPES[code]).clone()
    file.seek(end)
    devices = {name: device for name, (device, _) in storages.items()}
    return made, devices, lambda: pickle.value(pickle.root)


def _archive(file: IO[bytes], origin: int, end: int) -> _Records:
    """The records of a zip archive, by their names within its one folder.

    `ZipFile.read` would refuse a record that was saved with checksums turned off.
    """

    def fetch(info: zipfile.ZipInfo) -> Array:
        name = repr(info.filename[:80])
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, which torch.save never does; use zip -0")
        if not origin <= info.header_offset <= end - 30 - info.file_size:
            raise ValueError(f"it is truncated or corrupt: {name} claims {info.file_size} bytes")
        file.seek(info.header_offset)
        start, *lengths = struct.unpack("<4s22xHH", file.read(30))
        data = container.read_array(file, file.tell() + sum(lengths), "U8", [info.file_size])
        if start != _ZIP or info.CRC not in (0, zlib.crc32(data.data)):  # checksums can be off
            raise ValueError(f"it is corrupt: {name} fails its checksum")
        return data

    try:
        with zipfile.ZipFile(file) as archive:
            infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError) as error:
        raise ValueError(f"it is a truncated or corrupt zip archive ({error})") from None
    if "constants.pkl" in infos:
        raise ValueError("it is a TorchScript archive, which is code; save its state_dict()")
    if "data.pkl" not in infos:
        raise ValueError("it is a zip archive without a data.pkl, so torch.save did not write it")
    if min(info.header_offset for info in infos.values()) > origin:
        raise ValueError("it is corrupt, or holds several saves; give each a file of its own")
    for name, newest in _NEWEST.items():
        if name in infos and (version := int(fetch(infos[name])[:20].tobytes())) > newest:
            raise ValueError(f"it has {name} {version}, which needs a newer minigrad")
    return {name: (info.file_size, partial(fetch, info)) for name, info in infos.items()}


def _stream(file: IO[bytes], end: int, keys: Any, storages: _Storages) -> _Records:
    """In the older format each storage follows the last, as its length and its elements."""
    records, codes = _Records(), dict(storages.keys())
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * container.DTYPES[codes.pop(key)].itemsize
        if size > end - file.tell():
            raise ValueError(f"it is truncated or corrupt: storage {key!r:.40} claims {size} bytes")
        records[key] = size, partial(container.read_array, file, file.tell(), "U8", [size])
        file.seek(size, 1)
    return records


def _storages(pickle: Pickle) -> _Storages:
    storages = _Storages()
    for reference in pickle.references:
        match pickle.plain_value(reference.args):
            case "storage", str(code), str(key), str(device), int(count), *view if (
                code in TENSOR_DTYPES and view in ([], [None]) and 0 <= count < _MAX_ELEMENTS
            ):
                storages.setdefault((key, code), (device[:40], count))
            case "storage", Unknown(), *_:
                pass
            case _:
                raise ValueError("it has a storage that is corrupt, or from before PyTorch 0.4")
    return storages


def _make(made: dict[Any, Any], name: str, args: Any) -> Any:
    """What PyTorch pickles as a call with these arguments, or None. Hooks are never saved."""
    if name == REFERENCE:
        return made.get((args[2], args[1]))
    match name.rpartition(".")[2], args:
        case "_rebuild_tensor", (Tensor(), int(), tuple(), tuple()):
            return _view(*args)
        case "_rebuild_tensor_v2", (Tensor(), int(), tuple(), tuple(), bool(requires_grad), _):
            return _data.finished(_view(*args[:4]), requires_grad)
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (Tensor(), bool(), *_):
            parameter, state = Parameter(*args[:2]), args[3] if len(args) == 4 else None
            for key, value in state.items() if isinstance(state, dict) else ():
                if type(key) is str and not hasattr(Parameter, key):  # it hides no method
                    vars(parameter)[key] = value
            return parameter
        case "_rebuild_from_type_v2", (str(builder), kind, tuple(inner), _) if kind is Tensor:
            return _make(made, builder, inner) if builder == _TENSOR else None
        case "Size", (tuple(sizes),) if all(type(size) is int for size in sizes):
            return _C.Size(sizes)
        case "device", (str(kind),) | (str(kind), int()):
            return _C.device(*args) if kind in ("cpu", "cuda") else ":".join(map(str, args))
        case "TorchVersion", (str(version),):
            return version
    return None


def _view(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    numbers, count = (offset, *shape, *strides), storage.numel()
    is_sound = len(shape) == len(strides) <= container.MAX_RANK and storage.is_contiguous()
    if not (is_sound and all(type(n) is int and 0 <= n < _MAX_ELEMENTS for n in numbers)):
        raise ValueError("it has a tensor with a corrupt shape")
    last = offset + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
    if max(last, math.prod(filter(None, shape))) >= _MAX_ELEMENTS or (all(shape) and last >= count):
        raise ValueError(f"it has a tensor of shape {shape} outside its storage of {count}")
    return unchecked_view(storage, offset if all(shape) else 0, shape, strides)
