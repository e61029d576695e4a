"""Published packages that wrap Paddle models run unedited."""

import json
import os
import subprocess
import sys

import pytest

from gpugraph import CUDAPlace
from tests.programs import wrappers_job

pytestmark = pytest.mark.slow


def setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def result(job, packages, place=None, python=(sys.executable, "-m", "gpugraph", "run")):
    where = "cuda" if isinstance(place, CUDAPlace) else "cpu"
    done = subprocess.run(
        [*python, wrappers_job.__file__, job, where],
        env={**os.environ, "PYTHONPATH": packages},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("job", "place"), [("lac", "cpu"), ("lac", "cuda"), ("jieba", "cpu")], indirect=["place"]
)
def test_a_segmenter_gives_what_it_does_on_paddle(job, place):
    packages = setting("GPUGRAPH_SEGMENTERS")
    expected = result(job, packages, python=[setting("PADDLE_PYTHON")])
    assert result(job, packages, place) == expected


def test_rapidocr_reads_a_page(place):
    assert result("rapidocr", setting("GPUGRAPH_PPOCR"), place) == wrappers_job.LINES
