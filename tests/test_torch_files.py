"""`load` reads what `torch.save` wrote, runs none of it, and refuses what is damaged.

tests/parity/test_files.py compares with PyTorch itself, and writes the fixtures.
"""

import argparse
import collections
import gzip
import io
import os
import pickle
import pickletools
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from test_serialization import (
    DTYPES,
    assert_refused_in_little_memory,
    described,
    everything,
    loaded,
    saved,
)

import minigrad

FIXTURES = Path(__file__).parent / "fixtures"
ZIP, STREAM = (FIXTURES / f"torch-{name}.pt" for name in ("zip", "stream"))
each_fixture = pytest.mark.parametrize("fixture", [ZIP, STREAM], ids=["zip", "stream"])


def values(framework):
    grid = framework.arange(24.0).view(2, 3, 4)
    weight = framework.nn.Parameter(framework.ones(2))
    history = collections.defaultdict(list, loss=[0.5])
    return {
        "dtypes": [framework.tensor([0, 1, 3]).to(getattr(framework, name)) for name in DTYPES],
        "views": [grid, grid.permute(2, 0, 1), grid[1, :, 1::2], grid[1, 2, 3].expand(2, 2)],
        "small": [
            grid[1, 1, 1],
            grid[2:],
            framework.ones(0, 2),
            framework.ones(1).requires_grad_(),
        ],
        "tied": collections.OrderedDict(a=weight, b=weight, c=weight.detach()),
        "kinds": (framework.Size([2, 0]), framework.bfloat16, framework.device("cuda", 1)),
        "plain": [None, True, -7, 3**50, -0.0, float("inf"), 1j, "é\ud800", b"\0\xff", b"", ()],
        (1, "key"): [{2}, frozenset("a"), collections.Counter("aab"), history, bytearray(b"a")],
        "numpy": [np.float64(0.1), np.bool_(1), np.arange(6, dtype="u4").reshape(2, 3).T],
        "arguments": argparse.Namespace(out=Path("a/b"), data=PureWindowsPath("C:\\d")),
    }


def training(framework):
    """A model, an optimizer and a scheduler, and a function that takes an update."""
    nn, optim = framework.nn, framework.optim
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3)).double()
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)

    def step():
        optimizer.zero_grad()
        (model(framework.arange(8.0).view(4, 2).double().cos()) - 1).sin().sum().backward()
        optimizer.step()
        scheduler.step()

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step


def records_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(f"archive/{name}", content)
    return file.getvalue()


def op(value):
    """The opcodes that push a plain value."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def call(name, *args):
    return b"c%s\n%s\n(%stR" % (*name.encode().rsplit(b".", 1), b"".join(args))


def storage(count=4, device="cpu", kind=b"Float", key="0", view=b""):
    parts = op("storage"), b"ctorch\n%sStorage\n" % kind, op(key), op(device), op(count), view
    return b"(%stQ" % b"".join(parts)


def tensor(offset=0, shape=(4,), strides=(1,), of=None, more=b""):
    layout = map(op, (offset, shape, strides, False, None))
    return call("torch._utils._rebuild_tensor_v2", of or storage(), *layout, more)


ELEMENTS = struct.pack("<4f", 1, 2, 3, 4)


def archive(code, **records):
    return zipped({"data.pkl": b"\x80\x02" + code + b".", "data/0": ELEMENTS, **records})


def stream(code, count=4, version=1001):
    codes = op(0x1950A86A20F9469CFC6C), op(version), op({}), code, op(["0"])
    return b"".join(b"\x80\x02%s." % x for x in codes) + struct.pack("<Q", count) + ELEMENTS


@each_fixture
class TestFixtures:
    def test_every_value_comes_back(self, fixture):
        got = minigrad.load(fixture)["values"]
        assert described(got) == described(values(minigrad))
        assert got[1, "key"][3].default_factory is list

    def test_views_keep_their_strides_and_share_memory(self, fixture):
        got = minigrad.load(fixture)["values"]
        grid, permuted, sliced, expanded = got["views"]
        assert [x.stride() for x in got["views"]] == [(12, 4, 1), (1, 12, 4), (4, 2), (0, 0)]
        grid[1, 2, 3] = -1
        assert permuted[3, 1, 2] == sliced[2, 1] == expanded[0, 1] == -1
        for a, b, c in got["tied"].values(), loaded(saved(got["tied"])).values():
            assert a is b and a.is_leaf and a.data_ptr() == c.data_ptr()

    def test_training_goes_on_as_it_did_in_pytorch(self, fixture):
        checkpoint, (parts, step) = minigrad.load(fixture), training(minigrad)
        assert checkpoint["model"]._metadata["1"] == {"version": 2}
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        step(), step(), step()
        state = parts["model"].state_dict()
        minigrad.testing.assert_close(state, checkpoint["later"], rtol=1e-9, atol=1e-12)

    def test_a_file_object_is_read_from_its_position(self, fixture):
        packed = gzip.compress(b"prefix" + fixture.read_bytes())
        for file in io.BytesIO(gzip.decompress(packed)), gzip.open(io.BytesIO(packed)):  # noqa: SIM115
            file.read(6)
            assert described(minigrad.load(file)) == described(minigrad.load(fixture))

    def test_every_truncation_is_refused(self, fixture):
        content = fixture.read_bytes()
        for end in *random.Random(0).sample(range(len(content)), 60), len(content) - 1:
            with pytest.raises(ValueError, match="cannot read"):
                loaded(content[:end])


class TestWriting:
    def test_the_name_chooses_the_format(self, tmp_path):
        for name, is_zip in ("a.pt", True), ("a", True), ("a.safetensors", False):
            with open(tmp_path / f"handle-{name}", "wb") as file:
                minigrad.save(1, file), minigrad.save(1, tmp_path / name)
            assert zipfile.is_zipfile(tmp_path / name) == zipfile.is_zipfile(file.name) == is_zip

    def test_static_writes_safetensors_under_any_name(self, tmp_path):
        model, path = minigrad.nn.Linear(1, 1), tmp_path / "model.pt"
        minigrad.static.save_inference_model(path, [minigrad.ones(1, 1)], model)
        assert path.read_bytes()[8:9] == b"{"

    def test_so_does_the_trainer(self, tmp_path):
        class Task(minigrad.train.TrainModule):
            def predict_step(self, batch, batch_idx):
                return batch

        trainer = minigrad.train.Trainer(default_root_dir=tmp_path, enable_progress_bar=False)
        trainer.predict(Task(), [minigrad.ones(1)])
        trainer.save_checkpoint(path := tmp_path / "model.pt")
        assert path.read_bytes()[8:9] == b"{"

    def test_views_keep_their_strides_and_share_memory(self):
        grid = minigrad.arange(24.0).view(2, 3, 4)
        views = [grid[1].t(), grid[1, :, 1::2], grid[1, 2, 3].expand(2, 2), grid[0, 2], grid[2:]]
        got = loaded(content := saved(views))
        assert described(got) == described(views)
        assert [x.stride() for x in got] == [x.stride() for x in views]
        got[0][3, 2] = -1
        assert got[1][2, 1] == got[2][0, 1] == -1 and got[3].data_ptr() + 16 == got[0].data_ptr()
        assert records_of(content)["data/0"] == grid.flatten()[8:].numpy().tobytes()

    def test_tensors_over_one_array_stay_tied_unless_their_dtypes_differ(self):
        array = np.arange(6, dtype="f4")
        given = [minigrad.from_numpy(x) for x in (array[2:], array[:4], array.view("i4"))]
        a, b, bits = got = loaded(saved(given))
        assert described(got) == described(given)
        a[0] = 9
        assert b.tolist() == [0, 1, 9, 3] and minigrad.equal(bits, given[2])

    def test_a_lone_column_does_not_bring_its_matrix(self):
        column = minigrad.arange(2**21).view(2, 4, -1)[..., 5].t()
        assert len(content := saved(column)) < 2000 and loaded(content).tolist() == column.tolist()

    def test_large_values_are_written_in_pieces(self, tmp_path):
        array = np.arange(5_000_001)
        value = [minigrad.from_numpy(array), array, array[:600_000].tobytes()]
        tracemalloc.start()
        minigrad.save(value, tmp_path / "large.pt")
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert peak < array.nbytes / 2
        assert described(minigrad.load(tmp_path / "large.pt")) == described(value)

    def test_what_is_repeated_or_deep_comes_back(self):
        deep = minigrad.ones(1)
        for _ in range(99):
            deep = argparse.Namespace(inner=deep)
        arrays, got = loaded(saved([[np.ones(100_000)] * 2000, deep]))
        assert arrays[0] is arrays[-1] and got == deep

    def test_a_state_dict_keeps_its_versions(self):
        state = minigrad.nn.BatchNorm1d(1).state_dict()
        assert loaded(saved(state))._metadata == state._metadata == {"": {"version": 2}}

    def test_damage_is_refused_or_changes_nothing(self):
        rng, content = random.Random(0), saved(everything())
        for _ in range(300):
            assert outcome(content[: rng.randrange(len(content))]) is ValueError
            got = outcome(mutated(content, rng))
            assert got is ValueError or described(got) == described(everything())

    def test_a_second_save_does_not_pass_for_the_first(self):
        with pytest.raises(ValueError, match="several saves"):
            loaded(saved(1) + saved(2))


def test_saves_in_the_older_format_can_follow_each_other():
    file = io.BytesIO(stream(tensor(1, (2,))) + stream(tensor(3, (1,))))
    assert [minigrad.load(file).tolist() for _ in range(2)] == [[2, 3], [4]]


def test_weights_from_before_batch_norm_counted_batches_load():
    state = {f"0.{name}": minigrad.full([2], 3.0) for name in ("running_mean", "running_var")}
    model = minigrad.nn.Sequential(minigrad.nn.BatchNorm1d(2, affine=False))
    model(minigrad.ones(4, 2))
    assert model.load_state_dict(state) == ([], [])
    assert (model[0].running_var.tolist(), model[0].num_batches_tracked.item()) == ([3, 3], 1)
    assert model.load_state_dict({}, strict=False).missing_keys == list(state)


def test_an_older_schedulers_state_resumes_after_a_further_save():
    optimizer = minigrad.optim.SGD([minigrad.ones(1, requires_grad=True)], 8)
    scheduler = minigrad.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    state = {"milestones": collections.Counter([1, 1]), "gamma": 0.5, "verbose": False}
    scheduler.load_state_dict(loaded(saved(state)))
    scheduler.step()
    assert scheduler.get_last_lr() == [2]


def test_both_byte_orders():
    big = archive(tensor(), byteorder="big", **{"data/0": struct.pack(">4f", 1, 2, 3, 4)})
    assert loaded(big).tolist() == loaded(archive(tensor())).tolist() == [1, 2, 3, 4]
    assert described(loaded(archive(op(np.arange(3, dtype=">i2"))))) == described(
        np.int16(range(3))
    )


def test_what_python_2_wrote():
    pair = b"](U\x02\xc3\xa9%se" % call(
        "torch._utils._rebuild_tensor", storage(), *map(op, (1, (), ()))
    )
    got = loaded(stream(call("collections.OrderedDict", b"]%sa" % pair)))
    assert described(got) == described(collections.OrderedDict({"é": minigrad.tensor(2.0)}))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol(protocol):
    plain = {k: v for k, v in values(minigrad).items() if k in ("plain", (1, "key"), "numpy")}
    value = [plain, plain, "long" * 20_000, np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)]
    got = loaded(zipped({"data.pkl": pickle.dumps(value, protocol)}))
    assert described(got) == described(value) and got[0] is got[1] and got[3].flags.writeable


def test_any_byte_that_is_true_comes_back_true():
    content = archive(tensor(of=storage(kind=b"Bool")), **{"data/0": b"\0\1\2\xff"})
    assert loaded(content).numpy().view("u1").tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("device", ["cuda:15", "mps:0"])
def test_map_location(device):
    views = (tensor(offset, (2,), of=storage(device=device)) for offset in (0, 1))
    content = archive(b"(%st" % b"".join(views))
    for where in "cpu", {device: "cpu"}, lambda x, saved: {device: x}[saved]:
        a, b = loaded(content, map_location=where)
        a[1] = 7
        assert b.tolist() == [7, 3]
    with pytest.raises(RuntimeError, match="map_location='cpu'"):
        loaded(content)
    with pytest.raises(ValueError, match="outside its storage"):
        loaded(content, map_location=lambda x, saved: x[:1])


def test_a_device_that_we_lack_comes_as_its_name():
    assert loaded(archive(call("torch.device", op("mps"), op(0)))) == "mps:0"


@pytest.mark.parametrize("protocol", [2, 5])
def test_no_code_runs(protocol, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match=r"posix\.mkdir"):
        loaded(zipped({"data.pkl": pickle.dumps([Call()], protocol)}), weights_only=False)
    assert not os.listdir(tmp_path)


def with_a_claim(content, size):
    """The archive's directory gives its last record that size."""
    at = content.rindex(b"PK\x01\x02") + 20
    return content[:at] + struct.pack("<2I", size, size) + content[at + 8 :]


def overlapping():
    """Each of many storages is the same record."""
    code = b"(%st" % b"".join(storage(1000, key=str(key)) for key in range(20))
    with zipfile.ZipFile(file := io.BytesIO(archive(code, **{"data/0": bytes(4000)})), "a") as z:
        for key in range(1, 20):
            z.writestr(f"archive/data/{key}", b"")
            for name in "header_offset", "file_size", "CRC":
                setattr(z.filelist[-1], name, getattr(z.filelist[1], name))
    return file.getvalue()


DOUBLED = b")" + b"q\0h\0\x86" * 100
CHAIN = b"()q\0" + b"h\0\x85q\0" * 200 + b"t"  # each item is built before the next, which holds it
EXPANDED = tensor(0, (2**40,), (0,))
BAD_FILES = {
    "module": (archive(b"ctorch.nn.modules.linear\nLinear\n)\x81}b"), "Linear with corrupt"),
    "class": (archive(b"cnowhere\nNet\n)\x81}b"), r"'nowhere\.Net'.*Import it.*skip_unknown"),
    "script": (archive(b"N", **{"constants.pkl": b""}), r"TorchScript.*state_dict\(\)"),
    "sparse": (archive(call("torch._utils._rebuild_sparse_tensor")), "Sparse.*to_dense"),
    "quantized": (archive(call("torch._utils._rebuild_qtensor")), "Quantized.*dequantize"),
    "complex": (archive(tensor(of=storage(2, kind=b"ComplexFloat"))), "Complex tensors"),
    "negated": (archive(tensor(more=op({"neg": True}))), "_rebuild_tensor_v2 that is"),
    "objects": (archive(op(np.array([None]))), "numpy.dtype that is"),
    "other zip": (zipped({"x.npy": b""}), "without a data.pkl"),
    "newer zip": (archive(b"N", version="11\n"), "version 11.* newer minigrad"),
    "newer layout": (archive(b"N", **{".format_version": "2"}), "version 2.* newer minigrad"),
    "newer stream": (stream(tensor(), version=1002), "newer minigrad"),
    "newer pickle": (archive(b"\x80\x06N"), "protocol 6.* newer minigrad"),
    "checksum": (archive(tensor()).replace(ELEMENTS, ELEMENTS[::-1]), "data/0' fails its checksum"),
    "bomb": (zipped({"data.pkl": bytes(2**23)}, zipfile.ZIP_DEFLATED), "is compressed"),
    "long record": (with_a_claim(zipped({"data.pkl": b"N."}), 2**31), "claims 2147483648 bytes"),
    "overlap": (overlapping(), "claim more bytes than it has"),
    "long storage": (archive(tensor(of=storage(2**30))), "lacks the 4294967296 bytes"),
    "no storage": (archive(tensor(of=storage(key="1"))), "lacks the 16 bytes of storage '1'"),
    "long stream": (stream(tensor(of=storage(2**30)), 2**30), "claims 4294967296 bytes"),
    "storage view": (stream(tensor(of=storage(view=op(("1", 1, 2))))), "before PyTorch 0.4"),
    "offset": (archive(tensor(offset=1)), r"\(4,\) outside its storage of 4"),
    "stride": (archive(tensor(strides=(2,))), "outside its storage"),
    "count": (archive(tensor(0, (2**32, 2**32), (0, 0))), "outside its storage"),
    "negative": (archive(tensor(3, (4,), (-1,))), "corrupt shape"),
    "rank": (archive(tensor(0, (1,) * 65, (1,) * 65)), "corrupt shape"),
    "view of a view": (archive(tensor(0, (100,), of=EXPANDED)), "corrupt shape"),
    "tensor as data": (archive(call("builtins.set", EXPANDED)), "builtins.set that is"),
    "tensor as type": (archive(call("collections.defaultdict", EXPANDED)), "defaultdict that is"),
    "long text": (stream(b"X\xff\xff\xff\x7f"), "truncated or corrupt"),
    "long bytes": (stream(b"\x96" + struct.pack("<Q", 2**40)), "truncated or corrupt"),
    "many zeros": (archive(call("builtins.bytearray", op(2**32))), "bytearray that is"),
    "long array": (archive(op(np.ones(7)).replace(b"K\7", op(2**30))), "cannot reshape"),
    "memo": (archive(b"j\xff\xff\xff\x7f"), "truncated or corrupt at byte 7"),
    "deep": (archive(b")" + b"\x85" * 5000), "more than 128 deep"),
    "deep key": (archive(b"})" + b"\x85" * 5000 + b"Ns"), "more than 128 deep"),
    "deep by sharing": (archive(CHAIN), "more than 128 deep"),
    "cycle": (archive(b"]q\0h\0a"), "contains itself"),
    "doubled": (archive(DOUBLED), "repeats shared values"),
    "doubled key": (archive(b"}" + DOUBLED + b"Ns"), "repeats shared values"),
    "one hash": (archive(call("builtins.set", op([i * (2**61 - 1) for i in range(1001)]))), "hash"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_refusal_names_path_and_cause_and_allocates_little(name, tmp_path):
    assert_refused_in_little_memory(tmp_path / "model.pt", *BAD_FILES[name])


def test_what_is_within_the_limits_loads():
    assert loaded(archive(b"Nr\xff\xff\xff\x7fj\xff\xff\xff\x7f\x86")) == (None, None)
    assert str(loaded(archive(b")" + b"\x85" * 127))).count("(") == 128
    assert loaded(archive(op([[0] * 1000] * 1000))) == [[0] * 1000] * 1000
    assert loaded(archive(EXPANDED))[-1] == 1


def mutated(content, rng):
    at, kind = rng.randrange(len(content)), rng.randrange(4)
    new = [bytes([content[at] ^ 1 << rng.randrange(8)]), b"", b"\xff" * 4, rng.randbytes(2)][kind]
    return content[:at] + new + content[at + max(len(new), 1) :]


def with_other_values(content, rng, count):
    """Still a pickle, mostly, so the change gets past the parser."""
    starts = [at for _, _, at in pickletools.genops(content)]
    codes = [content[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    junk = [*map(op, (None, True, -1, 0, 5, 2**40, 2**63, 0.5, "", (), [], {})), EXPANDED]
    pushes = [i for i, code in enumerate(codes) if code[:1] in b"KMJXGNchj)\x88\x89"]
    for at in rng.choices(pushes, k=count):
        new = rng.choice([rng.choice(junk), codes[rng.choice(pushes)]])
        yield b"".join([*codes[:at], new, *codes[at + 1 :]])


def outcome(content):
    try:
        return loaded(content, map_location="cpu")
    except ValueError as error:
        assert str(error).startswith("load: cannot read") and len(str(error)) < 600
        return ValueError


class TestMutations:
    def test_a_changed_archive_is_refused_or_gives_the_same(self):
        rng, content, refused = random.Random(0), ZIP.read_bytes(), 0
        wanted = described(loaded(content))
        for _ in range(150):
            refused += (got := outcome(mutated(content, rng))) is ValueError
            assert got is ValueError or described(got) == wanted
        assert 0 < refused < 150

    def test_a_changed_stream_loads_or_is_refused(self):
        rng, content = random.Random(0), STREAM.read_bytes()
        assert {outcome(mutated(content, rng)) is ValueError for _ in range(150)} == {True, False}

    def test_any_value_in_any_place_loads_or_is_refused(self):
        rng, records = random.Random(0), records_of(ZIP.read_bytes())
        pickles = with_other_values(records["data.pkl"], rng, 100)
        outcomes = {outcome(zipped(records | {"data.pkl": x})) is ValueError for x in pickles}
        assert outcomes == {True, False}
