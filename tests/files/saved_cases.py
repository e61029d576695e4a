"""Programs to save: every operator sample, and the cases in which Paddle differs from us."""

import warnings

import numpy as np

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear
from gpugraph.ops.declare import OPERATORS
from tests.operators.samples import FAMILIES
from tests.operators.samples.record import (
    N,
    Sample,
    between,
    distribution,
    exactly,
    function,
    operator,
    real,
    whole,
)
from tests.support import Net, as_trained, op_types

DIFFERENCES = [
    function("leaky_relu", real(N, 4), case="steep", alpha=3.0),
    function("leaky_relu", real(N, 4), case="folding", alpha=-0.5),
    function("elu", real(N, 4), case="steep", alpha=2.5),
    Sample("swish with beta", lambda F, x: F.core.ops.swish(x, "beta", 2.0), real(N, 4)),
    function("round", exactly([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997] * 3), case="of halves"),
    function("reduce_sum", real(N, 4), case="listing all", dim=[0, -1]),
    function("reduce_max", real(N, 4, 2), case="listing all", dim=[0, 1, 2], keep_dim=True),
    function("matmul", real(N, 1, 2, 3), real(4, 3, 5), case="broadcasting"),
    function("elementwise_mod", whole(-9, 9, N, 6), exactly([4, -4] * 3, "int64"), case="signs"),
    function("elementwise_floordiv", whole(-9, 9, N, 2), exactly([4, -4], "int64"), case="signs"),
    function("softmax_with_cross_entropy", real(N, 4, scale=200), whole(0, 4, N, 1), case="huge"),
    function("topk", exactly([[3, 9, 1, 7]], "int64"), case="of integers", k=2),
    function("transpose", whole(0, 255, N, 4, dtype="uint8"), case="of bytes", perm=[1, 0]),
    *(
        function(name, exactly([7, -5, 3], dtype), whole(1, 5, N, 3, dtype=dtype), case="X smaller")
        for name, dtype in (("elementwise_pow", "float32"), ("elementwise_mod", "int64"))
    ),
    function("elementwise_floordiv", exactly([[7, -5]], "int64"), whole(1, 5, N, 2), case="X less"),
    function("elementwise_pow", exactly([[2, 3]]), real(N, 2), case="X broadcast"),
    function("less_than", exactly([0.0]), real(N, 2), case="X smaller"),
    function("less_than", exactly([[0.0, 0.5]]), real(N, 2), case="X broadcast"),
    Sample("logic broadcast", lambda f, x, y: L.logical_and(x > 0, y > 0), real(4), real(N, 4)),
    Sample("reshape of bools", lambda f, x: L.reshape(x > 0, [-1, 2]), real(N, 4)),
    Sample("infinity", lambda f, x: x + L.fill_constant([1], "float32", -np.inf), real(N, 2)),
    Sample(
        "large constant", lambda f, x: x + L.fill_constant([1], "int64", 2**50 + 1), whole(0, 9, N)
    ),
    Sample("large bias", lambda f, x: x + (2**40 + 1), whole(0, 9, N)),
    Sample("every other, backward", lambda f, x: x[:, ::-2], real(N, 6)),
    Sample("backward from past the end", lambda f, x: x[:, 99:1:-3], real(N, 9)),
    Sample("backward to before the start", lambda f, x: x[:, -2:-99:-1], real(N, 5)),
    Sample("steps and picks", lambda f, x: x[..., -1, None, 1::2], real(N, 3, 6)),
    function("gather_nd", real(3, 4, 2), exactly([2, 1], "int64"), case="of one row"),
    Sample("last element", lambda f, x: x[-1, -1], real(N, 3)),
]


def normalised(name, *arguments, shape, **options):
    """A sample of a normalising layer in eval."""

    def call(F, x):
        layer = getattr(F.dygraph, name)(*arguments, **options)
        layer.eval()
        return layer(x)

    return Sample(f"{name} of {shape} with {options}", call, real(*shape))


def oblong_boxes(F, x, sizes):
    return L.yolo_box(x, sizes, [10, 13, 16, 30], 2, 0.3, 32)


#: Attributes, ranks and types that some Paddle refuses, or computes wrongly.
BEYOND_LIMITS = [
    normalised("BatchNorm", 3, shape=(N, 3, 2, 2), epsilon=0.01),
    normalised("InstanceNorm", 3, shape=(N, 3, 2, 2), epsilon=0.5),
    normalised("InstanceNorm", 3, shape=(N, 3, 2, 2, 2)),
    normalised("LayerNorm", [4], shape=(N, 4), epsilon=0.1),
    Sample(
        "layer_norm of everything",
        lambda F, x: operator(F, "layer_norm", {"X": x}, ["Y"], begin_norm_axis=0),
        real(N, 4),
    ),
    normalised("GroupNorm", 4, 2, shape=(N, 4, 2, 2), epsilon=2.5),
    normalised("GroupNorm", 4, 2, shape=(N, 4, 3)),
    normalised("GroupNorm", 4, 2, shape=(N, 4, 2, 2, 3)),
    Sample("BatchNorm training on volumes", lambda F, x: BatchNorm(2)(x), real(N, 2, 2, 3, 2)),
    function("reduce_sum", real(N, 3, 2, 2, 2), case="of five axes", dim=1),
    function("reduce_max", real(N, 3, 2, 2, 2, 2), case="of six axes", dim=[1, 4], keep_dim=True),
    function("cumsum", real(N, 3, 2), case="from the end", axis=-2),
    function("transpose", real(N, 3, 2), case="from the end", perm=[1, 0, -1]),
    function("shuffle_channel", real(N, 6, 2, 3, dtype="float64"), case="of float64", group=2),
    function("clip", real(N, 4), case="to one number", min=0.5, max=0.5),
    function("clip", exactly([2**60 + 1, -5], "int64"), case="of int64", min=0, max=2**61),
    function("scale", real(N, 4, dtype="float64"), case="beyond float32", scale=1e-60),
    function("dropout", real(N), case="of a vector", dropout_prob=0.25, is_test=True),
    function("log_loss", between(0.1, 0.9, N, 2, 3), between(0, 1, N, 2, 3), case="of three axes"),
    function("cross_entropy", distribution(N, 4), whole(0, 4, N, 1, dtype="int32"), case="int32"),
    function("maxout", real(N, 4, 2, 2), case="of one", groups=1),
    function("add_position_encoding", real(N, 3, 4), case="negative", alpha=-0.5, beta=-2.0),
    function("affine_grid", real(N, 2, 3), case="of one row", out_shape=[3, 1, 1, 4]),
    Sample(
        "yolo_box of a wide grid",
        oblong_boxes,
        real(N, 14, 2, 5),
        whole(50, 99, N, 2, dtype="int32"),
    ),
    Sample(
        "yolo_box of a tall grid",
        oblong_boxes,
        real(N, 14, 4, 3),
        whole(50, 99, N, 2, dtype="int32"),
    ),
]
SAMPLES = [sample for family in FAMILIES.values() for sample in family] + DIFFERENCES
SAMPLES += BEYOND_LIMITS
#: Operators that `save` refuses to write for Paddle 2 and 3.
CLASSIC_ONLY = {type for type, declared in OPERATORS.items() if declared.saved_for == 1}


def is_refused(program, path):
    return str(path).endswith(".pdmodel") and not CLASSIC_ONLY.isdisjoint(op_types(program))


def traced(sample):
    net = Net(lambda net, *tensors: sample.outputs(fluid, tensors))
    return gg.trace(net, sample.tensors(fluid, sample.arrays()))[1]


def save_quietly(program, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in training mode")
        program.save(path)


def results(program, inputs):
    outputs = program(*inputs)
    return [out.numpy() for out in (outputs if isinstance(outputs, list) else [outputs])]


def classifier():
    """Takes [n, 3, h, w], and returns probabilities and logits."""

    def forward(net, x):
        y = L.pool2d(net.norm(net.conv(x)), pool_type="avg", global_pooling=True)
        logits = net.head(L.dropout(L.reshape(y, [x.shape[0], -1]), 0.25))
        return L.softmax(logits), logits

    parts = {"conv": Conv2D(3, 8, 3), "norm": BatchNorm(8, act="relu"), "head": Linear(8, 5)}
    return as_trained(Net(forward, **parts))
