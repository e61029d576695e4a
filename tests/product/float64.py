"""ResNet and MobileNetV2 in plain float64 NumPy, read from checkpoints in PyTorch's names."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, size, stride, fill=0.0):
    border = [(0, 0), (0, 0)] + [(size // 2, size // 2)] * 2
    padded = np.pad(x, border, constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


class Network:
    def __init__(self, weights):
        self.weights = {name: array.astype(np.float64) for name, array in weights.items()}

    def has(self, name):
        return f"{name}.weight" in self.weights

    def unit(self, x, conv, norm, stride=1):
        w = self.weights[f"{conv}.weight"]
        patches = windows(x, w.shape[2], stride)
        if w.shape[1] == 1:
            y = np.einsum("nchwij,cij->nchw", patches, w[:, 0])
        else:
            y = np.tensordot(patches, w, ([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2)
        scale, offset, mean, variance = (
            self.weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + offset

    def head(self, x, name):
        return x.mean((2, 3)) @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]


def resnet(weights, x):
    net = Network(weights)
    x = np.maximum(net.unit(x.astype(np.float64), "conv1", "bn1", 2), 0)
    x = windows(x, 3, 2, -np.inf).max((4, 5))
    for stage in range(1, 5):
        blocks = (f"layer{stage}.{i}" for i in itertools.count())
        for i, block in enumerate(itertools.takewhile(lambda b: net.has(f"{b}.conv1"), blocks)):
            stride = 2 if stage > 1 and i == 0 else 1
            strides = [1, stride, 1] if net.has(f"{block}.conv3") else [stride, 1]
            y = x
            for number, step in enumerate(strides, 1):
                y = net.unit(np.maximum(y, 0), f"{block}.conv{number}", f"{block}.bn{number}", step)
            if net.has(f"{block}.downsample.0"):
                x = net.unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = np.maximum(x + y, 0)
    return net.head(x, "fc")


def mobilenet_v2(weights, x):
    net = Network(weights)

    def clipped(x, name, stride=1):
        return np.clip(net.unit(x, f"{name}.0", f"{name}.1", stride), 0, 6)

    x = clipped(x.astype(np.float64), "features.0", 2)
    for index in range(1, 18):
        block, depthwise = f"features.{index}.conv", int(index > 1)
        y = clipped(x, f"{block}.0") if depthwise else x
        y = clipped(y, f"{block}.{depthwise}", 2 if index in (2, 4, 7, 14) else 1)
        y = net.unit(y, f"{block}.{depthwise + 1}", f"{block}.{depthwise + 2}")
        x = x + y if x.shape == y.shape else y
    return net.head(clipped(x, "features.18"), "classifier.1")
