"""Downloads of weights, from a server on this machine."""

import hashlib
import io
import threading
import urllib.error
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import minigrad
from minigrad import hub
from minigrad.utils import model_zoo

minigrad.save({"w": minigrad.arange(3.0), "large": minigrad.ones(3 << 20)}, file := io.BytesIO())
WEIGHTS = file.getvalue()
NAME = f"net-{hashlib.sha256(WEIGHTS).hexdigest()[:8]}.pth"


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if "missing" in self.path:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(WEIGHTS)))
        self.end_headers()
        self.wfile.write(WEIGHTS[:1000] if "cut" in self.path else WEIGHTS)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "_chosen_dir", None)


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Host) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_cache_is_pytorchs(monkeypatch, tmp_path):
    assert hub.get_dir() == str(tmp_path / "hub")
    monkeypatch.delenv("TORCH_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    assert hub.get_dir() == "/cache/torch/hub"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "/me")
    assert hub._get_torch_home() == "/me/.cache/torch"
    hub.set_dir("~/weights")
    assert hub.get_dir() == "/me/weights"


def test_weights_are_downloaded_once(server, tmp_path):
    for load in (hub.load_state_dict_from_url, model_zoo.load_url):
        assert load(f"{server.url}/{NAME}?v=1", check_hash=True)["w"].tolist() == [0, 1, 2]
    assert server.requests == [f"/{NAME}?v=1"]
    assert (tmp_path / "hub/checkpoints" / NAME).read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("name", "error", "problem"),
    [
        ("net-0123abcd.pth", RuntimeError, 'invalid hash value .expected "0123abcd"'),
        ("cut.pth", OSError, "ends after 1000 of"),
        ("missing.pth", urllib.error.HTTPError, "404"),
        ("", ValueError, "names no file"),
    ],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, name, error, problem):
    with pytest.raises(error, match=problem):
        hub.load_state_dict_from_url(f"{server.url}/{name}", tmp_path, check_hash=True)
    assert list(tmp_path.iterdir()) == []


def test_only_a_whole_download_replaces_a_file(server, tmp_path, capsys):
    (path := tmp_path / "weights").write_bytes(b"old")
    with pytest.raises(OSError, match="ends after"):
        hub.download_url_to_file(f"{server.url}/cut", path, progress=False)
    assert (path.read_bytes(), capsys.readouterr().err) == (b"old", "")
    hub.download_url_to_file(f"{server.url}/whole", path)
    assert path.read_bytes() == WEIGHTS and "100%" in capsys.readouterr().err


def test_a_file_that_its_author_zipped_is_opened(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "net.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("net.pth", WEIGHTS)
    state = hub.load_state_dict_from_url(path.as_uri(), file_name="mine.zip")
    assert state["w"].tolist() == [0, 1, 2] and (tmp_path / "hub/checkpoints/mine.zip").exists()


def test_running_a_repositorys_code_is_lacking():
    with pytest.raises(AttributeError, match="lacks"):
        hub.load("owner/repository", "net")
