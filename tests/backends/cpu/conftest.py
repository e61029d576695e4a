import numpy as np
import pytest

from gpugraph.backends import cpu
from gpugraph.backends.cpu import extension


@pytest.fixture
def rng():
    return np.random.default_rng(2024)


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def native(request):
    """The compiled backend at each SIMD level. The thread count is restored afterwards."""
    if request.param not in extension.available_levels():
        pytest.skip(f"no {request.param} kernels here")
    from gpugraph.backends.cpu.accelerated import NativeBackend

    before = cpu.get_num_threads()
    cpu.set_num_threads(3)
    yield NativeBackend(request.param)
    cpu.set_num_threads(before)
