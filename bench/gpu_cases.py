"""The work that is timed on a GPU, by `make bench` and by `make gpu-check`.

Each run starts from data on the device and ends with a result on the host. A case is built in a
guard, on whichever place that names, so the CPU can give the expected results.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends.base import Fold
from gpugraph.core.modes import state
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Pool2D, Sequential
from tests.support import Net, as_trained, normal

OURS, COPY, EAGER = "gpugraph", "device copy", "PyTorch eager"
#: Kernels that are bound by memory run this often for each wait of the host.
ROUNDS = 8


class Scale(NamedTuple):
    side: int  # of an image
    largest_batch: int
    matrix_side: int
    network: str | None = None  # in place of the case's own


FULL = Scale(224, 256, 8192)
#: What the CPU can compute in a few seconds.
COMPARED = Scale(96, 8, 512)
TINY = Scale(6, 2, 32, "tiny")


class Contest(NamedTuple):
    ours: Callable
    #: Makes the other runs, by name, before ours has changed any weight. A run's result is None
    #: or the same as ours.
    peers: Callable


class Case(NamedTuple):
    build: Callable
    tolerance: float
    target: str = ""
    meets: Callable | None = None  # given the seconds of each run


def _from_torch(function, *args):
    if importlib.util.find_spec("torch") is None:
        return {}
    return getattr(importlib.import_module("bench.torch_gpu"), function)(*args)


def _network(name):
    gg.seed(0)
    if name == "tiny":
        unit = Sequential(Conv2D(3, 8, 1, bias_attr=False), BatchNorm(8, "relu"))
        parts = {"unit": unit, "pool": Pool2D(pool_type="avg", global_pooling=True)}
        forward = lambda net, x: net.fc(fluid.layers.flatten(net.pool(net.unit(x))))  # noqa: E731
        return as_trained(Net(forward, **parts, fc=Linear(8, 8)))
    model = as_trained(getattr(gg.models, name)())
    # Small branches, as after training, or the activations would outgrow float16.
    for key, parameter in model.state_dict().items():
        if key.endswith("bn3.weight"):
            parameter.set_value(parameter.numpy() / 4)
    return model


def _images(scale, batch):
    return normal(min(batch, scale.largest_batch), 3, scale.side, scale.side)


def _inference(name, batch, dtype, scale):
    """`dtype` is None for eager mode."""
    name, images = scale.network or name, _images(scale, batch)
    model, x = _network(name), gg.to_variable(images)
    run = gg.no_grad(model.__call__) if dtype is None else gg.compile(model, dtype)
    return Contest(
        lambda: run(x).numpy(), partial(_from_torch, "inference", name, model, images, dtype)
    )


def _training(name, batch, dtype, compiled, scale):
    """`dtype` may also be "TF32". Only a compiled step takes one of 16 bits."""
    name, images, rate = scale.network or name, _images(scale, batch), 1e-3
    model, labels = _network(name), np.arange(len(images)).reshape(-1, 1) % 8
    model.train()
    feeds = gg.to_variable(images), gg.to_variable(labels)
    optimizer = fluid.optimizer.Momentum(rate, 0.9, model.parameters())

    def train(x, y):
        loss = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(model(x), y))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss

    run = gg.compile_step(train, "float32" if dtype == "TF32" else dtype) if compiled else train

    def step():
        before = gg.set_tf32(dtype == "TF32")
        try:
            return float(run(*feeds))
        finally:
            gg.set_tf32(before)

    return Contest(step, partial(_from_torch, "training", name, model, images, labels, rate, dtype))


def _beside_a_copy(backend, work, moved):
    """`work` against the driver's copy, when each reads and writes `moved` bytes in all."""

    def ours():
        for _ in range(ROUNDS):
            result = work()
        rows, columns = result.shape
        return backend.to_host(backend.slice(result, (range(rows - 1, rows), range(columns))))

    def peers():
        device = backend.device
        source, target = (backend.empty((moved // 2,), np.dtype(np.uint8)) for _ in range(2))

        def copy():
            with device.active():
                for _ in range(ROUNDS):
                    device.copy_bytes(target.data.ptr, source.data.ptr, moved // 2)
                device.current_stream().synchronize()

        return {COPY: copy}

    return Contest(ours, peers)


def _addition(scale):
    backend, shape = state.place._backend, (scale.matrix_side,) * 2
    x, y = backend.uniform(shape, 0, 0), backend.uniform(shape, 0, 1)
    return _beside_a_copy(backend, partial(backend.elementwise("add", 2), x, y), 3 * x.nbytes)


def _fold(scale):
    backend, side = state.place._backend, scale.matrix_side
    weight = backend.uniform((side, side), 0, 0)
    vectors = [backend.uniform((side,), 0, i) for i in range(1, 6)]
    folds = [Fold(weight, (1, 1, side, side), *vectors, 0.1)]
    return _beside_a_copy(backend, lambda: backend.fold_batch_norms(folds)[0][0], 2 * weight.nbytes)


def _faster_than(peer, times):
    return lambda seconds: seconds[peer] / seconds[OURS] >= times if peer in seconds else None


_NEAR_A_COPY = "85% of the copy's bandwidth", _faster_than(COPY, 0.85)

#: Those with a target, which is for an H100, come first.
CASES = {
    "resnet50 compiled, batch 1, float32": Case(
        partial(_inference, "resnet50", 1, "float32"),
        1e-4,
        "4 times as fast as PyTorch eager",
        _faster_than(EAGER, 4),
    ),
    "resnet50 compiled, batch 1, float16": Case(
        partial(_inference, "resnet50", 1, "float16"),
        2e-2,
        "under 1 ms",
        lambda seconds: seconds[OURS] < 1e-3,
    ),
    "resnet50 compiled, batch 256, float16": Case(
        partial(_inference, "resnet50", 256, "float16"),
        2e-2,
        "as fast as PyTorch eager",
        _faster_than(EAGER, 1),
    ),
    "resnet50 training step, batch 64, TF32": Case(
        partial(_training, "resnet50", 64, "TF32", False),
        1e-2,
        "at most 1.5 times PyTorch's time",
        _faster_than(EAGER, 1 / 1.5),
    ),
    **{
        f"resnet50 compiled step, batch 64, {dtype}": Case(
            partial(_training, "resnet50", 64, dtype, True),
            tolerance,
            "as fast as PyTorch eager",
            _faster_than(EAGER, 1),
        )
        for dtype, tolerance in (("TF32", 1e-2), ("float16", 2e-2), ("bfloat16", 5e-2))
    },
    "large addition": Case(_addition, 1e-6, *_NEAR_A_COPY),
    "large fold": Case(_fold, 1e-6, *_NEAR_A_COPY),
    "resnet50 eager, batch 1, float32": Case(partial(_inference, "resnet50", 1, None), 1e-4),
    "resnet50 compiled, batch 32, float32": Case(
        partial(_inference, "resnet50", 32, "float32"), 1e-4
    ),
    "mobilenet_v2 compiled, batch 1, float32": Case(
        partial(_inference, "mobilenet_v2", 1, "float32"), 1e-4
    ),
    "resnet50 training step, batch 32, float32": Case(
        partial(_training, "resnet50", 32, "float32", False), 1e-3
    ),
}


def first_results(run):
    """A training step's next loss shows its gradients, and a compiled one is planned second."""
    return [run() for _ in range(3)]


def difference(results, expected):
    """The largest error as a share of the largest expected value; infinite for a NaN."""
    results, expected = np.asarray(results, np.float64), np.asarray(expected, np.float64)
    share = np.abs(results - expected).max() / np.abs(expected).max()
    return float(np.nan_to_num(share, nan=np.inf))


def against_peers(ours, peers):
    """How far our first results are from theirs."""
    theirs, own = [first_results(run) for run in peers.values()], first_results(ours)
    return max((difference(own, each) for each in theirs if each[0] is not None), default=0.0)
