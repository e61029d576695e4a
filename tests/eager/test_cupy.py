"""Exchange with real CuPy and PyTorch arrays, on a real GPU."""

import numpy as np
import pytest

import gpugraph as gg


@pytest.fixture(params=["cupy", "torch"])
def foreign(request, has_gpu):
    """The library, and an array of it on the GPU."""
    if not has_gpu:
        pytest.skip("needs a GPU")
    library = pytest.importorskip(request.param)
    on_gpu = {"device": "cuda"} if request.param == "torch" else {}
    return library, library.arange(6, dtype=library.float32, **on_gpu).reshape(2, 3).T


def test_device_arrays_are_shared_on_the_gpu_and_copied_to_the_cpu(foreign):
    _, array = foreign
    with gg.guard(gg.CPUPlace()):
        on_host = gg.to_variable(array)
    with gg.guard(gg.CUDAPlace(0)):
        shared, copied = gg.to_variable(array), gg.to_variable(array, zero_copy=False)
        array += 10
        expected = np.arange(6, dtype=np.float32).reshape(2, 3).T
        np.testing.assert_array_equal((shared * 1).numpy(), expected + 10)
    for tensor in (copied, on_host):
        np.testing.assert_array_equal(tensor.numpy(), expected)


@pytest.mark.parametrize("importer", ["from_dlpack", "asarray"])
def test_exports_share_memory(foreign, importer):
    library, array = foreign
    if (library.__name__, importer) == ("torch", "asarray"):
        importer = "as_tensor"
    with gg.guard(gg.CUDAPlace(0)):
        doubled = gg.to_variable(array) * 2
    outside = getattr(library, importer)(doubled)
    assert outside.tolist() == (array * 2).tolist()
    outside += 1
    assert doubled.numpy().tolist() == (array * 2 + 1).tolist()
