"""The work of gpu_cases.py in PyTorch, on the GPU and with the same weights."""

import torch
from torch import nn

from bench.torch_networks import twin
from bench.workloads import arrays_of
from gpugraph.backends import cuda

DEVICE = "cpu" if cuda.emulating() else "cuda"

torch.backends.cudnn.benchmark = True


def _allow_tf32(allowed):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def _twin(name, model):
    return twin(name, arrays_of(model)).to(DEVICE)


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
