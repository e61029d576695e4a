"""Which variant runs a product: the GPU's generation, the switches, the self-check and timing."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends import precision
from gpugraph.backends.base import NO_EPILOGUE, Call
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import product_cases
from gpugraph.backends.cuda.launch import autotune, kernel
from gpugraph.backends.cuda.products import tiling
from gpugraph.backends.precision import BFLOAT16, Precision
from gpugraph.errors import ArgumentTypeError, PerformanceWarning
from tests.backends.cuda import variants
from tests.backends.cuda.stand_ins import Bench
from tests.backends.cuda.variants import DOUBLE, FLOAT, HALF, Collector

TILED, TENSOR, PLAIN = '"gemm.cuh"', '"tensor_gemm.cuh"', '"plain_gemm.cuh"'


@pytest.fixture(autouse=True)
def usual_switches(monkeypatch):
    monkeypatch.setattr(precision, "switches", precision.Switches(False, False))


def engines(kernels):
    return {each.settings["ENGINE"] for each in kernels if "ENGINE" in each.settings}


@pytest.mark.parametrize(
    ("capability", "dtype", "tf32", "engine"),
    [
        (90, FLOAT, False, TILED),
        (90, FLOAT, True, TENSOR),
        (80, HALF, False, TENSOR),
        (90, DOUBLE, True, TILED),
        (75, FLOAT, True, TILED),
        (75, HALF, False, TILED),
    ],
)
def test_tensor_cores_need_sm_80_and_consent(capability, dtype, tf32, engine):
    assert gg.set_tf32(tf32) is False
    assert engines(variants.collect(variants.products, dtype, capability=capability)) == {engine}


def test_a_switch_takes_effect_on_shapes_already_planned():
    gpu = CudaBackend(Collector())
    for tf32, engine in [(False, TILED), (True, TENSOR), (False, TILED)]:
        gg.set_tf32(tf32)
        gpu.device.kernels.clear()
        variants.products(gpu, FLOAT)
        assert engines(gpu.device.kernels) == {engine}
    with pytest.raises(ArgumentTypeError, match="set_tf32 takes True or False, got 'no'"):
        gg.set_tf32("no")


def test_16_bits_are_offered_only_with_tensor_cores():
    assert CudaBackend(Collector(75)).precision(HALF) == Precision(FLOAT, FLOAT)
    assert CudaBackend(Collector(80)).precision(BFLOAT16) == Precision(BFLOAT16, BFLOAT16)
    assert CudaBackend(Collector(90)).precision(FLOAT) == Precision(FLOAT, FLOAT)


@pytest.mark.parametrize(("capability", "kilobytes"), [(86, 99), (90, 227), (120, 99), (130, 99)])
def test_large_products_fit_the_shared_memory(capability, kilobytes):
    def work(gpu):
        wide = gpu.broadcast_to(gpu.empty((1, 4096), HALF), (2048, 4096))
        gpu.matmul(wide, gpu.transpose(wide, (1, 0)))

    (chosen,) = variants.collect(work, capability=capability)
    assert 48 * 1024 < chosen.shared_bytes <= kilobytes * 1024


def square(device, dtype=FLOAT, planned=False):
    """Multiplies, checks the result, and returns the last thing launched."""
    gpu = CudaBackend(device)
    values = np.random.default_rng(0).integers(-3, 4, (32, 32)).astype(dtype)
    x, out = gpu.from_host(values), gpu.empty((32, 32), dtype)
    if planned:
        replay = gpu.plan([Call("matmul", (x, x, NO_EPILOGUE), out)])
        assert len(replay.recording.commands) == 1
        gpu.fill(0, out=out)
        replay()
    else:
        out = gpu.matmul(x, x)
    np.testing.assert_array_equal(gpu.to_host(out), values @ values)
    return device.launched[-1]


def spoil(monkeypatch, **faults):
    """Give some headers a fault, in kernels that no other test shares."""
    read = kernel.read_source

    def spoilt(file):
        return read(file).replace(*faults.get(file.removesuffix(".cuh"), ("", "")))

    monkeypatch.setattr(kernel, "read_source", spoilt)
    monkeypatch.setattr("gpugraph.backends.cuda.products.gemm.kernel", kernel.kernel.__wrapped__)


SHALLOW_WAIT = ("        await_copies<STAGES - 2>", "        await_copies<STAGES - 1>")


def test_a_variant_that_fails_its_check_gives_way(monkeypatch, name):
    spoil(monkeypatch, tensor_gemm=SHALLOW_WAIT)
    with pytest.warns(PerformanceWarning, match="tensor-core product .* fails its self-check"):
        assert engines([square(Bench(name), HALF)]) == {TILED}


def test_the_plain_kernel_is_the_last_resort(monkeypatch, name):
    spoil(monkeypatch, gemm=("k + TILE_K < end", "k + 2 * TILE_K < end"))
    with pytest.warns(PerformanceWarning, match="tiled product .* fails its self-check"):
        assert engines([square(Bench(name))]) == {PLAIN}


@pytest.fixture
def two_tiles(monkeypatch):
    """The model's favourite is the first."""
    tiles = list(tiling.TILES)[4], list(tiling.TILES)[2]
    monkeypatch.setattr(tiling, "ranked", lambda *_: [tiling.Choice(tile, 1) for tile in tiles])
    monkeypatch.setattr(autotune, "_REPEATS", 2)
    monkeypatch.setattr(autotune, "BUDGET", 1e6)


def test_the_environment_sets_the_budget(monkeypatch):
    monkeypatch.setenv("GPUGRAPH_TUNING_SECONDS", "300")
    assert autotune._budget() == 300
    for text in ("-1", "nan", "long"):
        monkeypatch.setenv("GPUGRAPH_TUNING_SECONDS", text)
        with pytest.raises(gg.errors.DeviceError, match=f"is '{text}', expected a number"):
            autotune._budget()


def favours_64(share):
    return lambda kernel: share if kernel.settings.get("TILE_M") == 64 else 1


@pytest.mark.usefixtures("two_tiles")
class TestTuning:
    def test_a_plan_takes_the_fastest_and_the_disk_remembers_it(self, name):
        assert square(Bench(name, favours_64(0.5)), planned=True).settings["TILE_M"] == 64
        again, other = Bench(name), Bench(f"another {name}")
        assert square(again, planned=True).settings["TILE_M"] == 64
        assert square(other, planned=True).settings["TILE_M"] == 32
        assert (again.timings, other.timings) == (0, 10)

    def test_a_near_tie_stays_with_the_model(self, name):
        assert square(Bench(name, favours_64(0.99)), planned=True).settings["TILE_M"] == 32

    def test_small_eager_and_deterministic_runs_use_the_model(self, name):
        square(Bench(name, favours_64(0.5)), planned=True)
        device = Bench(name, favours_64(0.5))
        assert square(device).settings["TILE_M"] == 32
        gg.set_deterministic(True)
        assert square(device, planned=True).settings["TILE_M"] == 32
        assert device.timings == 0

    def test_what_the_budget_cuts_short_is_tuned_later(self, name, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(autotune, "BUDGET", 0)
            assert square(Bench(name, favours_64(0.5)), planned=True).settings["TILE_M"] == 32
        assert square(Bench(name, favours_64(0.5)), planned=True).settings["TILE_M"] == 64

    def test_a_variant_that_failed_cannot_win(self, name, monkeypatch):
        monkeypatch.setattr(
            product_cases._TILED, "fault", lambda gpu, key: "wrong" if key[0].tile.m == 64 else ""
        )
        with pytest.warns(PerformanceWarning, match="fails its self-check"):
            assert square(Bench(name, favours_64(0.1)), planned=True).settings["TILE_M"] == 32
