"""Errors reach the consumer, and no way of stopping leaves a thread or a process behind."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import WorkerError
from gpugraph.fluid import io

pytestmark = pytest.mark.usefixtures("on_cpu", "nothing_left")


@pytest.fixture
def nothing_left():
    threads = set(threading.enumerate())
    yield
    assert not multiprocessing.active_children()
    assert set(threading.enumerate()) <= threads


def endless(sample):
    return lambda: map(sample, itertools.count())


def from_generator(sample, **options):
    loader = io.DataLoader.from_generator(capacity=2, **options)
    return loader.set_sample_generator(endless(sample), 1)


def from_dataset(sample, **options):
    methods = {"__len__": lambda _: 10_000, "__getitem__": lambda _, i: sample(i)}
    return io.DataLoader(type("Samples", (io.Dataset,), methods)(), **options)


FORKED = {
    "generator process": lambda f: from_generator(f, use_multiprocess=True),
    "dataset workers": lambda f: from_dataset(f, num_workers=2),
    "pipes": lambda f: io.multiprocess_reader([endless(f)] * 2),
    "queue": lambda f: io.multiprocess_reader([endless(f)] * 2, use_pipe=False),
    "nested": lambda f: io.DataLoader.from_generator(
        capacity=1, use_multiprocess=True
    ).set_batch_generator(io.multiprocess_reader([io.buffered(endless(f), 2)])),
}
KINDS = {
    **FORKED,
    "generator thread": from_generator,
    "dataset thread": from_dataset,
    "buffered": lambda f: io.buffered(endless(f), 2),
    "xmap mapper": lambda f: io.xmap_readers(f, itertools.count, 3, 2),
    "xmap reader": lambda f: io.xmap_readers(list, endless(f), 3, 2, order=True),
    "stacked": lambda f: io.buffered(io.xmap_readers(f, io.buffered(itertools.count, 1), 2, 1), 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_arrives_with_its_traceback(kind):
    def faulty_sample(i):
        return [1 // (i - 5)]

    reader = KINDS[kind](faulty_sample)
    wrapped = kind in ("pipes", "queue", "nested")
    with pytest.raises(WorkerError if wrapped else ZeroDivisionError) as caught:
        for _ in reader():
            pass
    assert "in faulty_sample" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("kind", KINDS)
def test_break_stops_the_reading(kind):
    threads, reader = threading.active_count(), KINDS[kind](lambda i: [i])
    for _ in range(2):
        for _ in reader():
            assert threading.active_count() > threads
            break
        assert threading.active_count() == threads
        assert not multiprocessing.active_children()


@pytest.mark.parametrize("kind", FORKED)
@pytest.mark.parametrize(
    ("die", "message"),
    [(lambda: os._exit(3), "status 3"), (lambda: signal.raise_signal(signal.SIGKILL), "signal 9")],
)
def test_a_dead_worker_is_an_error(kind, die, message):
    reader = FORKED[kind](lambda i: [i] if i < 3 else die())
    with pytest.raises(WorkerError, match=message):
        list(reader())


def test_an_error_that_cannot_be_pickled_is_described():
    class Local(Exception):
        pass

    def start(number):
        raise Local(f"worker {number}")

    with pytest.raises(WorkerError, match="Local: worker 0"):
        list(from_dataset(lambda i: [i], num_workers=2, worker_init_fn=start))


def test_a_slow_worker_is_reported_and_awaited():
    loader = from_dataset(lambda i: [time.sleep(0.5) or i], num_workers=1, timeout=0.01)
    with pytest.warns(RuntimeWarning, match="still waiting"):
        assert next(iter(loader))[0].numpy().tolist() == [0]


def test_a_forked_child_cannot_wait_for_its_parents_threads():
    def go_on():
        with pytest.raises(WorkerError, match="start the loop in the child"):
            list(samples)

    samples = io.buffered(itertools.count, 2)()
    next(samples)
    child = multiprocessing.get_context("fork").Process(target=go_on)
    child.start()
    child.join(30)
    child.kill()
    child.join()
    assert (child.exitcode, next(samples)) == (0, 1)
    samples.close()


def test_a_fork_while_another_thread_draws_numbers():
    busy = io.buffered(endless(lambda _: np.random.normal(size=1 << 18).size), 0)()
    next(busy)
    for _ in range(3):
        assert next(from_dataset(lambda _: [np.random.rand()], num_workers=1)())[0].shape == [1]
    busy.close()


def test_reading_on_after_a_break_does_not_start_again_in_silence():
    loader = from_generator(lambda i: [i])
    for _ in loader:
        break
    with pytest.raises(gg.errors.ArgumentError, match="after a break"):
        next(loader)


SCRIPT = """
import os, numpy as np, gpugraph as gg
from tests.data.test_failures import FORKED
with gg.guard(gg.CPUPlace()):
    running = [make(lambda i: [os.getpid(), np.ones(20_000)])() for make in FORKED.values()]
    running = [iter(each) for each in running]
    print(*{int(next(each)[0]) for each in running for _ in range(2)}, flush=True)
    for _ in running[0]:
        pass
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)]
)
def test_workers_end_with_their_parent(send, number):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            workers = parent.stdout.readline().split()
            assert sum(map(is_running, workers)) >= len(FORKED)
            assert "/dev/shm" not in Path(f"/proc/{parent.pid}/maps").read_text()
            send(parent.pid, number)
            _, errors = parent.communicate(timeout=30)  # which waits for the workers' pipes too
        finally:
            parent.kill()
    assert errors.count("Traceback") == (number == signal.SIGINT), errors
    deadline = time.monotonic() + 5
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
