"""Downloads from a server of the test's own, and the files that the readers refuse."""

import hashlib
import http.server
import io
import os
import pickle
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import gpugraph as gg
from gpugraph.dataset import _codecs, cifar, common, flowers, image, mnist
from gpugraph.errors import DatasetError, FormatError, UnsupportedError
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


@pytest.mark.parametrize(
    ("module", "scenario", "advice"),
    [
        ("cv2", datasets.image, "pip install opencv-python-headless"),
        ("cv2", datasets.voc2012, "pip install opencv-python-headless"),
        ("scipy.io", datasets.flowers, "pip install scipy"),
    ],
)
def test_a_missing_library_is_named(monkeypatch, module, scenario, advice):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnsupportedError, match=advice):
        run(scenario, gg)


@pytest.mark.parametrize("options", [{}, {"transparency": 0}, {"dpi": (72, 72)}])
@pytest.mark.parametrize("colours", [2, 16, 256])
def test_a_map_of_classes_is_not_coloured_by_its_palette(colours, options):
    rng = np.random.default_rng(0)
    classes = rng.integers(0, colours, (20, 31), np.uint8)
    picture, file = Image.fromarray(classes), io.BytesIO()
    picture.putpalette(rng.integers(0, 2, 3 * colours, np.uint8).tobytes())
    picture.save(file, "PNG", **options)
    found = _codecs.decode_classes(file.getvalue(), "a.png")
    np.testing.assert_array_equal(found, classes, strict=True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("kept", [0, 30, 1500])
def test_a_cut_image_is_refused(kind, kept):
    file = io.BytesIO()
    Image.fromarray(datasets._pixels(64, 64, 3)).save(file, kind)
    with pytest.raises(FormatError, match="cannot be decoded"):
        image.load_image_bytes(file.getvalue()[:kept])


@pytest.mark.parametrize("content", [b"", datasets._mat(labels=[1])[:-9], datasets._mat(x=[1])])
def test_a_bad_matlab_file_is_named(tmp_path, content):
    path = tmp_path / "a.mat"
    path.write_bytes(content)
    with pytest.raises(FormatError, match=r"a\.mat is not a whole MATLAB file that holds labels"):
        flowers.reader_creator("unread.tgz", path, path, "valid", flowers.test_mapper)


@pytest.mark.parametrize("name", ["absent.png", "file/inside.png"])
def test_a_missing_image_is_named(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(gg.errors.MissingFileError, match="there is no file"):
        gg.dataset.image.load_image(tmp_path / name)
