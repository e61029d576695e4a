"""The work of workloads.py in PyTorch, on the CPU and with the same weights."""

import itertools
from types import SimpleNamespace

import torch
from torch import nn

from bench.torch_networks import loaded, twin
from bench.workloads import RATE


class _Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


KIT = SimpleNamespace(
    Net=_Net,
    Sequential=nn.Sequential,
    Linear=nn.Linear,
    LayerNorm=nn.LayerNorm,
    Embedding=nn.Embedding,
    constant=torch.tensor,
    reshape=torch.reshape,
    transpose=torch.permute,
    matmul=torch.matmul,
    softmax=lambda x: torch.softmax(x, -1),
    relu=torch.relu,
    sigmoid=torch.sigmoid,
    tanh=torch.tanh,
    split=torch.chunk,
    stack=torch.stack,
    unstack=torch.unbind,
)


def portable(build, sizes, arrays):
    """A network of portable.py."""
    return loaded(build(KIT, sizes)[0], arrays)


def classifier(name, arrays, channels_last):
    model = twin(name, arrays)
    return model.to(memory_format=torch.channels_last) if channels_last else model


def _tensor(array, channels_last):
    x = torch.tensor(array)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def inference(name, arrays, images, channels_last):
    model, x = classifier(name, arrays, channels_last).eval(), _tensor(images, channels_last)
    return torch.inference_mode()(lambda: model(x).numpy())


def training_step(model, batches, optimizer, compiled=False, **options):
    """Images are channels-last beforehand. `torch.compile` takes the loss and its gradients."""
    if optimizer == "adam":
        update = torch.optim.Adam(model.parameters(), RATE, **options)
    else:
        update = torch.optim.SGD(model.parameters(), RATE, 0.9, **options)
    tensors = [(_tensor(x, x.ndim == 4), torch.tensor(labels.ravel())) for x, labels in batches]
    stream = itertools.cycle(batch for batch in tensors for _ in range(2))

    def loss_of(x, labels):
        return nn.functional.cross_entropy(model(x), labels)

    if compiled:
        torch.compiler.reset()  # it would take another model for a change of shapes
        loss_of = torch.compile(loss_of, fullgraph=True, dynamic=False)

    def step():
        loss = loss_of(*next(stream))
        loss.backward()
        update.step()
        update.zero_grad()
        return loss.item()

    return step
