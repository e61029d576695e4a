"""Tensor functions, layers and losses."""

from bench.operator_cases.sizing import Sequences, chances, fixed, like, raw
from tests.operators.samples import features, layers, sequences, volumes
from tests.operators.samples.record import (
    Input,
    Sample,
    between,
    distribution,
    exactly,
    function,
    real,
    whole,
)


def steps(name, length):
    return Sample(name, lambda F, x: [x[:, i] for i in range(length)], real(32, length, 256))


MAP, SMALL_MAP, VOLUME = real(8, 64, 56, 56), real(8, 256, 14, 14), real(2, 16, 16, 28, 28)
LOGITS, LABELS, TABLE = real(256, 1000), whole(0, 1000, 256, 1), real(10_000, 128)
COLUMN, ROWS, IDS = real(100_000, 1), whole(0, 10_000, 4096), whole(0, 10_000, 100_000, 1)
SEGMENTS, PIXEL_LABELS = real(2, 19, 128, 256), whole(0, 19, 2, 1, 128, 256)
DISTINCT = Input([4096], lambda random, shape: random.permutation(10_000)[:4096], "int64")

DENSE = [
    function("elementwise_add", MAP, real(64), case="of a bias", axis=1),
    function("elementwise_mul", MAP, real(8, 64), case="by channels", axis=0),
    function("elementwise_add", *[whole(0, 99, 256, 1280)] * 2, case="of integers"),
    function("elementwise_floordiv", whole(0, 999, 256, 1280), whole(1, 9, 256, 1280)),
    function("elementwise_mod", whole(0, 999, 256, 1280), whole(1, 9, 256, 1280), case="integers"),
    function("pow", real(256, 1280), case="square", factor=2.0),
    function("cast", whole(0, 9, 256, 1280), case="from integers", dtype="float32"),
    *(
        function("reduce_" + how, MAP, case=case, dim=dim)
        for how in ("sum", "mean", "max")
        for case, dim in (("of channels", 1), ("of pixels", [2, 3]))
    ),
    function("reduce_prod", between(0.99, 1.01, 256, 1280), dim=1),
    function("reduce_sum", real(20_000, 4), case="of corners", dim=1),
    function("softmax", real(20_000, 2), case="of two classes"),
    function("argmax", fixed(256, 1000), axis=1),
    function("argmax", fixed(2, 19, 256, 512), case="of channels", axis=1),
    function("argsort", real(64, 1000)),
    function("topk", fixed(64, 30_000), k=5),
    function("topk", fixed(1, 200_000), case="of many", k=2000),
    function("topk", fixed(4096, 10), case="of few", k=1),
    function("accuracy", fixed(256, 1000), LABELS, k=5),
    function("softmax", SEGMENTS, case="of channels", axis=1),
    function("matmul", real(512, 512), real(512, 512)),
    like("matmul heads", *[real(8, 12, 128, 64)] * 2),
    function("mul", real(256, 16, 64), real(1024, 512)),
    function("addmm", *[real(256, 256)] * 3),
    function("kron", real(32, 32), real(16, 16)),
    function("cross", real(50_000, 3), real(50_000, 3)),
    like("maxout", real(8, 96, 28, 28)),
    function("reshape", MAP, shape=[0, 64, -1]),
    function("transpose", real(8, 128, 12, 64), perm=[0, 2, 1, 3]),
    function("transpose", MAP, case="to channels last", perm=[0, 2, 3, 1]),
    function("expand", real(32, 1, 512), expand_times=[1, 64, 1]),
    function("expand_as", real(32, 1, 512), fixed(32, 64, 512)),
    function("slice", MAP, axes=[1, 2], starts=[0, 4], ends=[32, 52]),
    function("strided_slice", MAP, axes=[2, 3], starts=[0, 0], ends=[56, 56], strides=[2, 2]),
    steps("slices in a loop", 100),
    function("crop", MAP, shape=[8, 64, 48, 48], offsets=[0, 0, 4, 4]),
    function("crop_tensor", MAP, shape=[8, 64, 48, 48], offsets=[0, 0, 4, 4]),
    function("pad_constant_like", fixed(8, 64, 64, 64), MAP),
    function("gather", TABLE, ROWS),
    function("gather_nd", real(32, 128, 256), whole(0, 32, 2048, 2)),
    function("index_select", TABLE, ROWS),
    function("index_sample", LOGITS, whole(0, 1000, 256, 100)),
    function("scatter", fixed(10_000, 128), DISTINCT, real(4096, 128)),
    function("scatter_nd_add", TABLE, whole(0, 10_000, 4096, 1), real(4096, 128)),
    function("scatter_nd", whole(0, 10_000, 4096, 1), real(4096, 128), shape=[10_000, 128]),
    like("multiplex", *[LOGITS] * 3, whole(0, 3, 256, 1, dtype="int32")),
    like("meshgrid", real(64), real(64), real(64)),
    function("one_hot", LABELS, depth=1000),
    Sample("fluid.one_hot", lambda F, x: F.one_hot(x, 19), whole(0, 19, 2, 128, 256)),
    function("unique", whole(0, 10_000, 100_000)),
    function("unique_with_counts", whole(0, 10_000, 100_000)),
    function("diag", fixed(512)),
    function("diag_embed", fixed(64, 64)),
    function("shard_index", IDS, index_num=10_000, nshards=4, shard_id=1),
    like("hash", whole(0, 10_000, 20_000, 2, dtype="int32")),
    like("continuous_value_model True", between(0, 9, 4096, 66), chances(4096, 2)),
    like("similarity_focus axis 1", fixed(8, 16, 32, 32)),
    Sample("eye", lambda F: F.layers.eye(512)),
    Sample("linspace", lambda F: F.layers.linspace(0, 1, 100_000, "float32")),
    Sample("range", lambda F: F.layers.range(0, 100_000, 1, "int64")),
    Sample("fill_constant", lambda F: F.layers.fill_constant([256, 1280], "float32", 2.0)),
    function(
        "fill_constant_batch_size_like", fixed(256, 8), shape=[1, 1280], dtype="float32", value=2
    ),
]

LAYERS = [
    layers.conv("plain", 64, 64, (3, 3), image=(28, 28), padding=1),
    layers.conv("pointwise", 64, 256, (1, 1), image=(28, 28)),
    layers.conv("groups", 128, 128, (3, 3), image=(28, 28), padding=1, groups=32),
    layers.conv("depthwise", 128, 128, (3, 3), image=(28, 28), padding=1, groups=128),
    layers.conv("to colours", 64, 3, (3, 3), image=(64, 64), padding=1),
    layers.conv("over words", 1, 128, (3, 128), image=(50, 128)),
    layers.conv("over sound", 1, 64, (1, 400), image=(1, 4000), stride=160),
    layers.conv("plain", 64, 32, (4, 4), "Conv2DTranspose", (28, 28), stride=2, padding=1),
    layers.conv("depthwise", 64, 64, (4, 4), "Conv2DTranspose", (28, 28), stride=2, groups=64),
    volumes.conv("plain", 16, 16, (3, 3, 3), volume=(8, 14, 14), padding=1),
    volumes.conv("plain", 16, 16, (2, 2, 2), "Conv3DTranspose", (8, 14, 14), stride=2),
    layers.layer(
        "Linear",
        "plain",
        {"input_dim": 768, "output_dim": 768},
        real(256, 768),
        weight=real(768, 768),
        bias=real(768),
    ),
    layers.batch_norm("training", MAP.shape, 64),
    layers.batch_norm("inference", MAP.shape, 64, train=False, paddle_gradient=False),
    layers.layer(
        "LayerNorm",
        "plain",
        {"normalized_shape": 768},
        real(8, 128, 768),
        weight=real(768),
        bias=real(768),
    ),
    layers.layer("Embedding", "plain", {"size": TABLE.shape}, ROWS, weight=TABLE),
    features.spectral("of filters", [256, 256, 3, 3], 0),
    raw("bilinear_tensor_product", "X Y Weight", real(128, 64), real(128, 64), real(32, 64, 64)),
    raw(
        "data_norm",
        "X BatchSize BatchSum BatchSquareSum",
        fixed(1024, 256),
        *[chances(256)] * 3,
        outputs="Y",
        unused="Means Scales",
    ),
    # Paddle takes time in the square of the size for these two, and minutes at the usual one.
    like("instance_norm", real(2, 64, 14, 14), real(64), real(64)),
    like("clip_by_norm", fixed(64, 256)),
    like("prelu channel", MAP, real(1, 64, 1, 1)),
    *(
        function("pool2d", MAP, case=how, pool_size=3, pool_type=how, pool_stride=2, pool_padding=1)
        for how in ("max", "avg")
    ),
    function("pool2d", real(64, 128, 100, 1), case="over words", pool_size=[100, 1]),
    function("pool2d", SMALL_MAP, case="global", pool_type="avg", global_pooling=True),
    *(
        function("adaptive_pool2d", real(2, 256, 65, 65), case=how, pool_size=6, pool_type=how)
        for how in ("max", "avg")
    ),
    function("adaptive_pool2d", SMALL_MAP, case="even", pool_size=7, pool_type="avg"),
    *(
        function("pool3d", VOLUME, case=how, pool_size=2, pool_type=how, pool_stride=2)
        for how in ("max", "avg")
    ),
    function("adaptive_pool3d", VOLUME, pool_size=3, pool_type="avg"),
    volumes.indexed("max_pool2d_with_index", MAP, ksize=[2, 2], strides=[2, 2], paddings=[0, 0]),
    volumes.indexed(
        "max_pool3d_with_index", VOLUME, ksize=[2] * 3, strides=[2] * 3, paddings=[0] * 3
    ),
    function("resize_nearest", SMALL_MAP, scale=2, align_corners=False),
    function("resize_bilinear", real(2, 19, 64, 64), scale=4),
    function("resize_bilinear", real(1, 3, 512, 512), case="of a photo", scale=0.5),
    function("interpolate", real(2, 19, 64, 64), scale=2, resample="BICUBIC"),
    function("resize_trilinear", real(2, 8, 8, 28, 28), scale=2),
    function("grid_sampler", real(4, 32, 64, 64), between(-1.1, 1.1, 4, 64, 64, 2)),
    function("affine_grid", real(8, 2, 3), out_shape=[8, 3, 128, 128]),
    function("unfold", real(4, 32, 28, 28), kernel_sizes=3, paddings=1),
    function("temporal_shift", MAP, seg_num=8),
    function("shuffle_channel", MAP, group=4, paddle_gradient=False),
    function("pixel_shuffle", MAP, upscale_factor=2),
    function("space_to_depth", MAP, blocksize=2),
    function("lrn", real(8, 96, 27, 27)),
    function("pad2d", MAP, case="reflect", paddings=[3] * 4, mode="reflect"),
    raw(
        "deformable_conv",
        "Input Offset Mask Filter",
        real(2, 64, 28, 28),
        real(2, 18, 28, 28),
        real(2, 9, 28, 28),
        real(64, 64, 3, 3),
        outputs="Output",
        paddings=[1, 1],
        im2col_step=1,
    ),
    like("deformable_conv_v1", real(2, 64, 28, 28), real(2, 18, 26, 26), real(64, 64, 3, 3)),
    like("scaled_dot_product_attention", *[real(32, 128, 64)] * 3),
]

TAGS, TIMES = whole(0, 20, 32, 50, 1), whole(25, 51, 32)
LOSSES = [
    function("cross_entropy", distribution(256, 1000), LABELS),
    function("softmax_with_cross_entropy", LOGITS, LABELS),
    function("softmax_with_cross_entropy", SEGMENTS, PIXEL_LABELS, case="of pixels", axis=1),
    like("softmax_with_cross_entropy soft", LOGITS, distribution(256, 1000, constant=True)),
    like("npair_loss", *[real(256, 128, scale=0.1)] * 2, whole(0, 50, 256)),
    function("bpr_loss", LOGITS, LABELS),
    function("label_smooth", distribution(256, 1000)),
    function("dice_loss", distribution(4, 16_384, 4), whole(0, 4, 4, 16_384, 1)),
    function("log_loss", between(0, 1, 100_000, 1), chances(100_000, 1)),
    function("rank_loss", chances(100_000, 1), COLUMN, COLUMN),
    function("margin_rank_loss", fixed(100_000, 1), COLUMN, COLUMN),
    function("teacher_student_sigmoid_loss", COLUMN, between(-2, 2, 100_000, 1, constant=True)),
    like("NLLLoss mean", LOGITS, whole(0, 1000, 256), chances(1000)),
    function(
        "sigmoid_focal_loss",
        real(10_000, 80),
        whole(-1, 81, 10_000, 1, dtype="int32"),
        exactly([100], "int32"),
    ),
    function("mean_iou", *[whole(0, 19, 512, 512, dtype="int32")] * 2, num_classes=19),
    function("sequence_mask", whole(0, 512, 256), maxlen=512, dtype="float32"),
    function("gather_tree", whole(0, 9999, 64, 32, 4), whole(0, 4, 64, 32, 4)),
    like("row_conv", real(16, 200, 256), real(8, 256)),
    like("linear_chain_crf", real(32, 50, 20), real(22, 20), TAGS, TIMES),
    like("crf_decoding", fixed(32, 50, 20), fixed(22, 20), TIMES),
    *(
        like(
            "warpctc",
            real(32, 80, classes),
            whole(1, classes, 32, 25, dtype="int32"),
            whole(60, 81, 32),
            whole(5, 26, 32),
            case=f"of {classes} classes",
        )
        for classes in (37, 2000)
    ),
    like("ctc_greedy_decoder", fixed(32, 80, 96), whole(60, 81, 32, 1)),
    like("edit_distance True", *[whole(0, 30, 64, 50)] * 2, *[whole(25, 51, 64)] * 2),
    like("chunk_eval IOB", *[whole(0, 5, 64, 128)] * 2, chances(64, 128), whole(64, 129, 64)),
    like("gru_unit", real(64, 768), real(64, 256), real(256, 768, scale=0.05), real(1, 768)),
    raw(
        "nce",
        "Input Label Weight",
        real(256, 128, scale=0.1),
        whole(0, 10_000, 256, 1),
        TABLE,
        outputs="Cost",
        unused="SampleLogits SampleLabels",
        num_total_classes=10_000,
        num_neg_samples=20,
        custom_neg_classes=list(range(20)),
    ),
    Sample(
        "hsigmoid",
        sequences.tree(10_000),
        real(256, 128),
        real(9999, 128),
        whole(0, 10_000, 256, 1),
    ),
    Sample(
        "sampled_softmax_with_cross_entropy",
        lambda F, x, index, p: F.layers.sampled_softmax_with_cross_entropy(
            x, index[:, :1], 100, 1, True, True, index * 1, p * 1
        ),
        real(256, 5000),
        whole(0, 5000, 256, 101),
        between(0.1, 0.9, 256, 101, constant=True),
    ),
]

#: Their numbers differ from Paddle's, so only the shapes are compared.
RANDOM = [
    function("dropout", real(256, 1280), dropout_prob=0.1),
    Sample("uniform_random", lambda F: F.layers.uniform_random([256, 1280])),
    Sample("gaussian_random", lambda F: F.layers.gaussian_random([256, 1280])),
    raw("truncated_gaussian_random", "", shape=[256, 1280]),
    function("uniform_random_batch_size_like", fixed(256, 8), shape=[1, 1280]),
    function("gaussian_random_batch_size_like", fixed(256, 8), shape=[1, 1280]),
    Sample("randint", lambda F: F.layers.randint(0, 99, [256, 1280])),
    Sample("randperm", lambda F: F.layers.randperm(100_000)),
    function("random_crop", Sequences(fixed(32, 3, 256, 256)), shape=[3, 224, 224]),
    function("sampling_id", distribution(256, 1000, constant=True)),
]
