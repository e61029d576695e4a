"""The classifier learns, resumes exactly, and stops early."""

import pytest

from tests.examples import harness

SMALL = "--images 80 --batch-size 8 --image-size 8 --width 4"


def run(arguments, folder):
    return harness.run(harness.gpugraph("cpu"), "classifier", arguments, folder)


@pytest.mark.slow
def test_it_learns_and_then_stops_early(tmp_path):
    losses, printed = run("--images 384 --steps 1000 --patience 1", tmp_path)
    assert "stopping early" in printed
    assert len(losses) < 1000
    assert float(printed.split()[-1]) > 0.9


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    whole, _ = run(f"{SMALL} --steps 20", tmp_path)
    first, _ = run(f"{SMALL} --steps 10", tmp_path)
    assert first + run(f"{SMALL} --steps 20 --resume", tmp_path)[0] == whole
