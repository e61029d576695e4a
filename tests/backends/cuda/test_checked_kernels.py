"""Every kernel in checked mode, on ragged shapes. test_tensor_cores.py adds the tensor-core tiles.

`GPUGRAPH_CUDA=emulate-checked pytest tests/backends` does the same for all of their tests.
"""

import numpy as np
import pytest

from gpugraph.backends.base import Epilogue
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import trellis_cases
from gpugraph.backends.cuda.emulator.checked import CheckedDevice
from gpugraph.backends.cuda.launch import geometry
from gpugraph.backends.cuda.launch.kernel import source_folder
from gpugraph.backends.cuda.products import tiling
from gpugraph.backends.formula import Formula
from tests.backends import norm_checks, test_folding, test_table_rows, test_updates
from tests.backends.checks import channels_last, check, sample, scattered
from tests.backends.cuda.test_sum_norms import check_norm_of_sum
from tests.backends.cuda.test_suppression import check_suppression
from tests.backends.test_pooling import WINDOWS, check_pooling
from tests.backends.test_products import CONVOLUTIONS, SAME, UNEVEN, check_convolution

pytestmark = pytest.mark.slow


def force(monkeypatch, tile, splits):
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Choice(tile, splits))


def elementwise(gpu, rng, monkeypatch):
    x, add = sample(rng, (3, 37, 44)), Formula.single("add", 2)
    check(gpu, "fused", [x[0, :, 0].copy(), 2], add, exact=True)
    check(gpu, "fused", [x, x[0, 0]], add, exact=True)
    check(gpu, "fused", [x, scattered(x)], add, exact=True)
    check(gpu, "copy", x.swapaxes(1, 2), exact=True)
    check(gpu, "uniform", (2053,), 3, 4, exact=True, takes_out=False)


def reductions(gpu, rng, monkeypatch):
    check(gpu, "reduce", channels_last(sample(rng, (5, 12, 33, 35))), "mean", (0, 2, 3))
    check(gpu, "reduce", sample(rng, (3, 20012), "float16"), "max", (1,))
    check(gpu, "argmax", sample(rng, (3, 20011)), False)


def indexing(gpu, rng, monkeypatch):
    index = rng.integers(5, size=(2, 301))
    check(gpu, "argsort", sample(rng, (3, 777)), True)
    windows = np.int64([[0, 5, 7], [34, 1, 1], [35, 0, 3], [10, 2, 4]])
    check(gpu, "region_argmax", sample(rng, (35, 67)), windows, 7)
    spans = np.int64(
        [[[n, n + 1], [0, 5], [1, 7], [0, 3], [2, 5], [1, 7], [4, 4]] for n in (0, 2, 2)]
    )
    for channels in (11, 44):
        shapes = (3, 2, 2, 11), (3, 5, 7, channels), (3, 2, 5), (3, 2, 7)
        for wanted, shape in enumerate(shapes):
            given = [sample(rng, other) for other in shapes if other != shape]
            check(gpu, "region_product", *given, spans, wanted, shape)
    check(gpu, "gather", sample(rng, (2, 5, 3)), index, "index", exact=True)
    check(gpu, "scatter_add", sample(rng, (2, 301, 4)), index, 5, "index")
    test_table_rows.check_table_rows(gpu, rng)
    test_table_rows.check_table_rows(gpu, rng, width=3)


def suppression(gpu, rng, monkeypatch):
    check_suppression(gpu, rng, 300, 0.7, 0.9, 1, 300)
    check_suppression(gpu, rng, 300, 0.5, 1, 0, 7)


def pooling(gpu, rng, monkeypatch):
    check_pooling(gpu, rng, channels_last(sample(rng, (2, 12, 9, 11))), WINDOWS["overlapping"])


def depthwise(gpu, rng, monkeypatch):
    for name in ("large depthwise", "uneven depthwise"):
        check_convolution(gpu, rng, *CONVOLUTIONS[name])


def tiled_products(gpu, rng, monkeypatch):
    force(monkeypatch, tiling.GENERAL_TILE, 3)
    check_convolution(gpu, rng, (2, 36, 11, 10), 68, UNEVEN, 1)
    a, b = sample(rng, (2, 67, 77)), sample(rng, (2, 77, 69))
    check(gpu, "matmul", a, b, Epilogue(sample(rng, 69), sample(rng, (2, 67, 69))))


def plain_products(gpu, rng, monkeypatch):
    force(monkeypatch, tiling.PLAIN_TILE, 1)
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    check_convolution(gpu, rng, *CONVOLUTIONS["uneven"])


def padded_stem(gpu, rng, monkeypatch):
    x, weight = sample(rng, (2, 3, 9, 11), "float16"), sample(rng, (8, 3, 3, 3), "float16")
    check(gpu, "conv2d", x, weight, SAME, 1)


def walks(gpu, rng, monkeypatch):
    for kernel in ("path_sums", "banded path_sums", "best_path"):
        assert not trellis_cases.paths.judge(gpu, (kernel, np.dtype("float32")))
    assert not trellis_cases.edits.judge(gpu, ())
    x, lengths = gpu.from_host(sample(rng, (3, 40, 2))), gpu.from_host(np.int64([[0], [-1], [99]]))
    moves = gpu.from_host(sample(rng, (4, 2)))
    totals, alphas = gpu.path_sums(x, moves, lengths)
    gpu.path_sums_grad(x, moves, lengths, alphas, totals)
    path = gpu.best_path(x, moves, lengths)
    assert not gpu.to_host(gpu.edit_distance(path, path, lengths, lengths)).any()
    least = np.minimum.accumulate(gpu.to_host(x), 1)
    np.testing.assert_array_equal(gpu.to_host(gpu.running(x, "min", 1)), least)


def tables(gpu, rng, monkeypatch):
    check(gpu, "concat", [sample(rng, (5, i % 3, 37)) for i in range(9)], 1)
    test_folding.test_every_kind_of_fold_in_one_call(gpu, rng)
    test_updates.test_update_all(gpu, rng, "float32")
    test_updates.test_sums_of_squares(gpu, rng, "float32")


def norms(gpu, rng, monkeypatch):
    norm_checks.check_batch_norm(gpu, rng, "channels last", "relu")
    norm_checks.check_batch_norm(gpu, rng, "odd planes", None)
    norm_checks.check_layer_norm(gpu, rng, (131, 44))
    norm_checks.check_softmax(gpu, rng, (5, 1001), False)
    norm_checks.check_cross_entropy(gpu, rng, (3, 8204), "int64")
    for shape in ((1, 131, 44), (2, 3, 4), (7, 3, 772), (5, 2, 4096)):
        check_norm_of_sum(gpu, rng, shape)


#: Each piece of work, with the files of `cuda/` that it must run.
WORK = {
    elementwise: {"elementwise", "transpose", "random"},
    reductions: {"reduce"},
    indexing: {"sort", "gather", "table_rows", "region_argmax", "region_product"},
    suppression: {"suppress"},
    walks: {"trellis", "edit_distance", "running"},
    pooling: {"pool"},
    depthwise: {"depthwise"},
    tiled_products: {"conv", "matmul", "split_sum"},
    plain_products: {"conv"},
    padded_stem: {"pad_channels"},
    norms: {"batch_norm", "layer_norm", "sum_norm", "affine_grad", "softmax", "cross_entropy"},
    tables: {"concat", "fold", "update", "squares"},
}


def test_no_kernel_is_left_out():
    elsewhere = {"overflow", "attention"}  # in test_libraries.py and test_attention.py
    assert elsewhere.union(*WORK.values()) == {path.stem for path in source_folder().glob("*.cu")}


@pytest.mark.parametrize("work", WORK, ids=lambda work: work.__name__)
def test_kernels_have_no_fault(work, rng, monkeypatch):
    device = CheckedDevice(0)
    device.identity = None  # no self-check, which would only double the kernels to compile
    work(CudaBackend(device), rng, monkeypatch)
    assert WORK[work] <= set(device.counts.kernels)
