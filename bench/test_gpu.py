"""The cases of gpu_cases.py. Runs where there is a GPU, and PyTorch is installed."""

import pytest

import gpugraph as gg
from bench import gpu_cases
from gpugraph.backends import cuda

if cuda.emulating() or not cuda.device_count():
    pytest.skip("needs a GPU", allow_module_level=True)
pytest.importorskip("torch")


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_gpu(race, pytestconfig, name):
    case = gpu_cases.CASES[name]
    if reason := case.absence():
        pytest.skip(reason)
    with gg.guard(gg.CUDAPlace(0)):
        ours, makers = case.build(gpu_cases.FULL)
        peers = {peer: make() for peer, make in makers(pytestconfig.option.compile_images).items()}
        assert gpu_cases.against_peers(gpu_cases.first_results(ours), peers) <= case.tolerance
        race(ours, peers)
