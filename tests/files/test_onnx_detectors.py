"""The ends of detectors in ONNX Runtime, at sizes and counts that they were not built for."""

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.errors import UnsupportedOperatorError
from gpugraph.fluid import layers as L
from gpugraph.graph.program import frozen
from gpugraph.ops.detection import proposals, roi_pooling, suppression
from tests.files.onnx_runtime import Exported
from tests.support import normal


@pytest.fixture
def export(tmp_path):
    def export(function, **shapes):
        """Inputs whose name is `counts` are integers."""
        with fluid.program_guard(main := fluid.Program(), fluid.Program()):
            types = {name: "int32" if name == "counts" else "float32" for name in shapes}
            outputs = function(*(fluid.data(n, shape, types[n]) for n, shape in shapes.items()))
        return Exported(frozen(main._prune(list(outputs))), tmp_path / "m.onnx")

    return export


def boxes_of(*shape, seed=0):
    """Whole corners, so that some boxes are equal, and some empty or inverted."""
    random = np.random.default_rng(seed)
    low = random.integers(-4, 24, (*shape, 2))
    return np.concatenate([low, low + random.integers(-1, 20, (*shape, 2))], -1).astype("float32")


def chances(*shape):
    """With ties."""
    return (np.random.default_rng(1).integers(0, 60, shape) / 60).astype("float32")


LIMITS = [
    {"nms_top_k": -1, "keep_top_k": -1, "normalized": False, "background_label": -1},
    {"nms_top_k": 12, "keep_top_k": 7, "normalized": True, "background_label": 1},
]
KINDS = {
    "greedy": (suppression.multiclass_nms2, {"nms_threshold": 0.3}),
    "shrinking": (suppression.multiclass_nms2, {"nms_threshold": 0.7, "nms_eta": 0.8}),
    "linear": (suppression.matrix_nms, {"post_threshold": 0.25}),
    "gaussian": (suppression.matrix_nms, {"post_threshold": 0.25, "use_gaussian": True}),
}


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize(("suppress", "options"), KINDS.values(), ids=KINDS)
def test_shared_boxes(export, suppress, options, limits):
    model = export(
        lambda *xs: suppress(*xs, score_threshold=0.2, **options, **limits),
        boxes=[-1, -1, 4],
        scores=[-1, 3, -1],
    )
    for batch, count, present in ((1, 40, [1]), (3, 25, [1, 0, 1]), (2, 9, [0, 0]), (1, 1, [1])):
        scores = chances(batch, 3, count) * np.float32(present)[:, None, None]
        model.compare(boxes_of(batch, count), scores)
    model.compare(boxes_of(2, 0), chances(2, 3, 0))


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("suppress", [suppression.multiclass_nms, suppression.multiclass_nms2])
def test_boxes_for_each_class(export, suppress, limits):
    def detect(boxes, scores, counts):
        found = suppress(L.lod_reset(boxes, counts), scores, score_threshold=0.2, **limits)
        return found if isinstance(found, list | tuple) else [found]

    model = export(detect, boxes=[-1, 3, 4], scores=[-1, 3], counts=[-1])
    for starts in ([0, 30], [0, 20, 20, 45], [0, 5, 5], [0, 0, 0]):
        for level in (1, 0):
            rows = starts[-1]
            model.compare(boxes_of(rows, 3), chances(rows, 3) * level, np.int32(starts))


def test_one_class(export):
    model = export(lambda x: [suppression.nms(x, iou_threshold=0.2)], boxes=[-1, 4])
    for count in (50, 1, 0):
        model.compare(boxes_of(count))


POOLS = {"spatial_scale": 0.5, "pooled_height": 2, "pooled_width": 3}


def test_region_pooling(export):
    def pool(x, rois, counts):
        aligned = [
            roi_pooling.roi_align(x, rois, None, counts, sampling_ratio=n, aligned=is_so, **POOLS)
            for n in (-1, 2)
            for is_so in (False, True)
        ]
        by_position = roi_pooling.psroi_pool(x, rois, counts, output_channels=2, **POOLS)
        return *aligned, by_position, roi_pooling.roi_pool(x, rois, None, counts, **POOLS)[0]

    model = export(pool, x=[-1, 12, -1, -1], rois=[-1, 4], counts=[-1])
    for counts in ([40], [7, 0, 30], [0, 0]):
        x = normal(len(counts), 12, 9, 11 + len(counts))
        model.compare(x, boxes_of(sum(counts)), np.int32(counts))
    with pytest.raises(Exception, match="is not told which rows belong to which image"):
        model(x, boxes_of(3), np.int32([1, 1]))


def test_regions_without_counts_belong_to_one_image(export):
    model = export(lambda x, rois: [L.roi_align(x, rois, 2, 2)], x=[-1, 2, 8, 8], rois=[-1, 4])
    model.compare(normal(1, 2, 8, 8), boxes_of(5))
    with pytest.raises(Exception, match="roi_align is not told which rows belong to which image"):
        model(normal(2, 2, 8, 8), boxes_of(5))


def test_the_places_of_maxima_are_refused(export):
    with pytest.raises(UnsupportedOperatorError, match=r"roi_pool: .* its output Argmax"):
        export(roi_pooling.roi_pool, x=[1, 2, 8, 8], rois=[-1, 4])


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("options", [(30, 8, 0.6, 3.0, 1.0), (-1, 50, 0.8, 0.0, 0.9)])
def test_two_stages(export, later, options):
    names = ["pre_nms_topN", "post_nms_topN", "nms_thresh", "min_size", "eta"]
    settings = dict(zip(names, options, strict=True))

    def detect(scores, deltas, info):
        levels = []
        for size in (6.0, 20.0):
            anchors = L.anchor_generator(scores, [size], [0.5, 2.0], [1.0] * 4, [4.0, 4.0])
            if later:
                given = scores, deltas, info[:, :2], *anchors
                levels.append(
                    proposals.generate_proposals_v2(*given, pixel_offset=False, **settings)
                )
            else:
                levels.append(
                    proposals.generate_proposals(scores, deltas, info, *anchors, **settings)
                )
        boxes, values, _ = map(list, zip(*levels, strict=True))
        rois, counts = proposals.collect_fpn_proposals(boxes, values, post_nms_topN=25)
        parts, restore, each = proposals.distribute_fpn_proposals(
            rois, min_level=2, max_level=4, refer_level=3, refer_scale=12
        )
        pooled = L.gather(L.concat([L.roi_align(deltas, x, 2, 2, 0.25) for x in parts]), restore)
        scaled = L.box_clip(rois * L.sequence_expand(info[:, 2:], rois), info)
        return *levels[0], rois, counts, *parts, *each, pooled, scaled

    model = export(detect, scores=[-1, 2, -1, -1], deltas=[-1, 8, -1, -1], info=[-1, 3])
    for info, (height, width) in (
        ([[24, 32, 1]], (6, 8)),
        ([[20, 12, 1.5], [1, 1, 1], [17, 9, 0.5]], (5, 3)),
        ([[1, 1, 1]], (1, 1)),
    ):
        batch = len(info)
        deltas = normal(batch, 8, height, width) * 0.3
        model.compare(chances(batch, 2, height, width), deltas, np.float32(info))


@pytest.mark.parametrize("steps", [[0.0, 0.0], [8.0, 6.0]])
def test_prior_boxes_at_any_size(export, steps):
    model = export(
        lambda x, image: L.prior_box(x, image, [8.0], [12.0], [2.0], clip=True, steps=steps),
        x=[-1, 1, -1, -1],
        image=[-1, 1, -1, -1],
    )
    for cells, pixels in (((3, 5), (20, 41)), ((1, 1), (9, 7))):
        model.compare(normal(1, 1, *cells), normal(1, 1, *pixels))
