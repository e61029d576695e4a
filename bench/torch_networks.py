"""Our classifiers in PyTorch, laid out as torchvision's are, and given our weights."""

import torch
from torch import nn

from gpugraph.models._mobilenet import _STAGES as MOBILENET_STAGES


def _unit(inputs, outputs, size, stride=1, groups=1, activation=None):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [
        convolution,
        nn.BatchNorm2d(outputs),
        *([activation(inplace=True)] if activation else []),
    ]


def _head(channels, classes):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


class _Residual(nn.Module):
    def __init__(self, branch, shortcut=(), relu=False):
        super().__init__()
        self.branch, self.relu = nn.Sequential(*branch), relu
        self.shortcut = nn.Sequential(*shortcut) if shortcut else None

    def forward(self, x):
        y = self.branch(x)
        y += x if self.shortcut is None else self.shortcut(x)
        return y.relu_() if self.relu else y


def _resnet50():
    layers, channels = [*_unit(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for i in range(depth):
            stride = 2 if i == 0 and width > 64 else 1
            branch = _unit(channels, width, 1, activation=nn.ReLU)
            branch += _unit(width, width, 3, stride, activation=nn.ReLU)
            branch += _unit(width, 4 * width, 1)
            shortcut = _unit(channels, 4 * width, 1, stride) if i == 0 else ()
            layers.append(_Residual(branch, shortcut, relu=True))
            channels = 4 * width
    return [*layers, *_head(channels, 1000)]


def _mobilenet_v2():
    layers, channels = _unit(3, 32, 3, 2, activation=nn.ReLU6), 32
    for expansion, outputs, count, stride in MOBILENET_STAGES:
        for i in range(count):
            wide = channels * expansion
            branch = _unit(channels, wide, 1, activation=nn.ReLU6) if expansion > 1 else []
            branch += _unit(wide, wide, 3, 1 if i else stride, wide, nn.ReLU6)
            branch += _unit(wide, outputs, 1)
            layers += [_Residual(branch)] if i else branch
            channels = outputs
    return [*layers, *_unit(channels, 1280, 1, activation=nn.ReLU6), *_head(1280, 1000)]


_NETWORKS = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "tiny": lambda: [*_unit(3, 8, 1, activation=nn.ReLU), *_head(8, 8)],
}


def loaded(model, arrays):
    """Both libraries list a network's arrays in the same order."""
    dense = {f"{name}.weight" for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    own = {k: x for k, x in model.state_dict().items() if not k.endswith("num_batches_tracked")}
    for (name, target), array in zip(own.items(), arrays, strict=True):
        target.copy_(torch.tensor(array.T if name in dense else array))
    return model


def twin(name, arrays):
    return loaded(nn.Sequential(*_NETWORKS[name]()), arrays)
