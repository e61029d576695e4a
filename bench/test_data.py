"""Loaders of JPEG files, and each form of saving and loading, against Paddle 1.8.5."""

from functools import partial
from importlib.resources import files

import numpy as np
import pytest

from bench.workloads import FULL

#: The side of a crop, with that of the files and their number.
PHOTOS = {32: (48, 2048), 224: (400, 256)}

pytestmark = pytest.mark.parametrize("threads", [2], ids=["threads2"], indirect=True)


@pytest.mark.parametrize("side", PHOTOS, ids="side{}".format)
@pytest.mark.parametrize("kind", ["generator", "threads", "workers"])
def test_loader(against, sizes, tmp_path, kind, side):
    cv2 = pytest.importorskip("cv2")
    (size, count), cat = PHOTOS[side], cv2.imread(str(files("gpugraph.cli") / "cat.ppm"))
    for i in range(count if sizes is FULL else 32):
        photo = cv2.resize(np.roll(cat, i, 1), (size * 4 // 3, size))
        cv2.imwrite(str(tmp_path / f"{i}.jpg"), photo)
    # Their releases of OpenCV round some pixels otherwise.
    check = partial(np.testing.assert_allclose, rtol=1e-2)
    job = "epoch", str(tmp_path), kind, side
    against("bench.data_work", "PADDLE_PYTHON", "Paddle 1.8.5", job, 1, check)


@pytest.mark.parametrize("network", ["perceptron", "resnet18"])
@pytest.mark.parametrize("action", ["save", "load"])
@pytest.mark.parametrize("form", ["dygraph", "static", "persistables", "inference"])
def test_files(against, tmp_path, form, action, network):
    job = "files", str(tmp_path), form, action, network
    against("bench.data_work", "PADDLE_PYTHON", "Paddle 1.8.5", job, 1, np.testing.assert_equal)
