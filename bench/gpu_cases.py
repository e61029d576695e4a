"""The work that is timed on a GPU, by `make bench` and by `make gpu-check`.

Each run starts from data on the device and ends with a result on the host. A case is built in a
guard, on whichever place that names, so the CPU can give the expected results.
"""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpugraph as gg
from bench import gpu_networks, static_step, workloads
from bench.gpu_networks import BERTS
from gpugraph import fluid
from gpugraph.backends.base import Fold
from gpugraph.core.modes import state, switch_to_static_graph
from tests.support import normal

OURS, COPY = "gpugraph", "device copy"
#: The name of each of PyTorch's runs starts with one of these.
TORCH, EAGER, GRAPH = "PyTorch", "PyTorch eager", "PyTorch CUDA graph"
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
    #: Gives, by name, a function that makes each other run, with the weights that ours started
    #: from. A run's result is None or the same as ours.
    peers: Callable = lambda compiling: {}


class Case(NamedTuple):
    build: Callable
    tolerance: float
    target: str = ""
    meets: Callable | None = None  # given the seconds of each run
    absence: Callable = lambda: ""  # why it cannot run here


def _from_torch(function, name, model, *args):
    """`compiling` asks for `torch.compile` too, which takes minutes."""
    args = name, [array.copy() for array in workloads.arrays_of(model)], *args

    def peers(compiling):
        if importlib.util.find_spec("torch") is None:
            return {}
        return getattr(importlib.import_module("bench.torch_gpu"), function)(*args, compiling)

    return peers


def _workload(name, batch, scale):
    """The name of the network that serves at this scale, the network, and its input."""
    if name == "bert":
        name = "tiny bert" if scale.network else name
        x = BERTS[name].ids(batch)
    elif name == "perceptron":
        x = normal(batch, 64)
    else:
        name = scale.network or name
        x = normal(min(batch, scale.largest_batch), 3, scale.side, scale.side)
    return name, gpu_networks.network(name), x


def _inference(name, batch, dtype, scale):
    """`dtype` is None for eager mode."""
    name, model, values = _workload(name, batch, scale)
    x = gg.to_variable(values)
    run = gg.no_grad(model.__call__) if dtype is None else gg.compile(model, dtype)
    return Contest(lambda: run(x).numpy(), _from_torch("inference", name, model, values, dtype))


def _in_tf32(allowed, run):
    def switched():
        before = gg.set_tf32(allowed)
        try:
            return run()
        finally:
            gg.set_tf32(before)

    return switched


def _training(name, batch, dtype, compiled, scale):
    """`dtype` may also be "TF32". Only a compiled step takes one of 16 bits."""
    (name, model, values), rate = _workload(name, batch, scale), 1e-3
    labels = np.arange(len(values)).reshape(-1, 1) % 8
    model.train()
    feeds = gg.to_variable(values), gg.to_variable(labels)
    optimizer = fluid.optimizer.Momentum(rate, 0.9, model.parameters())

    def train(x, y):
        loss = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(model(x), y))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss

    run = gg.compile_step(train, "float32" if dtype == "TF32" else dtype) if compiled else train
    return Contest(
        _in_tf32(dtype == "TF32", lambda: float(run(*feeds))),
        _from_torch("training", name, model, values, labels, rate, dtype),
    )


def static_program(name, size):
    """A step of a program of static_step.py, on the guard's place. It is fed from the host."""
    return switch_to_static_graph(static_step.training_step)(fluid, name, size, state.place)


def _static(name, size, compared_size, scale):
    name, size = ("perceptron", 4) if scale.network else (name, size)
    step = static_program(name, compared_size if scale is COMPARED else size)
    if scale is FULL and name.startswith("lod"):
        for _ in range(100):  # after which nearly every chunk of a recurrence has its plan
            step()
    return Contest(step)


def _ocr_folder(task):
    models = os.environ.get("GPUGRAPH_PPOCR") or Path(__file__).parents[1] / ".venv/ppocr"
    return next(Path(models).resolve().rglob(f"ch_PP-OCRv4_{task}_infer"), None)


def _ocr_absence(task):
    return "" if _ocr_folder(task) else "GPUGRAPH_PPOCR names no folder with PP-OCRv4's files"


def _ocr(task, dtype, scale):
    shape = workloads.OCR[task]
    if scale is not FULL:
        shape = np.minimum(shape, (1, 3, scale.side, scale.side))
    x = gg.to_variable(workloads.page(shape))
    if scale.network:
        program = gg.trace(gpu_networks.network(scale.network), [x])[1]
    else:
        program = gg.load_program(_ocr_folder(task))
    run = gg.compile(program, dtype)
    return Contest(lambda: run(x).numpy())


def _beside_a_copy(backend, work, moved):
    """`work` against the driver's copy, when each reads and writes `moved` bytes in all."""

    def ours():
        for _ in range(ROUNDS):
            result = work()
        rows, columns = result.shape
        return backend.to_host(backend.slice(result, (range(rows - 1, rows), range(columns))))

    def copier():
        device = backend.device
        source, target = (backend.empty((moved // 2,), np.dtype(np.uint8)) for _ in range(2))

        def copy():
            with device.active():
                for _ in range(ROUNDS):
                    device.copy_bytes(target.data.ptr, source.data.ptr, moved // 2)
                device.current_stream().synchronize()

        return copy

    return Contest(ours, lambda compiling: {COPY: copier})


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


def _share_of(peer, share, most=np.inf):
    """Whether we take at most this share of the best time of the runs whose names start with
    `peer`, and at most so many seconds. None if that cannot be told."""

    def meets(seconds):
        theirs = [time for name, time in seconds.items() if name.startswith(peer)]
        if seconds[OURS] > most:
            return False
        return seconds[OURS] <= share * min(theirs) if theirs else None

    return meets


_NEAR_A_COPY = "90% of the copy's bandwidth", _share_of(COPY, 1 / 0.9)

#: The targets are for an H100.
HEADLINES = {
    "resnet50 compiled, batch 1, float16": Case(
        partial(_inference, "resnet50", 1, "float16"),
        2e-2,
        "0.4 ms, and half the time of PyTorch with CUDA graphs",
        _share_of(GRAPH, 0.5, 0.4e-3),
    ),
    "resnet50 compiled, batch 256, float16": Case(
        partial(_inference, "resnet50", 256, "float16"),
        2e-2,
        "twice PyTorch eager's throughput",
        _share_of(EAGER, 0.5),
    ),
    "bert-base compiled, 128 tokens, batch 1, float16": Case(
        partial(_inference, "bert", 1, "float16"),
        2e-2,
        "0.5 ms",
        lambda seconds: seconds[OURS] <= 0.5e-3,
    ),
    "perceptron compiled step, batch 32, float32": Case(
        partial(_training, "perceptron", 32, "float32", True),
        1e-4,
        "0.2 of PyTorch eager's time",
        _share_of(EAGER, 0.2),
    ),
    "large addition": Case(_addition, 1e-6, *_NEAR_A_COPY),
    "large fold": Case(_fold, 1e-6, *_NEAR_A_COPY),
    "resnet50 compiled step, batch 256, bfloat16": Case(
        partial(_training, "resnet50", 256, "bfloat16", True),
        5e-2,
        "0.8 of PyTorch's best time",
        _share_of(TORCH, 0.8),
    ),
    "resnet50 eager step, batch 64, TF32": Case(
        partial(_training, "resnet50", 64, "TF32", False),
        1e-2,
        "at most PyTorch eager's time",
        _share_of(EAGER, 1),
    ),
}
OTHERS = {
    **{
        f"pp-ocr {model} compiled, float32": Case(
            partial(_ocr, task, "float32"), 1e-3, absence=partial(_ocr_absence, task)
        )
        for model, task in (("detector", "det"), ("recogniser", "rec"))
    },
    "resnet18 static step, batch 8, float32": Case(partial(_static, "resnet18", 224, 64), 1e-2),
    "lstm static step, 32 sequences, float32": Case(partial(_static, "lod_lstm", 128, 32), 1e-3),
    "resnet50 compiled, batch 1, float32": Case(
        partial(_inference, "resnet50", 1, "float32"), 1e-4
    ),
    **{
        f"resnet50 compiled step, batch 64, {dtype}": Case(
            partial(_training, "resnet50", 64, dtype, True), tolerance
        )
        for dtype, tolerance in (("TF32", 1e-2), ("float16", 2e-2))
    },
    "resnet50 eager, batch 1, float32": Case(partial(_inference, "resnet50", 1, None), 1e-4),
    "mobilenet_v2 compiled, batch 1, float32": Case(
        partial(_inference, "mobilenet_v2", 1, "float32"), 1e-4
    ),
    "resnet50 eager step, batch 32, float32": Case(
        partial(_training, "resnet50", 32, "float32", False), 1e-3
    ),
}
CASES = HEADLINES | OTHERS


def first_results(run):
    """A training step's next loss shows its gradients, and a compiled one is planned second."""
    return [run() for _ in range(3)]


def difference(results, expected):
    """The largest error as a share of the largest expected value; infinite for a NaN."""
    results, expected = np.asarray(results, np.float64), np.asarray(expected, np.float64)
    share = np.abs(results - expected).max() / np.abs(expected).max()
    return float(np.nan_to_num(share, nan=np.inf))


def against_peers(own, peers):
    """How far our first results are from theirs."""
    theirs = [first_results(run) for run in peers.values()]
    return max((difference(own, each) for each in theirs if each[0] is not None), default=0.0)
