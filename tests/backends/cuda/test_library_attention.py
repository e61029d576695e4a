"""A library's attention in the contest, with a stand-in. real_libraries.py drives cuDNN's."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends import cuda
from gpugraph.backends.base import Call, NarrowedCall
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import library_cases
from gpugraph.backends.layout import HEADS_INSIDE
from gpugraph.errors import OutOfRangeError, PerformanceWarning
from tests.backends.checks import upload
from tests.backends.cuda.formats import FLOAT, HALF, decode
from tests.backends.cuda.stand_ins import Bench, Library, attention
from tests.backends.cuda.test_attention import SCALE, TOLERANCES, formula, operands
from tests.backends.cuda.test_libraries import families, quick_contests, trusted  # noqa: F401
from tests.graph.test_attention import encoded, encoder
from tests.support import assert_close, normal

needs_no_trial = pytest.mark.usefixtures("trusted")


def planned(device, dtype=HALF, masked=True, keys=24):
    """Plans and checks attention, and returns what its replay launches."""
    gpu, rng = CudaBackend(device), np.random.default_rng(0)
    given = operands(rng, dtype, 5, keys, 16, 8)
    padding = np.where(np.arange(keys) < 17, 0, -1e4).astype(FLOAT) if masked else None
    mask = gpu.broadcast_to(gpu.from_host(padding), (1, 2, 5, keys)) if masked else None
    out = gpu.empty((1, 2, 5, 8), dtype, HEADS_INSIDE)
    args = (*(upload(gpu, x) for x in given), mask, SCALE, -64.0)
    replay = gpu.plan([Call("attention", args, out)])
    gpu.fill(np.nan, out=out)
    replay()
    expected = formula(*given, padding)
    limit = TOLERANCES[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(decode(gpu.to_host(out)), expected, rtol=0, atol=limit)
    planned.commands = replay.recording.commands
    return families(replay)


def test_a_faster_library_serves_and_is_remembered(name):
    assert planned(Bench(name, cuDNN=(library := Library()))) == ["cuDNN"]
    assert library.tasks[-1].mask.shape == (1, 1, 1, 24)
    again = Bench(name, cuDNN=Library(cost=2))
    assert (planned(again), again.timings) == (["cuDNN"], 0)


@needs_no_trial
@pytest.mark.parametrize("warps", [1, 4])
def test_the_faster_of_our_tiles_beats_a_slower_library(name, warps):
    def cost(kernel):
        return 1 + (kernel.settings.get("KEY_WARPS") != warps)

    assert planned(Bench(name, cost, cuDNN=Library(cost=3))) == ["attention"]
    assert planned.commands[0].kernel.settings["KEY_WARPS"] == warps


@needs_no_trial
def test_it_gets_neither_float32_nor_a_ragged_mask_nor_a_deterministic_run(name):
    device = Bench(name, cuDNN=(library := Library()))
    assert planned(device, FLOAT) == planned(device, keys=23) == ["attention"]
    gg.set_deterministic(True)
    assert (planned(device), library.tasks) == (["attention"], [])


class IgnoresTheScale(Library):
    def attend(self, q, k, v, mask, scale):
        return attention(q, k, v, mask, 1)


class OffersNothing(Library):
    def offers_attention(self, task, stream):
        return {}


class RoundsScores(Library):
    def attend(self, q, k, v, mask, scale):
        return attention(0 * q, k, v, (q @ k.swapaxes(2, 3)).astype(HALF) * scale + mask, 1)


class HidesNan(Library):
    def attend(self, q, k, v, mask, scale):
        return attention(q, np.nan_to_num(k), v, mask, scale)


class ZeroesMaskedRows(Library):
    def attend(self, q, k, v, mask, scale):
        result = attention(q, k, v, mask, scale)
        return np.where(np.isneginf(mask).all(-1, keepdims=True), 0, result)


@pytest.mark.parametrize("kind", [IgnoresTheScale, OffersNothing])
def test_faulty_attention_fails_a_self_check_of_its_own(name, kind):
    device = Bench(name, cuDNN=kind())
    with pytest.warns(PerformanceWarning, match="cuDNN attention .* fails its self-check"):
        assert planned(device) == ["attention"]
    with pytest.raises(KeyError):
        library_cases.LIBRARIES["cuDNN"].recall(name, ("float16",))


@needs_no_trial
@pytest.mark.parametrize("kind", [IgnoresTheScale, RoundsScores, HidesNan, ZeroesMaskedRows])
def test_a_method_that_takes_liberties_cannot_win(name, kind):
    assert planned(Bench(name, cuDNN=(library := kind()))) == ["attention"]
    assert library.tasks


@needs_no_trial
def test_a_winner_that_throws_later_is_dropped(name):
    planned(Bench(name, cuDNN=Library()))
    device = Bench(name, cuDNN=(library := Library()))
    library.device = None
    with pytest.warns(PerformanceWarning, match="cuDNN failed on GPU 0"):
        assert planned(device) == ["attention"]


@needs_no_trial
def test_its_overflow_is_reported(name):
    class RoundsUp(Library):
        def attend(self, *args):
            return attention(*args) * (1 + 2**-11)

    gpu = CudaBackend(Bench(name, lambda kernel: kernel.family != "overflow", cuDNN=RoundsUp()))
    q, v, out = (gpu.fill(1, out=gpu.empty((1, 2, 8, 8), HALF, HEADS_INSIDE)) for _ in range(3))
    call = NarrowedCall("attention", (q, q, v, None, SCALE, -64.0), out)
    call.what = "the result"
    replay = gpu.plan([call])
    assert families(replay) == ["cuDNN", "overflow"]
    gpu.fill(np.inf, out=v)
    replay()
    assert np.isinf(gpu.to_host(out)).all()
    gpu.fill(65504, out=v)
    replay()
    with pytest.raises(OutOfRangeError, match="the result overflows"):
        gpu.synchronize()


@pytest.mark.slow
def test_a_compiled_layer_hands_it_slices_of_one_projection(name, monkeypatch):
    library = Library()
    gpu = CudaBackend(Bench(name, lambda kernel: kernel.family != "overflow", cuDNN=library))
    monkeypatch.setattr(cuda, "open_backend", lambda number: gpu)
    with gg.guard(gg.CUDAPlace(0)):
        net, x, mask = encoder(), normal(2, 24, 16), normal(2, 1, 1, 24, seed=1)
        assert_close(gg.compile(net, "float16")(x, mask).numpy(), encoded(net, x, mask), 2**-9)
    assert gpu.device.counts.kernels["cuDNN"] > 0
    assert library.tasks[-1].v.strides[2] == 3 * 16 * 2
