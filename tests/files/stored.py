"""The golden files and their network, for the tests of weight files."""

import json
from pathlib import Path

import numpy as np

import gpugraph as gg
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Pool2D

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = {case["path"]: case for case in json.loads((GOLDEN / "manifest.json").read_text())}


def recorded(path, what="values", prefix=""):
    with np.load(GOLDEN / f"{path}.{what}.npz") as arrays:
        return {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}


def as_values(arrays):
    """With bfloat16's bits as the upper halves of float32."""
    return {
        name: np.stack([np.zeros_like(x), x], -1).view("<f4")[..., 0] if x.dtype == "u2" else x
        for name, x in arrays.items()
    }


def values(layer):
    return {name: p.numpy() for name, p in layer.state_dict().items()}


def assert_same(actual, expected):
    """The same names, shapes, types and bits."""
    assert sorted(actual) == sorted(expected)
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        assert found.tobytes() == wanted.tobytes(), name


class GoldenNet(gg.Layer):
    def __init__(self, classes=5):
        super().__init__()
        self.conv1 = Conv2D(3, 4, 3, padding=1, bias_attr=False)
        self.bn1 = BatchNorm(4, act="relu")
        self.conv2 = Conv2D(4, 4, 3, padding=1, bias_attr=False)
        self.bn2 = BatchNorm(4)
        self.pool = Pool2D(2, "max", 2)
        self.fc = Linear(64, classes)

    def forward(self, x):
        x = self.bn1(self.conv1(x))
        x = self.pool(layers.relu(x + self.bn2(self.conv2(x))))
        return self.fc(layers.reshape(x, [-1, 64]))
