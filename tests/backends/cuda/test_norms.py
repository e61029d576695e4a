"""The CUDA norms and softmax. test_checked_kernels.py and test_nvrtc.py take them too."""

import numpy as np
import pytest

from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import norm_cases
from gpugraph.backends.cuda.launch import geometry
from gpugraph.errors import PerformanceWarning
from tests.backends import norm_checks
from tests.backends.checks import scattered, shifted
from tests.backends.cuda import variants
from tests.backends.cuda.test_selfcheck import edited, intercept

slow = pytest.mark.slow


@pytest.fixture
def trusting(fresh, monkeypatch):
    """Without the self-check, which would only add kernels to compile."""
    monkeypatch.setattr(fresh.device, "identity", None)
    return fresh


@pytest.mark.parametrize(
    ("image", "activation", "dtype"),
    [
        *((name, "relu", "float32") for name in ("channels last", "wide rows", "NHWC with gaps")),
        ("planes", "relu", "float32"),
        pytest.param("odd channels", "clip", "float32", marks=slow),
        pytest.param("one channel", "clip", "float32", marks=slow),
        pytest.param("odd planes", None, "float16", marks=slow),
        pytest.param("channels last", "leaky_relu", "float16", marks=slow),
    ],
)
def test_batch_norm(trusting, rng, image, activation, dtype):
    norm_checks.check_batch_norm(trusting, rng, image, activation, dtype)


def test_short_rows(trusting, rng):
    for shape in ((3, 5, 8), (37, 200), (3, 4096)):
        norm_checks.check_rows(trusting, rng, shape)
    norm_checks.check_rows(trusting, rng, (9, 12), arranged=shifted)


@slow
def test_ragged_rows(trusting, rng):
    for shape in ((7, 1), (131, 19), (3, 1001)):
        norm_checks.check_rows(trusting, rng, shape)
    norm_checks.check_cross_entropy(trusting, rng, (5, 9), "int32", arranged=scattered)


@slow
def test_long_rows_of_float16_with_wide_indices(trusting, rng, monkeypatch):
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    norm_checks.check_layer_norm(trusting, rng, (2, 8200), "float16")
    norm_checks.check_softmax(trusting, rng, (2, 8200), True, "float16")
    norm_checks.check_cross_entropy(trusting, rng, (3, 4099), "int64", "float16")


def test_extremes(trusting, rng):
    norm_checks.check_extremes(trusting, rng)


@pytest.mark.parametrize(("shape", "waves"), [((256, 64, 112, 112), 3), ((8, 2048, 7, 7), 1)])
@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)], ids=["NCHW", "channels last"])
def test_batch_norm_fills_an_h100(monkeypatch, shape, waves, order):
    device, grids = variants.Collector(), []
    device.processors = 132
    monkeypatch.setattr(device, "launch", lambda kernel, blocks, _: grids.append(blocks))
    gpu = CudaBackend(device)
    variants.batch_norm(gpu, gpu.empty(shape, variants.FLOAT, order), "relu")
    assert len(grids) == 4
    assert min(grids) >= waves * 132


FAULTS = {
    "batch_norm": ("firsts[i] += g;", "firsts[0] += g;"),
    "layer_norm": ("mad(unit(at, i), slope, level)", "level"),
    "softmax": ("y * (g - total)", "y * g"),
    "cross_entropy": ("c + i == Index(label)", "c == Index(label)"),
}


@slow
@pytest.mark.parametrize("family", norm_cases.BY_KERNEL)
def test_a_faulty_kernel_is_not_offered(gpu, monkeypatch, tmp_path, family):
    x = gpu.empty((4, 8), np.dtype("float32"))
    assert CudaBackend(gpu.device).offers(family, x, 1)
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))
    intercept(monkeypatch, gpu.device, edited(family, *FAULTS[family]))
    with pytest.warns(PerformanceWarning, match="fused .* fails its self-check"):
        assert not CudaBackend(gpu.device).offers(family, x, 1)
