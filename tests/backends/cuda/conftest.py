import numpy as np
import pytest

from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.checked import CheckedDevice


@pytest.fixture
def fresh(gpu):
    """A backend that has planned nothing yet, for tests that change how it plans."""
    return CudaBackend(gpu.device)


@pytest.fixture
def strict(has_gpu, monkeypatch):
    """A backend with no self-check to save it."""
    device = cuda.open_backend(0).device if has_gpu else CheckedDevice(0)
    monkeypatch.setattr(device, "identity", None)
    return CudaBackend(device)


@pytest.fixture
def name(tmp_path):
    """A card of which the cache knows nothing."""
    return f"{tmp_path} {np.random.SeedSequence().entropy}"


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    return cuda.open_backend(0)


@pytest.fixture
def real_gpu():
    if cuda.emulating() or cuda.device_count() == 0:
        pytest.skip("needs a GPU")
    return cuda.open_backend(0)


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate-checked")
    return cuda.open_backend(0)
