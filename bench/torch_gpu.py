"""The work of gpu_cases.py in PyTorch at its best, on the GPU and with the same weights.

Its inputs are converted and laid out beforehand, and ours are not.
"""

from functools import partial

import torch
from torch import nn

from bench.gpu_cases import EAGER, GRAPH, TORCH
from bench.torch_networks import twin
from gpugraph.backends import cuda

DEVICE = "cpu" if cuda.emulating() else "cuda"
COMPILED = f"{TORCH} torch.compile"

torch.backends.cudnn.benchmark = True


def _allow_tf32(allowed):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def _placed(name, arrays, values, channels_last):
    peer, x = twin(name, arrays).to(DEVICE), torch.tensor(values, device=DEVICE)
    if channels_last and x.ndim == 4:
        return peer.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    return peer, x


def _graphed(work):
    """`work` as a replay, which gives the same tensor each time. It has run before the capture, on
    a stream of its own, so that cuDNN has chosen its kernels and an optimizer has its state."""
    if DEVICE == "cpu":  # the rest of a peer can still be tried
        work()
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        out = work()

    def replay():
        graph.replay()
        return out

    replay.needs = work  # a graph keeps no tensor alive
    return replay


def _compiled(function):
    torch.compiler.reset()  # it would take another model for a change of shapes
    return torch.compile(function, fullgraph=True, dynamic=False)


def _makers(make, values, dtype, compiling):
    """In 32 bits, either layout of an image may be the faster."""
    ways = {EAGER: {}, GRAPH: {"graphed": True}}
    if values.ndim == 4 and not str(dtype).endswith("16"):
        ways |= {f"{name}, NCHW": way | {"channels_last": False} for name, way in ways.items()}
    if compiling:
        ways[COMPILED] = {"graphed": True, "compiled": True}
    return {name: partial(make, **way) for name, way in ways.items()}


def inference(name, arrays, values, dtype, compiling):
    def make(channels_last=True, graphed=False, compiled=False):
        peer, x = _placed(name, arrays, values, channels_last)
        peer.eval().requires_grad_(False)
        if dtype == "float16":
            peer, x = peer.half(), x.half() if x.is_floating_point() else x
        work = torch.no_grad()(partial(_compiled(peer) if compiled else peer, x).__call__)
        run = _graphed(work) if graphed else work
        return lambda: run().cpu().numpy()

    _allow_tf32(False)
    return _makers(make, values, dtype, compiling)


def training(name, arrays, values, labels, rate, dtype, compiling):
    """The optimizer is fused, so it skips a step of float16 without waiting."""
    half = dtype.endswith("16") and DEVICE == "cuda"
    narrow = getattr(torch, dtype) if half else None

    def make(channels_last=True, graphed=False, compiled=False):
        peer, x = _placed(name, arrays, values, channels_last)
        y = torch.tensor(labels.ravel(), device=DEVICE)
        optimizer = torch.optim.SGD(peer.train().parameters(), rate, 0.9, fused=True)
        scaler = torch.amp.GradScaler(DEVICE, 2.0**15, enabled=half and dtype == "float16")
        forward = _compiled(peer) if compiled else peer

        def step():
            optimizer.zero_grad()
            # A graph cannot hold autocast's cache, which saves nothing where weights are used once.
            with torch.autocast(DEVICE, narrow, enabled=half, cache_enabled=False):
                loss = nn.functional.cross_entropy(forward(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        if not graphed:
            return lambda: step().item()
        first = {key: tensor.clone() for key, tensor in peer.state_dict().items()}
        replay = _graphed(step)
        peer.load_state_dict(first)  # in place, to undo the steps before the capture
        for state in optimizer.state.values():
            state["momentum_buffer"].zero_()
        return lambda: replay().item()

    _allow_tf32(dtype == "TF32")
    return _makers(make, values, dtype, compiling)
