"""Compiling on several cores. NVRTC releases the interpreter's lock, so threads are enough."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from gpugraph.backends.locks import fork_safe_lock

Build = Callable[[], bytes]

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
#: How many threads compile in the background. A thread that needs a kernel compiles too.
WORKERS = min(_CORES - 1, 15)
#: After waiting for so many seconds in all, a terminal shows progress, and a log gets one line.
_QUIET_ON_A_TERMINAL, _QUIET_IN_A_LOG = 1, 10


class _Thread(threading.local):
    def __init__(self) -> None:
        self.rehearsals: list[Callable[[], None]] = []


class _Builds:
    def __init__(self) -> None:
        #: Those that nobody has begun, oldest first.
        self.waiting: dict[Hashable, Build] = {}
        #: Those that nobody has collected.
        self.futures: dict[Hashable, Future[bytes]] = {}
        self.seen: set[Hashable] = set()
        self.rehearsed: set[Hashable] = set()
        self.workers = self.done = 0
        self.waited, self.announced = 0.0, False


_thread, _builds, _lock = _Thread(), _Builds(), fork_safe_lock()


def _run_next(wanted: Hashable = None, as_worker: bool = False) -> bool:
    """Run the wanted build if nobody has begun it, or else the oldest. False if none is left."""
    with _lock:
        if not _builds.waiting or (as_worker and not threading.main_thread().is_alive()):
            _builds.workers -= as_worker
            return False
        key = wanted if wanted in _builds.waiting else next(iter(_builds.waiting))
        build, future = _builds.waiting.pop(key), _builds.futures[key]
    try:
        future.set_result(build())
    except BaseException as error:
        future.set_exception(error)
        if not isinstance(error, Exception):
            with _lock:  # an interrupt says nothing about the kernel
                _builds.futures.pop(key, None)
            raise
    _builds.done += 1
    return True


def _work() -> None:
    while _run_next(as_worker=True):
        pass


def _add(key: Hashable, build: Build) -> Future[bytes]:
    if key not in _builds.futures:
        _builds.seen.add(key)
        _builds.waiting[key], _builds.futures[key] = build, Future()
    return _builds.futures[key]


def start(key: Hashable, build: Build) -> None:
    """Queue a build, unless this process has had it before."""
    with _lock:
        if key in _builds.seen:
            return
        _add(key, build)
        if _builds.workers < WORKERS:
            threading.Thread(target=_work, name="gpugraph compiler", daemon=False).start()
            _builds.workers += 1


def is_started(key: Hashable) -> bool:
    return key in _builds.futures


def is_first_rehearsal(subject: Hashable) -> bool:
    first = subject not in _builds.rehearsed
    _builds.rehearsed.add(subject)
    return first


@contextmanager
def expecting(rehearse: Callable[[], None]) -> Iterator[None]:
    """`rehearse` starts the builds that this block will need. It is called only if the block needs
    one that nobody has foreseen, so it costs nothing once the kernels are on disk."""
    _thread.rehearsals.append(rehearse)
    try:
        yield
    finally:
        with suppress(ValueError):
            _thread.rehearsals.remove(rehearse)


@contextmanager
def _progress() -> Iterator[None]:
    line, began = "", time.monotonic()
    with suppress(AttributeError, OSError, ValueError):  # stderr may be absent or closed
        if sys.stderr.isatty() and _builds.waited >= _QUIET_ON_A_TERMINAL:
            line = f"gpugraph: compiling CUDA kernels, {_builds.done} of {len(_builds.seen)}"
            print(line, end="\r", file=sys.stderr, flush=True)
        elif _builds.waited >= _QUIET_IN_A_LOG and not _builds.announced:
            _builds.announced = True
            print("gpugraph: compiling CUDA kernels, which later runs reuse.", file=sys.stderr)
    try:
        yield
    finally:
        _builds.waited += time.monotonic() - began
        if line:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)


def finish(key: Hashable, build: Build) -> bytes:
    """The result of a build, which need not have been started."""
    if not is_started(key) and WORKERS:
        start(key, build)
        rehearsals, _thread.rehearsals = _thread.rehearsals, []
        for rehearse in reversed(rehearsals):  # the innermost block's kernels are needed first
            with suppress(Exception):  # the work itself will meet any real fault, and explain it
                rehearse()
    with _lock:
        future = _add(key, build)
    try:
        while not future.done():
            with _progress():
                if not _run_next(key):
                    future.exception()  # which waits
        return future.result()
    finally:
        with _lock:
            if future.done():
                _builds.futures.pop(key, None)
