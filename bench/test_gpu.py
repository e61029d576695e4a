"""The cases of gpu_cases.py. Runs where there is a GPU, and PyTorch is installed."""

import pytest

import gpugraph as gg
from bench import gpu_cases
from gpugraph.backends import cuda

if cuda.emulating() or not cuda.device_count():
    pytest.skip("needs a GPU", allow_module_level=True)
pytest.importorskip("torch")


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_gpu(race, name):
    case = gpu_cases.CASES[name]
    with gg.guard(gg.CUDAPlace(0)):
        ours, make_peers = case.build(gpu_cases.FULL)
        peers = make_peers()
        assert gpu_cases.against_peers(ours, peers) <= case.tolerance
        race(ours, peers)
