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


def training(name, model, images, labels, rate, dtype):
    """In 16 bits, it is channels-last, and its fused optimizer skips a step without waiting."""
    _allow_tf32(dtype == "TF32")
    peer, half = _twin(name, model).train(), dtype.endswith("16") and DEVICE == "cuda"
    x, y = torch.tensor(images, device=DEVICE), torch.tensor(labels.ravel(), device=DEVICE)
    if half:
        peer, x = (part.to(memory_format=torch.channels_last) for part in (peer, x))
    optimizer = torch.optim.SGD(peer.parameters(), rate, 0.9, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**15, enabled=half and dtype == "float16")

    def step():
        with torch.autocast(DEVICE, getattr(torch, dtype) if half else None, enabled=half):
            loss = nn.functional.cross_entropy(peer(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return {"PyTorch eager": step}
