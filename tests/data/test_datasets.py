"""Downloads from a server of the test's own, and the files that the readers refuse."""

import hashlib
import http.server
import os
import pickle
import threading

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.dataset import _codecs, cifar, common, mnist
from gpugraph.errors import DatasetError, FormatError
from tests.paddle import recordings
from tests.paddle.scenarios import datasets, run

CONTENT = b"sample" * 100
MD5 = hashlib.md5(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a server on loopback, and the paths that it has been asked for."""
    asked, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", len(CONTENT))
            self.end_headers()
            whole = self.path == "/whole" or (self.path == "/flaky" and len(asked) > 1)
            self.wfile.write(CONTENT if whole else CONTENT[:9])
            if self.path == "/stalled":
                over.wait()

    monkeypatch.setattr(common, "DATA_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        over.set()
        running.shutdown()
        thread.join()


@pytest.mark.parametrize(("name", "requests"), [("whole", 1), ("flaky", 2)])
def test_a_file_is_fetched_once(server, tmp_path, name, requests):
    address, asked = server
    for _ in range(2):
        assert common.download(f"{address}/{name}", "set", MD5) == str(tmp_path / "set" / name)
    assert (tmp_path / "set" / name).read_bytes() == CONTENT
    assert len(asked) == requests


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "404"), ("cut", "what arrived"), ("stalled", "timed out")]
)
def test_a_failure_says_what_to_do_and_changes_nothing(server, tmp_path, monkeypatch, name, cause):
    if name == "stalled":
        monkeypatch.setattr(common, "_TIMEOUT", 0.1)
    url, path = f"{server[0]}/{name}", tmp_path / "set" / "saved"
    path.parent.mkdir()
    path.write_bytes(b"old")
    with pytest.raises(DatasetError, match=cause) as caught:
        common.download(url, "set", MD5, save_name="saved")
    assert all(part in str(caught.value) for part in (url, str(path), MD5))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_cifar_runs_no_code(tmp_path):
    (tmp_path / "c.tgz").write_bytes(datasets._tar({"train": pickle.dumps({"data": os.getcwd})}))
    with pytest.raises(FormatError, match="refused the global"):
        next(cifar.reader_creator(tmp_path / "c.tgz", "train")())


def test_mnist_files_must_agree(tmp_path):
    (tmp_path / "x").write_bytes(datasets._idx(np.zeros((3, 2, 2), np.uint8)))
    (tmp_path / "y").write_bytes(datasets._idx(np.zeros(2, np.uint8)))
    with pytest.raises(FormatError, match="3 images for 2 labels"):
        next(mnist.reader_creator(tmp_path / "x", tmp_path / "y", 100)())
    with pytest.raises(FormatError, match="rank 3"):
        next(mnist.reader_creator(tmp_path / "y", tmp_path / "y", 100)())


def test_a_damaged_stream_is_named(tmp_path):
    whole = datasets._idx(np.zeros((3, 2, 2), np.uint8))
    (tmp_path / "x").write_bytes(whole[:10] + b"\xff" * 20)
    with pytest.raises(FormatError, match="not a gzipped IDX file"):
        next(mnist.reader_creator(tmp_path / "x", tmp_path / "x", 100)())


def test_split_files_are_read_back(tmp_path):
    common.split(lambda: ((np.full(2, i), i) for i in range(5)), 2, str(tmp_path / "%d.pickle"))
    samples = common.cluster_files_reader(str(tmp_path / "*.pickle"), 1, 0)()
    assert [(x.tolist(), i) for x, i in samples] == [([i, i], i) for i in range(5)]


@pytest.mark.parametrize("scenario", [datasets.image, datasets.flowers])
def test_images_without_opencv(monkeypatch, scenario):
    monkeypatch.setattr(_codecs, "_opencv", lambda: None)
    recordings.assert_same(run(scenario, gg), recordings.arrays("datasets", scenario.__name__))
