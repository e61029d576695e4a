"""`paddle.fluid.profiler`: the time, calls and GFLOP/s of each operator, and a Chrome trace."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from gpugraph.debug import profiler as profiling
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _namespace, _profile_report
from gpugraph.formats.files import PathLike, as_path

__all__ = ["cuda_profiler", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]


def _choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"profiler: {name} is {value!r}, expected one of {list(choices)}")
    return value


def _sorting(sorted_key: str | None) -> str:
    key = "default" if sorted_key is None else sorted_key
    return _choice("sorted_key", key, _profile_report.SORTING)


def start_profiler(state: str, tracer_option: str = "Default") -> None:
    """Start recording in every thread, unless that is on already.

    Whatever `state` and `tracer_option` are, each operator is timed whole, on its own place.
    """
    _choice("state", state, ("CPU", "GPU", "All"))
    _choice("tracer_option", tracer_option, ("Default", "OpDetail", "AllOpDetail"))
    profiling.start()


def reset_profiler() -> None:
    """Forget what has been recorded so far, such as the steps that warmed up."""
    if profiling.current is not None:
        profiling.current.events.clear()


def stop_profiler(sorted_key: str | None = None, profile_path: PathLike = "/tmp/profile") -> None:
    """Print the table, by "calls", "total", "max", "min" or "ave", and write a Chrome trace.

    A `profile_path` of `os.devnull` asks for the table alone.
    """
    if profiling.current is not None:
        key, path = _sorting(sorted_key), as_path(profile_path)
        events = profiling.stop()
        print(_profile_report.table(events, key))
        if str(path) != os.devnull:
            _profile_report.write_trace(events, path)


@contextmanager
def profiler(
    state: str,
    sorted_key: str | None = None,
    profile_path: PathLike = "/tmp/profile",
    tracer_option: str = "Default",
) -> Iterator[None]:
    """`start_profiler` before the block, and `stop_profiler` after it, however it ends."""
    key, path = _sorting(sorted_key), as_path(profile_path)
    start_profiler(state, tracer_option)
    try:
        yield
    finally:
        stop_profiler(key, path)


@contextmanager
def cuda_profiler(
    output_file: PathLike, output_mode: str | None = None, config: Sequence[str] | None = None
) -> Iterator[None]:
    """Write a line for each operator of the block, as "csv" or as key-value pairs ("kvp").

    `config` chose counters of a profiler that CUDA no longer has; the columns here are fixed.
    """
    mode = _choice("output_mode", "csv" if output_mode is None else output_mode, ("csv", "kvp"))
    path, outer = as_path(output_file), profiling.current
    events, began = profiling.start().events, time.perf_counter()
    try:
        yield
    finally:
        if outer is None:
            profiling.stop()
        _profile_report.write_lines([e for e in events if e.start >= began], path, mode)


__getattr__ = _namespace.explain_missing(__name__)
