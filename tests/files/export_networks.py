"""Export seeded networks for text, speech and segmentation, with Paddle's results.

Run by Paddle 2 or 3: `python export_networks.py FOLDER [NAME ...]`. Each network gets a folder with
`model.*` and `results.npz`, which has inputs `x0`, `x1` and outputs `y0_0`, `y0_1`, ...
"""

import os
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

WORDS, WIDTH = 20, 16


def block(inputs, outputs, size=3, dilation=1):
    convolution = nn.Conv2D(inputs, outputs, size, padding="SAME", dilation=dilation)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), nn.ReLU())


def resized(x, like):
    return F.interpolate(x, paddle.shape(like)[2:], mode="bilinear")


class Text(nn.Layer):
    """Takes word numbers, of which 0 is padding."""

    shapes, spec, dtype = [(1, 5), (3, 9)], [None, None], "int64"

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH, 0), nn.Embedding(32, WIDTH)
        self.out = nn.Linear(WIDTH, WORDS)

    def embedded(self, x):
        ones = paddle.ones_like(x)
        return self.words(x) + self.places(paddle.cumsum(ones, 1) - ones)


class Bert(Text):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 32, activation="gelu")
        self.norm, self.encoder = nn.LayerNorm(WIDTH, 1e-12), nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        mask = ((x == 0).astype("float32") * -1e4).unsqueeze([1, 2])
        states = self.encoder(self.norm(self.embedded(x)), mask)
        return states, F.tanh(self.out(states[:, 0]))


class Translator(Text):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(WIDTH, 2, 1, 2, 24, normalize_before=True)

    def forward(self, x):
        target = self.embedded(x[:, 1:])
        length = paddle.shape(target)[1]
        causal = paddle.triu(paddle.full([length, length], -np.inf), 1)
        states = self.transformer(self.embedded(x), target, (x != 0).unsqueeze([1, 2]), causal)
        return F.log_softmax(self.out(states)), states @ self.words.weight.T


class Rotary(Text):
    """A decoder block with RMS norm, rotary positions and a gated perceptron."""

    def __init__(self):
        super().__init__()
        self.qkv, self.gate = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.register_buffer("rates", paddle.to_tensor([1.0, 0.1, 0.01, 0.001]))

    def forward(self, x):
        h, length = self.words(x), paddle.shape(x)[1]
        normed = h * paddle.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        q, k, v = self.qkv(normed).reshape([0, 0, 2, 24]).transpose([0, 2, 1, 3]).split(3, -1)
        angles = paddle.outer(paddle.arange(length).astype("float32"), self.rates).tile([1, 2])
        q, k = (
            y * angles.cos() + paddle.concat([-y[..., 4:], y[..., :4]], -1) * angles.sin()
            for y in (q, k)
        )
        scores = paddle.matmul(q, k, transpose_y=True) / 8**0.5
        seen = paddle.tril(paddle.ones([length, length], "bool"))
        scores = paddle.where(seen, scores, paddle.full_like(scores, -1e9))
        h = h + (F.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2)
        logits = self.out(F.glu(self.gate(h)))[:, -1]
        return logits, *paddle.topk(logits, 3)


class Tagger(Text):
    """Cells that Paddle exports as loops, after a fused recurrent layer."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, 4, direction="bidirect")
        self.cells = nn.BiRNN(nn.LSTMCell(8, 8), nn.LSTMCell(8, 8))

    def forward(self, x):
        states, _ = self.gru(self.words(x), sequence_length=(x != 0).astype("int64").sum(1))
        scores = self.out(self.cells(states)[0])
        return scores, scores.argmax(-1)


class Speech(nn.Layer):
    shapes, spec, dtype = [(1, 4, 20), (2, 4, 33)], [None, 4, None], "float32"

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            *(nn.Conv1D(4, 8, 5, 2, 2), nn.BatchNorm1D(8), nn.Swish(), nn.Pad1D(2, "reflect")),
            *(nn.Conv1D(8, 8, 3, dilation=2, groups=8), nn.InstanceNorm1D(8), nn.MaxPool1D(2)),
        )
        self.up = nn.Sequential(
            nn.utils.weight_norm(nn.Conv1DTranspose(8, 2, 4, 2, 1)), nn.AvgPool1D(3, 1, 1)
        )
        self.lstm = nn.LSTM(8, 6)

    def forward(self, x):
        y = self.front(x)
        pooled = paddle.concat([y.mean(2), y.std(2), F.adaptive_avg_pool1d(y, 1).squeeze(2)], 1)
        return self.up(y), F.normalize(pooled), self.lstm(y.transpose([0, 2, 1]))[0]


class Segmenter(nn.Layer):
    """Dilated and pooled pyramids, channel and spatial attention, and a skip connection."""

    shapes, spec, dtype = [(1, 3, 24, 32), (2, 3, 29, 27)], [None, 3, None, None], "float32"

    def __init__(self):
        super().__init__()
        self.stem, self.down = block(3, 8), nn.Sequential(nn.MaxPool2D(3, 2, 1), block(8, 8))
        self.dilated = nn.LayerList(
            nn.Sequential(nn.Conv2D(8, 4, 3, 1, rate, rate), nn.BatchNorm2D(4)) for rate in (2, 5)
        )
        self.pooled = nn.LayerList(
            nn.Sequential(nn.AdaptiveAvgPool2D(size), block(8, 4, 1)) for size in (1, 6)
        )
        self.spatial = nn.Conv2D(2, 1, 7, padding=3)
        self.up = nn.Sequential(nn.Conv2DTranspose(16, 8, 2, 2), nn.BatchNorm2D(8), nn.PReLU(8))
        self.head = nn.Sequential(block(16, 8), nn.Dropout2D(), nn.Conv2D(8, 5, 1))

    def forward(self, x):
        skip = self.stem(x)
        y = self.down(skip)
        parts = [each(y) for each in self.dilated] + [resized(each(y), y) for each in self.pooled]
        y = paddle.concat(parts, 1)
        y = y * F.sigmoid(F.adaptive_max_pool2d(y, 1))
        summary = paddle.concat([y.mean(1, keepdim=True), y.max(1, keepdim=True)], 1)
        y = self.up(y * F.sigmoid(self.spatial(summary)))
        logits = self.head(paddle.concat([resized(y, skip), skip], 1))
        return F.softmax(logits, 1), paddle.argmax(logits, 1, dtype="int32")


class Swin(nn.Layer):
    """Attention inside shifted windows, a merge of patches, and a class token."""

    shapes, spec, dtype = [(1, 3, 16, 16), (3, 3, 16, 16)], [None, 3, 16, 16], "float32"

    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(nn.Conv2D(3, 8, 2, 2), nn.BatchNorm2D(8))
        self.attention, self.merge = nn.MultiHeadAttention(8, 2), nn.Linear(32, 8)
        self.table, self.token = self.create_parameter([7, 2]), self.create_parameter([1, 1, 8])
        self.register_buffer("gaps", paddle.to_tensor(np.arange(256) % 7))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, normalize_before=True)

    def forward(self, x):
        y = paddle.roll(self.patches(x).transpose([0, 2, 3, 1]), [-2, -2], [1, 2])
        y = y.reshape([-1, 2, 4, 2, 4, 8]).transpose([0, 1, 3, 2, 4, 5]).reshape([-1, 16, 8])
        bias = paddle.index_select(self.table, self.gaps).reshape([16, 16, 2]).transpose([2, 0, 1])
        y = self.attention(y, attn_mask=bias.unsqueeze(0))
        y = y.reshape([-1, 2, 2, 4, 4, 8]).transpose([0, 1, 3, 2, 4, 5]).reshape([-1, 8, 8, 8])
        y = paddle.concat([y[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], -1)
        token = self.token.expand([paddle.shape(x)[0], -1, -1])
        y = self.encoder(paddle.concat([token, self.merge(y).flatten(1, 2)], 1))
        return y[:, 0], y[:, 1:].mean(1)


NETWORKS = {
    kind.__name__: kind for kind in (Bert, Translator, Rotary, Tagger, Speech, Segmenter, Swin)
}


def example(shape, dtype, random):
    if dtype == "float32":
        return random.randn(*shape).astype(dtype)
    words = random.randint(1, WORDS, shape).astype(dtype)
    for row in range(1, shape[0]):
        words[row, -2 * row :] = 0
    return words


def export(name, folder):
    random, net, results = np.random.RandomState(0), NETWORKS[name](), {}
    for key, weight in net.named_parameters():
        values = random.normal(0, 0.3, weight.shape).astype("float32")
        weight.set_value(np.abs(values) + 0.5 if "variance" in key else values)
    net.eval()
    for i, shape in enumerate(net.shapes):
        results[f"x{i}"] = x = example(shape, net.dtype, random)
        results.update((f"y{i}_{j}", y.numpy()) for j, y in enumerate(net(paddle.to_tensor(x))))
    spec = paddle.static.InputSpec(net.spec, net.dtype, "x")
    paddle.jit.save(net, os.path.join(folder, name, "model"), [spec])
    np.savez(os.path.join(folder, name, "results.npz"), **results)


if __name__ == "__main__":
    for name in sys.argv[2:] or NETWORKS:
        export(name, sys.argv[1])
