"""Predictors beside Paddle's own, and a compiled model under threads and changing shapes."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from bench.engines import setting
from bench.workloads import FULL, classifier

one_thread = pytest.mark.parametrize("threads", [1], ids=["threads1"], indirect=True)


def test_ocr_page(against, sizes):
    job = "page", setting("GPUGRAPH_PPOCR"), 1000 if sizes is FULL else 64
    against(
        "bench.serving",
        "PADDLE3_PYTHON",
        "Paddle Inference",
        job,
        0.6,
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-3),
    )


@pytest.mark.parametrize("batch", [1, 32], ids="batch{}".format)
@pytest.mark.parametrize("mode", ["seg", "lac"])
def test_lac(against, mode, batch):
    job = "lac", setting("GPUGRAPH_SEGMENTERS"), mode, batch
    against("bench.serving", "PADDLE_PYTHON", "Paddle 1.8.5", job, 0.7, np.testing.assert_equal)


@one_thread
def test_two_callers(race, sizes, threads):
    """Eight calls shared by two Python threads, against the same from one. 0.56 is 1.8 times."""
    fast, batches = gg.compile(classifier("resnet50")[1]), [sizes.images(1)] * 8
    with ThreadPoolExecutor(2) as pool:
        ours, alone = lambda: list(pool.map(fast, batches)), lambda: list(map(fast, batches))
        ours(), ours()
        race(ours, {"one caller": alone}, 0.56)


@pytest.fixture
def recogniser():
    return gg.load_program(next(Path(setting("GPUGRAPH_PPOCR")).rglob("*_rec_infer")))


def reader(model, widths):
    image, widths = np.ones((1, 3, 48, 1500), "float32"), iter(widths)
    return lambda: [model(image[..., : next(widths)]).numpy() for _ in range(4)]


@one_thread
def test_new_shapes(race, recogniser, threads):
    """No width comes twice."""
    widths = [300 + 389 * i % 1200 for i in range(1200)]
    ours, plain = (reader(model, widths) for model in (gg.compile(recogniser), recogniser))
    ours()
    race(ours, {"not compiled": plain}, 1)


@one_thread
def test_many_shapes(race, recogniser, threads):
    """Twenty widths in turn, against four, of the same mean."""
    many, few = (
        reader(gg.compile(recogniser), itertools.cycle(range(400 - n, 401 + n, 2))) for n in (19, 3)
    )
    for _ in range(10):
        many(), few()
    race(many, {"four shapes": few}, 1.1)
