"""Replay of plans, and the thread pool under forks and concurrent callers."""

import gc
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpugraph.backends import cpu, layout
from gpugraph.backends.base import Call, Epilogue, Window
from gpugraph.backends.formula import Formula
from tests.backends.cpu.support import REFERENCE, assert_close, normal, numpy_forbidden

SAME = Window((3, 3), before=(1, 1), after=(1, 1))


class Network:
    """Calls over one arena. The arrays in `inputs` are not frozen, and change between replays."""

    def __init__(self, backend, function):
        rng = np.random.default_rng(7)
        arena = np.full(1 << 20, 255, np.uint8)
        used = 0

        def place(*shape, channels_last=True):
            nonlocal used
            order = layout.CHANNELS_LAST if channels_last and len(shape) == 4 else None
            where = layout.dense(shape, np.dtype(np.float32), order)._replace(offset=used)
            used += layout.byte_size(shape, where.dtype)
            return backend.view(arena, where)

        def call(kernel, *args, shape):
            self.calls.append(Call(kernel, args, place(*shape, channels_last=kernel != "unslice")))
            return self.calls[-1].out

        def constant(*shape):
            return backend.freeze(normal(rng, shape, 0.1))

        self.calls = []
        image, residual = place(2, 3, 16, 16, channels_last=False), normal(rng, (2, 32, 16, 16))
        weight, bias, matrix = normal(rng, (32, 32, 3, 3)), normal(rng, (64,)), normal(rng, (9, 5))
        self.inputs = [image, residual, weight, bias, matrix]
        full, half = residual.shape, (2, 32, 8, 8)
        x = call("conv2d", image, constant(32, 3, 3, 3), SAME, 1, shape=full)
        x = call("conv2d", x, weight, SAME, 1, Epilogue(bias[::2], residual, "relu"), shape=full)
        x = call("conv2d", x, constant(32, 1, 3, 3), SAME, 32, shape=full)
        x = call("fused", [x], Formula.single(function, 1), shape=full)
        down = Window((2, 2), (2, 2))
        parts = [call("max_pool", x, down, shape=half), call("avg_pool", x, down, True, shape=half)]
        x = call("concat", parts, 1, shape=(2, 64, 8, 8))
        x = call("conv2d_data_grad", x, constant(64, 32, 2, 2), down, 1, (16, 16), shape=full)
        x = call("reduce", x, "mean", (2, 3), shape=(2, 32, 1, 1))
        x = call("matmul", x.reshape(2, 32), constant(32, 7), shape=(2, 7))
        x = call("unslice", x, (2, 9), (range(2), range(1, 8)), shape=(2, 9))
        self.result = call("matmul", x, matrix, shape=(2, 5))
        self.feed(0)

    def feed(self, seed):
        rng = np.random.default_rng(seed)
        for array in self.inputs:
            array[...] = normal(rng, array.shape, 0.3)


@pytest.mark.parametrize("function", ["tanh", "sin"])  # NumPy computes the second
def test_replays_see_new_inputs(native, function):
    ours, theirs = Network(native, function), Network(REFERENCE, function)
    replay, reference = native.plan(ours.calls), REFERENCE.plan(theirs.calls)
    ours.calls.clear()  # the plan must keep its arrays alive
    gc.collect()
    for seed in range(3):
        ours.feed(seed), theirs.feed(seed)
        replay(), reference()
        assert_close(ours.result, theirs.result, 2e-6)


def test_a_native_plan_runs_no_python(native):
    from gpugraph.backends.cpu._native import Queue

    assert isinstance(native.plan(Network(native, "tanh").calls).__self__, Queue)


def test_concurrent_callers_get_the_same_results(native):
    def work(index):
        network = Network(native, "tanh")
        replay, results = native.plan(network.calls), set()
        for turn in range(30):
            if index == 0:
                cpu.set_num_threads(1 + turn % 4)
            network.result[...] = 0
            replay()
            results.add(network.result.tobytes())
        return results

    with ThreadPoolExecutor(4) as callers:
        assert len(set().union(*callers.map(work, range(4)))) == 1


def test_an_idle_pool_does_not_spin(native, rng):
    """It counts the processor time of three threads that have no work, whatever the load."""
    a = normal(rng, (200, 200))
    native.matmul(a, a)
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.02


def test_the_process_exits_while_daemon_threads_compute():
    script = """
import threading
import numpy as np
from gpugraph.backends import cpu

backend, a, running = cpu.open_backend(), np.ones((99, 99), np.float32), threading.Semaphore(0)

def work():
    while True:
        backend.matmul(a, a)
        running.release()

for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
for _ in range(50):
    running.acquire()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert run.returncode == 0, run.stderr


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_working_pool(native, rng):
    a = normal(rng, (200, 200))
    with numpy_forbidden("matmul"):
        expected = native.matmul(a, a)

    def child():
        for threads in (3, 2):  # a change waits for the pool's threads
            cpu.set_num_threads(threads)
            np.testing.assert_array_equal(native.matmul(a, a), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(native.matmul(a, a), expected)
