"""The tensor-core product on ragged shapes: on a GPU, or else in the emulator's checked mode.

Operands are small whole numbers, so the sums are exact and the results must match bit for bit.
"""

import itertools

import numpy as np
import pytest

from gpugraph.backends import cuda, precision
from gpugraph.backends.base import Epilogue, Window
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator import compiler
from gpugraph.backends.cuda.emulator.checked import CheckedDevice
from gpugraph.backends.cuda.launch import geometry
from gpugraph.backends.cuda.launch.kernel import Kernel, read_source
from gpugraph.backends.cuda.products import tensor_tiling, tiling
from gpugraph.errors import DeviceError
from tests.backends.checks import REFERENCE, channels_last, map_arrays, scattered, shifted, upload
from tests.backends.cuda import variants
from tests.backends.cuda.formats import FLOAT, FORMATS, HALF, decode, encode, rounded
from tests.backends.test_products import CONVOLUTIONS, SAME, UNEVEN

slow = pytest.mark.slow


@pytest.fixture
def strict(has_gpu, monkeypatch):
    """A backend on which every product must use tensor cores, with no self-check to save it."""
    device = cuda.open_backend(0).device if has_gpu else CheckedDevice(0)
    if device.capability < 80:
        pytest.skip("needs tensor cores of sm_80")
    monkeypatch.setattr(device, "identity", None)
    monkeypatch.setattr(precision, "switches", precision.Switches(tf32=True, deterministic=True))
    monkeypatch.delattr(tiling, "choose")
    return CudaBackend(device)


def force(monkeypatch, gpu, tile, splits=1):
    if tile.shared_bytes > tensor_tiling.Card(gpu.device.capability, 1).shared_bytes:
        pytest.skip("the tile is too large for this GPU")
    monkeypatch.setattr(tensor_tiling, "ranked", lambda *_: [tiling.Choice(tile, splits)])


def whole(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float64)


def exact(gpu, dtype, kernel, *args, arrange=lambda x: x):
    expected = getattr(REFERENCE, kernel)(*args)
    given = map_arrays(lambda x: upload(gpu, arrange(encode(x, dtype))), args)
    result = gpu.to_host(getattr(gpu, kernel)(*given))
    assert result.dtype == dtype
    np.testing.assert_array_equal(decode(result), decode(encode(expected, dtype)))


def convolve(gpu, rng, dtype, shape, filters, window, groups, passes="fdw"):
    x = channels_last(whole(rng, *shape))
    weight = channels_last(whole(rng, filters, shape[1] // groups, *window.size))
    dy = channels_last(whole(rng, shape[0], filters, *window.positions(shape[2:])))
    if "f" in passes:
        exact(gpu, dtype, "conv2d", x, weight, window, groups, Epilogue(whole(rng, filters), dy))
    if "d" in passes:
        exact(gpu, dtype, "conv2d_data_grad", dy, weight, window, groups, shape[2:])
    if "w" in passes:
        exact(gpu, dtype, "conv2d_weight_grad", x, dy, window, groups)


def tile_cases():
    """Every tile, format and pass, in turns: each pair of format and pass meets two tiles."""
    tiles = itertools.cycle(tensor_tiling.TILES[16])
    pairs = [*itertools.product(["float16", "tf32", "bfloat16"], "fdw"), ("tf32", "f")]
    for i, ((name, passes), tile) in enumerate(zip(pairs * 2, tiles, strict=False)):
        if name != "tf32" or tile.m * tile.n <= 128 * 128:
            label = f"{name}-{passes}-{tile.m}x{tile.n}"
            yield pytest.param(name, passes, tile, id=label, marks=[slow] if i >= 6 else [])


@pytest.mark.parametrize(("name", "passes", "tile"), list(tile_cases()))
def test_every_tile_on_ragged_edges(strict, rng, monkeypatch, name, passes, tile):
    force(monkeypatch, strict, tile)
    channels, filters = {"f": (56, tile.n + 8), "d": (tile.n + 8, 88), "w": (24, tile.m + 8)}[
        passes
    ]
    rows = 43 if passes == "w" else tile.m // 6 + 3
    convolve(strict, rng, FORMATS[name], (3, channels, rows, 11), filters, UNEVEN, 1, passes)


@pytest.mark.parametrize("name", ["bfloat16", "tf32"])
def test_matmul_with_operands_across_lines_and_splits(strict, rng, monkeypatch, name):
    force(monkeypatch, strict, tensor_tiling.TILES[16][3], splits=3)
    a, b = whole(rng, 2, 328, 72).transpose(0, 2, 1), whole(rng, 2, 328, 80)
    epilogue = Epilogue(whole(rng, 80), whole(rng, 2, 72, 80), "clip", (-20, 50))
    exact(strict, FORMATS[name], "matmul", a, b, epilogue)


@pytest.mark.parametrize("arrange", [np.asarray, scattered, shifted])
def test_matmul_of_odd_sizes_and_any_layout(strict, rng, arrange):
    for m, n, k in [(67, 35, 131), (1, 1, 3), (3, 1, 7)]:
        exact(strict, HALF, "matmul", whole(rng, m, k), whole(rng, n, k).T, arrange=arrange)


def test_a_frozen_weight_with_ragged_rows_is_turned_once(strict, rng):
    a, b = whole(rng, 5, 24), whole(rng, 24, 37)
    x, weight = strict.from_host(a.astype(HALF)), strict.freeze(strict.from_host(b.astype(HALF)))
    np.testing.assert_array_equal(strict.to_host(strict.matmul(x, weight)), a @ b)
    (command,) = strict.record(lambda: strict.matmul(x, weight)).commands
    assert command.kernel.settings["WIDTH"] == 8


def test_the_stem_gets_a_fourth_channel(strict, rng):
    convolve(strict, rng, HALF, *CONVOLUTIONS["stem"], passes="fw")
    stem = CONVOLUTIONS["stem"][2]
    kernels = variants.collect(variants.convolve, HALF, 3, stem, 1, None)
    padding, forward = kernels[:2]
    assert padding.family == "pad_channels"
    assert (forward.settings["ENGINE"], forward.settings["WIDTH"]) == ('"tensor_gemm.cuh"', 4)


def test_nan_reaches_only_the_windows_that_cover_it(strict, rng):
    x = channels_last(whole(rng, 2, 3, 17, 15))
    x[0, 2, 16, 14], x[1, 0, 0, 8] = np.nan, np.inf
    exact(strict, HALF, "conv2d", x, whole(rng, 8, 3, 7, 7), CONVOLUTIONS["stem"][2], 1)


@slow
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("tf32", "dilation beside stride"),
        ("tf32", "stride beyond the image"),
        ("tf32", "odd groups"),
        ("float16", "groups"),
        ("bfloat16", "uneven"),
    ],
)
def test_awkward_convolutions(strict, rng, monkeypatch, name, case):
    force(monkeypatch, strict, tensor_tiling.TILES[4][0])
    convolve(strict, rng, FORMATS[name], *CONVOLUTIONS[case])


@slow
def test_64_bit_indices_give_the_same_results(strict, rng, monkeypatch):
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    convolve(strict, rng, HALF, (2, 16, 7, 9), 24, SAME, 1)


def test_tf32_rounds_its_factors_to_nearest(strict, rng):
    a = rng.standard_normal((32, 32)).astype(FLOAT)
    result = strict.matmul(strict.from_host(a), strict.from_host(np.eye(32, dtype=FLOAT)))
    np.testing.assert_array_equal(strict.to_host(result), rounded(a, 11))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_depthwise_and_pooling_move_8_channels_at_once(strict, rng, name):
    dtype, halving = FORMATS[name], Window((3, 3), (2, 2), (1, 1), (1, 1))
    convolve(
        strict, rng, dtype, (1, 24, 9, 11), 24, halving, 24, "f" if name == "bfloat16" else "dw"
    )
    exact(strict, dtype, "max_pool", channels_last(whole(rng, 1, 24, 9, 11)), halving)


def test_a_layout_with_bank_conflicts_does_not_compile():
    """So the assertions in tensor_gemm.cuh do prove that its layouts have none."""
    kernel = variants.collect(variants.convolve, HALF, 16, SAME)[0]
    swizzle = read_source("swizzle.cuh").replace("#pragma once", "")
    text = swizzle + "struct Args { float* out; };\nKERNEL NAME(const Args a) {}\n"
    claim = "static_assert(conflict_free<16>([](u32 thread) { return %s; }));"
    assert "static_assert(conflict_free" in kernel.source
    compiler.build_kernel(Kernel("probe", text + claim % "Swizzled<64, 16>::at(thread, 0)", 32, {}))
    with pytest.raises(DeviceError, match=r"static.assert"):
        compiler.build_kernel(Kernel("probe", text + claim % "thread * 64", 32, {}))
