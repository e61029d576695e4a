"""Places where Paddle's result is not the textbook's, and training depends on it."""

from .record import N, Sample, exactly, function, operator, real, whole

TINY = exactly([0, 1e-9, -9e-9, 2e-8, 1], constant=True), exactly([0] * 5, constant=True)


def padded_taps(F, x, offset, weight):
    inputs = {"Input": x, "Offset": offset, "Filter": weight}
    return operator(F, "deformable_conv_v1", inputs, ("Output",), paddings=[1, 1], im2col_step=1)


SAMPLES = [
    Sample(
        "yolov3_loss with boxes that share a cell",
        lambda F, x, box, label, score: F.layers.yolov3_loss(
            x, box, label, [6, 4], [0], 2, 0.7, 8, score
        ),
        real(1, 7, 2, 2),
        exactly([[[0.1, 0.2, 0.3, 0.4], [0.7, 0.3, 0.2, 1], [0.2, 0.3, 0.2, 0.5]]], constant=True),
        exactly([[0, 1, 1]], "int32"),
        exactly([[0.9, 0.5, 0.3]], constant=True),
        smooth=False,
    ),
    function("gather", real(4, 2, 3), whole(0, 3, 9), case="overwriting", smooth=False),
    function("gather", real(4), whole(0, 2, N, 1, dtype="int32"), case="a column", smooth=False),
    function(
        "softmax_with_cross_entropy",
        real(N, 5),
        whole(0, 2, N, 5, dtype="float32", constant=True),
        case="with several labels",
        soft_label=True,
        smooth=False,
    ),
    Sample(
        "deformable_conv_v1 without offsets",
        padded_taps,
        real(N, 2, 3, 3),
        whole(0, 1, N, 18, 3, 3, dtype="float32"),
        real(2, 2, 3, 3),
        smooth=False,
    ),
    function("equal", *TINY, case="of tiny numbers"),
    function("not_equal", *TINY, case="of tiny numbers"),
    function(
        "resize_bilinear", whole(0, 256, N, 1, 3, 3, dtype="uint8"), case="bytes", out_shape=[5, 9]
    ),
    function("exp", whole(-2, 9, N, 3), case="of integers"),
    function("pad2d", whole(0, 9, N, 1, 2, 2), case="of integers", paddings=[1, 0, 0, 2]),
]
