"""Every fold is compared with the unfolded network in float64."""

from functools import partial

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Conv2DTranspose, Dropout, Linear, Sequential
from gpugraph.ops.nn.convolution import conv2d, conv2d_transpose
from gpugraph.ops.nn.convolution3d import conv3d, conv3d_transpose
from gpugraph.ops.tensor.shapes import reshape2
from tests.support import Net, as_trained, assert_close, normal, op_types

IMAGE, ROWS = (4, 4, 4), (4,)


class Parts:
    """Builds the pieces of a case in one dtype."""

    def __init__(self, dtype):
        self.dtype = dtype

    def conv(self, filters=4, **options):
        return Conv2D(4, filters, 3, padding=1, dtype=self.dtype, **options)

    def up(self, filters=4, **options):
        return Conv2DTranspose(4, filters, 3, stride=2, dtype=self.dtype, **options)

    def dense(self, outputs=4, **options):
        return Linear(4, outputs, dtype=self.dtype, **options)

    def norm(self, channels=4, **options):
        return BatchNorm(channels, dtype=self.dtype, **options)

    def constant(self, *shape):
        return layers.create_parameter(shape, self.dtype)

    def net(self, forward, **more):
        return Net(forward, conv=self.conv(), norm=self.norm(), **more)


def with_bias(make, shape, axis, swap=False):
    def forward(net, x):
        operands = (net.conv(x), net.c)[:: -1 if swap else 1]
        return net.norm(layers.elementwise_add(*operands, axis=axis))

    return make.net(forward, c=make.constant(*shape))


def second_reader(net, x):
    y = net.conv(x)
    return net.norm(y) + y


def fetched(net, x):
    y = net.conv(x)
    return net.norm(y), y


def size_of_a_removed_value(net, x):
    y = net.conv(x)
    return net.norm(y) / y.shape[1]


def moved(make, move, channels=4, **options):
    norm = make.norm(channels, **options)
    return Net(lambda net, x: net.norm(move(net.conv(x))), conv=make.conv(), norm=norm)


def along_a_line(make, convolve, filters, shared=False):
    """As Paddle 2 writes a convolution of one dimension."""

    def forward(net, x):
        weight = layers.unsqueeze(net.w, [2])
        y = convolve(layers.unsqueeze(x, [2]), weight, groups=2)
        y = net.norm(layers.squeeze(layers.elementwise_add(y, net.b, axis=1), [2]))
        return (y, weight * 2) if shared else y

    return Net(forward, w=make.constant(*filters), b=make.constant(6), norm=make.norm(6))


def in_a_volume(make, convolve, filters, layout):
    def forward(net, x):
        return net.norm(convolve(x, net.w, groups=2, data_format=layout))

    norm = make.norm(6, data_layout=layout.replace("D", ""))
    return Net(forward, w=make.constant(*filters), norm=norm)


def scaled_between(net, x):
    y = layers.transpose(layers.elementwise_mul(net.conv(x), net.gain, axis=1), [0, 2, 3, 1])
    return net.norm(y + net.shift)


def reshaped_by_its_shape(y):
    sizes = layers.concat([layers.shape(y)[:2], layers.fill_constant([1], "int32", -1)])
    return reshape2(y, sizes, shape=[-1] * 3)


FOLDED = {
    "line": (lambda m: along_a_line(m, conv2d, (6, 2, 3)), (4, 7), 1),
    "line, shared": (lambda m: along_a_line(m, conv2d, (6, 2, 3), shared=True), (4, 7), 1),
    "line, transposed": (lambda m: along_a_line(m, conv2d_transpose, (4, 3, 3)), (4, 7), 1),
    **{
        f"{convolve.__name__} {layout}": (
            partial(in_a_volume, convolve=convolve, filters=(*sides, 2, 2, 2), layout=layout),
            (4, *IMAGE),
            1,
        )
        for convolve, sides in ((conv3d, (6, 2)), (conv3d_transpose, (4, 3)))
        for layout in ("NCDHW", "NDHWC")
    },
    "idle dropout": (
        lambda m: Sequential(m.conv(), Dropout(0.3, None, "upscale_in_train"), m.norm()),
        IMAGE,
        1,
    ),
    "reshaped": (lambda m: moved(m, lambda y: layers.reshape(y, [-1, 4, 16])), IMAGE, 1),
    "reshaped by its shape": (lambda m: moved(m, reshaped_by_its_shape), IMAGE, 1),
    "channels last, as rows": (
        lambda m: moved(m, lambda y: layers.reshape(layers.transpose(y, [0, 2, 3, 1]), [-1, 4])),
        IMAGE,
        1,
    ),
    "scaled and moved": (
        lambda m: Net(
            scaled_between,
            conv=m.conv(),
            norm=m.norm(data_layout="NHWC"),
            gain=m.constant(4),
            shift=m.constant(4),
        ),
        IMAGE,
        1,
    ),
    "bias": (lambda m: Sequential(m.conv(6), m.norm(6, act="relu")), IMAGE, 1),
    "no bias": (lambda m: Sequential(m.conv(bias_attr=False), m.norm()), IMAGE, 1),
    "groups": (lambda m: Sequential(m.conv(6, groups=2), m.norm(6)), IMAGE, 1),
    "depthwise": (lambda m: Sequential(m.conv(8, groups=4), m.norm(8)), IMAGE, 1),
    "transposed": (lambda m: Sequential(m.up(3), m.norm(3)), IMAGE, 1),
    "transposed groups": (lambda m: Sequential(m.up(6, groups=2), m.norm(6)), IMAGE, 1),
    "transposed depthwise": (lambda m: Sequential(m.up(groups=4), m.norm()), IMAGE, 1),
    "dense": (lambda m: Sequential(m.dense(5), m.norm(5)), ROWS, 1),
    "dense sequence": (lambda m: Sequential(m.dense(), m.norm(data_layout="NHWC")), (4, 4), 1),
    "own epsilons": (
        lambda m: Sequential(m.conv(), m.norm(epsilon=0.5), m.conv(), m.norm(epsilon=1e-3)),
        IMAGE,
        2,
    ),
    "two in a row": (lambda m: Sequential(m.conv(), m.norm(), m.norm()), IMAGE, 2),
    "second bias": (lambda m: with_bias(m, (4,), 1), IMAGE, 1),
    "shaped bias first": (lambda m: with_bias(m, (1, 4, 1, 1), -1, swap=True), IMAGE, 1),
    "one number": (lambda m: with_bias(m, (1,), -1), IMAGE, 1),
    "flipped matrix": (
        lambda m: m.net(
            lambda net, x: net.norm(layers.matmul(x, net.w, transpose_y=True, alpha=0.5)),
            w=m.constant(4, 4),
        ),
        ROWS,
        1,
    ),
    "mul": (
        lambda m: m.net(lambda net, x: net.norm(layers.mul(x, net.w)), w=m.constant(64, 4)),
        IMAGE,
        1,
    ),
    "shared weights": (
        lambda m: m.net(lambda net, x: net.other(net.conv(net.norm(net.conv(x)))), other=m.norm()),
        IMAGE,
        2,
    ),
    "weights also used bare": (
        lambda m: m.net(lambda net, x: net.conv(net.norm(net.conv(x)))),
        IMAGE,
        1,
    ),
    "weights also fetched": (
        lambda m: m.net(lambda net, x: (net.norm(net.conv(x)), net.conv.weight, net.norm.bias)),
        IMAGE,
        1,
    ),
    "shared norm": (
        lambda m: m.net(lambda net, x: net.norm(net.other(net.norm(net.conv(x)))), other=m.conv()),
        IMAGE,
        2,
    ),
    "size of a removed value": (lambda m: m.net(size_of_a_removed_value), IMAGE, 1),
}

LEFT = {
    "channels mixed": (
        lambda m: moved(m, lambda y: layers.reshape(y, [-1, 4, 4])),
        IMAGE,
        "axis 2",
    ),
    "channels split": (
        lambda m: moved(m, lambda y: layers.reshape(y, [-1, 4, 8])),
        IMAGE,
        "does not keep the channels",
    ),
    "channels swapped": (
        lambda m: moved(m, lambda y: layers.transpose(y, [0, 2, 1, 3])),
        IMAGE,
        "axis 2",
    ),
    "second reader": (lambda m: m.net(second_reader), IMAGE, "second reader"),
    "fetched": (lambda m: m.net(fetched), IMAGE, "fetched"),
    "activation between": (
        lambda m: Sequential(m.conv(act="relu"), m.norm()),
        IMAGE,
        "follows relu",
    ),
    "on the input": (lambda m: m.norm(), IMAGE, "does not come from a convolution"),
    "residual": (lambda m: m.net(lambda net, x: net.norm(net.conv(x) + x)), IMAGE, "sum of two"),
    "bias across the width": (lambda m: with_bias(m, (4,), -1), IMAGE, "one value per channel"),
    "other axis": (lambda m: Sequential(m.conv(), m.norm(data_layout="NHWC")), IMAGE, "axis 3"),
    "dense on the other axis": (lambda m: Sequential(m.dense(), m.norm()), (4, 4), "axis 1"),
    "computed weight": (
        lambda m: m.net(
            lambda net, x: net.norm(layers.matmul(x, layers.tanh(net.w))), w=m.constant(4, 4)
        ),
        ROWS,
        "not a constant",
    ),
    "batch statistics in eval": (
        lambda m: Sequential(m.conv(), m.norm(trainable_statistics=True)),
        IMAGE,
        "training mode",
    ),
}


def listed(outputs):
    return outputs if isinstance(outputs, list | tuple) else [outputs]


def fold_and_compare(build, shape):
    model = as_trained(build(Parts("float32")))
    weights = {name: p.numpy().astype(np.float64) for name, p in model.state_dict().items()}
    x = normal(3, *shape, seed=1)
    with gg.guard(gg.CPUPlace()):
        reference = as_trained(build(Parts("float64")))
        reference.set_dict(weights)
        expected = listed(reference(gg.to_variable(x.astype(np.float64))))
    _, program = gg.trace(model, [gg.to_variable(normal(2, *shape))])
    before = str(program)
    fused, report = gg.fuse_bn(program)
    assert str(program) == before
    assert (fused.feed_names, fused.fetch_names) == (program.feed_names, program.fetch_names)
    assert op_types(fused).count("batch_norm") == len(report.left)
    for run in (fused, program, gg.compile(program)):
        for found, wanted in zip(listed(run(x)), expected, strict=True):
            assert_close(found, wanted)
    return report


@pytest.mark.parametrize(("build", "shape", "count"), FOLDED.values(), ids=FOLDED)
def test_folds(place, build, shape, count):
    report = fold_and_compare(build, shape)
    assert (len(report.folded), report.left) == (count, [])


@pytest.mark.parametrize(("build", "shape", "reason"), LEFT.values(), ids=LEFT)
def test_leaves(place, build, shape, reason):
    report = fold_and_compare(build, shape)
    assert report.folded == []
    assert reason in str(report.left[0])


def test_training_mode_is_left(place):
    x = gg.to_variable(normal(3, *IMAGE))
    out, program = gg.trace(Sequential(Conv2D(4, 4, 1), BatchNorm(4)), [x])
    fused, report = gg.fuse_bn(program)
    assert "batch_norm_0.w_0: left, because it is in training mode" in str(report)
    assert_close(fused(x), out)


def test_the_report_says_when_weights_are_shared(on_cpu):
    shared, plain = (fold_and_compare(*FOLDED[name][:2]) for name in ("shared weights", "bias"))
    assert all("is shared, as the new constant" in str(fold) for fold in shared.folded)
    assert plain.folded[0].new_weight == plain.folded[0].weight


def test_a_whole_model_folds_in_one_launch_on_the_device(cuda):
    with gg.guard(cuda):
        make = Parts("float32")
        model = Sequential(*(part for _ in range(5) for part in (make.conv(), make.norm())))
        _, program = gg.trace(as_trained(model), [gg.to_variable(normal(1, *IMAGE))])
        before = cuda._backend.launches
        fused, report = gg.fuse_bn(program)
    assert (len(report.folded), cuda._backend.launches - before) == (5, 1)
    assert all(weight.place is cuda for weight in fused._weights.values())


def test_float16_weights_fold_with_float32_statistics(place):
    x = gg.to_variable(normal(2, *IMAGE, dtype="float16"))
    out, program = gg.trace(as_trained(Sequential(Parts("float16").conv(), BatchNorm(4))), [x])
    fused, report = gg.fuse_bn(program)
    assert (len(report.folded), fused(x).dtype) == (1, out.dtype)
    assert_close(fused(x).numpy().astype(float), out.numpy().astype(float), 3e-3)


def test_a_fold_that_would_overflow_float16_is_left(place):
    model = Sequential(Conv2D(1, 1, 1, dtype="float16"), BatchNorm(1))
    model[0].weight.set_value(np.full((1, 1, 1, 1), 300, np.float16))
    model[1]._variance.set_value(np.zeros(1, np.float32))
    model.eval()
    x = gg.to_variable(np.array([[[[0, 1e-3]]]], np.float16))
    out, program = gg.trace(model, [x])
    fused, report = gg.fuse_bn(program)
    assert "float16" in report.left[0].reason
    assert_close(fused(x), out)


def test_a_fold_that_would_underflow_float16_is_left(on_cpu):
    model = Sequential(Conv2D(64, 1, 1, dtype="float16", bias_attr=False), BatchNorm(1))
    model[0].weight.set_value(np.full((1, 64, 1, 1), 0.01, np.float16))
    model[1]._variance.set_value(np.full(1, 4e8, np.float32))
    model.eval()
    x = gg.to_variable(np.full((1, 64, 1, 1), 30000, np.float16))
    fused, report = gg.fuse_bn(gg.trace(model, [x])[1])
    assert "float16" in report.left[0].reason
    np.testing.assert_allclose(fused(x).numpy(), 64 * 0.01 * 30000 / 2e4, rtol=2e-3)


def test_a_loop_shares_one_folded_weight(on_cpu):
    step = Sequential(Conv2D(4, 4, 1), BatchNorm(4))
    x = gg.to_variable(normal(1, *IMAGE))
    out, program = gg.trace(as_trained(Sequential(*[step] * 5)), [x])
    fused, report = gg.fuse_bn(program)
    assert (len(report.folded), len(fused.all_parameters())) == (5, 2)
    assert_close(fused(x), out)


def test_a_fetched_weight_keeps_its_values(on_cpu):
    """A loaded program can fetch a weight with no operator in between."""
    net = as_trained(Parts("float32").net(lambda net, x: net.norm(net.conv(x))))
    x = normal(2, *IMAGE)
    out, traced = gg.trace(net, [gg.to_variable(x)])
    fetches = [*traced.fetch_names, net.conv.weight.name]
    parts = traced.ops, traced.list_vars(), traced._weights, traced._feeds
    fused, report = gg.fuse_bn(gg.Program._assemble(*parts, fetches, []))
    result, weight = fused(x)
    assert len(report.folded) == 1
    assert_close(result.numpy(), out.numpy())
    np.testing.assert_array_equal(weight.numpy(), net.conv.weight.numpy())
