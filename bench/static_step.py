"""Static training programs, for gpugraph and, as a worker in Python 3.7, for Paddle 1.8.5.

Each builder takes `fluid` and a size, and returns its loss, its optimizer, and a function that
makes a feed from a random stream.
"""

import itertools
import zlib
from functools import partial

import numpy as np

from bench.paddle_worker import Repeater, serve

#: How many feeds are made beforehand. No two of those with LoD have the same lengths.
BATCHES = 512


def _classified(fluid, features, classes):
    label = fluid.data("label", [None, 1], "int64")
    logits = fluid.layers.fc(features, classes)
    return fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(logits, label))


def _images(batch, shape, classes):
    return lambda random: {
        "x": random.randn(batch, *shape).astype("float32"),
        "label": random.randint(classes, size=(batch, 1)),
    }


def perceptron(fluid, width):
    x = fluid.data("x", [None, 784])
    for _ in range(2):
        x = fluid.layers.fc(x, width, act="relu")
    return _classified(fluid, x, 10), fluid.optimizer.Adam(1e-3), _images(64, [784], 10)


def lenet(fluid, batch):
    x = fluid.data("x", [None, 1, 28, 28])
    for filters in (20, 50):
        x = fluid.nets.simple_img_conv_pool(x, filters, 5, 2, 2, act="relu")
    return _classified(fluid, x, 10), fluid.optimizer.Adam(1e-3), _images(batch, [1, 28, 28], 10)


def resnet18(fluid, side):
    layers = fluid.layers

    def unit(x, filters, size, stride, act=None):
        x = layers.conv2d(x, filters, size, stride, size // 2, bias_attr=False)
        return layers.batch_norm(x, act)

    x = unit(fluid.data("x", [None, 3, side, side]), 64, 7, 2, "relu")
    x = layers.pool2d(x, 3, "max", 2, 1)
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // x.shape[1]
        shortcut = x if stride == 1 else unit(x, filters, 1, stride)
        x = unit(unit(x, filters, 3, stride, "relu"), filters, 3, 1)
        x = layers.elementwise_add(x, shortcut, act="relu")
    loss = _classified(fluid, layers.pool2d(x, pool_type="avg", global_pooling=True), 100)
    rate = layers.piecewise_decay([1000, 2000], [1e-3, 1e-4, 1e-5])
    decay = fluid.regularizer.L2Decay(1e-4)
    optimizer = fluid.optimizer.Momentum(rate, 0.9, regularization=decay)
    return loss, optimizer, _images(8, [3, side, side], 100)


def encoder(fluid, width):
    layers, length, heads = fluid.layers, 64, width // 32
    x = fluid.embedding(fluid.data("x", [None, length], "int64"), [2000, width])

    def split(x):
        x = layers.reshape(layers.fc(x, width, 2), [0, 0, heads, width // heads])
        return layers.transpose(x, [0, 2, 1, 3])

    for _ in range(2):
        weights = layers.softmax(layers.matmul(split(x), split(x), transpose_y=True, alpha=0.17))
        mixed = layers.transpose(layers.matmul(weights, split(x)), [0, 2, 1, 3])
        x = x + layers.fc(layers.reshape(mixed, [0, 0, width]), width, 2)
        x = layers.layer_norm(x, begin_norm_axis=2)
        x = x + layers.fc(layers.fc(x, 4 * width, 2, act="gelu"), width, 2)
        x = layers.layer_norm(x, begin_norm_axis=2)
    clip = fluid.clip.GradientClipByGlobalNorm(1.0)
    optimizer = fluid.optimizer.Adam(layers.noam_decay(width, 4000), grad_clip=clip)
    return (
        _classified(fluid, layers.reduce_mean(x, 1), 2),
        optimizer,
        lambda random: {
            "x": random.randint(2000, size=(8, length)),
            "label": random.randint(2, size=(8, 1)),
        },
    )


def _sequences(fluid, random, lengths, high):
    values = random.randint(high, size=(sum(lengths), 1))
    return fluid.create_lod_tensor(values, [lengths], fluid.CPUPlace())


def _words(fluid, width):
    words = fluid.data("x", [None, 1], "int64", lod_level=1)
    return fluid.layers.embedding(words, [5000, width], is_sparse=True)


def _reviews(fluid):
    return lambda random: {
        "x": _sequences(fluid, random, random.randint(5, 60, 32).tolist(), 5000),
        "label": random.randint(2, size=(32, 1)),
    }


def lod_convolution(fluid, width):
    x = _words(fluid, width)
    pooled = [fluid.nets.sequence_conv_pool(x, width, n, act="tanh") for n in (3, 4)]
    return _classified(fluid, pooled, 2), fluid.optimizer.Adagrad(0.01), _reviews(fluid)


def lod_lstm(fluid, width):
    layers = fluid.layers
    hidden, _ = layers.dynamic_lstm(layers.fc(_words(fluid, width), 4 * width), 4 * width)
    loss = _classified(fluid, layers.sequence_pool(hidden, "max"), 2)
    return loss, fluid.optimizer.Adagrad(0.01), _reviews(fluid)


def lod_tagger(fluid, width):
    layers, x = fluid.layers, _words(fluid, width)
    both = [layers.dynamic_gru(layers.fc(x, 3 * width), width, is_reverse=r) for r in (False, True)]
    tags = fluid.data("label", [None, 1], "int64", lod_level=1)
    cost = layers.linear_chain_crf(layers.fc(layers.concat(both, 1), 20), tags, "transitions")

    def feed(random):
        lengths = random.randint(5, 60, 32).tolist()
        highs = {"x": 5000, "label": 20}
        return {name: _sequences(fluid, random, lengths, high) for name, high in highs.items()}

    return layers.mean(cost), fluid.optimizer.SGD(1e-3), feed


def _clicks(fluid, rows, optimizer):
    layers, slots = fluid.layers, [f"slot{i}" for i in range(26)]
    table = fluid.ParamAttr("table")
    found = [
        layers.embedding(fluid.data(name, [None, 1], "int64"), [rows, 10], True, param_attr=table)
        for name in slots
    ]
    x = layers.concat([*found, fluid.data("x", [None, 13])], 1)
    for _ in range(3):
        x = layers.fc(x, 128, act="relu")
    dense = _images(256, [13], 2)

    def feed(random):
        return dict(dense(random), **{name: random.randint(rows, size=(256, 1)) for name in slots})

    return _classified(fluid, x, 2), optimizer, feed


def clicks_adagrad(fluid, rows):
    return _clicks(fluid, rows, fluid.optimizer.Adagrad(0.01))


def clicks_adam(fluid, rows):
    return _clicks(fluid, rows, fluid.optimizer.Adam(1e-3))


def training_step(fluid, name, size, place=None):
    """A function that runs the program on its next feed, and gives the loss as a number."""
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        loss, optimizer, make_feed = globals()[name](fluid, size)
        optimizer.minimize(loss)
    place = place or fluid.CPUPlace()
    executor = fluid.Executor(place)
    executor.run(startup, scope=scope)
    for p in main.all_parameters():
        if len(p.shape) > 1:
            inputs = np.prod(p.shape[1:]) if len(p.shape) > 2 else min(p.shape[0], 1000)
            values = (
                np.random.RandomState(zlib.crc32(p.name.encode())).randn(*p.shape) / inputs**0.5
            )
            scope.find_var(p.name).get_tensor().set(values.astype("float32"), place)
    random = np.random.RandomState(0)
    count = BATCHES if name.startswith("lod") else 16
    feeds = itertools.cycle([make_feed(random) for _ in range(count)])

    def step():
        options = {"scope": scope, "use_program_cache": True}
        return executor.run(main, next(feeds), [loss], **options)[0].item()

    return step


if __name__ == "__main__":
    from paddle import fluid

    serve(Repeater(partial(training_step, fluid)))
