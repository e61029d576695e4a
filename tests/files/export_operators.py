"""Export small programs that use the operators of Paddle 2 and 3, with Paddle's results.

Run by Paddle 2 or 3: `python export_operators.py FOLDER [NAME ...]`. Each case gets a folder with
`model.*` and `results.npz`, which has inputs `x0`, `x1` and outputs `y0_0`, `y0_1`, ...
"""

import os
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision import ops

SHAPES = [(1, 4, 6, 8), (3, 4, 10, 6)]


def activations(m, x):
    return [
        *(F.relu6(4 * x), F.hardswish(4 * x), F.hardsigmoid(4 * x), F.silu(x), F.swish(x)),
        *(F.mish(x), F.leaky_relu(x, 0.1), F.gelu(x), F.gelu(x, True), F.elu(x, 0.5)),
        *(F.softplus(x, 2.0, 3.0), F.hardtanh(x, -0.5, 1.0), F.log_softmax(8 * x, 1)),
        *(F.softmax(x, 1), F.log_sigmoid(x), m.prelu(x), m.one_prelu(x), x.clip(-0.5), x**2),
        F.dropout(x, 0.25, training=False, mode="downscale_in_infer"),
    ]


def arithmetic(m, x):
    row, flat = x.mean([0, 1, 2]), x.flatten(2)
    return [
        *(x - row, x / (row.abs() + 1), paddle.maximum(x, row), x * x.mean(), 1 - x, x.sum()),
        *(x.max(1), x.min([2, 3], keepdim=True), x.sum(-1), x.argmax(1), x.argmax()),
        *(paddle.where(x > row, x, row * x), (x > 0).astype("float32"), (x > 0).sum(1)),
        *(paddle.matmul(flat, flat, transpose_y=True), paddle.bmm(flat, flat.transpose([0, 2, 1]))),
        *(F.normalize(x, axis=1), paddle.add_n([x, x]), paddle.cumsum(x, 2)),
        *(*paddle.topk(x, 2, axis=1), *paddle.topk(x, 3, largest=False), paddle.argsort(x, 2)),
        (x * 5).astype("int64") // paddle.full([1], 3, "int64"),
        (x * 5).astype("int64") % paddle.full([1], 3, "int64"),
    ]


def shapes(m, x):
    size = paddle.shape(x)
    n, h, w = size[0], size[2], size[3]
    index = paddle.arange(0, h, 2)
    return [
        *(x.reshape([n, 2, 2, h * w]), x.flatten(1, 2), x.unsqueeze([0, 3]), x[:, :1].squeeze(1)),
        *(x.squeeze(1), x[:, 1], x[:, :, 1 : h - 1], x[:, :, ::2, 1::2], x[0, 0, 0, 0]),
        *(*paddle.split(x, [1, -1], 1), *paddle.chunk(x, 2, 3), *paddle.unbind(x, 1)),
        *(paddle.stack([x, x], 1), paddle.concat([x, x], -1), paddle.tile(x, [2, 1])),
        *(x[:, :1].expand([n, 3, -1, -1]), x[:, :1].expand_as(x), paddle.full([n, w], 2.5)),
        *(paddle.gather(x, index, axis=2), paddle.index_select(x, index, axis=2), index),
        *(paddle.flip(x, [2]), paddle.roll(x, [1, -2], [2, 3]), paddle.ones_like(x, "int32")),
        *(paddle.to_tensor([1.5, 2.5]) * x.mean(), paddle.stack([n, h]).astype("float32")),
        *paddle.meshgrid(paddle.arange(h), paddle.arange(w)),
    ]


def images(m, x):
    size = paddle.shape(x)
    return [
        *(F.interpolate(x, scale_factor=s, mode=k) for s in (2, 1.7) for k in MODES),
        *(F.interpolate(x, [7, 5], mode=k, align_mode=1) for k in MODES),
        F.interpolate(x, [9, 5], mode="bilinear", align_corners=True),
        F.interpolate(x[:, :, ::2], size[2:], mode="bilinear"),
        F.interpolate(x, [size[3], size[2] + 1]),
        *(F.pad(x, [1, 2, 0, 3], mode, 0.5) for mode in ("constant", "reflect", "replicate")),
        *(F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.adaptive_avg_pool2d(x, 3)),
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, exclusive=False)),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False),
        *(F.adaptive_max_pool2d(x, 1), F.pad(x, [0, 0, 1, 0, 0, 2, 3, 0])),
    ]


MODES = ("nearest", "bilinear")


def layers(m, x):
    grid = m.up(x).transpose([0, 2, 3, 1])
    tokens = x.flatten(2).transpose([0, 2, 1])
    return [
        *(m.norm(m.conv(x)), m.depthwise(x), m.up(x), m.depthwise_up(x), m.group(x)),
        *(m.instance(x), m.encoder(tokens), m.embedding(x.argmax(1)), m.dense(x.mean([2, 3]))),
        *(m.deformable(x, m.offsets(x)[:, :2], mask) for mask in (None, x[:, :1])),
        *(F.grid_sample(x, grid, align_corners=corners) for corners in (True, False)),
    ]


def detection(m, x):
    size = paddle.full([paddle.shape(x)[0], 2], 64, "int32")
    priors, variances = ops.prior_box(x, m.up(x), [2.0], [4.0], [2.0], flip=True)
    priors, variances = priors.reshape([-1, 4]), variances.reshape([-1, 4])
    offsets = m.offsets(x).transpose([0, 2, 3, 1]).reshape([0, -1, 4])
    return [
        *ops.yolo_box(m.head(x), size, [10, 13, 16, 30], 3, 0.4, 8, scale_x_y=1.1),
        ops.box_coder(priors, variances, offsets, "decode_center_size"),
    ]


def edges(m, x):
    """Where the releases disagree with each other, and so with our operators."""
    return [
        *(paddle.round(paddle.floor(4 * x) / 2), x[:, :, 3:-1:-1].sum(2), x[:, ::-1, 3:0:-2]),
        *(F.avg_pool2d(x, [9, 2], [4, 2], pad, exclusive=False) for pad in (0, 1)),
        F.interpolate(x, scale_factor=0.2, mode="bilinear"),
        *(paddle.tril(x), paddle.triu(x, 1), F.selu(x), F.tanhshrink(x)),
    ]


def suppression(m, x):
    corners = F.sigmoid(x).flatten(2).transpose([0, 2, 1])
    boxes = paddle.concat([corners[:, :, :2], corners[:, :, :2] + corners[:, :, 2:]], 2)
    scores = F.softmax(x.flatten(2), 1)
    rows, counts = ops.matrix_nms(boxes, scores, 0.3, 0.2, 20, 10)[:2]
    return [rows, counts, 2 * rows[:, 1:], *multiclass_nms(boxes, scores)]


def multiclass_nms(boxes, scores):
    """Paddle has no function for it; PaddleDetection calls the operator like this."""
    attrs = {"score_threshold": 0.3, "nms_top_k": 20, "keep_top_k": 10, "nms_threshold": 0.4}
    attrs |= {"normalized": True, "nms_eta": 1.0, "background_label": -1}
    if paddle.framework.in_dynamic_or_pir_mode():
        return paddle._C_ops.multiclass_nms3(boxes, scores, None, *attrs.values())
    helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")
    types = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {slot: helper.create_variable_for_type_inference(t) for slot, t in types.items()}
    inputs = {"BBoxes": boxes, "Scores": scores}
    helper.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs=attrs)
    return list(outputs.values())


def plain_norms(m, x):
    return [m.plain_batch(m.depthwise(x)), m.plain_instance(x), m.plain_group(x)]


def recurrent(m, x):
    rows = x[:, :, :12, 0].transpose([0, 2, 1])
    lengths = 3 * paddle.arange(paddle.shape(x)[0]).astype("int64") + 3
    out, (hidden, memory) = m.lstm(rows)
    short, (short_hidden, short_memory) = m.lstm(rows, sequence_length=lengths)
    return [
        *(
            out,
            hidden,
            memory,
            short,
            short_hidden,
            short_memory,
            m.lstm(rows, (memory, hidden))[0],
        ),
        *(*m.gru(rows), *m.gru(rows, sequence_length=lengths)),
        *(*m.tanh_rnn(rows), *m.relu_rnn(rows[:, :4])),
        F.sequence_mask(lengths, dtype="float32"),
    ]


def rarities(m, x):
    last, width = x.transpose([0, 2, 3, 1]), paddle.shape(x)[3].astype("int32")
    fixed = x[:, :, :6, :6].reshape([-1, 4, 6, 6])
    return [
        *(F.celu(x, 0.7), F.celu(x, -2.0), F.hardshrink(x, 0.3), F.softshrink(x, 0.4)),
        F.hardshrink(paddle.floor(x), 1.0),
        *(F.thresholded_relu(x, 0.6), F.maxout(x, 2), F.maxout(last, 2, 3)),
        *(F.pixel_unshuffle(fixed, 2), F.pixel_unshuffle(fixed, 2, "NHWC")),
        *(paddle.logsumexp(99 * x, 1), paddle.logsumexp(x, [0, -1], True), paddle.logsumexp(x)),
        *(paddle.linspace(-1, 2, width), paddle.linspace(3, 5, 1)),
        paddle.linspace(-3, 10, 7, "int32"),
        *(paddle.masked_fill(x, x > 0, -1.5), paddle.masked_fill(x, x[0, 0] > 0, 2.0)),
        paddle.take_along_axis(x, x.argmax(1, keepdim=True), 1),
        paddle.take_along_axis(x, paddle.argsort(x, 3), -1),
    ]


def assignments(m, x):
    a, b, c, d, e, f = (x * factor for factor in (2, 3, 4, 5, 6, 7))
    a[:, 0] = 2.5
    b[:, -1, 1:-1] = x[:, 0, 2:]
    c[:, :, 1::2, -3:] = x[:, :, ::2, :3]
    d[:, 1:3] = x[0, 0, 0]
    e[:, :, : paddle.shape(x)[2] - 2] = -1.0
    f[0, :, 2, 1] = np.array([1, 2, 3, 4], "float32")
    return [a, b, c, d, e, f]


def backward_assignments(m, x):
    a, b, c, d, e, f = (x * factor for factor in (2, 3, 4, 5, 6, 7))
    a[:, :, ::-1] = x
    b[:, :, 4:0:-2] = x[:, :, :2]
    c[:, ::-3, 1, -2:-99:-3] = 2.0
    d[:, :, 99:1:-3] = 3.0
    e[:, :, 4:-1:-1] = 4.0
    f[:, :, -99::-1] = 5.0
    return [a, b, c, d, e, f]


def nearest_samples(m, x):
    """The second grid has points halfway between two pixels."""
    grid = 1.3 * x[:, :2].transpose([0, 2, 3, 1])
    return [
        F.grid_sample(x, points, "nearest", outside, corners)
        for points in (grid, paddle.floor(4 * grid) / 4)
        for outside in ("zeros", "border", "reflection")
        for corners in (False, True)
    ]


def novelties(m, x):
    """Only Paddle 3 compares floats exactly, broadcasts to nothing and counts from the end."""
    odd = paddle.log(paddle.floor(x))
    results = [x * 1e-10 == x * 0, x * 1e-10 != x[0] * 0, odd != odd * 2]
    if paddle.__version__ < "3":
        return results[:2]
    rows, ends = x.reshape([-1, 4]), paddle.to_tensor([-1, 0, -3])
    none = paddle.gather(rows, paddle.nonzero(rows[:, 0] > 99).flatten())
    return [
        *(*results, rows[:1].expand([paddle.shape(none)[0], 4])),
        paddle.masked_fill(none, none > 0, 1.0),
        *(paddle.gather(rows, ends), paddle.index_select(x, x[:, 0, 0].argmax(1) % 4 - 4, 1)),
    ]


def margins(m, x):
    """Odd paddings, scales that change no length, and arithmetic on masks."""
    last, volume = x.transpose([0, 2, 3, 1]), x.unsqueeze(1)
    return [
        *(F.avg_pool2d(x, k, s, "SAME", exclusive=False) for k, s in ((3, 2), (2, 1), (2, 5))),
        F.avg_pool2d(last, [5, 4], [3, 2], "SAME", exclusive=False, data_format="NHWC"),
        F.avg_pool3d(volume, 3, 2, "SAME", exclusive=False),
        *(F.interpolate(x, scale_factor=1.1, mode=mode) for mode in (*MODES, "bicubic")),
        (x > 0) * (x[0] < 1),
    ]


def losses(m, x):
    rows, odds = x.transpose([0, 2, 3, 1]).reshape([-1, 4]), F.sigmoid(x)
    labels, parents = rows.argmin(1, keepdim=True), paddle.argsort(x[:, :, 0].transpose([2, 0, 1]))
    return [
        *(F.cross_entropy(rows, labels), F.cross_entropy(rows, F.softmax(-rows), soft_label=True)),
        *(F.binary_cross_entropy_with_logits(2 * x, odds), F.binary_cross_entropy(odds, odds**2)),
        F.log_loss(F.sigmoid(rows[:, :1]), F.sigmoid(rows[:, 1:2])),
        *(F.smooth_l1_loss(x, 2 * x), F.label_smooth(odds), F.gather_tree(parents * 2, parents)),
        paddle.metric.accuracy(rows * rows, labels, 2),
    ]


def extras(m, x):
    width, grid = paddle.shape(x)[3:].astype("int32"), 2 * x[:, :2].transpose([0, 2, 3, 1])
    sides = paddle.concat([width * 0, width % 3, width * 0 + 1, width % 4])
    first, second = paddle.to_tensor([0, 0]), paddle.to_tensor([3, 1])
    a, b, c, d, e = (x * factor for factor in (2, 3, 4, 5, 6))
    a[x > 0] = 0.5
    b[:, [0, 2]] = 7.0
    c[first, second - 4] = x[0, 0]
    d = paddle.index_put(d, (x > 0,), -paddle.masked_select(x, x > 0))
    e[x[:, :, 0, 0] > 0] = 1.5
    return [
        *(a, b, c, d, e, x[first, second]),
        paddle.index_put(x, (first, first), x[0, 1, 0], accumulate=True),
        *(F.pad(x, sides, mode, 1.5) for mode in ("constant", "reflect", "replicate", "circular")),
        F.pad(x, [-1, 1, 0, -2]),
        paddle.roll(x, paddle.concat([width // 2, -3 * width - 1]).astype("int64"), [2, -1]),
        *(
            F.grid_sample(x, grid, padding_mode=mode, align_corners=corners)
            for mode in ("border", "reflection")
            for corners in (False, True)
        ),
        *(paddle.tan(x.tanh()), paddle.sinh(x), paddle.cosh(x), paddle.expm1(x * 1e-6) * 1e6),
        *(paddle.log2(x.abs()), paddle.log10(x.abs()), paddle.trunc(3 * x)),
        *(paddle.amax(x, 1), paddle.amin(x, [0, -1], True), paddle.lerp(x, x[0] * 2, 0.3)),
        *(paddle.logit(F.sigmoid(3 * x), 0.01), paddle.mv(x[0, 0], x[0, 1, 0])),
    ]


def algebra(m, x):
    rows, vector = x.transpose([0, 2, 3, 1]).reshape([-1, 4]), x[0, :, 0, 0]
    square, odd = rows[:4].reshape([4, 4]), paddle.log(paddle.floor(x))
    return [
        *(paddle.asin(x.tanh()), paddle.acos(x.tanh()), paddle.atan(x), paddle.log1p(x.abs())),
        *(paddle.stanh(x, 0.5, 2.0), paddle.addmm(square[:1], rows, square, 0.5, 2.0)),
        *(paddle.dot(rows, rows + 1), paddle.dot(vector, vector), paddle.kron(square, x[:, 0, 0])),
        *(paddle.cross(x[:, :3], x[:, 1:], 1), paddle.cross(rows[:3], rows[3:6])),
        *(paddle.trace(square, 1), paddle.trace(x, -1, 2, 3), paddle.trace(x, 1, -1, 1)),
        *(paddle.dist(x, x[0] * 2), paddle.dist(x, x[0, 0] * 2, float("inf"))),
        *(paddle.eye(3, 4) * vector, paddle.eye(paddle.shape(x)[2:3].astype("int32"))),
        *(paddle.diag(vector), paddle.diag(vector, -1, 7.0), paddle.diag(square, 1)),
        *(paddle.diag_embed(x[:, 0, 0], 1, 0, 2), paddle.linalg.norm(x, "fro", [2, 3])),
        *(paddle.isnan(odd), paddle.isinf(odd), paddle.isfinite(odd), paddle.is_empty(x)),
        *(paddle.allclose(x, x + 1e-3), paddle.allclose(x, x + 1e-3, atol=1e-2)),
    ]


def einsums(m, x):
    rows, square = x[:, :, 0], x[0, :, :4, 0].reshape([4, 4])
    return [
        paddle.einsum("nchw,ndhw->ncd", x, x + 1),
        paddle.einsum("bhqd,bhkd->bkhq", x, x[:, :, 1:]),
        paddle.einsum("nchw,dc->ndhw", x, square),
        paddle.einsum("nchw->wn", x),
        paddle.einsum("...hw,...w->...h", x, rows),
        paddle.einsum("i,j->ij", rows[0, 0], square[0]),
        paddle.einsum("ij,jk", square, rows[0]),
        paddle.einsum("ij,ij->", square, square),
        paddle.einsum("ncw,nc->ncw", rows, rows[:, :, 0]),
        paddle.einsum("ij,jk,kl->il", square, square, rows[0]),
        paddle.einsum("ii->i", square),
    ]


def selections(m, x):
    rows = x.transpose([0, 2, 3, 1]).reshape([-1, 4])
    best, order = rows.argmax(1), paddle.argsort(rows, 1)
    return [
        *(paddle.nonzero(x > 1), *paddle.nonzero(rows > 1, as_tuple=True)),
        *(paddle.masked_select(x, x > 0.5), x[x < -1], rows[rows[:, 0] > 0]),
        paddle.crop(x, [-1, 2, 3, -1], [0, 1, 2, 1]),
        paddle.crop(x, paddle.shape(x[:, 1:]).astype("int32"), [0, 1, 0, 0]),
        *(paddle.repeat_interleave(x, 2, 2), paddle.repeat_interleave(x[:, 0, 0], 3)),
        paddle.repeat_interleave(rows, best.astype("int32"), 0),
        paddle.scatter(rows[:6], order[0], rows[6:10].reshape([4, 4])),
        paddle.scatter(rows[:6], best, rows, overwrite=False),
        paddle.scatter_nd_add(x[0], order[:, :2], paddle.ones_like(x[0, 0, 0]) * rows[:, :1]),
        *(paddle.index_sample(rows, order), paddle.roll(x, 3)),
        paddle.multiplex([rows, -rows], (best % 2).reshape([-1, 1]).astype("int32")),
        paddle.shard_index(best.reshape([-1, 1]), 4, 2, 1),
        *paddle.unique(best * 3, return_inverse=True, return_counts=True),
    ]


def volumes(m, x):
    v = paddle.stack([x, 2 * x.flip([1]), x * x, -x, x.flip([2])], 2)
    last = v.transpose([0, 2, 3, 4, 1])
    return [
        *(m.conv3d(v), m.up3d(v), F.max_pool3d(v, 3, 2, 1), *F.max_pool3d(v, 2, return_mask=True)),
        *(F.avg_pool3d(v, 3, 2, 1, ceil, exclusive=False) for ceil in (False, True)),
        F.avg_pool3d(v, 3, 2, [1, 2, 0, 1, 1, 1], exclusive=False),
        F.avg_pool3d(last, 2, data_format="NDHWC"),
        *(F.adaptive_avg_pool3d(v, [2, 3, 1]), F.adaptive_max_pool3d(v, 2)),
        *(F.pad(v, [1, 2, 0, 3, 2, 1], mode, data_format="NCDHW") for mode in PADS),
        *(F.interpolate(v, **size, mode="trilinear", data_format="NCDHW") for size in sizes(3)),
    ]


PADS = ("reflect", "replicate", "circular")


def sizes(axes):
    given = [
        {"size": [7, 5, 9][:axes]},
        {"size": [1, 4, 1][:axes]},
        {"scale_factor": 2},
        {"scale_factor": 0.2},
        {"scale_factor": [1.7, 0.6, 2][:axes]},
    ]
    return [dict(size, align_corners=corners) for size in given for corners in (False, True)]


def resampling(m, x):
    size, row = paddle.shape(x), x[:, :, 0]
    theta = x[:, 0, :2, :3].reshape([-1, 2, 3])
    clips = paddle.concat([x, -x], 0)
    return [
        *(F.interpolate(x, **size, mode="bicubic") for size in sizes(2)),
        *(F.interpolate(row, **size, mode="linear", data_format="NCW") for size in sizes(1)),
        F.interpolate(row, size[2:3], mode="linear", data_format="NCW"),
        F.interpolate(row, size[2:3] * 0 + 1, mode="linear", data_format="NCW"),
        *(F.pad(x, [1, 2, 0, 3], "circular"), F.unfold(x, [3, 2], [2, 1], [1, 0], [1, 2])),
        *(F.affine_grid(theta, size, corners) for corners in (True, False)),
        F.affine_grid(theta[:1], [1, 2, 3, 5], False),
        *(F.temporal_shift(clips, 2, 0.3, data_format=layout) for layout in ("NCHW", "NHWC")),
        *F.max_pool2d(x, 3, 2, 1, return_mask=True),
    ]


CASES = {
    case.__name__: case
    for case in (
        *(activations, arithmetic, shapes, images, layers, detection, edges, suppression),
        *(plain_norms, recurrent, rarities, assignments, algebra, einsums, extras, selections),
        *(volumes, resampling, backward_assignments, nearest_samples, novelties),
        *(margins, losses),
    )
}


class Net(nn.Layer):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.prelu, self.one_prelu = nn.PReLU(4), nn.PReLU()
        self.conv, self.norm = nn.Conv2D(4, 6, 3, 2, "SAME"), nn.BatchNorm2D(6)
        self.depthwise, self.up = nn.Conv2D(4, 4, 3, groups=4), nn.Conv2DTranspose(4, 2, 3, 2, 1, 1)
        self.depthwise_up = nn.Conv2DTranspose(4, 4, 2, 2, groups=4)
        self.group, self.instance = nn.GroupNorm(2, 4), nn.InstanceNorm2D(4)
        self.encoder, self.embedding = nn.TransformerEncoderLayer(4, 2, 8), nn.Embedding(4, 3)
        self.dense = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1D(5))
        self.head, self.offsets = nn.Conv2D(4, 16, 1), nn.Conv2D(4, 16, 1)
        self.deformable = ops.DeformConv2D(4, 3, 1)
        if case == "plain_norms":
            plain = {"weight_attr": False, "bias_attr": False}
            self.plain_batch = nn.BatchNorm2D(4, **plain)
            self.plain_instance = nn.InstanceNorm2D(4, **plain)
            self.plain_group = nn.GroupNorm(2, 4, **plain)
        if case == "volumes":
            self.conv3d = nn.Conv3D(4, 6, 3, [1, 2, 1], 1, groups=2)
            self.up3d = nn.Conv3DTranspose(4, 2, 3, 2, [1, 0, 1], [1, 1, 0])
        if case == "recurrent":
            self.lstm = nn.LSTM(4, 3, 2, "bidirect", dropout=0.5)
            self.gru = nn.GRU(4, 5, 2, "bidirect")
            self.tanh_rnn = nn.SimpleRNN(4, 2)
            self.relu_rnn = nn.SimpleRNN(4, 3, time_major=True, activation="relu")

    def forward(self, x):
        return CASES[self.case](self, x)


def export(name, folder):
    random, model, results = np.random.RandomState(0), Net(name), {}
    for key, tensor in model.state_dict().items():
        low = 0.5 if key.endswith("_variance") else -1.0
        tensor.set_value(random.uniform(low, 1.0, tensor.shape).astype("float32"))
    model.eval()
    for index, shape in enumerate(SHAPES):
        x = results[f"x{index}"] = random.randn(*shape).astype("float32")
        for column, y in enumerate(model(paddle.to_tensor(x))):
            results[f"y{index}_{column}"] = y.numpy()
    spec = paddle.static.InputSpec([None, 4, None, None], "float32", "x")
    paddle.jit.save(model, os.path.join(folder, name, "model"), [spec])
    np.savez(os.path.join(folder, name, "results.npz"), **results)


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        export(name, sys.argv[1])
