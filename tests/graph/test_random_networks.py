"""Random image networks go through every stage, and are then run at other batch and image sizes."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import Error
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from tests.support import Net, as_trained, assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore::gpugraph.errors.TraceWarning")

C = 4


def convolution(random):
    size, groups = int(random.choice([1, 3])), int(random.choice([1, 2, C]))
    stride = int(random.choice([1, 1, 2]))
    convolve = D.Conv2D(C, C, size, stride, size // 2, groups=groups)
    return D.Sequential(convolve, D.BatchNorm(C, random.choice([None, "relu", "sigmoid"])))


def residual(random):
    branch = D.Sequential(D.Conv2D(C, C, 3, 1, 1, bias_attr=False), D.BatchNorm(C))
    return Net(lambda net, x: L.relu(x + net.branch(x)), branch=branch)


def gate(random):
    def forward(net, x):
        pooled = L.reshape(L.reduce_mean(x, [2, 3], keep_dim=True), [x.shape[0], -1])
        return x * L.reshape(net.dense(pooled), [x.shape[0], C, 1, 1])

    return Net(forward, dense=D.Linear(C, C, act="sigmoid"))


def shuffle(net, x):
    n, c, h, w = x.shape
    return L.reshape(L.transpose(L.reshape(x, [n, 2, c // 2, h, w]), [0, 2, 1, 3, 4]), x.shape)


def pad_to_even(net, x):
    return L.pad2d(x, [0, -x.shape[2] % 2, 0, -x.shape[3] % 2])


def plain(forward):
    return lambda random: Net(forward)


#: These use no length but the batch size, which they only pass on.
FREE = [
    convolution,
    convolution,
    residual,
    gate,
    lambda random: D.Sequential(D.Conv2DTranspose(C, C, 2, stride=2), D.BatchNorm(C)),
    lambda random: D.Pool2D(3, random.choice(["max", "avg"]), 2, 1),
    plain(lambda net, x: L.concat([x[:, 2:], L.tanh(x[:, :2])], 1)),
    plain(lambda net, x: L.transpose(x, [0, 1, 3, 2])),
    plain(lambda net, x: L.resize_nearest(x, scale=2.0)),
]
SIZED = [
    plain(shuffle),
    plain(pad_to_even),
    plain(lambda net, x: x + L.resize_bilinear(L.pool2d(x, 3, "avg", 2, 1), x.shape[2:])),
    plain(lambda net, x: x - L.reduce_sum(x, [2, 3], True) / (x.shape[2] * x.shape[3])),
    plain(lambda net, x: x * x.shape[2] ** -0.5),
    plain(lambda net, x: x * 2 if x.shape[2] > x.shape[3] else x),
    plain(lambda net, x: x[:, :, : (x.shape[2] + 1) // 2]),
]
SHAPES = [(2, C, 6, 8), (1, C, 6, 8), (3, C, 8, 6), (2, C, 4, 12), (2, C, 7, 9)]


def check(seed, folder):
    random = np.random.default_rng(seed)
    gg.seed(seed)
    kinds = [*random.choice(FREE, 4), *random.choice(SIZED, seed % 3)]
    net = as_trained(D.Sequential(*(kind(random) for kind in random.permutation(kinds))), seed)
    traced = gg.trace(net, [gg.to_variable(normal(*SHAPES[0]))])[1]
    folded = gg.fuse_bn(traced)[0]
    stages = {"traced": traced, "folded": folded, "compiled": gg.compile(folded)}
    for name in ("classic", "m.pdmodel"):
        folded.save(folder / name)
        stages[name] = gg.load_program(folder / name)
    stages["reloaded and compiled"], fast = gg.compile(stages["classic"]), gg.compile(net)
    for shape in SHAPES:
        x = normal(*shape, seed=seed)
        expected, refusing = net(gg.to_variable(x)), set()
        assert_close(fast(x), expected, 1e-4)
        for name, run in stages.items():
            try:
                found = run(x)
            except Error:
                refusing.add(name)
            else:
                assert_close(found, expected, 1e-4)
        may_refuse = seed % 3 and shape[1:] != SHAPES[0][1:]
        assert refusing in (set(), set(stages) if may_refuse else set())


@pytest.mark.parametrize("seed", range(60))
def test_every_stage_gives_the_layers_result_or_all_refuse(on_cpu, tmp_path, seed):
    check(seed, tmp_path)


def test_so_it_is_on_cuda(cuda, tmp_path):
    with gg.guard(cuda):
        check(1, tmp_path)
