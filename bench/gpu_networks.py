"""The networks of gpu_cases.py, as after training. All need a guard."""

from typing import NamedTuple

import numpy as np

import gpugraph as gg
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import (
    BatchNorm,
    Conv2D,
    Embedding,
    LayerNorm,
    Linear,
    Pool2D,
    Sequential,
)
from tests.support import Net, as_trained


class BertSizes(NamedTuple):
    width: int
    heads: int
    depth: int
    tokens: int
    #: How many words, positions and segments there are.
    tables: tuple[int, int, int]

    def ids(self, batch):
        """Those three for each token. No sequence is padded, so there is no mask."""
        words = np.random.default_rng(0).integers(self.tables[0], size=(batch, self.tokens))
        positions = np.broadcast_to(np.arange(self.tokens), words.shape)
        return np.stack([words, positions, 2 * positions // self.tokens])


BERTS = {
    "bert": BertSizes(768, 12, 12, 128, (30522, 512, 2)),
    "tiny bert": BertSizes(16, 2, 1, 8, (9, 8, 2)),
}


def _encoder(width, heads):
    def by_head(x):
        return layers.transpose(layers.reshape(x, [0, 0, heads, width // heads]), [0, 2, 1, 3])

    def forward(net, x):
        query, key, value = (by_head(part(x)) for part in (net.query, net.key, net.value))
        scores = layers.matmul(query, key, transpose_y=True, alpha=(width // heads) ** -0.5)
        mixed = layers.transpose(layers.matmul(layers.softmax(scores), value), [0, 2, 1, 3])
        x = net.first_norm(x + net.out(layers.reshape(mixed, [0, 0, width])))
        return net.second_norm(x + net.narrow(net.widen(x)))

    return Net(
        forward,
        **{name: Linear(width, width) for name in ("query", "key", "value", "out")},
        first_norm=LayerNorm(width),
        widen=Linear(width, 4 * width, act="gelu"),
        narrow=Linear(4 * width, width),
        second_norm=LayerNorm(width),
    )


def _bert(sizes):
    def forward(net, ids):
        words, positions, segments = layers.unstack(ids)
        x = net.words(words) + net.positions(positions) + net.segments(segments)
        return net.pooler(net.body(net.norm(x))[:, 0])

    tables = zip(("words", "positions", "segments"), sizes.tables, strict=True)
    return Net(
        forward,
        **{name: Embedding([rows, sizes.width]) for name, rows in tables},
        norm=LayerNorm(sizes.width),
        body=Sequential(*(_encoder(sizes.width, sizes.heads) for _ in range(sizes.depth))),
        pooler=Linear(sizes.width, sizes.width, act="tanh"),
    )


def _tiny():
    return Net(
        lambda net, x: net.fc(layers.flatten(net.pool(net.unit(x)))),
        unit=Sequential(Conv2D(3, 8, 1, bias_attr=False), BatchNorm(8, "relu")),
        pool=Pool2D(pool_type="avg", global_pooling=True),
        fc=Linear(8, 8),
    )


def _perceptron():
    return Sequential(Linear(64, 128, act="relu"), Linear(128, 128, act="relu"), Linear(128, 10))


def network(name):
    """In eval mode. "tiny" stands in for a classifier of images."""
    gg.seed(0)
    if name in BERTS:
        return as_trained(_bert(BERTS[name]))
    build = {"tiny": _tiny, "perceptron": _perceptron}.get(name) or getattr(gg.models, name)
    model = as_trained(build())
    # Small branches, as after training, or the activations would outgrow float16.
    for key, parameter in model.state_dict().items():
        if key.endswith("bn3.weight"):
            parameter.set_value(parameter.numpy() / 4)
    return model
