"""The networks of gpu_cases.py in PyTorch, as torchvision builds them, with the same weights."""

import torch
from torch import nn

from gpugraph.backends import cuda
from gpugraph.models._mobilenet import _STAGES as MOBILENET_STAGES

DEVICE = "cpu" if cuda.emulating() else "cuda"

torch.backends.cudnn.benchmark = True


def _allow_tf32(allowed):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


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


NETWORKS = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "tiny": lambda: [*_unit(3, 8, 1, activation=nn.ReLU), *_head(8, 8)],
}


def _twin(name, model):
    peer = nn.Sequential(*NETWORKS[name]())
    # Both libraries list a network's arrays in the same order.
    own = [x for key, x in peer.state_dict().items() if not key.endswith("num_batches_tracked")]
    for target, parameter in zip(own, model.state_dict().values(), strict=True):
        array = parameter.numpy()
        target.copy_(torch.tensor(array.T if array.ndim == 2 else array))
    return peer.to(DEVICE)


def _graphed(peer, x):
    peer(x)  # cuDNN chooses its kernels outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = peer(x)

    def replay():
        graph.replay()
        return out.cpu().numpy()

    replay.needs = peer, x  # a graph keeps neither alive
    return replay


def inference(name, model, images, dtype):
    """In float16, PyTorch's input is already converted and channels-last; ours is not."""
    _allow_tf32(False)
    peer, x = _twin(name, model).eval().requires_grad_(False), torch.tensor(images, device=DEVICE)
    if dtype == "float16":
        peer, x = (part.half().to(memory_format=torch.channels_last) for part in (peer, x))
    peers = {"PyTorch eager": lambda: peer(x).cpu().numpy()}
    return peers | ({"PyTorch CUDA graph": _graphed(peer, x)} if DEVICE == "cuda" else {})


def training(name, model, images, labels, rate, tf32):
    _allow_tf32(tf32)
    peer = _twin(name, model).train()
    x, y = torch.tensor(images, device=DEVICE), torch.tensor(labels.ravel(), device=DEVICE)
    optimizer = torch.optim.SGD(peer.parameters(), rate, 0.9)

    def step():
        loss = nn.functional.cross_entropy(peer(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return {"PyTorch eager": step}
