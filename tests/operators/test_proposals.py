"""Proposals on a GPU, against the CPU, which tests/paddle/scenarios/regions.py holds to Paddle."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import DTypeError
from gpugraph.fluid import layers as L
from gpugraph.ops.detection import proposals, suppression
from tests.operators.test_detection import tensor
from tests.support import normal

#: The last image is too small for any proposal.
INFO = np.float32([[400, 480, 1.25], [360, 300, 0.8], [2, 2, 1]])
LIMITS = {"pre_nms_topN": 300, "post_nms_topN": 40, "nms_thresh": 0.6, "min_size": 9.0, "eta": 1.0}


def proposed(formula=proposals.generate_proposals, info=INFO, dtype="float32", **changes):
    random = np.random.default_rng(0)
    scores = tensor(random.integers(0, 200, (3, 3, 11, 12)) / 256, dtype=dtype)
    deltas = tensor(random.integers(-8, 8, (3, 12, 11, 12)) / 8, dtype=dtype)
    anchors = L.anchor_generator(scores, [320.0], [0.5, 1.0, 2.0], [0.5] * 4, [32.0, 32.0])
    return formula(scores, deltas, tensor(info, dtype=dtype), *anchors, **LIMITS | changes)


def distributed():
    parts, restore, counts = proposals.distribute_fpn_proposals(
        proposed()[0], min_level=1, max_level=7, refer_level=4, refer_scale=100
    )
    return [*parts, restore, *counts]


def collected():
    rois, scores, _ = zip(proposed(), proposed(nms_thresh=0.3), strict=True)
    return proposals.collect_fpn_proposals(rois, scores, post_nms_topN=50)


WORK = {
    "generate": proposed,
    "adaptive": lambda: proposed(nms_thresh=0.9, eta=0.95, pre_nms_topN=0, post_nms_topN=0),
    "unsuppressed": lambda: proposed(nms_thresh=0.0),
    "none": lambda: proposed(min_size=5000.0),
    "v2": lambda: proposed(proposals.generate_proposals_v2, INFO[:, :2], pixel_offset=False),
    "distribute": distributed,
    "collect": collected,
    "nms": lambda: [suppression.nms(L.round(proposed()[0] / 99), iou_threshold=0.4)],
    "where": lambda: [L.where(tensor(normal(7, 5, 9)) > 0.5), L.where(tensor(normal(3, 2)) > 9)],
}
each = pytest.mark.parametrize("work", WORK.values(), ids=WORK)


def results(work, place):
    with gg.guard(place):
        return [(x.numpy(), x.value().get_tensor().lod()) for x in work()]


@each
def test_a_gpu_finds_the_same(cuda, work):
    pairs = zip(results(work, cuda), results(work, gg.CPUPlace()), strict=True)
    for (found, lod), (expected, expected_lod) in pairs:
        assert (found.dtype, found.shape, lod) == (expected.dtype, expected.shape, expected_lod)
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)


@each
def test_only_counts_leave_the_gpu(emulated_device, monkeypatch, work):
    work()  # the self-check reads its own results
    download, read = emulated_device.download, []

    def noting(source, target):
        read.append(target)
        download(source, target)

    monkeypatch.setattr(emulated_device, "download", noting)
    work()
    assert 1 <= len(read) <= 3
    assert all(x.dtype == np.int64 and x.size <= 7 * len(INFO) for x in read)


def test_a_region_whose_side_is_a_power_of_two_is_on_that_level(place):
    sides = np.repeat(2.0 ** np.arange(1, 20), 2) * np.tile([0.999, 1], 19)
    rois = tensor(sides[:, None] * [0, 0, 1, 1])
    levels = {"min_level": 0, "max_level": 19, "refer_level": 0, "refer_scale": 1}
    parts = proposals.distribute_fpn_proposals(rois, **levels, pixel_offset=False)[0]
    assert [x.shape[0] for x in parts] == [1, *[2] * 18, 1]


def test_levels_of_two_dtypes_are_refused(on_cpu):
    rois, scores, _ = zip(proposed(), proposed(dtype="float16"), strict=True)
    with pytest.raises(DTypeError, match=r"MultiLevelRois\[1\]"):
        proposals.collect_fpn_proposals(rois, scores, post_nms_topN=5)


def test_areas_beyond_float16_still_give_overlaps(place):
    boxes = tensor([[0, 0, 400, 400], [0, 0, 400, 200], [0, 0, 400, 380]], dtype="float16")
    assert L.iou_similarity(boxes[:1], boxes[:2]).numpy().tolist() == [[1, 0.5]]
    assert suppression.nms(boxes, iou_threshold=0.6).numpy().tolist() == [0, 1]
    scores = tensor([[[0.75, 0.5, 0.25]]], dtype="float16")
    found = L.multiclass_nms(L.unsqueeze(boxes, [0]), scores, 0.1, 3, 3, 0.6, background_label=-1)
    assert found.numpy()[:, 1].tolist() == [0.75, 0.5]
    assert proposed(dtype="float16")[2].numpy().tolist() == proposed()[2].numpy().tolist()
