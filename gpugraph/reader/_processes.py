"""Runs iterators in forked processes, so that closures work and nothing is pickled on the way in.

Large arrays come back through an anonymous shared mapping. It has no name in any file system, so
it cannot outlive its processes, and the size of /dev/shm does not limit it.
"""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.interrupts import uninterrupted
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace
from gpugraph.errors import UnsupportedError, WorkerError

#: A worker's body. It gets the tasks that are sent to the worker, and yields the results.
Job = Callable[[Iterator[Any]], Iterable[Any]]

#: Only the pages that are used take memory. What does not fit goes through the pipe.
_MAPPING_SIZE = 1 << 28
_LEAST_SHARED = 1 << 16
_POLL = 0.2
_ITEM, _ERROR, _END = range(3)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL)
    os._exit(1)


def _random_lock() -> Any:
    """What a thread holds while it draws from `numpy.random`."""
    module: Any = np.random  # its stubs lack the function
    return module.get_bit_generator().lock


def _portable(error: BaseException) -> BaseException | None:
    """`error`, if it survives pickling."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return None
    return copy if isinstance(copy, Exception) else None


class _Sender:
    """The worker's end of the results."""

    def __init__(self, pipe: Connection, shared: NDArray[np.uint8]) -> None:
        self._pipe, self._shared, self._lent = pipe, shared, False

    def send(self, kind: int, value: Any) -> None:
        sizes: list[int] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            data, start = np.frombuffer(buffer.raw(), np.uint8), sum(sizes)
            if not _LEAST_SHARED <= data.size <= self._shared.size - start:
                return True
            if self._lent:  # until the parent has copied the last result out
                self._pipe.recv_bytes()
                self._lent = False
            self._shared[start : start + data.size] = data
            sizes.append(data.size)
            return False

        body = pickle.dumps(value, 5, buffer_callback=in_band)
        self._pipe.send((kind, body, sizes))
        self._lent = self._lent or bool(sizes)


def _serve(job: Job, tasks: Connection, sender: _Sender, parent: int) -> None:
    _random_lock().release()
    # Ctrl-C goes to the whole process group, and is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    multiprocessing.current_process().daemon = False  # lets the job have processes of its own
    if state.place is not None:
        state.place = CPUPlace()  # CUDA does not survive a fork

    def received() -> Iterator[Any]:
        while task := tasks.recv():
            yield task[0]

    try:
        for item in job(received()):
            sender.send(_ITEM, item)
    except BaseException as error:
        with contextlib.suppress(OSError, EOFError):
            sender.send(_ERROR, (_portable(error), traceback.format_exc()))
    else:
        sender.send(_END, None)


def _mapping(wanted: bool) -> NDArray[np.uint8]:
    if wanted:
        with contextlib.suppress(OSError):
            return np.frombuffer(mmap.mmap(-1, _MAPPING_SIZE), np.uint8)
    return np.empty(0, np.uint8)


class _Worker:
    def __init__(self, job: Job, shared_memory: bool) -> None:
        context = multiprocessing.get_context("fork")
        self.results, theirs = context.Pipe()
        inbox, self.tasks = context.Pipe(duplex=False)
        self.shared = _mapping(shared_memory)
        arguments = job, inbox, _Sender(theirs, self.shared), os.getpid()
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        # If another thread were drawing numbers at the fork, the worker could never draw any.
        with theirs, inbox, _random_lock():
            self.process.start()

    def receive(self) -> tuple[int, Any]:
        try:
            if not self.results.poll():
                raise EOFError
            kind, body, sizes = self.results.recv()
        except (EOFError, OSError):
            raise self._death() from None
        ends = np.cumsum(sizes) if sizes else ()
        buffers = [self.shared[e - size : e].copy() for e, size in zip(ends, sizes, strict=True)]
        if sizes:
            with contextlib.suppress(OSError):  # it may have finished
                self.results.send_bytes(b"")
        value = pickle.loads(body, buffers=buffers)
        if kind == _ERROR:
            error, text = value
            report = WorkerError(f"worker process {self.process.pid} failed:\n{text}")
            if error is None:
                raise report
            raise error from report
        return kind, value

    def _death(self) -> WorkerError:
        self.process.join(1)
        code = self.process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
        return WorkerError(f"worker process {self.process.pid} {how} before it finished{hint}")


class Workers:
    """One process for each job. Whoever makes them must call `close`."""

    def __init__(self, jobs: Sequence[Job], shared_memory: bool = True) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise UnsupportedError("worker processes need fork, which this system does not have")
        self._owner = os.getpid()
        self._workers: list[_Worker] = []
        self._sent = 0
        try:
            for job in jobs:
                # Python drops a KeyboardInterrupt that lands in the hooks of a fork.
                uninterrupted(self._start, job, shared_memory)
        except BaseException:
            self.close()
            raise

    def _start(self, job: Job, shared_memory: bool) -> None:
        self._workers.append(_Worker(job, shared_memory))

    def submit(self, task: Any) -> None:
        """Give a task to the worker whose turn it is."""
        with contextlib.suppress(BrokenPipeError):  # `results` says what became of it
            self._workers[self._sent % len(self._workers)].tasks.send((task,))
        self._sent += 1

    def finish(self) -> None:
        """Say that there will be no more tasks."""
        for worker in self._workers:
            with contextlib.suppress(BrokenPipeError):
                worker.tasks.send(())

    def results(self, in_turn: bool = True, patience: float = 0) -> Iterator[Any]:
        """What the jobs yield: from each in turn, or else from whichever is ready."""
        running = deque(self._workers)
        while running:
            worker = _ready([running[0]] if in_turn else list(running), patience)
            running.remove(worker)
            kind, item = worker.receive()
            if kind == _ITEM:
                running.append(worker)
                yield item
        for worker in self._workers:
            worker.process.join(1)  # so that it flushes what it printed

    def close(self) -> None:
        if os.getpid() == self._owner:
            for worker in self._workers:
                worker.process.kill()
            for worker in self._workers:
                worker.process.join()


def _ready(workers: list[_Worker], patience: float) -> _Worker:
    """The first of them that has a result, or has died."""
    start = time.monotonic()
    while True:
        pipes = wait([worker.results for worker in workers], _POLL)
        for worker in workers:
            if (worker.results in pipes) if pipes else (worker.process.exitcode is not None):
                return worker
        if 0 < patience < time.monotonic() - start:
            message = f"no batch after timeout={patience} s; the worker is alive, so still waiting"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            patience = 0
