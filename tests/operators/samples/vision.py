"""The operators that exported classifiers, detectors and text recognisers use."""

import numpy as np

from .record import Input, N, Sample, between, function, operator, real, whole

IMAGE, CHANNELS = real(N, 4, 5, 6), real(4)
FIXED = real(N, 4, 5, 6, constant=True)
SCORES = between(0, 1, N, 3, 12, constant=True)
LIMITS = {"score_threshold": 0.2, "nms_top_k": 8, "keep_top_k": 9}


def boxes(*shape, scale=1.0):
    def draw(random, shape):
        low = random.uniform(0, 0.5, (*shape, 2))
        return scale * np.concatenate([low, low + random.uniform(0.2, 0.5, low.shape)], -1)

    return Input(shape, draw, constant=True)


def sizes_as_tensors(F, x):
    def size(n):
        return F.layers.fill_constant([1], "int32", n)

    batch = F.layers.slice(F.layers.shape(x), [0], [0], [1])
    bounds = {"Input": x, "StartsTensorList": [size(1)], "EndsTensor": size(3)}
    flags = {"infer_flags": [-1]} if F.__name__.startswith("paddle") else {}
    return [
        *operator(F, "reshape2", {"X": x, "ShapeTensor": [batch, size(-1)]}, unused=["XShape"]),
        *operator(F, "fill_constant", {"ShapeTensor": F.layers.shape(x)}, value=2.0),
        *operator(F, "slice", bounds, axes=[2], starts=[0], ends=[1], **flags),
        *operator(F, "nearest_interp", {"X": x, "SizeTensor": [size(3), size(7)]}),
    ]


def normalised(type, unused, **attrs):
    def call(F, x, scale, bias):
        return operator(F, type, {"X": x, "Scale": scale, "Bias": bias}, ["Y"], unused, **attrs)

    return call


def prelu(mode, *shape):
    def call(F, x, alpha):
        return operator(F, "prelu", {"X": x, "Alpha": alpha}, mode=mode)

    return Sample("prelu " + mode, call, IMAGE, real(*shape))


def constants(F, x):
    (values,) = operator(F, "assign_value", {}, shape=[2, 1], dtype=3, int64_values=[2**40, -1])
    counts = [F.layers.range(7, -2, -3, "int32"), F.layers.range(0, 1, 0.1, "float32")]
    return [F.layers.shape(x), values, *counts]


def deformable(F, x, offset, mask, weight):
    inputs = {"Input": x, "Offset": offset, "Mask": mask, "Filter": weight}
    settings = {"strides": [2, 1], "paddings": [1, 0], "dilations": [1, 2], "im2col_step": 1}
    return operator(
        F, "deformable_conv", inputs, ["Output"], groups=2, deformable_groups=2, **settings
    )


SAMPLES = [
    Sample(
        "deformable_conv", deformable, IMAGE, real(N, 24, 3, 4), real(N, 12, 3, 4), real(6, 2, 3, 2)
    ),
    function("grid_sampler", IMAGE, between(-1.3, 1.3, N, 5, 6, 2)),
    function("affine_channel", IMAGE, CHANNELS, CHANNELS),
    function(
        "affine_channel", real(N, 2, 3, 4), CHANNELS, CHANNELS, case="any", data_layout="AnyLayout"
    ),
    function("resize_nearest", IMAGE, scale=2, align_corners=False),
    function("resize_nearest", IMAGE, case="corners", out_shape=[9, 4]),
    function(
        "resize_nearest", IMAGE, case="last", scale=1.7, align_corners=False, data_format="NHWC"
    ),
    function("resize_bilinear", IMAGE, out_shape=[8, 4]),
    function("resize_bilinear", IMAGE, case="edges", scale=1.5, align_corners=False),
    function(
        "resize_bilinear",
        IMAGE,
        case="centres",
        out_shape=[1, 13],
        align_corners=False,
        align_mode=0,
    ),
    function("pad2d", IMAGE, paddings=[1, 0, 2, 3], pad_value=0.5),
    function("pad2d", IMAGE, case="reflect", paddings=[1, 4, 2, 0], mode="reflect"),
    function("pad2d", IMAGE, case="edge", paddings=[0, 2, 3, 1], mode="edge", data_format="NHWC"),
    function("lrn", IMAGE, n=3, alpha=0.3),
    function("lrn", IMAGE, case="last", k=2.0, alpha=0.1, data_format="NHWC"),
    # Paddle shuffles the gradient again, instead of back.
    function("shuffle_channel", real(N, 6, 2, 3), group=2, paddle_gradient=False),
    function("pixel_shuffle", real(N, 8, 2, 3), upscale_factor=2),
    function("expand_as", real(N, 1, 2), real(N, 3, 4, constant=True)),
    function("gather_nd", real(3, 4, 2), whole(0, 3, N, 2)),
    function("mish", real(N, 7, scale=4.0)),
    function("cumsum", real(N, 7)),
    function("cumsum", IMAGE, case="back", axis=2, exclusive=True, reverse=True),
    function("prelu", IMAGE, mode="channel"),
    prelu("all", 1),
    prelu("channel", 1, 4, 1, 1),
    prelu("element", 1, 4, 5, 6),
    Sample(
        "group_norm",
        normalised("group_norm", ["Mean", "Variance"], groups=2),
        IMAGE,
        CHANNELS,
        CHANNELS,
    ),
    Sample(
        "instance_norm",
        normalised("instance_norm", ["SavedMean", "SavedVariance"]),
        IMAGE,
        CHANNELS,
        CHANNELS,
    ),
    Sample(
        "where",
        lambda F, c, x, y: operator(F, "where", {"Condition": c, "X": x, "Y": y}),
        whole(0, 2, N, 4, dtype="bool"),
        real(N, 4),
        real(N, 4),
    ),
    Sample("shape, range and assign_value", constants, FIXED),
    Sample("sizes as tensors", sizes_as_tensors, FIXED),
    function(
        "yolo_box",
        real(N, 14, 3, 3, constant=True),
        whole(40, 90, N, 2, dtype="int32"),
        anchors=[10, 13, 30, 16],
        class_num=2,
        conf_thresh=0.4,
        downsample_ratio=8,
        scale_x_y=1.2,
    ),
    function(
        "yolo_box",
        real(N, 7, 2, 2, constant=True),
        whole(40, 90, N, 2, dtype="int32"),
        case="unclipped",
        anchors=[50, 43],
        class_num=2,
        conf_thresh=0.01,
        downsample_ratio=32,
        clip_bbox=False,
    ),
    function(
        "prior_box",
        FIXED,
        real(N, 1, 20, 18, constant=True),
        min_sizes=[4.0, 7.0],
        max_sizes=[6.0, 9.0],
        aspect_ratios=[2.0, 1.0],
        flip=True,
        clip=True,
    ),
    function(
        "prior_box",
        FIXED,
        FIXED,
        case="ordered",
        min_sizes=[2.0],
        max_sizes=[3.0],
        aspect_ratios=[3.0],
        steps=[2.0, 3.0],
        min_max_aspect_ratios_order=True,
    ),
    function("box_coder", boxes(5), between(0.1, 1, 5, 4, constant=True), boxes(N)),
    function(
        "box_coder",
        boxes(5, scale=30),
        between(0.1, 1, 5, 4, constant=True),
        real(N, 5, 4, constant=True),
        case="decode",
        code_type="decode_center_size",
        box_normalized=False,
    ),
    Sample(
        "box_coder by rows",
        lambda F, priors, x: F.layers.box_coder(
            priors, [0.1, 0.1, 0.2, 0.2], x, "decode_center_size", axis=1
        ),
        boxes(N),
        real(N, 2, 4, constant=True),
    ),
    function("multiclass_nms", boxes(N, 12), SCORES, **LIMITS),
    function(
        "multiclass_nms",
        boxes(N, 12, scale=9),
        SCORES,
        case="pixels",
        normalized=False,
        nms_threshold=0.7,
        nms_eta=0.8,
        background_label=-1,
        **LIMITS,
    ),
    function(
        "multiclass_nms",
        boxes(N, 12),
        SCORES,
        case="nothing",
        score_threshold=2.0,
        nms_top_k=-1,
        keep_top_k=-1,
    ),
    Sample(
        "multiclass_nms2",
        lambda F, b, s: operator(
            F, "multiclass_nms2", {"BBoxes": b, "Scores": s}, ["Out", "Index"], **LIMITS
        ),
        boxes(N, 12),
        SCORES,
    ),
    function("matrix_nms", boxes(N, 12), SCORES, post_threshold=0.3, return_index=True, **LIMITS),
    function(
        "matrix_nms",
        boxes(N, 12),
        SCORES,
        case="gaussian",
        post_threshold=0.1,
        use_gaussian=True,
        **LIMITS,
    ),
]
