"""Variants that the heuristics would pick only for work too large to test."""

import numpy as np
import pytest

from gpugraph.backends.base import Epilogue
from gpugraph.backends.cuda.launch import geometry
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.products import tiling
from gpugraph.backends.formula import Formula
from gpugraph.errors import ShapeError
from tests.backends.checks import channels_last, check, sample, scattered
from tests.backends.test_pooling import WINDOWS, check_pooling
from tests.backends.test_products import CONVOLUTIONS, SAME, UNEVEN, check_convolution


@pytest.mark.parametrize("tile", tiling.TILES, ids=lambda tile: f"{tile.m}x{tile.n}x{tile.k}")
@pytest.mark.parametrize("splits", [1, 3])
def test_every_tile_on_ragged_edges(fresh, rng, monkeypatch, tile, splits):
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Choice(tile, splits))
    check_convolution(fresh, rng, (3, 132, 14, 13), 140, UNEVEN, 1)
    check_convolution(fresh, rng, (2, 3, 9, 11), 35, SAME, 1, arrange=np.asarray)
    a, b = sample(rng, (2, 131, 77)), sample(rng, (2, 77, 133))
    check(fresh, "matmul", a, b, Epilogue(sample(rng, 133), sample(rng, (2, 131, 133))))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_many_splits(fresh, rng, monkeypatch, dtype):
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Choice(tiling.GENERAL_TILE, 50))
    check_convolution(fresh, rng, (1, 96, 5, 6), 72, SAME, 1, dtype)


def test_64_bit_indices_give_the_same_results(fresh, rng, monkeypatch):
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    x = channels_last(sample(rng, (5, 20, 33, 35)))
    check(fresh, "fused", [x, scattered(x)], Formula.single("add", 2), exact=True)
    check(fresh, "copy", x, exact=True)
    check(fresh, "reduce", x, "sum", (0, 2, 3))
    check(fresh, "argmax", x, False)
    check(fresh, "uniform", (21,), 3, 4, exact=True, takes_out=False)
    index = rng.integers(5, size=(2, 200))
    check(fresh, "gather", sample(rng, (2, 5, 4)), index, "index", exact=True)
    check(fresh, "scatter_add", sample(rng, (2, 200, 4)), index, 5, "index")
    check_pooling(fresh, rng, x, WINDOWS["overlapping"])
    for name in ("groups", "pointwise", "uneven depthwise"):
        check_convolution(fresh, rng, *CONVOLUTIONS[name])


def test_the_index_widens_with_the_count_or_the_span():
    byte = np.dtype(np.uint8)
    assert geometry.index_type(geometry.Layout((1000, 1000), (1000, 1), byte)) == np.int32
    assert geometry.index_type(geometry.Layout((2**31,), (0,), byte)) == np.int64
    assert geometry.index_type(geometry.Layout((2,), (-(2**31),), byte)) == np.int64


def test_more_batches_than_a_grid_has_rows(gpu, rng):
    check(gpu, "argsort", sample(rng, (70000, 2)), False)
    check(gpu, "gather", sample(rng, (70000, 2, 1)), rng.integers(2, size=(70000, 1)), "index")


def test_work_beyond_one_launch_is_refused(gpu):
    with pytest.raises(ShapeError, match="too large for one CUDA launch"):
        Launch(kernel("fold", CHUNK=4096), 2**31, {})
    row = gpu.broadcast_to(gpu.empty((1, 1), np.dtype(np.float32)), (1, 2**31))
    with pytest.raises(ShapeError, match=r"below 2\*\*30 on CUDA, but got 2147483648"):
        gpu.matmul(row, gpu.transpose(row, (1, 0)))


def test_results_repeat_bit_for_bit(gpu, rng):
    x = gpu.from_host(sample(rng, (1, 9000, 8)))
    index = gpu.from_host(rng.integers(3, size=(1, 9000)))

    def results():
        yield gpu.reduce(x, "sum", (1,))
        yield gpu.scatter_add(x, index, 3, "index")
        yield gpu.matmul(gpu.transpose(x, (0, 2, 1)), x)

    for first, second in zip(results(), results(), strict=True):
        np.testing.assert_array_equal(gpu.to_host(first), gpu.to_host(second))
