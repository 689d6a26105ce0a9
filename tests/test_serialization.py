"""What `save` writes comes back exactly, and no failure or bad file does harm."""

import argparse
import collections
import enum
import errno
import fcntl
import gzip
import io
import json
import math
import os
import pickle
import random
import resource
import signal
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import minigrad
from minigrad import nn, static
from minigrad._serialization import can_save, save_safetensors
from minigrad._system import files

# Every later version must open this file and find `everything()`, so neither may change.
FIXTURE = Path(__file__).parent / "fixtures" / "format-1.safetensors"
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]


def everything():
    weight = nn.Parameter(minigrad.arange(6.0).view(2, 3))
    return {
        "tensors": [minigrad.tensor([0, 1, 3]).to(getattr(minigrad, name)) for name in DTYPES],
        "tied": collections.OrderedDict(a=weight, b=weight, c=weight.detach().t()),
        "numbers": (None, True, -7, 2**53, -(3**50), 0.1, 1e300, -0.0, math.inf, math.nan),
        "text": ["é\n", "\ud83d\ude00", "\U0001f600", b"\0\xff", ["list"]],
        (1, "key"): {2: {3}, None: minigrad.Size([2, 0]), minigrad.half: minigrad.device("cuda:1")},
        "numpy": [np.array([[2**64 - 1]], np.uint64), np.float32(0.1), np.array([1 - 2j])],
        "paths": [Path("a/b"), PurePosixPath("/c"), PureWindowsPath("C:\\d")],
        "arguments": argparse.Namespace(rate=0.5),
    }


def described(value):
    """A form in which `==` compares types and bits."""
    if isinstance(value, minigrad.Tensor):
        elements = value.detach().double() if value.is_floating_point() else value
        return type(value), value.dtype, value.requires_grad, described(elements.numpy())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(described(k), described(v)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def saved(value, save=minigrad.save):
    save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(content, **options):
    return minigrad.load(io.BytesIO(content), **options)


def assert_survives(value):
    assert can_save(value)
    for save in minigrad.save, save_safetensors:
        assert described(loaded(saved(value, save))) == described(value)


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def parts(content):
    """The header without its checksum, which would hide every other check, and the data."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    del header["__metadata__"]["minigrad.crc32"]
    return header, content[end:]


def nested(depth, value=1):
    for _ in range(depth):
        value = {"a": value}
    return value


each_format = pytest.mark.parametrize("save", [minigrad.save, save_safetensors])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


class TestValues:
    def test_the_first_format_still_opens(self):
        value = minigrad.load(FIXTURE)
        assert described(value) == described(everything())
        a, b, c = value["tied"].values()
        assert a is b and a.data_ptr() == c.data_ptr()

    @pytest.mark.parametrize("name", DTYPES)
    def test_tensors_of_every_layout(self, name):
        x = (minigrad.arange(24) % 5).view(2, 3, 4).to(getattr(minigrad, name))
        views = [x.permute(2, 0, 1), x, x[1, 1, 1], x[:, :0], x[:, ::2], x[0, 0].expand(3, 4)]
        assert_survives(views)
        for view in views:
            assert_survives(view)

    @pytest.mark.parametrize("code", "?bBhHiIlLqQefdFD")
    @each_format
    def test_numpy(self, code, save):
        array = np.arange(6).astype(code).reshape(2, 3)
        assert_survives([array, array.T, array[::-1], array[:0], array[1, 1, ...]])
        scalar = loaded(saved(array[1, 1], save))
        assert isinstance(scalar, np.generic) and (scalar.dtype, scalar) == (code, array[1, 1])
        assert described(loaded(saved(array.astype(f">{code}"), save))) == described(array)

    def test_plain_values_and_keys(self):
        values = [*everything()["numbers"], 10**5000, -math.nan, "", "\udc80", "\\", b"", b"x", ()]
        values += [np.int8(3), Path("\udc80"), "__metadata__", '"[' * 200]
        assert_survives([everything(), values, {key: minigrad.ones(1) for key in values}])
        assert_survives({key: minigrad.ones(1) * i for i, key in enumerate(values)})
        assert_survives({"a": {"b": np.ones(1)}, "a.b": np.ones(2), 1: b"1", "1": b"2"})
        assert_survives(nested(100, minigrad.ones(1)))

    def test_random_states(self):
        legacy, new = np.random.RandomState(0), np.random.Generator(np.random.Philox(0))
        assert_survives([random.getstate(), legacy.get_state(), new.bit_generator.state])

    def test_subclasses_come_back_as_their_base(self):
        point = collections.namedtuple("Point", "x y")(1, 2)
        value = [collections.defaultdict(list, a=[1]), collections.Counter("aa"), point]
        got = loaded(saved(value, save_safetensors))
        assert described(got) == described([{"a": [1]}, {"a": 2}, (1, 2)])
        assert described(loaded(saved(value))) == described([{"a": [1]}, value[1], (1, 2)])

    def test_ties_stay_and_all_else_owns_its_memory(self, path):
        path, x = path.with_suffix(".safetensors"), minigrad.zeros(2, 3, 4)
        tied = {"a": x.permute(1, 2, 0), "b": x, "c": [x.detach(), x]}
        minigrad.save(tied | {"d": x.clone(), "e": x[0], "f": np.zeros(1)}, path)
        before, got = path.read_bytes(), minigrad.load(path)
        got["b"][0, 1, 2] = got["f"][0] = 5
        assert got["a"][1, 2, 0] == got["c"][0][0, 1, 2] == 5
        assert got["c"][1] is got["b"] and got["c"][0] is not got["b"]
        assert not got["d"].any() and not got["e"].any() and path.read_bytes() == before

    def test_a_result_with_a_history_becomes_a_leaf(self):
        x = loaded(saved(minigrad.ones(2, requires_grad=True) * 2))
        (x * x).sum().backward()
        assert x.is_leaf and x.grad.tolist() == [4, 4]

    def test_it_acts_at_once_while_a_program_is_built(self):
        with static.program_guard(static.Program(), static.Program()):
            layer = nn.Linear(2, 1)
            got = loaded(saved([layer.state_dict(), layer.bias * 2]))
        assert described(got[0]) == described(layer.state_dict())
        assert got[1].tolist() == (layer.bias * 2).tolist()


class TestRefusedValues:
    @pytest.mark.parametrize(
        ("value", "message"),
        [
            (lambda: 0, "function"),
            (enum.IntEnum("Local", "A").A, "Local"),
            (np.array(["a"]), "U1 array"),
            (np.array([None]), "object array"),
            (np.timedelta64(1, "s"), "timedelta64"),
            (np.ma.array([1]), "MaskedArray"),
            ({type("Hashable", (dict,), {"__hash__": lambda self: 0})()}, "Hashable"),
        ],
    )
    def test_the_place_is_named_and_nothing_is_written(self, value, message, path):
        for target in (path, path.with_suffix(".safetensors"), file := io.BytesIO()):
            with pytest.raises(TypeError, match=rf"{message}.* at obj\['a'\]\[1\]"):
                minigrad.save({"a": [minigrad.ones(1), value]}, target)
        assert not can_save(value) and not file.getvalue() and not os.listdir(path.parent)

    @pytest.mark.parametrize("value", [1j, frozenset("a"), bytearray(b"\xff")])
    def test_what_only_pytorchs_format_holds(self, value):
        assert not can_save(value) and described(loaded(saved(value))) == described(value)

    def test_modules_and_optimizers_point_to_state_dict(self):
        model = nn.Linear(1, 1)
        for value in (model, minigrad.optim.SGD(model.parameters(), 0.1)):
            with pytest.raises(TypeError, match=r"state_dict\(\)"):
                saved(value, save_safetensors)
            assert_survives(value.state_dict())
        with pytest.raises(TypeError, match=r"SGD at obj; save its state_dict\(\)"):
            saved(value)

    @each_format
    def test_cycles_and_depth(self, save):
        cycle = {"a": []}
        cycle["a"].append(cycle)
        for value, message in [(cycle, r"\['a'\]\[0\] contains itself"), (nested(101), "100 deep")]:
            assert not can_save(value)
            with pytest.raises(ValueError, match=message):
                saved(value, save)

    def test_a_trace(self, path):
        for use in (lambda x: minigrad.save(x, path), lambda x: minigrad.load(FIXTURE)):
            with pytest.raises(minigrad.TraceError, match="a file"):
                minigrad.compile(fullgraph=True)(use)(minigrad.ones(1))
        assert not path.exists()

    def test_what_is_no_file(self, path):
        with pytest.raises(TypeError, match="a path or a binary file, got dict"):
            minigrad.save(path, {})
        with pytest.raises(TypeError, match="a path or a binary file, got StringIO"):
            minigrad.load(io.StringIO())


class TestOtherTools:
    def test_safetensors_reads_every_key_of_a_state_dict(self, path):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).half(), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        minigrad.save(state := model.state_dict(), path := path.with_suffix(".safetensors"))
        theirs = safetensors.numpy.load_file(path)
        assert theirs.keys() == state.keys()
        assert all(described(theirs[name]) == described(x.numpy()) for name, x in state.items())

    def test_safetensors_reads_all_that_we_write(self):
        theirs = dict(safetensors.deserialize(saved(everything(), save_safetensors)))
        assert theirs["tensors.7"] == {"dtype": "BF16", "shape": [3], "data": b"\0\0\x80?@@"}

    def test_we_read_what_safetensors_writes(self):
        arrays = {name: np.array([0, 1, 3], name) for name in DTYPES if name != "bfloat16"}
        wanted = {name: minigrad.from_numpy(array) for name, array in arrays.items()}
        lacking = {name: np.array([7], name) for name in ("uint16", "uint64", "complex64")}
        got = loaded(safetensors.numpy.save(arrays | lacking, {"any": "text"}))
        assert got.keys() == wanted.keys() | lacking.keys()
        assert all(described(got[name]) == described(x) for name, x in (wanted | lacking).items())
        bits = np.array([0x3F80, 0xC040], np.uint16)
        spec = safetensors.TensorSpec(
            dtype="bfloat16", shape=[2], data_ptr=bits.ctypes.data, data_len=4
        )
        x = loaded(safetensors.serialize({"x": spec}))["x"]
        assert x.dtype is minigrad.bfloat16 and x.tolist() == [1, -3]

    def test_a_header_may_have_padding_at_both_ends(self):
        content = file_of(b' {"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}\n', b"\7")
        assert loaded(content)["x"].tolist() == safetensors.numpy.load(content)["x"].tolist() == [7]


class TestMapLocation:
    @pytest.fixture
    def from_gpu(self):
        header, data = parts(saved([x := minigrad.ones(2), x.detach()], save_safetensors))
        return file_of(json.dumps(header).replace("cpu", "cuda:15").encode(), data)

    @pytest.mark.parametrize(
        "where", ["cpu", minigrad.device("cpu"), {"cuda:15": "cpu"}, lambda x, saved: x]
    )
    def test_each_form(self, from_gpu, where):
        a, b = loaded(from_gpu, map_location=where, weights_only=False)
        assert a.is_cpu and a.tolist() == [1, 1] and a.data_ptr() == b.data_ptr()

    @pytest.mark.parametrize("where", [None, {"cuda:0": "cpu"}, lambda x, saved: None])
    def test_a_missing_device_gets_the_remedy(self, from_gpu, where):
        with pytest.raises(RuntimeError, match="map_location='cpu'"):
            loaded(from_gpu, map_location=where)

    def test_the_functions_error_is_its_own(self, from_gpu):
        with pytest.raises(KeyError, match="cuda:15"):
            loaded(from_gpu, map_location=lambda x, saved: {}[saved])


class TestWriting:
    @each_format
    def test_paths_and_files_get_the_same_bytes(self, path, save):
        class Slow(io.RawIOBase):
            content = b""

            def write(self, data):
                self.content += bytes(data[:5])
                return len(data[:5])

        save(value := everything(), str(path))
        save(value, slow := Slow())
        assert path.read_bytes() == slow.content == saved(value, save)
        with gzip.open(path, "wb") as file:
            file.write(b"prefix")
            save(value, file)
        with gzip.open(path) as file:
            file.read(6)
            assert described(minigrad.load(file)) == described(value)

    def test_a_pipe_stays_a_pipe(self, path):
        os.mkfifo(path)
        (writer := threading.Thread(target=minigrad.save, args=([b"a"], path))).start()
        assert minigrad.load(path) == [b"a"]
        writer.join()
        assert stat.S_ISFIFO(path.stat().st_mode)

    def test_links_and_permissions_stay(self, path):
        target = path.with_name("n" * 255)
        path.symlink_to(target.name)
        minigrad.save(1, path)
        (usual := path.with_name("usual")).touch()
        assert target.stat().st_mode == usual.stat().st_mode
        target.chmod(0o640)
        minigrad.save(2, path)
        assert path.is_symlink() and minigrad.load(target) == 2
        assert stat.S_IMODE(target.stat().st_mode) == 0o640

    def test_errors_name_the_path_that_was_given(self, path):
        with pytest.raises(FileNotFoundError, match=r"model\.pt/inner'"):
            minigrad.save(1, path / "inner")
        with pytest.raises(IsADirectoryError):
            minigrad.save(1, path.parent)

    def test_a_full_disk_leaves_the_old_file(self, path):
        minigrad.save("old", path)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            with pytest.raises(OSError, match=r"model\.pt") as raised:
                minigrad.save(minigrad.ones(10_000), path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG
        assert minigrad.load(path) == "old" and os.listdir(path.parent) == [path.name]

    def test_a_kill_leaves_the_old_file_and_the_next_save_cleans_up(self, path):
        minigrad.save("old", path)
        script = (
            "import os, sys, minigrad\n"
            "os.fsync = lambda file: os.kill(os.getpid(), 9)\n"
            "minigrad.save(minigrad.ones(10_000), sys.argv[1])"
        )
        assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
        assert minigrad.load(path) == "old" and len(os.listdir(path.parent)) == 2
        minigrad.save("new", path.with_name("next"))
        assert sorted(os.listdir(path.parent)) == [path.name, "next"]

    def test_a_living_writer_is_left_alone(self, path):
        with files.replacing(path) as file:
            minigrad.save("first", path)
            minigrad.save("second", file)
        assert minigrad.load(path) == "second"

    def test_a_large_folder_is_listed_once(self, path, monkeypatch):
        for name in *range(501), ".minigrad-0.part":
            path.with_name(str(name)).touch()
        minigrad.save(1, path)
        assert not path.with_name(".minigrad-0.part").exists()
        listed = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", lambda folder: listed.append(folder) or [])
            minigrad.save(2, path)
        assert minigrad.load(path) == 2 and path.parent not in listed

    def test_a_trailing_slash_names_no_file(self, path):
        minigrad.save("old", path)
        for name in f"{path}/", f"{path.parent}/new/":
            with pytest.raises((IsADirectoryError, NotADirectoryError, FileNotFoundError)):
                minigrad.save("new", name)
        assert minigrad.load(path) == "old" and os.listdir(path.parent) == [path.name]


class TestOpenHandles:
    @pytest.fixture
    def file(self, tmp_path):
        with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
            yield file

    def test_a_temporary_file_gets_each_save_to_its_name(self, file, tmp_path):
        for value in "a long value", "short", "longer than before":
            minigrad.save(value, file.name)
            assert os.pread(file.fileno(), 9999, 0) == saved(value)
            assert minigrad.load(file.name) == value and len(os.listdir(tmp_path)) == 1

    @pytest.mark.parametrize("writer", ["model", "onnx", "profile"])
    def test_so_it_does_from_every_writer(self, file, writer):
        model, x = nn.Linear(1, 1), minigrad.ones(1, 1)
        if writer == "model":
            minigrad.static.save_inference_model(file.name, [x], model)
        elif writer == "onnx":
            minigrad.onnx.export(model, (x,), file.name)
        else:
            with minigrad.profiler.profile() as profile:
                model(x)
            profile.export_chrome_trace(file.name)
        assert file.read() == Path(file.name).read_bytes() != b""

    def test_another_process_may_save_to_it(self, file):
        script = "import sys, minigrad; minigrad.save('new', sys.argv[1])"
        subprocess.run([sys.executable, "-c", script, file.name], check=True)
        assert minigrad.load(file) == "new"

    @pytest.mark.parametrize("kind", [fcntl.LOCK_EX, fcntl.LOCK_SH])
    def test_a_handle_that_its_user_has_locked_is_refilled_and_keeps_the_path(self, file, kind):
        fcntl.flock(file, kind)
        for value in "old", "new":
            minigrad.save(value, file.name)
            assert os.pread(file.fileno(), 9999, 0) == saved(value)
        with open(file.name, "rb") as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def test_it_needs_no_hard_links(self, file, monkeypatch):
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
        minigrad.save("new", file.name)
        assert minigrad.load(file) == minigrad.load(file.name) == "new"

    def test_a_reader_and_a_hard_link_keep_the_old_content(self, path):
        minigrad.save("old", path)
        os.link(path, backup := path.with_name("backup"))
        with path.open("rb") as reader:
            minigrad.save("new", path)
            assert list(map(minigrad.load, [reader, backup, path])) == ["old", "old", "new"]

    def test_a_failure_leaves_the_old_content(self, file):
        minigrad.save("old", file.name)
        with pytest.raises(KeyError), files.replacing(file.name) as stream:
            stream.write(b"half")
            raise KeyError
        assert minigrad.load(file) == minigrad.load(file.name) == "old"

    @pytest.mark.parametrize(("moment", "kept"), [("os.link", "old"), ("files.write_all", "new")])
    def test_a_kill_leaves_a_whole_file(self, path, moment, kept):
        minigrad.save("old", path)
        script = (
            "import os, sys, minigrad; from minigrad._system import files\n"
            "with open(sys.argv[1], 'r+b'), files.replacing(sys.argv[1]) as file:\n"
            "    minigrad.save('new', file)\n"
            f"    {moment} = lambda *_: os.kill(os.getpid(), 9)"
        )
        assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
        assert minigrad.load(path) == kept
        minigrad.save("next", path)
        assert os.listdir(path.parent) == [path.name]


def test_pytorchs_options_for_the_format_change_nothing(path):
    minigrad.save([minigrad.ones(2)], path, pickle_protocol=4, _use_new_zipfile_serialization=False)
    assert path.read_bytes() == saved([minigrad.ones(2)])
    assert minigrad.load(path, mmap=True)[0].tolist() == [1, 1]


def test_a_file_object_is_flushed(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        minigrad.save("whole", file)
        assert minigrad.load(file.name) == "whole"


def test_the_descriptor_of_a_file_without_a_name_gets_the_data(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        minigrad.save("whole", f"/dev/fd/{file.fileno()}")
        file.seek(0)
        assert minigrad.load(file) == "whole" and not os.listdir(tmp_path)


@each_format
def test_any_byte_that_is_true_comes_back_true(tmp_path, save):
    mask = np.array([0, 255, 2], np.uint8).view(bool)
    save([mask, minigrad.from_numpy(mask)], tmp_path / "file")
    assert [x.tolist() for x in minigrad.load(tmp_path / "file")] == [[False, True, True]] * 2


def one_entry(shape, end, dtype="F32", data=b""):
    return file_of({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}}, data)


def ours(structure, version="1"):
    return file_of({"__metadata__": {"minigrad.version": version, "minigrad.structure": structure}})


BAD_FILES = {
    "empty": (b"", "not a safetensors file"),
    "page": (b"<!doctype html>", "not a safetensors file"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "long header": ((90_000_000).to_bytes(8, "little") + b"{}", "claims 90000000 bytes"),
    "long data": (one_entry([2**28], 2**30), "truncated"),
    "long shape": (one_entry([2**28], 4, data=b"1234"), "do not fit"),
    "negative": (one_entry([-1, -1], 4, data=b"1234"), "corrupt shape"),
    "extra bytes": (one_entry([1], 4, data=b"12345"), "corrupt"),
    "float8": (one_entry([1], 1, "F8_E4M3", b"1"), "F8_E4M3.* not supported"),
    "boolean": (one_entry([1], 1, "BOOL", b"\2"), "corrupt"),
    "deep header": (file_of(b'{"a":' + b"[" * 50_000), "more than 128 deep"),
    "deep structure": (ours("[" * 50_000), "more than 128 deep"),
    "newer": (ours("anything", "2"), "version '2'.* newer minigrad"),
    "pickle": (pickle.dumps({}), "not a safetensors file or torch.save's"),
    "one hash": (
        saved({i * (2**61 - 1) for i in range(1001)}, save_safetensors),
        "keys with the same hash",
    ),
    "unknown": (ours('{"devices":{},"value":["eval","1"]}'), "unknown value"),
}


def assert_refused_in_little_memory(path, content, message):
    path.write_bytes(content)
    load = minigrad.load  # whose import is not to count
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"{path.name}: .*{message}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


class TestBadFiles:
    @pytest.mark.parametrize("name", BAD_FILES)
    def test_the_refusal_names_path_and_cause_and_allocates_little(self, name, path):
        assert_refused_in_little_memory(path, *BAD_FILES[name])

    def test_changed_bytes_are_refused_or_change_nothing(self):
        rng, content, wanted = random.Random(0), FIXTURE.read_bytes(), described(everything())
        for _ in range(300):
            at = rng.randrange(len(content))
            with pytest.raises(ValueError, match="cannot read"):
                loaded(content[:at])
            flipped = bytes([content[at] ^ 1 << rng.randrange(8)])
            try:
                got = loaded(content[:at] + flipped + content[at + 1 :])
            except ValueError as error:
                assert "cannot read" in str(error)
            else:
                assert described(got) == wanted

    def test_any_json_in_any_place_loads_or_is_refused(self):
        rng, outcomes = random.Random(0), collections.Counter()
        junk = [None, True, -1, 0, 2**62, 10**30, 0.5, "", "tied.a", "numpy.0", "BF16", "set"]
        junk += ["size", "scalar", "bytes", "parameter", "namespace", [], [0, 0], [[]], {}]

        def places(node):
            for key in node if isinstance(node, dict) else range(len(node)):
                yield node, key
                if isinstance(node[key], dict | list):
                    yield from places(node[key])

        for _ in range(300):
            header, data = parts(FIXTURE.read_bytes())
            metadata = header["__metadata__"]
            structure = json.loads(metadata["minigrad.structure"])
            node, key = rng.choice([*places(header), *places(structure)])
            node[key] = rng.choice(junk)
            metadata["minigrad.structure"] = json.dumps(structure)
            try:
                outcomes[can_save(loaded(file_of(header, data)))] += 1
            except ValueError as error:
                outcomes[str(error)[:17]] += 1
        assert outcomes.keys() == {True, "load: cannot read"}
