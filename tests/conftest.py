import os

import pytest

import gpugraph as gg


@pytest.fixture(scope="session")
def has_gpu():
    return os.environ.get("GPUGRAPH_CUDA") is None and gg.fluid.is_compiled_with_cuda()


@pytest.fixture
def cuda(has_gpu, monkeypatch):
    """The first GPU, or the emulator where there is none."""
    if not has_gpu:
        monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    return gg.CUDAPlace(0)


@pytest.fixture
def on_cpu():
    with gg.guard(gg.CPUPlace()):
        gg.seed(0)
        yield


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """Runs the test in a guard on each place."""
    chosen = gg.CPUPlace() if request.param == "cpu" else request.getfixturevalue("cuda")
    with gg.guard(chosen):
        gg.seed(0)
        yield chosen
