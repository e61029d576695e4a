"""Run by Paddle 2 or 3: `python export_control_flow.py FOLDER`.

Converts small networks with branches, loops and lists, wired like the heads of PaddleDetection and
PaddleOCR. Each gets a folder with `results.npz`: at two sizes, its input and results.
"""

import os
import sys

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

CLASSES, WIDTH = 5, 6


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, WIDTH, 3, 2, 1), nn.BatchNorm2D(WIDTH), nn.Tanh())
        self.head = nn.Sequential(nn.Conv2D(WIDTH, WIDTH, 1), nn.BatchNorm2D(WIDTH))
        self.score, self.out = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, CLASSES)
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.cell = nn.GRUCell(WIDTH + CLASSES, WIDTH)

    def features(self, x):
        return self.stem(x).flatten(2).transpose([0, 2, 1])

    def attend(self, features, query):
        weights = F.softmax(self.score(paddle.tanh(features + query.unsqueeze(1))), axis=1)
        return (weights * features).sum(1)


class Branches(Net):
    """The inputs take different ways through each condition."""

    def forward(self, x):
        y = self.stem(x)
        if x.mean() > 0:
            y = self.head(y)
            if paddle.shape(x)[0] > 1:
                y = y * 2
        else:
            y = F.relu(y)[:, :, 1:]
        if paddle.shape(x)[3] > 8:
            z, count = y.mean([2, 3]), paddle.shape(y)[2]
        else:
            z, count = y.max([2, 3]), paddle.shape(y)[3]
        if z.sum() > 1000:
            return y, z
        return y + 1, z * count.astype("float32")


class MaskHead(Net):
    """A stand-in where nothing is found, and lists that gain an entry for each image."""

    def forward(self, x):
        y = self.stem(x)
        found = paddle.nonzero(x[:, 0, 0, 0] > 2)
        if found.shape[0] == 0:
            masks = paddle.full([1, WIDTH], -1.0)
        else:
            masks = self.head(paddle.gather(y, found.flatten())).mean([2, 3])
        rows, counts = [], []
        for i in range(paddle.shape(x)[0]):
            pixels = y[i].flatten(1).transpose([1, 0])
            kept = paddle.nonzero(pixels[:, 0] > pixels[:, 0].mean()).flatten()
            if kept.shape[0] % 2 == 0:
                part = paddle.gather(pixels, kept)
            else:
                part = -paddle.gather(pixels, kept[1:])
            if kept.shape[0] > 2:
                rows.append(part)
            counts.append(paddle.shape(part)[0:1])
        return masks, paddle.concat(rows), paddle.concat(counts)


class TableHead(Net):
    """Fills a buffer step by step, and feeds each choice back."""

    def forward(self, x):
        features, batch = self.features(x), paddle.shape(x)[0]
        hidden, chosen = paddle.zeros([batch, WIDTH]), paddle.zeros([batch], "int32")
        scores = paddle.zeros([batch, 5, CLASSES])
        for i in range(paddle.to_tensor(4) + 1):
            fed = paddle.concat([self.attend(features, hidden), F.one_hot(chosen, CLASSES)], 1)
            _, hidden = self.cell(fed, hidden)
            step = self.out(hidden)
            chosen = step.argmax(1, dtype="int32")
            scores[:, i, :] = step
        return F.softmax(scores), chosen


class Decoder(Net):
    """Lengthens a sequence until it has enough of something."""

    def forward(self, x):
        features, batch = self.features(x), paddle.shape(x)[0]
        tokens, odds = paddle.full([batch, 1], 2, "int64"), paddle.ones([batch, 1])
        for _ in range(1, paddle.to_tensor(9)):
            query = self.embedding(tokens).sum(1)
            step = F.softmax(self.out(self.attend(features, query) + query))
            if odds.sum() > 3.5:
                break
            tokens = paddle.concat([tokens, step.argmax(1).reshape([-1, 1])], 1)
            odds = paddle.concat([odds, step.max(1).reshape([-1, 1])], 1)
        return tokens, odds


class Lists(Net):
    """Nested loops, one of which may not run, values that swap, and entries read back."""

    def forward(self, x):
        a = self.features(x).mean(1)
        b, history, sums = a * 0.5, [a], []
        for i in range(paddle.shape(x)[0] + 1):
            j = paddle.zeros([], "int32")
            while j < i:
                a, b = b, a
                b = b + 0.25
                j = j + 1
            history.append(
                paddle.tensor.array_read(history, paddle.full([1], i, "int64")) * 0.5 + a
            )
            sums.append(b.sum())
        return paddle.stack(history, 1), paddle.concat(history, 1), history[-1], paddle.stack(sums)


class Stack(Net):
    """Takes entries off both ends of a list, inside a loop and after it."""

    def forward(self, x):
        a = self.features(x).mean(1)
        row = a[0]
        kept, rows = [a], [row]
        for _ in range(paddle.shape(x)[0] + 2):
            kept.append(a * 2)
            kept.append(a + 1)
            a = kept.pop() * 0.5
            row = row + 1
            rows.append(row)
        first = kept.pop(0)
        last = kept.pop()
        return first, last, paddle.stack(kept), rows.pop() * 2


def export(kind, folder):
    paddle.seed(0)
    net, random = kind(), np.random.RandomState(0)
    for name, weight in net.state_dict().items():
        values = random.normal(0, 0.5, weight.shape).astype("float32")
        weight.set_value(np.abs(values) + 0.5 if "variance" in name else values)
    net.eval()
    path, results = os.path.join(folder, "model"), {}
    spec = [paddle.static.InputSpec([None, 3, None, None], name="x")]
    paddle.jit.save(paddle.jit.to_static(net, spec, full_graph=True), path)
    saved = paddle.jit.load(path)
    for i, (shape, centre) in enumerate([((1, 3, 6, 10), -0.5), ((3, 3, 8, 6), 2.0)]):
        results[f"x{i}"] = x = random.normal(centre, 1, shape).astype("float32")
        outputs = saved(paddle.to_tensor(x))
        results.update((f"y{i}_{j}", y.numpy()) for j, y in enumerate(outputs))
    np.savez(os.path.join(folder, "results.npz"), **results)


if __name__ == "__main__":
    for model in (Branches, MaskHead, TableHead, Decoder, Lists, Stack):
        export(model, os.path.join(sys.argv[1], model.__name__))
