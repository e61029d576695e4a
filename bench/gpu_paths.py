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
from gpugraph.backends import cuda
from gpugraph.core.modes import state
from tests.support import normal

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


#: Each with its tolerance.
PATHS = {
    "static runs": (partial(_static_runs, "perceptron", 8), 1e-3),
    "static runs with clipping and a schedule": (partial(_static_runs, "encoder", 32), 1e-3),
    "static runs with a sparse table": (partial(_static_runs, "clicks_adagrad", 100), 1e-3),
    "chunked recurrences of an LSTM": (partial(_static_runs, "lod_lstm", 4), 1e-3),
    "chunked recurrences of GRUs and a CRF": (partial(_static_runs, "lod_tagger", 4), 1e-3),
    "copies from a peer": (_from_a_peer, 0),
    "eager calls from several threads": (
        partial(_in_threads, lambda x: gg.no_grad(x.__call__)),
        1e-4,
    ),
    "compiled calls from several threads": (partial(_in_threads, gg.compile), 1e-4),
}
