"""Random training steps, compiled against eager, with recomputation applied to small images."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Embedding, Layer, Linear
from gpugraph.graph.passes import recompute
from tests.support import normal

pytestmark = pytest.mark.filterwarnings("error")

IMAGE_KINDS = "conv conv grouped again norm block block add gate halves turned dropout pool spread"


class Choices:
    """A step that used the module `random` would not be planned."""

    def __init__(self, seed):
        self.state = seed

    def random(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 33) / 2**31

    def choice(self, items):
        return items[int(self.random() * len(items))]


class RandomNet(Layer):
    """Each call makes the same choices. Every image has one shape, so any two can meet."""

    def __init__(self, seed):
        super().__init__()
        rng = Choices(seed)
        self.seed, self.width = seed, rng.choice([4, 8, 16, 24, 32, 136])
        self.shape = [rng.choice([2, 3, 5]), self.width, *[rng.choice([3, 4, 7])] * 2]

    def layer(self, key, make):
        if str(key) not in self._sub_layers:
            self.add_sublayer(str(key), make())
        return self._sub_layers[str(key)]

    def conv(self, rng, key, x, groups=1):
        size, act = rng.choice([1, 1, 3]), rng.choice([None, None, "relu", "tanh"])
        options = {"groups": groups, "act": act, "bias_attr": rng.choice([None, False])}
        width = self.width
        return self.layer(key, lambda: Conv2D(width, width, size, 1, size // 2, **options))(x)

    def norm(self, rng, key, x, act=None):
        frozen, layout = rng.random() < 0.2, rng.choice(["NCHW"] * 4 + ["NHWC"])
        options = {"use_global_stats": frozen, "data_layout": layout}
        norm = self.layer(f"{layout}{key}", lambda: BatchNorm(self.width, act, **options))
        if layout == "NCHW":
            return norm(x)
        return L.transpose(norm(L.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])

    def image(self, rng, key, seen):
        x, other, half = rng.choice(seen[-2:]), rng.choice(seen), self.width // 2
        match rng.choice(IMAGE_KINDS.split()):
            case "conv":
                return self.conv(rng, key, x)
            case "grouped":
                return self.conv(rng, key, x, rng.choice([2, self.width]))
            case "again":
                return self.conv(rng, "tied", x)
            case "norm":
                return self.norm(rng, rng.choice([key, "tied"]), x, rng.choice([None, "relu"]))
            case "block":
                y = self.norm(rng, key, self.conv(rng, key, x))
                seen += [y] * (rng.random() < 0.2)
                a, b = rng.choice([(y, other), (other, y)] * 4 + [(y, y)])
                return L.relu(a + b) if rng.random() < 0.5 else L.elementwise_add(a, b, act="relu")
            case "add":
                return self.conv(rng, key, x) + other
            case "gate":
                return x * L.sigmoid(other)
            case "halves":
                return L.concat([x[:, half:], other[:, :half]], 1)
            case "turned":
                return L.transpose(x, [0, 1, 3, 2])
            case "dropout":
                return L.dropout(x, 0.25)
            case "pool":
                return L.pool2d(x, 3, "avg", 1, 1)
        return L.expand_as(L.reduce_mean(x, [2, 3], keep_dim=True), x)

    def forward(self, x, ids):
        rng, width, seen = Choices(self.seed), self.width, [x]
        for key in range(rng.choice(range(2, 9))):
            seen.append(self.image(rng, key, seen))
        is_sparse = rng.random() < 0.5
        table = self.layer("table", lambda: Embedding([9, width], is_sparse=is_sparse))
        cell = self.layer("cell", lambda: Linear(width, width))
        state = L.reduce_mean(L.tanh(seen[-1]) * rng.choice(seen), [2, 3])
        for at in range(rng.choice(range(1, 5))):
            state = L.tanh(cell(state) + table(ids[:, at]))
            seen.append(state)
        if rng.random() < 0.3:
            state = L.matmul(state, table.weight, transpose_y=True)
        return L.mean(L.square(state - 0.5)), [
            rng.choice(seen) for _ in range(rng.choice(range(3)))
        ]


def train(seed, wrap):
    """What five steps return, and then the state."""
    gg.seed(seed)
    rng, net = Choices(-seed), RandomNet(seed)

    def batch(n):
        ids = np.random.default_rng(n).integers(9, size=(net.shape[0], 4))
        return gg.to_variable(normal(*net.shape, seed=n)), gg.to_variable(ids)

    with gg.no_grad():
        net(*batch(9))
    weights = net.parameters()
    makers = [
        lambda some: M.SGD(0.05, parameter_list=some),
        lambda some: M.Momentum(0.02, 0.9, some),
        lambda some: M.Adagrad(0.01, 0.1, parameter_list=some),
        lambda some: M.Adam(0.003, epsilon=0.01, parameter_list=some, lazy_mode=True),
    ]
    groups = rng.choice([[weights], [weights[::2], weights[1::2]], [weights, weights[-3:]]])
    optimizers = [rng.choice(makers)(group) for group in groups]
    rounds, looks_again, shown = rng.choice([1, 1, 2]), rng.random() < 0.3, rng.choice(weights)

    def step(*feeds):
        results = [shown * 1.0]
        for _ in range(rounds):
            loss, others = net(*feeds)
            loss.backward()
            for optimizer in optimizers:
                optimizer.minimize(loss)
            net.clear_gradients()
            results += [loss, *others]
        if looks_again:
            results.append(net(*feeds)[0])
        return [x.detach() for x in (*results, shown)]

    step = wrap(step)
    results = [x for n in range(5) for x in step(*batch(n))]
    return [x.numpy() for x in (*results, *net.state_dict().values())]


@pytest.mark.parametrize("seed", range(15))  # enough for each rewrite to apply
def test_a_random_step_gives_what_it_gives_eagerly(seed, on_cpu, monkeypatch):
    monkeypatch.setattr(recompute, "_LEAST_BYTES", 256)
    monkeypatch.setattr(recompute, "_LEAST_WORK", 1)
    expected = train(seed, lambda step: step)
    for found, wanted in zip(train(seed, gg.compile_step), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=2e-4)
