"""Pooling gradients, gathers, extremes, random numbers and the reuse of memory."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from gpugraph import errors
from gpugraph.backends.base import Call, Window
from gpugraph.backends.layout import CHANNELS_LAST
from tests.backends.cpu.support import (
    REFERENCE,
    check,
    normal,
    numpy_forbidden,
    operand,
    pick,
    random_window,
    scrambled,
)


def test_pooling_gradients(native, rng):
    for turn in range(60):
        window, (height, width) = random_window(rng, dilated=False)
        image = height + pick(rng, (0, 0, 30)), width
        x = np.round(normal(rng, (2, pick(rng, (1, 5, 16, 35)), *image)))  # with many ties
        if turn % 2:
            x.flat[rng.integers(x.size, size=x.size // 3)] = pick(rng, (np.nan, np.inf, -np.inf))
        dy = operand(rng, (*x.shape[:2], *window.positions(image)))
        check(native, "max_pool_grad", scrambled(rng, x), dy, window, order=CHANNELS_LAST)
        check(native, "avg_pool_grad", dy, window, bool(turn % 3), image, order=CHANNELS_LAST)


def test_a_gradient_that_is_not_finite_reaches_only_the_maximum(native):
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
    dx = native.max_pool_grad(x, np.full((1, 1, 1, 1), np.inf, np.float32), Window((2, 2)))
    assert dx.ravel().tolist() == [0, 0, 0, np.inf]


def test_gathers_and_scatters(native, rng):
    for _ in range(60):
        layers, length, width = pick(rng, (1, 4)), pick(rng, (1, 9, 200)), pick(rng, (1, 2, 7, 130))
        index = rng.integers(length, size=(layers, pick(rng, (100, 333))))
        index = scrambled(rng, index.astype(pick(rng, ("int32", "int64"))))
        if rng.integers(3) == 0:
            index = np.broadcast_to(index[:1], index.shape)
        dtype = pick(rng, ("float32", "float64", "int8", "bool"))
        x = scrambled(rng, normal(rng, (layers, length, width), 9).astype(dtype))
        with numpy_forbidden("gather"):
            found = native.gather(x, index, "id")
        np.testing.assert_array_equal(found, REFERENCE.gather(x, index, "id"), strict=True)
        check(native, "scatter_add", operand(rng, found.shape), index, length, "id")


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_index_out_of_range(native, rng, bad):
    x, index = normal(rng, (1, 5, 3)), np.array([[0, 1]])
    replay = native.plan([Call("gather", (x, index, "an id"), normal(rng, (1, 2, 3)))])
    index[0, 1] = bad
    calls = [replay, lambda: native.scatter_add(x[:, :2], index, 5, "an id")]
    for call in [*calls, lambda: native.gather(x, index, "an id")]:
        with pytest.raises(errors.OutOfRangeError, match=rf"an id must lie in \[0, 5\).* {bad}$"):
            call()


def test_extremes(native, rng):
    for turn in range(120):
        shape = tuple(pick(rng, (1, 3, 16, 33, 70)) for _ in range(pick(rng, (1, 2, 3))))
        x = normal(rng, shape) + pick(rng, (-9, 9))
        if turn % 3 == 0:
            x.flat[rng.integers(x.size)] = pick(rng, (np.nan, np.inf, -np.inf))
        axes = tuple(axis for axis in range(x.ndim) if rng.integers(2)) or (0,)
        check(native, "reduce", scrambled(rng, x), pick(rng, ("max", "min")), axes, tolerance=0)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 8195)])
def test_random_numbers_are_numpys(native, shape):
    for key in [(0, 0), (2**64 - 1, 2**63 + 5)]:
        expected = REFERENCE.uniform(shape, *key)
        np.testing.assert_array_equal(native.uniform(shape, *key), expected, strict=True)


def test_blocks_never_overlap_and_outlive_their_array(native, rng):
    held = {}
    for turn in range(400):
        x = native.empty((int(2 ** rng.uniform(9, 18)),), np.dtype(np.int32))
        assert x.size < 1024 or x.ctypes.data % 64 == 0
        x[...] = turn
        held[rng.integers(24)] = turn, x[::-1]
        assert all(view[0] == view[-1] == mark for mark, view in held.values())


def test_tracemalloc_sees_large_arrays(native):
    tracemalloc.start()
    try:
        native.empty((1 << 20,), np.dtype(np.float32))
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert now < 1 << 20 < 4 << 20 <= peak


def test_an_array_too_large_for_memory(native):
    with pytest.raises(MemoryError):
        native.empty((1 << 48,), np.dtype(np.uint8))


def test_trimming_the_pool_keeps_the_arrays_between_its_gaps(native):
    from gpugraph.backends.cpu._native import trim_memory

    arrays = [native.full((10_001 + 777 * n,), n + 1, np.dtype("f")) for n in range(9)][::2]
    trim_memory()
    assert [set(x) for x in arrays] == [{1}, {3}, {5}, {7}, {9}]


def test_freed_memory_is_reused_for_other_sizes():
    """In a process of its own, since earlier arrays would disturb it."""
    script = """
import resource
import numpy as np
from gpugraph.backends import cpu

backend = cpu.open_backend()
from gpugraph.backends.cpu._native import reserved_memory

def step(count):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    arrays = [backend.full((10_000_000 // count,), 1, np.dtype("f")) for _ in range(count)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

step(40)
print(max(map(step, (1, 7, 40, 3))), reserved_memory() >> 20)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    faults, megabytes = map(int, run.stdout.split())
    assert faults < 100
    assert megabytes == 64
