import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpugraph.backends import cuda
from gpugraph.backends.base import Call, Epilogue
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.errors import (
    DeviceError,
    DTypeError,
    OutOfRangeError,
    PerformanceWarning,
    PlaceError,
    ShapeError,
)
from tests.backends.checks import REFERENCE, assert_close, in_float64, map_arrays, sample, upload
from tests.backends.test_folding import varied_folds
from tests.backends.test_products import SAME

FLOAT = np.dtype(np.float32)


def launches_of(gpu, work):
    before = gpu.launches
    work()
    return gpu.launches - before


def test_all_folds_are_one_launch(gpu, rng):
    folds = [fold for fold in varied_folds(rng) if fold.weight.ndim <= 4]
    folds = map_arrays(lambda x: upload(gpu, x), folds)
    assert launches_of(gpu, lambda: gpu.fold_batch_norms(folds)) == 1


def test_empty_work_launches_nothing(gpu):
    x, weight = gpu.empty((0, 4, 5, 5), FLOAT), gpu.empty((4, 4, 3, 3), FLOAT, CHANNELS_LAST)

    def work():
        gpu.elementwise("relu", 1)(gpu.copy(x))
        gpu.max_pool(gpu.conv2d(x, weight, SAME, 1), SAME)
        gpu.argsort(gpu.reduce(x, "sum", (1,)), False)

    assert launches_of(gpu, work) == 0
    with pytest.raises(ShapeError, match="empty axis"):
        gpu.reduce(x, "max", (0,))


def test_only_frozen_weights_are_packed_once(gpu, rng):
    x = gpu.full((1, 4, 5, 5), 1, FLOAT)
    weight = gpu.from_host(sample(rng, (4, 4, 3, 3)))

    def count():
        return launches_of(gpu, lambda: gpu.conv2d(x, weight, SAME, 1))

    usual = count()
    assert count() == usual
    gpu.freeze(weight)
    assert [count(), count()] == [usual, usual - 1]


def small_network(gpu, x, weight):
    """Calls that need packing, a split product and a reduction in two passes."""
    hidden = gpu.empty((1, 128, 3, 3), FLOAT, CHANNELS_LAST)
    scaled, mean = gpu.empty((1, 128, 3, 3), FLOAT, CHANNELS_LAST), gpu.empty((1,) * 5, FLOAT)
    return [
        Call("conv2d", (x, weight, SAME, 1, Epilogue(None, x, "relu")), hidden),
        Call("fused", ([hidden, 0.5], Formula.single("multiply", 2)), scaled),
        Call("reduce", (gpu.broadcast_to(scaled, (64, 1, 128, 3, 3)), "mean", (0, 2, 3, 4)), mean),
    ]


def expected_of_small_network(x, weight):
    x, weight = in_float64([x, weight])
    return REFERENCE.conv2d(x, weight, SAME, 1, Epilogue(None, x, "relu")) / 2


def check_replays(gpu, rng, frozen):
    host_weight = sample(rng, (128, 128, 3, 3))
    x, weight = gpu.full((1, 128, 3, 3), 0, FLOAT), gpu.from_host(host_weight)
    calls = small_network(gpu, x, gpu.freeze(weight) if frozen else weight)
    replay = gpu.plan(calls)
    for _ in range(2):
        gpu.copy(gpu.from_host(host_x := sample(rng, x.shape)), out=x)
        if not frozen:
            gpu.copy(gpu.from_host(host_weight := sample(rng, weight.shape)), out=weight)
        # These would receive any temporary that the plan had let go of.
        bystanders = [gpu.full((n,), 7, FLOAT) for n in (32, 1152, 1152, 9216, 18432, 147456)]
        count = launches_of(gpu, replay)
        expected = expected_of_small_network(host_x, host_weight)
        assert_close(gpu.to_host(calls[1].out), expected)
        assert_close(gpu.to_host(calls[2].out), expected.mean().reshape((1,) * 5))
        assert all((gpu.to_host(bystander) == 7).all() for bystander in bystanders)
    return count


def test_replay_follows_its_inputs_and_packs_only_what_can_change(gpu, rng):
    assert check_replays(gpu, rng, frozen=False) == check_replays(gpu, rng, frozen=True) + 1


def test_a_failed_capture_warns_and_replays_directly(gpu, rng, monkeypatch):
    def refuse(commands):
        raise DeviceError("no graphs today")

    monkeypatch.setattr(gpu.device, "capture", refuse)
    with pytest.warns(PerformanceWarning, match="one by one: no graphs today"):
        check_replays(gpu, rng, frozen=True)


def test_a_plan_owns_its_arrays_until_it_is_dropped(gpu):
    x = gpu.full((8,), 3, FLOAT)
    alive = weakref.ref(x)
    replay = gpu.plan([Call("copy", (x,), gpu.empty((8,), FLOAT))])
    del x
    gc.collect()
    assert alive() is not None
    del replay
    assert alive() is None
    assert launches_of(gpu, gpu.plan([])) == 0


def test_a_replay_reports_a_bad_index(gpu):
    index, out = gpu.full((1, 2), 1, np.dtype(np.int64)), gpu.empty((1, 2, 1), FLOAT)
    replay = gpu.plan([Call("gather", (gpu.full((1, 3, 1), 0, FLOAT), index, "word"), out)])
    gpu.fill(3, out=index)
    replay()
    with pytest.raises(OutOfRangeError, match=r"word must lie in \[0, 3\), but holds 3"):
        gpu.to_host(out)


def test_threads_plan_and_launch_at_once(gpu):
    add = gpu.elementwise("add", 2)

    def count_up(step):
        x, y = gpu.from_host(np.zeros(300, FLOAT)), gpu.empty((300,), FLOAT)
        replay = gpu.plan([Call("copy", (x,), y)] * 20)
        for _ in range(50):
            gpu.copy(add(y, step), out=x)
            replay()
        return len(replay.recording.commands), set(gpu.to_host(y).tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_up, range(8))) == [(20, {50 * step}) for step in range(8)]


def test_wrong_arrays_never_reach_a_kernel(emulated):
    x = emulated.full((2, 2), 1, FLOAT)
    add = emulated.elementwise("add", 2)
    add(x, x)
    with pytest.raises(PlaceError, match="on GPU 0, not GPU 1"):
        add(x, cuda.open_backend(1).empty((2, 2), FLOAT))
    with pytest.raises(PlaceError, match="got ndarray"):
        add(x, np.ones((2, 2), FLOAT))
    with pytest.raises(DTypeError, match="b must be float32, got float64"):
        emulated.matmul(x, emulated.empty((2, 2), np.dtype(np.float64)))
    with pytest.raises(DTypeError, match="do not support complex64"):
        emulated.copy(emulated.empty((2,), np.dtype(np.complex64)))


def test_out_of_memory_is_explained_and_survived(gpu):
    with pytest.raises(DeviceError, match="out of memory: 1,073,741,824 MiB were asked for"):
        gpu.empty((2**48,), FLOAT)
    assert gpu.to_host(gpu.full((2,), 1, FLOAT)).tolist() == [1, 1]


class Exporter:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def test_sharing_through_the_cuda_array_interface(gpu, rng):
    host = sample(rng, (4, 6))
    x = gpu.from_host(host)
    view = gpu.slice(x, (range(3, 0, -2), range(1, 6, 2)))
    for value, foreign in enumerate([view, Exporter(view)]):
        np.testing.assert_array_equal(cuda.foreign_to_host(foreign), host[3:0:-2, 1::2])
        gpu.fill(value, out=gpu.share(foreign))
        host[3:0:-2, 1::2] = value
        np.testing.assert_array_equal(gpu.to_host(x), host)
    assert gpu.share(host) is None
    assert gpu.share([1.0]) is None


def test_pinned_memory_may_change_right_after_an_upload(gpu):
    for size in (0, 1000, 3_000_000):
        pinned = cuda.pinned_empty((size,), FLOAT)
        pinned[...] = 1
        x = gpu.from_host(pinned)
        pinned[...] = 2
        assert gpu.to_host(x).sum() == size
