"""Choosing among ways to do the same work by timing them on the user's GPU."""

from __future__ import annotations

import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gpugraph.backends import precision
from gpugraph.backends.cuda.checks.selfcheck import source_hash
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.runtime import cache as disk
from gpugraph.backends.cuda.runtime.device import OutOfMemoryError
from gpugraph.errors import DeviceError

Work = Callable[[], object]
#: Readies some work on a backend of its own, with scratch outputs, or raises a RefusedError.
Entrant = Callable[[Launcher], Work]


def _budget() -> float:
    text = os.environ.get("GPUGRAPH_TUNING_SECONDS") or "20"
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise DeviceError(f"GPUGRAPH_TUNING_SECONDS is {text!r}, expected a number of seconds.")


#: Seconds for one plan, compiling its rivals included. A later plan tunes the rest.
BUDGET = _budget()
#: Eager mode has one budget in all, and this share of the time since it first tuned.
_EAGER_SHARE = 0.05
_VERSION = "2"
_SAMPLES, _REPEATS = 5, 8
#: The first entrant stays unless another takes less than this share of its time.
_MARGIN = 0.97


class RefusedError(Exception):
    """Why an entrant takes no part."""


class _UnfinishedError(Exception):
    """A contest had no fair result, so none may be remembered."""


class Result(NamedTuple):
    """A contest, as a survey sees it."""

    job: Any
    #: By name: the seconds of one round, or why there are none.
    entrants: dict[str, float | str]


class _State(threading.local):
    #: The seconds that the plan in progress may still spend; None where nothing is being tuned.
    budget: float | None = None
    survey: dict[str, Result] | None = None
    #: Of the contest in progress.
    entrants: dict[str, float | str] | None = None


class _Eager:
    since: float | None = None
    spent = 0.0


_state, _eager = _State(), _Eager()


def is_allowed(gpu: Launcher) -> bool:
    return gpu.device.keeps_time and not (gpu.on_trial or precision.switches.deterministic)


def is_wanted() -> bool:
    return _state.budget is not None


def has_time() -> bool:
    return _state.budget is not None and _state.budget > 0


def is_surveying() -> bool:
    return _state.survey is not None


@contextmanager
def wanted(gpu: Launcher, seconds: float | None = None) -> Iterator[None]:
    """Products in this block are tuned, while the budget lasts."""
    before = _state.budget
    _state.budget = (BUDGET if seconds is None else seconds) if is_allowed(gpu) else None
    try:
        yield
    finally:
        _state.budget = before


@contextmanager
def wanted_eagerly(gpu: Launcher) -> Iterator[None]:
    """`wanted`, so that lengths which vary without end cost only a share of a run."""
    start = time.monotonic()
    if _eager.since is None:
        _eager.since = start
    left = BUDGET + _EAGER_SHARE * (start - _eager.since) - _eager.spent
    try:
        # A contest that is cut short is lost, so none starts on the last of the budget.
        with wanted(gpu, min(left, BUDGET) if left > BUDGET / 4 else 0):
            yield
    finally:
        _eager.spent += time.monotonic() - start


@contextmanager
def surveying() -> Iterator[dict[str, Result]]:
    """Each contest in this block is held once, whatever the disk remembers, and is listed."""
    _state.survey = {}
    try:
        yield _state.survey
    finally:
        _state.survey = None


def note(name: str, reason: str) -> None:
    """Tell a survey why something takes no part in the contest in progress."""
    if _state.entrants is not None:
        _state.entrants[name] = reason


def as_graph(gpu: Launcher, work: Work) -> Work:
    """Several rounds in one launch, since a small kernel runs faster than Python starts it."""
    recording = gpu.record(work)
    replay = gpu.device.capture(recording.commands * _REPEATS)
    return lambda: (replay(), recording)  # which owns the temporaries


def _check_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise _UnfinishedError


def _median_time(gpu: Launcher, entrant: Entrant, deadline: float) -> float | str:
    _check_time(deadline)
    try:
        work = entrant(type(gpu)(gpu.device))
    except RefusedError as refusal:
        return str(refusal)
    except DeviceError as error:  # such as a graph that cannot be captured
        raise _UnfinishedError from error
    work()
    times = []
    for _ in range(_SAMPLES):
        _check_time(deadline)
        times.append(gpu.device.time(work))
    return statistics.median(times) / _REPEATS


def _hold(gpu: Launcher, entrants: Iterable[tuple[str, Entrant]]) -> dict[str, float | str]:
    deadline = time.monotonic() + (BUDGET if _state.budget is None else _state.budget)
    _state.entrants = results = {}
    try:
        with gpu.device.uncounted():
            for name, entrant in entrants:
                results[name] = _median_time(gpu, entrant, deadline)
    finally:
        _state.entrants = None
        if _state.budget is not None:
            _state.budget = deadline - time.monotonic()
    return results


def fastest(
    gpu: Launcher, subject: str, entrants: Iterable[tuple[str, Entrant]], job: Any = None
) -> str | None:
    """The winner's name, kept on disk under `subject`; None if time or memory runs out.

    `entrants` is read only if the contest is held. `job` describes it to a survey.
    """
    inputs, survey = [_VERSION, str(gpu.device.identity), source_hash(), subject], _state.survey

    def contest() -> bytes:
        results = _hold(gpu, entrants)
        if survey is not None:
            survey[subject] = Result(job, results)
        times = {name: x for name, x in results.items() if not isinstance(x, str)}
        times[next(iter(times))] *= _MARGIN
        return min(times, key=times.__getitem__).encode()

    try:
        if survey is not None and subject not in survey:
            disk.write("tuning", inputs, contest())
        return disk.fetch("tuning", inputs, contest).decode()
    except (_UnfinishedError, OutOfMemoryError):
        return None
