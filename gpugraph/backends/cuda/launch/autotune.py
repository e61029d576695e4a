"""Choosing among ways to do the same work by timing them on the user's GPU."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gpugraph.backends import precision
from gpugraph.backends.cuda.checks.selfcheck import source_hash
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.runtime import cache as disk
from gpugraph.backends.cuda.runtime.device import OutOfMemoryError
from gpugraph.errors import DeviceError

Work = Callable[[], object]
#: Readies some work on a backend of its own, with scratch outputs. None if it cannot be used.
Entrant = Callable[[Launcher], Work | None]

#: Seconds for one plan, compiling its rivals included. A later plan tunes the rest.
BUDGET = 20.0
_VERSION = "1"
_SAMPLES, _REPEATS = 5, 8
#: The first entrant stays unless another takes less than this share of its time.
_MARGIN = 0.97


class _State(threading.local):
    #: The seconds that the plan in progress may still spend; None where nothing is being tuned.
    budget: float | None = None


class _UnfinishedError(Exception):
    """A contest had no fair result, so none may be remembered."""


_state = _State()


def is_allowed(gpu: Launcher) -> bool:
    return gpu.device.keeps_time and not (gpu.on_trial or precision.switches.deterministic)


def is_wanted() -> bool:
    return _state.budget is not None


@contextmanager
def wanted(gpu: Launcher) -> Iterator[None]:
    """Products in this block are tuned, while the budget lasts."""
    before = _state.budget
    _state.budget = BUDGET if is_allowed(gpu) else None
    try:
        yield
    finally:
        _state.budget = before


def as_graph(gpu: Launcher, work: Work) -> Work:
    """Several rounds in one launch, since a small kernel runs faster than Python starts it."""
    recording = gpu.record(work)
    try:
        replay = gpu.device.capture(recording.commands * _REPEATS)
    except DeviceError as error:
        raise _UnfinishedError from error
    return lambda: (replay(), recording)  # which owns the temporaries


def _check_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise _UnfinishedError


def _median_time(gpu: Launcher, entrant: Entrant, deadline: float) -> float:
    _check_time(deadline)
    if (work := entrant(type(gpu)(gpu.device))) is None:
        return math.inf
    work()
    times = []
    for _ in range(_SAMPLES):
        _check_time(deadline)
        times.append(gpu.device.time(work))
    return statistics.median(times)


def fastest(gpu: Launcher, subject: str, entrants: Sequence[Entrant]) -> int:
    """The winner's position, kept on disk under `subject`; 0 if time or memory runs out."""

    def contest() -> bytes:
        deadline = time.monotonic() + (BUDGET if _state.budget is None else _state.budget)
        try:
            with gpu.device.uncounted():
                times = [_median_time(gpu, entrant, deadline) for entrant in entrants]
        finally:
            if _state.budget is not None:
                _state.budget = deadline - time.monotonic()
        times[0] *= _MARGIN
        return str(times.index(min(times))).encode()

    if len(entrants) == 1:
        return 0
    try:
        inputs = [_VERSION, str(gpu.device.identity), source_hash(), subject]
        return int(disk.fetch("tuning", inputs, contest))
    except (_UnfinishedError, OutOfMemoryError):
        return 0
