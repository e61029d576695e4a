import numpy as np
import pytest

from gpugraph.backends import cpu, cuda


@pytest.fixture
def gpu(monkeypatch):
    """The CUDA backend: on a real GPU if there is one, else on the emulator."""
    if cuda.device_count() == 0:
        monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    return cuda.open_backend(0)


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """Each backend that the kernel tests compare with the NumPy reference."""
    return cpu.open_backend() if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
