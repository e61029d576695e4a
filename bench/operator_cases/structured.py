"""Detection, and sequences with a LoD."""

import numpy as np

from bench.operator_cases.sizing import Sequences, chances, filled, fixed, like
from tests.operators.samples.detection import boxes, quadrilaterals
from tests.operators.samples.record import (
    Input,
    Sample,
    between,
    exactly,
    function,
    real,
    whole,
)

ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
IMAGE, INFO = fixed(1, 3, 300, 300), filled([800, 800, 1], 2, 3, dtype="float32")
FEATURES = real(2, 256, 38, 50)
REGIONS = Sequences(boxes(256, scale=600), [128, 128])
#: Paddle has no gradient of `prroi_pool` without that of its regions.
MOVABLE = Input(REGIONS.shape, REGIONS.draw)
TRUTH = Sequences(boxes(20, scale=800), [10, 10])
CLASSES = Sequences(whole(1, 81, 20, 1, dtype="int32"), [10, 10])
CROWD = Sequences(whole(0, 1, 20, 1, dtype="int32"), [10, 10])
PROPOSALS, PRIORS = Sequences(boxes(2000, scale=800), [1000, 1000]), boxes(1917)
PYRAMID = boxes(20_000, scale=800), chances(20_000, 4)
LIMITS = {"score_threshold": 0.05, "nms_top_k": 400, "keep_top_k": 100}
BINS = {"pooled_height": 7, "pooled_width": 7, "spatial_scale": 1 / 16}


def true_boxes(random, shape):
    """Ten to an image, and then padding."""
    return random.uniform(0.05, 0.9, shape) * (np.arange(shape[1]) < 10)[:, None]


DETECTION = [
    *(
        function(
            "yolov3_loss",
            real(8, 255, n, n),
            Input((8, 50, 4), true_boxes, constant=True),
            whole(0, 80, 8, 50, dtype="int32"),
            case=f"at {n}",
            anchors=ANCHORS,
            anchor_mask=mask,
            class_num=80,
            ignore_thresh=0.7,
            downsample_ratio=416 // n,
        )
        for n, mask in ((13, [6, 7, 8]), (52, [0, 1, 2]))
    ),
    function(
        "yolo_box",
        fixed(1, 255, 52, 52),
        filled(416, 1, 2, dtype="int32"),
        anchors=ANCHORS[:6],
        class_num=80,
        conf_thresh=0.01,
        downsample_ratio=8,
    ),
    function("multiclass_nms", boxes(1, 10_647), chances(1, 80, 10_647, power=200), **LIMITS),
    function(
        "matrix_nms",
        boxes(1, 10_647),
        chances(1, 80, 10_647, power=200),
        post_threshold=0.05,
        **LIMITS,
    ),
    function("locality_aware_nms", quadrilaterals(1, 500), chances(1, 1, 500), **LIMITS),
    function(
        "detection_output", fixed(1, 1917, 4), fixed(1, 1917, 21, scale=3), PRIORS, chances(1917, 4)
    ),
    Sample(
        "retinanet_detection_output",
        lambda F, a, b, c, d, e, f, info: F.layers.retinanet_detection_output(
            [a, b], [c, d], [e, f], info
        ),
        *(fixed(2, n, 4, scale=0.3) for n in (4000, 1000)),
        *(chances(2, n, 80, power=200) for n in (4000, 1000)),
        *(boxes(n, scale=800) for n in (4000, 1000)),
        INFO,
    ),
    function("iou_similarity", boxes(100), boxes(5000)),
    function("box_coder", PRIORS, between(0.1, 1, 1917, 4, constant=True), boxes(50)),
    like("box_coder decode", PRIORS, chances(1917, 4), fixed(32, 1917, 4)),
    like(
        "box_decoder_and_assign", boxes(512, scale=600), chances(4), fixed(512, 324), fixed(512, 81)
    ),
    like("anchor_generator", fixed(1, 8, 100, 152)),
    like("prior_box", fixed(1, 8, 38, 38), IMAGE),
    like("density_prior_box", fixed(1, 8, 38, 38), IMAGE),
    function("box_clip", PROPOSALS, INFO),
    function("roi_pool", FEATURES, REGIONS, **BINS),
    function("roi_align", FEATURES, REGIONS, **BINS),
    function("roi_align", FEATURES, REGIONS, case="of 2 samples", sampling_ratio=2, **BINS),
    function("prroi_pool", real(2, 16, 38, 50), Sequences(MOVABLE, [128, 128]), **BINS),
    function("psroi_pool", real(2, 490, 38, 50), REGIONS, output_channels=10, **BINS),
    function(
        "deformable_roi_pooling",
        real(2, 32, 38, 50),
        REGIONS,
        real(256, 2, 7, 7),
        part_size=[7, 7],
        sample_per_part=2,
        **BINS,
    ),
    Sample(
        "roi_perspective_transform",
        lambda F, x, rois: F.layers.roi_perspective_transform(x, rois, 8, 32, 5.0)[0],
        fixed(2, 32, 38, 50),  # Paddle's gradient would take ten seconds
        Sequences(quadrilaterals(32), [16, 16]),
    ),
    function(
        "generate_proposals",
        chances(2, 15, 38, 50),
        fixed(2, 60, 38, 50, scale=0.3),
        INFO,
        boxes(38, 50, 15, scale=800),
        filled(1, 38, 50, 15, 4, dtype="float32"),
        nms_thresh=0.7,
    ),
    function(
        "distribute_fpn_proposals",
        PROPOSALS,
        min_level=2,
        max_level=5,
        refer_level=4,
        refer_scale=224,
    ),
    Sample(
        "collect_fpn_proposals",
        lambda F, *xs: F.layers.collect_fpn_proposals(list(xs[:4]), list(xs[4:]), 2, 5, 2000),
        *[PROPOSALS] * 4,
        *[Sequences(chances(2000, 1), [1000, 1000])] * 4,
    ),
    function(
        "bipartite_match",
        Sequences(chances(80, 1917), [10] * 8),
        match_type="per_prediction",
        dist_threshold=0.5,
    ),
    function(
        "target_assign",
        Sequences(fixed(80, 1917, 4), [10] * 8),
        whole(-1, 10, 8, 1917, dtype="int32"),
        mismatch_value=0,
    ),
    function(
        "ssd_loss",
        real(8, 1917, 4),
        real(8, 1917, 21),
        Sequences(boxes(80), [10] * 8),
        Sequences(whole(1, 21, 80, 1, dtype="int32"), [10] * 8),
        PRIORS,
        between(0.1, 0.3, 1917, 4, constant=True),
    ),
    function(
        "rpn_target_assign",
        fixed(2, 20_000, 4),
        fixed(2, 20_000, 1),
        *PYRAMID,
        TRUTH,
        CROWD,
        INFO,
        use_random=False,
    ),
    function(
        "retinanet_target_assign",
        fixed(2, 20_000, 4),
        fixed(2, 20_000, 80),
        *PYRAMID,
        TRUTH,
        CLASSES,
        CROWD,
        INFO,
        num_classes=80,
    ),
    function(
        "generate_proposal_labels",
        PROPOSALS,
        CLASSES,
        CROWD,
        TRUTH,
        INFO,
        class_nums=81,
        use_random=False,
    ),
]

LENGTHS = np.random.RandomState(0).randint(10, 120, 128)


def words(width, make=real, **options):
    return Sequences(make(int(LENGTHS.sum()), width, **options), LENGTHS)


def tokens(classes):
    return Sequences(whole(0, classes, int(LENGTHS.sum()), 1), LENGTHS)


WORDS, GUIDE = words(128), words(1, fixed)
SEQUENCES = [
    *(
        function("sequence_pool", WORDS, case=how, pool_type=how)
        for how in ("sum", "average", "max", "last")
    ),
    function("sequence_softmax", words(1)),
    function("sequence_conv", WORDS, num_filters=128),
    function("sequence_reverse", WORDS),
    function("sequence_reshape", WORDS, new_dim=64),
    function("sequence_expand", real(128, 128), GUIDE),
    function("sequence_expand_as", real(128, 128), GUIDE),
    function("sequence_slice", WORDS, filled(2, 128, 1), filled(8, 128, 1)),
    function("sequence_pad", WORDS, fixed(1)),
    function("sequence_enumerate", tokens(1000), win_size=3),
    function("sequence_scatter", real(128, 1000), tokens(1000), words(1)),
    function("row_conv", WORDS, case="of sequences", future_context_size=4),
    function("lod_reset", WORDS, GUIDE),
    Sample("sequence_concat", lambda F, *xs: F.layers.sequence_concat(list(xs)), WORDS, WORDS),
    Sample(
        "sequence_unpad",
        lambda F, x, n: F.layers.sequence_unpad(x, n),
        real(128, 120, 128),
        Sequences(exactly(LENGTHS, "int64")),
    ),
    function("im2sequence", Sequences(real(8, 128, 6, 64)), filter_size=[6, 1]),
    Sample("dynamic_lstm", lambda F, x: F.layers.dynamic_lstm(x, 256)[0], words(256)),
    Sample("dynamic_lstmp", lambda F, x: F.layers.dynamic_lstmp(x, 256, 32)[0], words(256)),
    function("dynamic_gru", words(192), size=64),
]

#: At a size that is a multiple of 8, Paddle's gradient is zero for three of the four gates.
WRONG_GRADIENTS = {"dynamic_lstm", "dynamic_lstmp"}
#: On several threads, Paddle's results differ from call to call.
RACES = {"density_prior_box"}
