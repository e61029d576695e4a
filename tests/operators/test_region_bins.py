"""The poolings of regions, with their corners left on the GPU."""

import itertools

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import OutOfRangeError
from gpugraph.fluid import layers as L
from gpugraph.ops.detection import roi_bins, roi_pooling
from tests.operators.test_detection import SMOOTH, tensor
from tests.operators.test_samples import check_derivatives
from tests.support import Net, assert_close, normal

#: Within the image, over each edge, wholly outside, inverted, and a point.
ROIS = np.float32(
    [
        [1.3, 2.2, 12.6, 9.1],
        [-5, -4, 6.5, 5],
        [9, 7, 30, 25],
        [40, 40, 50, 44],
        [9, 8, 3, 2],
        [4] * 4,
    ]
)


def straightened(x, rois):
    quads = L.concat([rois[:, i : i + 1] for i in (0, 1, 2, 1, 2, 3, 0, 3)], 1)
    quads.value().get_tensor().set_lod(rois.value().get_tensor().lod())
    return L.roi_perspective_transform(x, quads, 2, 3, 0.5)[0]


def deformed(x, rois):
    shifts = normal(6, 2, 2, 3)[: rois.shape[0]].astype("float16")
    return L.deformable_roi_pooling(
        x, rois, tensor(shifts).astype(x.dtype), False, 0.5, [1, 1], 2, 3, [2, 3], 2
    )


POOLS = {
    "align": lambda x, rois: L.roi_align(x, rois, 2, 3, 0.5, 2),
    "aligned": lambda x, rois: roi_pooling.roi_align(
        x, rois, pooled_height=2, pooled_width=3, spatial_scale=0.5, sampling_ratio=2, aligned=True
    ),
    "adaptive": lambda x, rois: L.roi_align(x, rois, 2, 3, 0.5),
    "adaptive and aligned": lambda x, rois: roi_pooling.roi_align(
        x, rois, pooled_height=2, pooled_width=3, spatial_scale=0.7, aligned=True
    ),
    "nine samples": lambda x, rois: roi_pooling.roi_align(
        x, rois, pooled_height=2, pooled_width=3, spatial_scale=0.5, sampling_ratio=9, aligned=True
    ),
    "by position": lambda x, rois: L.psroi_pool(
        L.concat([x * n for n in range(1, 7)], 1), rois, 4, 0.5, 2, 3
    ),
    "precise": lambda x, rois: L.prroi_pool(x, rois, 0.5, 2, 3),
    "deformable": deformed,
    "perspective": straightened,
    "pool": lambda x, rois: L.roi_pool(x, rois, 2, 3, 0.5),
}
each = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)


def with_gradient(pool, values):
    x = tensor(values)
    x.stop_gradient = False
    out = pool(x, tensor(ROIS, [2, 4]))
    L.reduce_sum(out * out).backward()
    return out.numpy(), x.gradient()


@each
def test_a_gpu_agrees_with_the_cpu(cuda, monkeypatch, pool):
    monkeypatch.setattr(roi_bins, "_MOST_SAMPLED", 1000)
    values, results = normal(2, 4, 6, 8), []
    for place in (cuda, gg.CPUPlace()):
        with gg.guard(place):
            results.append(with_gradient(pool, values))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


@each
def test_nothing_waits_for_the_gpu(idle_device, pool):
    x, rois = tensor(normal(2, 4, 6, 8)), tensor(ROIS, [2, 4])
    x.stop_gradient = False
    with idle_device.counting() as counts:
        L.reduce_sum(pool(x, rois)).backward()
        assert pool(x[:1], tensor(np.zeros((0, 4)))).shape == [0, 4, 2, 3]
    assert (counts.downloads, counts.synchronizations) == (0, 0)


@each
def test_corners_must_be_finite_on_a_gpu(cuda, pool):
    with gg.guard(cuda):
        x = tensor(normal(2, 4, 6, 8))
        for bad in (np.nan, np.inf):
            with pytest.raises(OutOfRangeError, match="infinite or NaN"):
                pool(x, tensor(np.where(ROIS == 30, bad, ROIS), [2, 4])).numpy()


@pytest.mark.parametrize("name", ["align", "position", "precise"])
def test_derivatives_on_a_gpu(cuda, name):
    with gg.guard(cuda):
        check_derivatives(next(sample for sample in SMOOTH if sample.name == name))


@pytest.mark.parametrize("name", ["adaptive", "by position", "precise", "deformable"])
def test_a_compiled_model_follows_its_corners(cuda, name):
    with gg.guard(cuda):
        x, net = tensor(normal(1, 4, 6, 8)), Net(lambda net, *xs: POOLS[name](*xs))
        compiled = gg.compile(gg.trace(net, [x, tensor(ROIS)])[1])
        for rois in (tensor(ROIS * scale) for scale in (1, 0.5, 0.8)):
            assert_close(compiled(x, rois).numpy(), POOLS[name](x, rois).numpy())


def test_a_gpu_refuses_too_many_samples(cuda):
    with gg.guard(cuda), pytest.raises(OutOfRangeError, match="4096 samples"):
        L.roi_align(tensor(normal(1, 4, 6, 8)), tensor([[0, 0, 5000, 3]])).numpy()


def test_the_first_maximum_or_nan_wins(place):
    backend = place._backend
    image = np.random.RandomState(0).randint(3, size=(5, 7, 3)).astype(np.float32)
    image[2, 3:5, 1] = np.nan
    boxes = list(itertools.product((0, 2), (0, 3), (0, 1, 3), (0, 4)))
    expected = np.full((len(boxes), 3), -1)
    for row, (top, left, tall, wide) in zip(expected, boxes, strict=True):
        if tall and wide:
            best = image[top : top + tall, left : left + wide].reshape(-1, 3).argmax(0)
            row[:] = (top + best // wide) * 7 + left + best % wide
    windows = np.int64([(top * 7 + left, tall, wide) for top, left, tall, wide in boxes])
    found = backend.region_argmax(*map(backend.from_host, (image.reshape(35, 3), windows)), 7)
    assert backend.to_host(found).tolist() == expected.tolist()


@each
def test_float16_pools_large_regions_as_float32_does(on_cpu, pool):
    x = normal(1, 4, 8, 700).astype("float16")
    rois = np.float16([[1001, 1, 1397, 13], [3, 2, 1203, 401], [1300, 2, 1311, 9]])
    half, single = (
        pool(tensor(x, dtype=dtype), tensor(rois, [3], dtype)).numpy() for dtype in ("f2", "f4")
    )
    assert half.dtype == np.float16
    np.testing.assert_allclose(half, single, rtol=0, atol=0.004 * np.abs(single).max())
