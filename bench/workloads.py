"""The networks, inputs and training steps that the CPU rows share. All need a guard."""

import functools
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import dygraph, layers
from tests.support import Net, as_trained, assert_close, normal

#: Small, so that a few thousand steps reach no loss whose gradients are subnormal.
RATE = 1e-4
#: A page for the detector, and PaddleOCR's batch of six lines for the recogniser.
OCR = {"det": (1, 3, 640, 640), "rec": (6, 3, 48, 320)}


class Sizes(NamedTuple):
    side: int  # of an image
    largest_batch: int
    width: int  # of the sequence models
    steps: int
    words: int
    chain: int  # the units of the short graph
    file_bytes: int

    def images(self, batch):
        return normal(min(batch, self.largest_batch), 3, self.side, self.side)


FULL = Sizes(224, 64, 256, 32, 4000, 50, 10**9)
QUICK = Sizes(64, 4, 32, 4, 50, 3, 10**7)


@functools.cache
def classifier(name):
    """In eval mode, with its unfolded trace."""
    gg.seed(0)
    model = as_trained(getattr(gg.models, name)())
    example = gg.to_variable(normal(1, 3, 32, 32))
    return model, gg.trace(model, [example], feed_names=["image"])[1]


def untrained(name):
    """Without dropout, whose masks no peer would share."""
    gg.seed(0)
    model = getattr(gg.models, name)()
    for key, parameter in model.state_dict().items():
        # With small residual branches, rounding does not decide where the first step leads.
        if key.endswith("bn3.weight"):
            parameter.set_value(parameter.numpy() / 10)
    for layer in model.sublayers():
        if isinstance(layer, dygraph.Dropout):
            layer.eval()
    return model


def page(shape):
    """Lines of dark strokes on a light ground, in which the detector finds some text."""
    strokes = normal(shape[0], 1, shape[2] // 2, shape[3] // 2).repeat(2, 2).repeat(2, 3) > 0.3
    lines = abs(np.arange(shape[2]) % 32 - 16)[:, None] < 8
    return (np.where(strokes & lines, -1, 1) + 0.05 * normal(*shape)).astype(np.float32)


def labelled(images):
    return [(images, np.arange(len(images)).reshape(-1, 1))]


def arrays_of(model):
    return [parameter.numpy() for parameter in model.state_dict().values()]


def agree(ours, peers, tolerance=1e-4):
    expected = ours()
    assert np.isfinite(expected).all()
    for peer in peers.values():
        assert_close(expected, peer(), tolerance)


def learn_alike(losses, expected):
    """The first two losses on one batch. Their difference shows the gradients and the update."""
    assert_close(losses, expected, 1e-3)
    assert_close(np.diff(losses), np.diff(expected), 0.05)


def training_step(model, batches, optimizer, compiled=False):
    """A step that returns its loss. It takes each of `batches`, inputs and labels, twice."""
    if optimizer == "adam":
        update = fluid.optimizer.Adam(RATE, parameter_list=model.parameters())
    else:
        update = fluid.optimizer.Momentum(RATE, 0.9, model.parameters())
    tensors = [[gg.to_variable(x) for x in batch] for batch in batches]
    stream = itertools.cycle(batch for batch in tensors for _ in range(2))

    def step(x, labels):
        loss = layers.mean(layers.softmax_with_cross_entropy(model(x), labels))
        loss.backward()
        update.minimize(loss)
        model.clear_gradients()
        return loss

    run = gg.compile_step(step) if compiled else step
    return lambda: float(run(*next(stream)))


#: What portable.py builds its networks from. torch_cpu.py has the same for PyTorch.
KIT = SimpleNamespace(
    Net=Net,
    Sequential=dygraph.Sequential,
    Linear=dygraph.Linear,
    LayerNorm=dygraph.LayerNorm,
    Embedding=lambda words, width: dygraph.Embedding([words, width]),
    constant=gg.to_variable,
    reshape=layers.reshape,
    transpose=layers.transpose,
    matmul=layers.matmul,
    softmax=layers.softmax,
    relu=layers.relu,
    sigmoid=layers.sigmoid,
    tanh=layers.tanh,
    split=layers.split,
    stack=layers.stack,
    unstack=layers.unstack,
)


def chain(units):
    """A long, thin network, whose cost lies in its graph rather than its arithmetic."""

    def unit():
        # Without the shortcut, gradients shrink to subnormal numbers, which some cores are slow on.
        conv, norm = dygraph.Conv2D(16, 16, 3, padding=1), dygraph.BatchNorm(16, "tanh")
        return Net(lambda net, x: x + net.norm(net.conv(x)), conv=conv, norm=norm)

    gg.seed(0)
    model = dygraph.Sequential(*(unit() for _ in range(units)))
    return as_trained(model), gg.to_variable(normal(1, 16, 32, 32))
