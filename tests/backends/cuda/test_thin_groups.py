"""Convolutions with few channels to a group: on a GPU, or else in the emulator's checked mode."""

import numpy as np
import pytest

from gpugraph.backends import precision
from gpugraph.backends.base import NO_EPILOGUE, Call, Epilogue, Window
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import check_all, product_cases
from gpugraph.backends.cuda.launch import autotune, geometry
from gpugraph.backends.cuda.products import selection, thin_tiling
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.backends.precision import BFLOAT16
from tests.backends.checks import REFERENCE, channels_last, check, sample, upload
from tests.backends.cuda import variants
from tests.backends.cuda.formats import FLOAT, HALF
from tests.backends.cuda.stand_ins import Bench, Library
from tests.backends.cuda.test_tensor_cores import convolve, whole
from tests.backends.cuda.variants import HALVING
from tests.backends.test_products import SAME, UNEVEN, check_convolution

slow = pytest.mark.slow
THIN, TILED, TENSOR = '"thin_gemm.cuh"', '"gemm.cuh"', '"tensor_gemm.cuh"'
#: The input's shape, the number of filters, the window and the number of groups.
LAYERS = {
    "4 by 4": ((2, 44, 9, 11), 44, SAME, 11),
    "8 by 8, halving": ((2, 40, 13, 24), 40, HALVING, 5),
    "12 by 20, pointwise": ((3, 36, 7, 7), 60, Window((1, 1)), 3),
    "6 by 2, uneven": ((2, 18, 11, 10), 6, UNEVEN, 3),
    "3 by 5": ((1, 9, 12, 13), 15, SAME, 3),
    "a channel multiplier": ((2, 9, 6, 7), 36, HALVING, 9),
}


@pytest.fixture
def thin(strict, monkeypatch):
    """A backend with no other engine, and no self-check to save it."""
    monkeypatch.setattr(
        selection, "_engines", lambda gpu, product, *_: [thin_tiling.choices(product, 2)]
    )
    return strict


@slow
@pytest.mark.parametrize("dtype", [FLOAT, HALF, BFLOAT16], ids=precision.name_of)
@pytest.mark.parametrize("name", LAYERS)
def test_exact_sums(thin, rng, name, dtype):
    convolve(thin, rng, dtype, *LAYERS[name])


@slow
def test_planes_and_wide_indices(thin, rng, monkeypatch):
    check_convolution(thin, rng, *LAYERS["3 by 5"], arrange=np.asarray)
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    convolve(thin, rng, FLOAT, *LAYERS["8 by 8, halving"])


def test_what_is_not_finite_stays_in_its_group(thin, rng):
    shape, filters, window, groups = LAYERS["4 by 4"]
    x, weight = channels_last(sample(rng, shape)), sample(rng, (filters, 4, 3, 3))
    x[0, 7, 8, 10], x[1, 40, 0, 0] = np.nan, np.inf
    epilogue = Epilogue(sample(rng, filters), sample(rng, shape), "relu")
    check(thin, "conv2d", x, weight, window, groups, epilogue)
    check(thin, "conv2d_data_grad", x, weight, window, groups, shape[2:])
    dy = sample(rng, shape)
    check(thin, "conv2d_weight_grad", x, dy, window, groups, takes_out=False, same_layout=False)


def passes(gpu, dtype, width, window=SAME, groups=32, batch=64):
    x = gpu.empty((batch, width * groups, 28, 28), dtype, CHANNELS_LAST)
    weight = gpu.empty((width * groups, width, *window.size), dtype, CHANNELS_LAST)
    dy = gpu.conv2d(x, weight, window, groups, Epilogue(activation="relu"))
    gpu.conv2d_data_grad(dy, weight, window, groups, x.shape[2:])
    gpu.conv2d_weight_grad(x, dy, window, groups)


@pytest.mark.parametrize(
    ("dtype", "width", "engine"),
    [
        *((BFLOAT16, width, THIN) for width in (4, 8)),
        *((FLOAT, width, THIN) for width in (4, 16, 40)),
        (BFLOAT16, 16, TENSOR),
        *((FLOAT, width, TILED) for width in (24, 32, 72)),
    ],
)
def test_the_shape_chooses(monkeypatch, dtype, width, engine):
    monkeypatch.setattr(precision, "switches", precision.Switches(False, False))
    kernels = variants.collect(passes, dtype, width)
    assert [k.settings["ENGINE"] for k in kernels if k.family == "conv"] == [engine] * 3


@slow
@pytest.mark.parametrize("winner", [THIN, TILED, "library"])
def test_the_contest_is_open_to_tiles_and_libraries(name, rng, monkeypatch, winner):
    monkeypatch.setattr(precision, "switches", precision.Switches(False, False))
    monkeypatch.setattr(selection, "_CANDIDATES", 2)
    monkeypatch.setattr(check_all, "try_apart", lambda *_: "")
    monkeypatch.setattr(autotune, "BUDGET", 1e6)
    library = Library(cost=0.5 if winner == "library" else 5)
    device = Bench(name, lambda k: 1 if k.settings.get("ENGINE") == winner else 3, cuDNN=library)
    gpu, values = CudaBackend(device), (whole(rng, 2, 16, 5, 5), whole(rng, 16, 4, 3, 3))
    x, weight = (upload(gpu, channels_last(v.astype(FLOAT))) for v in values)
    out = gpu.empty(x.shape, FLOAT, CHANNELS_LAST)
    (command,) = gpu.plan([Call("conv2d", (x, weight, SAME, 4, NO_EPILOGUE), out)]).recording[0]
    assert ("library" if command.family == "cuDNN" else command.kernel.settings["ENGINE"]) == winner
    np.testing.assert_array_equal(gpu.to_host(out), REFERENCE.conv2d(*values, SAME, 4))


def test_a_tile_serves_if_it_fails_its_check(monkeypatch):
    monkeypatch.setattr(product_cases._THIN, "passes", lambda *_: False)
    kernels = variants.collect(passes, HALF, 4)
    assert {k.settings["ENGINE"] for k in kernels if k.family == "conv"} == {TENSOR}


@slow
def test_it_builds_without_spills(monkeypatch):
    from tests.backends.cuda.test_nvrtc import check_in_turns

    monkeypatch.setattr(thin_tiling, "is_favourite", lambda *_: True)
    kernels = []
    for dtype in (FLOAT, HALF, BFLOAT16):
        for width, window in ((4, SAME), (4, HALVING), (2, HALVING), (3, SAME), (3, HALVING)):
            kernels += variants.collect(passes, dtype, width, window)
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    kernels += variants.collect(passes, FLOAT, 4, HALVING)
    check_in_turns([kernel for kernel in dict.fromkeys(kernels) if kernel.family == "conv"])
