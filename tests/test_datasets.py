"""MNIST: its files, its sample and its download, which only ever meets a local server."""

import contextlib
import gzip
import hashlib
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import minigrad
from minigrad._system import downloads
from minigrad.datasets import MNIST, FashionMNIST, _download
from minigrad.utils.data import DataLoader, Subset, default_collate

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 28, 28), np.uint8)
DIGITS = np.array([3, 1, 4, 1, 5, 9, 2, 6], np.uint8)
WEB_PAGE = b"\n<!DOCTYPE html><title>Please sign in</title>"


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


FILES = {
    IMAGES: idx(PIXELS[:5]),
    LABELS: idx(DIGITS[:5]),
    "t10k-images-idx3-ubyte": idx(PIXELS[5:]),
    "t10k-labels-idx1-ubyte": idx(DIGITS[5:]),
}


def write_files(root, spell=str, encode=bytes):
    for name, content in FILES.items():
        path = root / spell(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(content))
    return root


def assert_holds_both_splits(root):
    for train, rows in ((True, slice(5)), (False, slice(5, None))):
        dataset = MNIST(root, train)
        assert (dataset.data.dtype, dataset.targets.dtype) == (minigrad.uint8, minigrad.int64)
        np.testing.assert_array_equal(dataset.data.numpy(), PIXELS[rows])
        np.testing.assert_array_equal(dataset.targets.numpy(), DIGITS[rows])


def files_under(root):
    return sorted(path.name for path in root.rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def no_real_mirrors_or_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(MNIST, "mirrors", ())
    monkeypatch.setattr(FashionMNIST, "mirrors", ())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class TestFiles:
    @pytest.mark.parametrize(
        ("spell", "encode"),
        [
            pytest.param(str, bytes, id="plain"),
            pytest.param("{}.gz".format, gzip.compress, id="gzipped"),
            pytest.param("{}.gz".format, bytes, id="plain bytes named .gz"),
            pytest.param(str, gzip.compress, id="gzipped without the suffix"),
            pytest.param(lambda name: name.replace("-idx", ".idx"), bytes, id="dotted"),
            pytest.param(lambda name: f"{name}.gz".upper(), gzip.compress, id="upper case"),
            pytest.param("MNIST/raw/{}".format, bytes, id="torchvision"),
            pytest.param("{0}/{0}".format, bytes, id="a folder for each"),
        ],
    )
    def test_every_usual_layout_gives_the_same_arrays(self, tmp_path, spell, encode):
        assert_holds_both_splits(write_files(tmp_path, spell, encode))

    def test_one_file_stands_for_its_folder(self, tmp_path):
        assert_holds_both_splits(str(write_files(tmp_path) / IMAGES))

    def test_another_kind_of_file_is_refused(self, tmp_path):
        (tmp_path / "digits.txt").write_text("3 1 4")
        with pytest.raises(ValueError, match=r"digits\.txt.*IDX"):
            MNIST(tmp_path / "digits.txt")

    def test_missing_files_are_named_with_the_remedy(self, tmp_path):
        with pytest.raises(FileNotFoundError, match=r"nowhere does not exist.*download=True"):
            MNIST(tmp_path / "nowhere")
        (write_files(tmp_path) / LABELS).unlink()
        with pytest.raises(FileNotFoundError, match=f"has no {LABELS}.*download=True"):
            MNIST(tmp_path)

    @pytest.mark.parametrize(
        ("name", "content", "problem"),
        [
            (IMAGES, b"", "empty"),
            (IMAGES, FILES[IMAGES][:10], "cut short"),
            (IMAGES, FILES[IMAGES][:2000], "cut short"),
            (IMAGES, gzip.compress(FILES[IMAGES])[:2000], "cut short"),
            (IMAGES, gzip.compress(FILES[IMAGES])[:-8] + bytes(8), "damaged"),
            (IMAGES, FILES[IMAGES] + b"\0", "too long"),
            (IMAGES, WEB_PAGE, "web page"),
            (IMAGES, b"label,pixel0,pixel1", "not an IDX file"),
            (IMAGES, FILES[LABELS], r"shape is \[5\], not \[N, 28, 28\]"),
            (IMAGES, idx(PIXELS), "8 images.*5 labels"),
            (LABELS, b"\0\0\x08\x01\xff\xff\xff\xff", "cut short"),
            (LABELS, b"\0\0\x08\0\x07", r"shape is \[\]"),
            (LABELS, idx(DIGITS[:5] + 10), "label 15"),
        ],
        ids=lambda value: value if isinstance(value, str) else f"{len(value)} bytes",
    )
    def test_a_bad_file_is_named_with_the_remedy(self, tmp_path, name, content, problem):
        (write_files(tmp_path) / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"{name}.*{problem}.*download=True") as error:
            MNIST(tmp_path)
        assert str(tmp_path / name) in str(error.value)


class TestItems:
    @pytest.fixture
    def root(self, tmp_path):
        return write_files(tmp_path)

    def test_an_item_is_a_scaled_image_and_an_int(self, root):
        image, label = MNIST(root)[2]
        assert (image.dtype, type(label), label) == (minigrad.float32, int, 4)
        np.testing.assert_allclose(image.numpy(), PIXELS[2:3] / 255, rtol=2e-7)

    def test_iteration_ends(self, root):
        assert [label for _, label in MNIST(root)] == [3, 1, 4, 1, 5]

    def test_a_gathered_batch_equals_its_items(self, root, monkeypatch):
        dataset = Subset(MNIST(root), [4, 0, 2])
        expected = default_collate(list(dataset))
        monkeypatch.setattr(MNIST, "__getitem__", lambda *_: pytest.fail("read item by item"))
        (batch,) = DataLoader(dataset, batch_size=3)
        assert [(t.dtype, t.tolist()) for t in batch] == [(t.dtype, t.tolist()) for t in expected]

    def test_a_transform_gets_each_image(self, root):
        dataset = MNIST(root, transform=lambda image: str(tuple(image.shape)))
        shapes, _ = next(iter(DataLoader(dataset, batch_size=2)))
        assert list(shapes) == ["(1, 28, 28)"] * 2

    def test_a_target_transform_gets_each_label(self, root):
        ((_, labels),) = DataLoader(MNIST(root, target_transform=lambda y: y / 2), batch_size=5)
        assert labels.tolist() == [1.5, 0.5, 2, 0.5, 2.5]

    def test_classes_have_names(self, root):
        digits, clothes = MNIST(root), FashionMNIST(root)
        assert (digits.classes[3], clothes.classes[3]) == ("3 - three", "Dress")
        assert clothes.class_to_idx["Ankle boot"] == 9
        assert digits.train_labels is digits.targets

    def test_a_transform_in_the_place_of_download_is_refused(self, root):
        with pytest.raises(TypeError, match="transform="):
            MNIST(root, True, abs)

    def test_an_overridden_getitem_runs(self, root):
        class Parity(MNIST):
            def __getitem__(self, index):
                image, label = super().__getitem__(index)
                return image, label % 2

        ((_, labels),) = DataLoader(Parity(root), batch_size=5)
        assert labels.tolist() == [1, 1, 0, 1, 1]

    @pytest.mark.parametrize("convert", [minigrad.tensor, list])
    def test_data_and_targets_can_be_replaced(self, root, convert):
        dataset = MNIST(root)
        dataset.data, dataset.targets = dataset.data[:2], convert([7, 8])
        ((images, labels),) = DataLoader(dataset, batch_size=5)
        assert (tuple(images.shape), labels.tolist()) == ((2, 1, 28, 28), [7, 8])


@pytest.mark.parametrize(
    ("train", "size", "first_labels"),
    [(True, 6000, [5, 0, 4, 1, 9]), (False, 1000, [7, 2, 1, 0, 4])],
)
def test_the_sample_is_the_start_of_mnist(train, size, first_labels):
    sample = MNIST.sample(train)
    assert (len(sample), tuple(sample.data.shape)) == (size, (size, 28, 28))
    assert sample.targets[:5].tolist() == first_labels
    assert "LeCun" in (sample.root / "README.md").read_text()


def test_importing_minigrad_leaves_out_what_only_downloads_need():
    code = "import sys, minigrad.datasets; print(*sys.modules)"
    env = {**os.environ, "PYTHONPATH": str(Path(minigrad.__file__).parents[1])}
    modules = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
    assert "minigrad.datasets" in modules
    assert not {"tqdm", "urllib.request", "http.client", "gzip"} & set(modules)


# How a reply starts, what it then repeats, and the seconds between repeats.
ENDLESS = {
    "slow-body": (b"HTTP/1.1 200 OK\r\n\r\n", b"x", 0.005),
    "slow-header": (b"HTTP/1.1 200 OK\r\nServer: ", b"x", 0.005),
    "endless": (b"HTTP/1.1 200 OK\r\n\r\n", bytes(1 << 16), 0),
    "endless-redirect": (b"HTTP/1.1 302 Found\r\nLocation: /good/\r\n\r\n", bytes(1 << 16), 0),
    "huge": (b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999999\r\n\r\n", b"x", 0.005),
}


class Mirror(BaseHTTPRequestHandler):
    """Serves FILES under /good/, and fails in the way that any other folder is named for."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, behaviour, name = self.path.split("/")
        body = gzip.compress(FILES[name.removesuffix(".gz")], mtime=0)
        if behaviour == "silent":
            self.server.closing.wait()
        elif behaviour in ENDLESS:
            start, piece, pause = ENDLESS[behaviour]
            with contextlib.suppress(OSError):  # the client hangs up
                self.wfile.write(start)
                while not self.server.closing.wait(pause):
                    self.wfile.write(piece)
        elif behaviour == "moved":
            self.send_response(302)
            self.send_header("Location", f"/good/{name}")
            self.end_headers()
        elif behaviour == "forbidden" or (behaviour == "no-labels" and LABELS in name):
            self.send_error(403)
        else:
            body = {"page": WEB_PAGE, "other": gzip.compress(idx(PIXELS))}.get(behaviour, body)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if behaviour == "half" else body)

    def log_message(self, *args):
        pass


class TestDownload:
    @pytest.fixture
    def serve(self, monkeypatch):
        """A function that sets the mirrors, and returns the list of requests from then on."""
        server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setattr(MNIST, "_checksums", sums)
        sums = {n: hashlib.md5(gzip.compress(c, mtime=0)).hexdigest() for n, c in FILES.items()}
        monkeypatch.setattr(FashionMNIST, "_checksums", sums)

        def use(*behaviours):
            mirrors = [f"http://127.0.0.1:{server.server_port}/{name}/" for name in behaviours]
            monkeypatch.setattr(MNIST, "mirrors", mirrors)
            monkeypatch.setattr(FashionMNIST, "mirrors", mirrors)
            server.requests = []
            return server.requests

        yield use
        server.closing.set()
        server.shutdown()
        server.server_close()

    def test_one_download_brings_both_splits_to_the_cache_folder(self, serve, tmp_path, capsys):
        serve("good")
        assert len(MNIST(download=True)) == 5
        assert_holds_both_splits(None)
        assert files_under(tmp_path / "cache/minigrad/MNIST/raw") == sorted(
            f"{n}.gz" for n in FILES
        )
        assert f"{IMAGES}.gz: 100%" in capsys.readouterr().err

    def test_readable_files_cause_no_request(self, serve, tmp_path):
        requests = serve("good")
        assert len(MNIST(write_files(tmp_path), download=True)) == 5
        assert requests == []

    @pytest.mark.parametrize("failure", ["forbidden", "half", "page", "other"])
    def test_the_next_mirror_is_used(self, serve, tmp_path, failure):
        requests = serve(failure, "good")
        MNIST(tmp_path, download=True)
        assert_holds_both_splits(tmp_path)
        assert [path.split("/")[1] for path in requests] == [failure, "good"] * 4

    def test_a_silent_mirror_times_out(self, serve, tmp_path, monkeypatch):
        serve("silent")
        monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(RuntimeError, match="timed out"):
            MNIST(tmp_path, download=True)

    def test_a_failure_names_each_mirror_and_leaves_nothing(self, serve, tmp_path):
        serve("forbidden", "half")
        with pytest.raises(RuntimeError, match=r"forbidden/.*403.*\n.*half/.*ends after") as error:
            MNIST(tmp_path, download=True)
        assert str(tmp_path) in str(error.value)
        assert files_under(tmp_path) == []

    def test_a_retry_fetches_only_what_is_missing(self, serve, tmp_path):
        serve("no-labels")
        with pytest.raises(RuntimeError, match=LABELS):
            MNIST(tmp_path, download=True)
        requests = serve("good")
        MNIST(tmp_path, download=True)
        assert requests == [f"/good/{LABELS}.gz"]
        assert_holds_both_splits(tmp_path)

    def test_a_damaged_download_is_fetched_again(self, serve, tmp_path):
        write_files(tmp_path, "MNIST/raw/{}.gz".format, gzip.compress)
        (tmp_path / f"MNIST/raw/{IMAGES}.gz").write_bytes(WEB_PAGE)
        requests = serve("good")
        MNIST(tmp_path, download=True)
        assert requests == [f"/good/{IMAGES}.gz"]
        assert_holds_both_splits(tmp_path)

    @pytest.mark.parametrize("spell", ["{}.gz".format, "MNIST/raw/{}".format])
    def test_a_damaged_file_of_the_users_is_passed_over_and_kept(self, serve, tmp_path, spell):
        serve("good")
        damaged = write_files(tmp_path, spell) / spell(IMAGES)
        damaged.write_bytes(WEB_PAGE)
        MNIST(tmp_path, download=True)
        assert_holds_both_splits(tmp_path)
        assert damaged.read_bytes() == WEB_PAGE

    def test_a_full_disk_leaves_no_partial_file(self, serve, tmp_path, monkeypatch):
        def no_space(descriptor):
            raise OSError("No space left on device")

        serve("good")
        monkeypatch.setattr(os, "fsync", no_space)
        with pytest.raises(OSError, match="No space"):
            MNIST(tmp_path, download=True)
        assert files_under(tmp_path) == []

    @pytest.mark.parametrize(
        ("behaviour", "problem"),
        [
            ("slow-body", "timed out"),
            ("slow-header", "timed out"),
            ("endless", "does not end"),
            ("endless-redirect", "does not end"),
            ("huge", "claims 99999999999999 bytes"),
        ],
    )
    def test_a_reply_without_an_end_is_given_up(
        self, serve, tmp_path, monkeypatch, behaviour, problem
    ):
        serve(behaviour)
        monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.1 if "slow" in behaviour else 30)
        monkeypatch.setattr(_download, "_MAX_BYTES", 1 << 20)
        with pytest.raises(RuntimeError, match=problem):
            MNIST(tmp_path, download=True)
        assert files_under(tmp_path) == []

    def test_a_redirection_is_followed(self, serve, tmp_path):
        serve("moved")
        MNIST(tmp_path, download=True)
        assert_holds_both_splits(tmp_path)

    def test_fashion_is_verified_and_kept_apart(self, serve, tmp_path):
        requests = serve("other", "good")
        write_files(tmp_path, "MNIST/raw/{}".format)
        clothes = FashionMNIST(tmp_path, download=True)
        assert (clothes.targets.tolist(), len(requests)) == ([3, 1, 4, 1, 5], 8)
        assert Path(clothes.raw_folder) == tmp_path / "FashionMNIST/raw"
        assert files_under(Path(clothes.raw_folder)) == sorted(f"{name}.gz" for name in FILES)
        FashionMNIST(tmp_path, train=False, download=True)
        assert len(requests) == 8

    def test_unrelated_files_do_not_stop_a_download(self, serve, tmp_path):
        serve("good")
        (tmp_path / "train.csv").write_text("name,age\nAda,36\n")
        MNIST(tmp_path, download=True)
        assert_holds_both_splits(tmp_path)

    def test_a_download_never_stands_in_for_a_named_file(self, serve, tmp_path):
        requests = serve("good")
        (tmp_path / "train.csv").write_text("name,age\nAda,36\n")
        with pytest.raises(ValueError, match=r"train\.csv.*784"):
            MNIST(tmp_path / "train.csv", download=True)
        assert requests == []
