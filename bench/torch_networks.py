"""Our networks in PyTorch, given our weights. Classifiers are laid out as torchvision's are."""

import torch
from torch import nn

from bench.gpu_networks import BERTS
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


class _Encoder(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.first_norm = nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.second_norm = nn.LayerNorm(width)

    def forward(self, x):
        parts = (self.query(x), self.key(x), self.value(x))
        by_head = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.out(mixed))
        return self.second_norm(x + self.narrow(nn.functional.gelu(self.widen(x))))


class _Bert(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, sizes.width) for rows in sizes.tables)
        self.norm = nn.LayerNorm(sizes.width)
        self.body = nn.Sequential(*(_Encoder(sizes.width, sizes.heads) for _ in range(sizes.depth)))
        self.pooler = nn.Linear(sizes.width, sizes.width)

    def forward(self, ids):
        words, positions, segments = (table(x) for table, x in zip(self.tables, ids, strict=True))
        return self.pooler(self.body(self.norm(words + positions + segments))[:, 0]).tanh()


def _perceptron():
    return [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]


_NETWORKS = {
    "bert": lambda: [_Bert(BERTS["bert"])],
    "tiny bert": lambda: [_Bert(BERTS["tiny bert"])],
    "perceptron": _perceptron,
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
