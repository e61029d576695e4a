"""Static graphs on several ranks, through `gpugraph launch` and real MPI."""

from pathlib import Path

import pytest

import gpugraph as gg
from tests.product.test_parallel import start
from tests.support import assert_close

SCRIPT = str(Path(__file__).with_name("trainers_job.py"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The weights that one process reaches on whole batches."""
    folder = tmp_path_factory.mktemp("alone")
    done = start(folder, "run", "--place", "cpu", SCRIPT)
    assert done.returncode == 0, done.stderr
    return gg.read_weights(folder / "collective_0")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_two_ranks_reach_the_weights_of_one(tmp_path, alone, place):
    done = start(tmp_path, "launch", "-n", "2", "--place", place, SCRIPT, GPUGRAPH_CUDA="emulate")
    assert done.returncode == 0, done.stderr
    assert "['a', 'b']" in done.stdout
    for way in ("nccl2", "collective", "places"):
        assert (tmp_path / f"{way}_model" / "__model__").exists()
        for rank in range(2):
            weights = gg.read_weights(tmp_path / f"{way}_{rank}")
            assert weights.keys() == alone.keys()
            for name, expected in alone.items():
                assert_close(weights[name], expected, 1e-5)
