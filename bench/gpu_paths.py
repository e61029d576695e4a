"""Ways through the runtime that no timed case takes, for gpu_check.py to compare with the CPU.

Each runs in a guard, and gives numbers that do not depend on its place.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import gpugraph as gg
from bench.gpu_cases import static_program
from bench.gpu_networks import network
from gpugraph import fluid
from gpugraph.backends import cuda
from gpugraph.core.modes import state
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Sequential
from tests.support import Net, as_trained, normal

_THREADS = 4


def _static_runs(name, size):
    """The first run is interpreted. Later ones replay a plan, or plans of a recurrence's chunks."""
    step = static_program(name, size)
    return [step() for _ in range(4)]


def _from_a_peer():
    """From another GPU, or where there is only one, from another backend on it."""
    backend, values = state.place._backend, normal(300, 500)
    if not isinstance(state.place, gg.CUDAPlace):
        return [2 * values.ravel(), 2 * values.T.ravel()]
    peer = cuda.open_backend(1) if cuda.device_count() > 1 else type(backend)(backend.device)
    x = peer.from_host(values)
    doubled = peer.elementwise("add", 2)(x, x)  # which may still be running
    copies = [backend.from_peer(peer, y) for y in (doubled, peer.transpose(doubled, (1, 0)))]
    return [backend.to_host(copy).ravel() for copy in copies]


def _in_threads(make_call):
    """All start at once, so that some compile and capture while others launch and wait."""
    place, start = state.place, threading.Barrier(_THREADS)

    def work(number):
        with gg.guard(place):
            start.wait(60)
            inputs = [normal(1 + i % 2, 3, 6, 6, seed=10 * number + i) for i in range(6)]
            return np.concatenate([call(gg.to_variable(x)).numpy().ravel() for x in inputs])

    call = make_call(network("tiny"))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, range(_THREADS)))


def _masked_attention(dtype):
    """A decoder's, over a memory that is padded on the left. The batches take the two tiles."""

    def forward(net, x, memory, mask):
        q, k, v = (
            layers.transpose(layers.reshape(part(given), [0, 0, 4, 16]), [0, 2, 1, 3])
            for part, given in ((net.q, x), (net.k, memory), (net.v, memory))
        )
        scores = layers.matmul(q, k, transpose_y=True, alpha=0.25)
        return layers.matmul(layers.softmax(scores + mask), v)

    gg.seed(0)
    run = gg.compile(as_trained(Net(forward, **{name: Linear(8, 64) for name in "qkv"})), dtype)
    results = []
    for batch in (1, 1, 1, 24, 24, 24):
        padding = np.arange(150) < np.linspace(140, 0, batch).reshape(-1, 1, 1, 1)
        mask = np.where(padding, -np.inf, 0).astype("float32")
        results.append(run(normal(batch, 35, 8), normal(batch, 150, 8, seed=1), mask).numpy())
    return np.concatenate(results)


def _grouped_steps():
    """Compiled steps of a block of ResNeXt. Each result follows from the updates before it."""

    def unit(inputs, outputs, size, groups=1, act=None):
        conv = Conv2D(inputs, outputs, size, padding=size // 2, groups=groups, bias_attr=False)
        return Sequential(conv, BatchNorm(outputs, act))

    def forward(net, x):
        x = net.stem(x)
        return net.head(layers.relu(x + net.wide(net.grouped(x))))

    gg.seed(0)
    parts = {"stem": unit(4, 64, 1, act="relu"), "grouped": unit(64, 64, 3, 16, "relu")}
    model = Net(forward, **parts, wide=unit(64, 64, 1), head=Conv2D(64, 4, 1))
    optimizer = fluid.optimizer.SGD(0.1, model.parameters())

    @gg.compile_step
    def step(x):
        y = model(x)
        loss = layers.mean(layers.square(y - x))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return y

    side = 6 if cuda.emulating() else 56  # a GPU takes the tiles that tally only when it is full
    return [step(gg.to_variable(normal(16, 4, side, side, seed=n))).numpy() for n in range(4)]


def _walks():
    """CTC over joined steps with its gradient, edit distances, and running sums."""
    steps = [gg.to_variable(normal(1, 3, 9, seed=n)) for n in range(40)]
    logits = layers.concat(steps)
    logits.stop_gradient = False
    tokens = np.random.default_rng(0).integers(1, 9, (2, 3, 12))
    label, guess, times, sizes = map(
        gg.to_variable, (*tokens, np.int64([40, 25, 7]), np.int64([12, 5, 1]))
    )
    loss = layers.warpctc(logits, label.astype("int32"), 0, False, times, sizes)
    loss.backward()
    edits, _ = layers.edit_distance(guess, label, False, None, sizes, sizes)
    results = loss.numpy(), logits.gradient(), edits.numpy(), layers.cumsum(logits, 0).numpy()
    return np.concatenate([x.ravel() for x in results])


#: Each with its tolerance.
PATHS = {
    "static runs": (partial(_static_runs, "perceptron", 8), 1e-3),
    "static runs with clipping and a schedule": (partial(_static_runs, "encoder", 32), 1e-3),
    "static runs with a sparse table": (partial(_static_runs, "clicks_adagrad", 100), 1e-3),
    "chunked recurrences of an LSTM": (partial(_static_runs, "lod_lstm", 4), 1e-3),
    "chunked recurrences of GRUs and a CRF": (partial(_static_runs, "lod_tagger", 4), 1e-3),
    "masked attention in float32": (partial(_masked_attention, "float32"), 1e-4),
    "masked attention in float16": (partial(_masked_attention, "float16"), 1e-2),
    "compiled steps of narrow groups and a shortcut": (_grouped_steps, 1e-3),
    "CTC, edit distances and running sums": (_walks, 1e-5),
    "copies from a peer": (_from_a_peer, 0),
    "eager calls from several threads": (
        partial(_in_threads, lambda x: gg.no_grad(x.__call__)),
        1e-4,
    ),
    "compiled calls from several threads": (partial(_in_threads, gg.compile), 1e-4),
}
