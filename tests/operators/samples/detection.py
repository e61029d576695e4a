"""Detection operators whose inputs need no LoD. Those that do are scenarios, in `regions`."""

import numpy as np

from tests.operators.samples.record import Input, N, Sample, between, exactly, function, real, whole

#: Tested by tests/paddle/scenarios/regions.py, and the last two by tests/files/test_detectors.py.
UNSAMPLED = """bipartite_match box_clip collect_fpn_proposals deformable_psroi_pooling
    distribute_fpn_proposals generate_mask_labels generate_proposal_labels generate_proposals
    lod_reset mine_hard_examples prroi_pool psroi_pool retinanet_target_assign roi_align
    roi_perspective_transform roi_pool rpn_target_assign sequence_expand target_assign
    detection_map generate_proposals_v2 nms""".split()  # noqa: SIM905


def boxes(*shape, scale=1.0):
    def draw(random, shape):
        low = random.uniform(0, 0.5, (*shape[:-1], 2))
        return scale * np.concatenate([low, low + random.uniform(0.1, 0.5, low.shape)], -1)

    return Input((*shape, 4), draw, constant=True)


def quadrilaterals(*shape):
    def draw(random, shape):
        corners = np.array([0, 0, 4, 0, 4, 2, 0, 2]) + random.uniform(-0.6, 0.6, shape)
        return corners + np.tile(random.uniform(0, 2.5, (*shape[:-1], 2)), 4)

    return Input((*shape, 8), draw, constant=True)


def truths(random, shape):
    """Centres in distinct cells of a grid of 4, and sizes; the third box is padding."""
    found = random.uniform(0, 1, shape)
    found[..., 0] = (found[..., 0] + np.array([0, 3, 0, 1, 2])) / 4
    found[..., 2:] = 0.05 + 0.8 * found[..., 2:]
    found[:, 2] = 0
    return found


def yolo(case, *more, x=None, **arguments):
    anchors = [4, 6, 10, 8, 12, 22, 24, 14, 26, 28]
    return Sample(
        "yolov3_loss " + case,
        lambda F, x, box, label, score=None: F.layers.yolov3_loss(
            x, box, label, anchors, class_num=3, downsample_ratio=8, gt_score=score, **arguments
        ),
        x or real(N, 8 * len(arguments["anchor_mask"]), 4, 4),
        Input((N, 5, 4), truths, constant=True),
        whole(0, 3, N, 5, dtype="int32"),
        *more,
    )


def retinanet(F, first, second, near, far, small, large, info):
    return F.layers.retinanet_detection_output(
        [first, second], [near, far], [small, large], info, 0.4, 9, 11, 0.35
    )


MAP, IMAGE = real(N, 1, 3, 4, constant=True), real(N, 1, 20, 30, constant=True)
DENSE = {"densities": [3, 1], "fixed_sizes": [4.0, 7.0], "fixed_ratios": [1.0, 2.0]}
LIMITS = {"score_threshold": 0.2, "nms_top_k": 9, "keep_top_k": 6}
SSD = real(N, 9, 4, constant=True), real(N, 9, 3, constant=True), boxes(9)
VARIANCES = between(0.1, 0.3, 9, 4, constant=True)

SAMPLES = [
    yolo("plain", anchor_mask=[0, 1, 2, 3, 4], ignore_thresh=0.7),
    yolo(
        "mixed up",
        between(0.2, 1, N, 5, constant=True),
        anchor_mask=[3, 2],
        ignore_thresh=0.25,
        use_label_smooth=False,
        scale_x_y=1.2,
    ),
    function(
        "sigmoid_focal_loss", real(N, 4), whole(-1, 5, N, 1, dtype="int32"), exactly([3], "int32")
    ),
    function(
        "sigmoid_focal_loss",
        real(6, 2, scale=4),
        exactly([[-1], [0], [1], [2], [2], [0]], "int32"),
        exactly([0], "int32"),
        case="no positives",
        gamma=1.5,
        alpha=0.6,
    ),
    function("iou_similarity", boxes(N), boxes(5)),
    function(
        "iou_similarity", boxes(N, scale=6), boxes(7, scale=6), case="pixels", box_normalized=False
    ),
    function("polygon_box_transform", real(N, 4, 2, 3, constant=True)),
    function(
        "anchor_generator", MAP, anchor_sizes=[32, 50.0], aspect_ratios=[0.5, 1, 2], stride=[16, 16]
    ),
    function(
        "anchor_generator",
        MAP,
        case="uneven",
        anchor_sizes=20,
        aspect_ratios=2.5,
        variance=[1.0, 2.0, 3.0, 4.0],
        stride=[5.0, 9.0],
        offset=0.2,
    ),
    function("density_prior_box", MAP, IMAGE, **DENSE),
    function(
        "density_prior_box",
        MAP,
        IMAGE,
        case="stepped",
        clip=True,
        steps=[9.0, 6.0],
        offset=0.3,
        flatten_to_2d=True,
        variance=[1.0, 2.0, 3.0, 4.0],
        **DENSE,
    ),
    function(
        "box_decoder_and_assign",
        boxes(N, scale=30),
        exactly([0.1, 0.2, 0.5, 0.7], constant=True),
        real(N, 12, constant=True),
        real(N, 3, scale=2, constant=True),
        box_clip=0.4,
    ),
    function("detection_output", *SSD, VARIANCES),
    function(
        "detection_output",
        *SSD,
        VARIANCES,
        case="indexed",
        nms_threshold=0.2,
        return_index=True,
        **LIMITS,
    ),
    function(
        "multiclass_nms",
        quadrilaterals(N, 10),
        between(0, 1, N, 3, 10, constant=True),
        case="of quadrilaterals",
        normalized=False,
        **LIMITS,
    ),
    *(
        function(
            "locality_aware_nms",
            shapes,
            between(0, 1, N, 1, 12, constant=True),
            case=case,
            **dict(LIMITS, **options),
        )
        for case, shapes, options in (
            ("of quadrilaterals", quadrilaterals(N, 12), {"nms_threshold": 0.4}),
            ("of boxes", boxes(N, 12), {"nms_threshold": 0.2}),
            (
                "in pixels",
                boxes(N, 12, scale=4),
                {"normalized": False, "nms_threshold": 0.6, "nms_eta": 0.7},
            ),
            ("of nothing", boxes(N, 12), {"background_label": 0}),
        )
    ),
    Sample(
        "retinanet_detection_output",
        retinanet,
        real(N, 8, 4, scale=0.3, constant=True),
        real(N, 2, 4, scale=0.3, constant=True),
        between(0, 1, N, 8, 3, constant=True),
        between(0, 1, N, 2, 3, constant=True),
        boxes(8, scale=40),
        boxes(2, scale=60),
        Input((N, 3), lambda r, shape: r.uniform([25, 25, 0.5], [40, 40, 2], shape), constant=True),
    ),
]
