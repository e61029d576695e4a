"""Layers whose traces hold for some inputs only, with inputs that they hold for and others."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import gpugraph as gg
from gpugraph.fluid import layers as L
from gpugraph.fluid import nets
from tests.support import Net, normal


@dataclass
class Case:
    forward: Any
    #: The first is traced.
    good: list
    bad: list

    def program(self):
        net = Net(lambda net, x: self.forward(x))
        return gg.trace(net, [gg.to_variable(self.good[0])], ["x"])[1]

    def expected(self, x):
        return self.forward(gg.to_variable(x)).numpy()


def shaped(forward, good, bad=()):
    return Case(forward, [normal(*shape) for shape in good], [normal(*shape) for shape in bad])


def free(forward):
    """It only computes with lengths, and passes them on."""
    return shaped(forward, [(2, 4, 6, 8), (1, 4, 8, 6), (3, 4, 5, 11)])


def halved(x):
    return L.pool2d(x, 3, "avg", 2, 1)


ONES = np.ones((2, 3), "float32")
CASES = {
    "both sides": shaped(
        lambda x: x * float(x.shape[1]) + float(x.shape[2]), [(2, 4, 6), (3, 4, 6)], [(2, 6, 4)]
    ),
    "one side": shaped(lambda x: x / float(x.shape[2]), [(2, 4, 6), (1, 5, 6)], [(2, 6, 4)]),
    "area": shaped(
        lambda x: x / float(x.shape[1] * x.shape[2]), [(2, 4, 6), (2, 6, 4)], [(2, 4, 4)]
    ),
    "only the batch": shaped(
        lambda x: L.reshape(L.reduce_max(x, [2, 3], keep_dim=True), [x.shape[0], -1]),
        [(1, 3, 4, 6), (1, 3, 6, 4), (5, 3, 2, 2)],
    ),
    "range": shaped(lambda x: x * (2 if x.shape[0] > 1 else 3), [(2, 3), (7, 1)], [(1, 3)]),
    "padding": shaped(
        lambda x: x * float(-x.shape[1] % 4) + float((1 - x.shape[1]) // 8),
        [(2, 3), (2, 7)],
        [(2, 4), (2, 11)],
    ),
    "size of an unused value": shaped(
        lambda x: x * float(L.concat([x, x], 1).shape[1]), [(2, 3), (1, 3)], [(3, 2)]
    ),
    "text": shaped(lambda x: x * {"3": 2, "4": 5}[f"{x.shape[1]}"], [(2, 3), (1, 3)], [(2, 4)]),
    "text beside a logarithm": shaped(
        lambda x: L.log(x * x + 1) * {"3": 2, "4": 5}[str(x.shape[1])], [(2, 3)], [(2, 4)]
    ),
    "rank": shaped(lambda x: x * len(L.squeeze(x, []).shape), [(1, 3), (1, 4)], [(2, 3)]),
    "squeezed": shaped(
        lambda x: L.reshape(x, [x.shape[0], L.squeeze(x, []).shape[1], -1]),
        [(2, 1, 4, 3), (3, 1, 2, 5)],
        [(2, 2, 4, 3)],
    ),
    "last axis of one row": shaped(
        lambda x: L.reduce_sum(L.split(L.squeeze(x, []), 2, -1)[0], -1),
        [(1, 3, 4), (1, 2, 6)],
    ),
    "attention": shaped(
        lambda x: nets.scaled_dot_product_attention(x, x, x), [(2, 3, 4), (1, 5, 4)], [(2, 3, 6)]
    ),
    "shuffled doubles": shaped(
        lambda x: L.shuffle_channel(x.astype("float64"), 2), [(2, 6, 2, 2), (1, 12, 2, 3)]
    ),
    "resized": free(lambda x: x + L.resize_bilinear(halved(x), x.shape[2:])),
    "doubled": free(lambda x: L.resize_nearest(x, [2 * x.shape[2], x.shape[3] + 1])),
    "reshaped": free(lambda x: L.reshape(x, [x.shape[0], 2, 2, x.shape[2], x.shape[3]])),
    "filled": free(lambda x: x + L.ones([x.shape[0], 1, x.shape[2], 1], "float32")),
    "expanded": free(lambda x: L.expand(x[:, :, :1], [1, 1, x.shape[2], 1])),
    "sliced": free(lambda x: x[:, :, 1 : x.shape[2] // 2, : x.shape[3] - 1]),
    "last": free(lambda x: x[:, :, x.shape[2] - 1]),
    "padded": free(lambda x: L.pad2d(x, [0, -x.shape[2] % 4, 1, -x.shape[3] % 4])),
    "split": free(lambda x: L.split(x, [2, x.shape[3] - 2], 3)[1]),
    "cropped": free(lambda x: L.crop_tensor(L.pad2d(x, [1, 1, 1, 1]), x.shape)),
    "largest": free(lambda x: L.topk(x, x.shape[3] // 2)[0]),
    "fewer than traced": shaped(lambda x: L.topk(x, x.shape[1] // 2)[0], [(2, 8), (1, 2)]),
    "scaled": free(lambda x: x * x.shape[2]),
    "positions": free(lambda x: x + L.range(0, x.shape[3], 1, "float32")),
    "whole positions": free(lambda x: x + L.range(0, x.shape[3], 1, "int64")),
    "spaced": free(lambda x: x + L.linspace(-1.0, 1.0, x.shape[3], "float32")),
    "shifted": free(lambda x: x.shape[2] - x * x.shape[3] + (x.shape[0] - 1)),
    "shifted integers": free(lambda x: L.argmax(x, 1) * x.shape[2] + x.shape[3]),
    "scaled doubles": free(lambda x: x.astype("float64") * x.shape[2] - x.shape[3]),
    "by 1 and by 0": shaped(lambda x: x * x.shape[1] + (x.shape[0] - 1), [(2, 3), (1, 1)]),
    "true": Case(lambda x: x * (2 if L.mean(x) > 0 else 3), [ONES, ONES[:1] * 7], [-ONES]),
    "false": Case(lambda x: x * (2 if L.reduce_sum(x) else 3), [-ONES, ONES * 0], [ONES]),
    "two tests": Case(
        lambda x: x * (2 if L.mean(x) > 0 and L.reduce_max(x) < 5 else 3),
        [ONES, ONES * 4],
        [-ONES, ONES * 6],
    ),
    "number": Case(lambda x: x * float(L.reduce_max(x)), [ONES, ONES[:1]], [ONES * 1.01]),
    "array": Case(lambda x: x + gg.to_variable(x.numpy()), [ONES], [-ONES, ONES.T, ONES[:1]]),
    "integers": Case(
        lambda x: x * int(L.argmax(x, 1)[0]),
        [normal(2, 3), normal(2, 3) * 2],
        [-normal(2, 3)],
    ),
}
