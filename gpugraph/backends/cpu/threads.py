"""How many threads the CPU kernels use."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpugraph.backends.cpu import extension
from gpugraph.errors import ArgumentError, ArgumentTypeError

MAX_THREADS = 1024

_count: int | None = None


def set_num_threads(n: int) -> None:
    """Use `n` threads, the calling one included, in each CPU kernel from now on."""
    global _count
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise ArgumentTypeError(f"set_num_threads: n must be an integer, but is {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ArgumentError(f"set_num_threads: n must lie in [1, {MAX_THREADS}], but is {n}")
    _count = int(n)
    if extension.problem() is None:
        from gpugraph.backends.cpu._native import set_thread_count

        set_thread_count(_count)


def get_num_threads() -> int:
    """The number of threads that a CPU kernel may use."""
    return default_count() if _count is None else _count


def default_count() -> int:
    """OMP_NUM_THREADS if it is set, else the cores that this process may keep busy."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if first.isdecimal() and int(first) > 0:
        return min(int(first), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Threads beyond a quota would only get the whole process throttled.
    return max(1, math.floor(min(cores or 1, MAX_THREADS, *cpu_quotas())))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, UnicodeError):
        return []


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The limits, in cores, of this process's control group and of those above it."""
    mount = root / "sys/fs/cgroup"
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = PurePosixPath(group.lstrip("/"))
        for folder in (mount / controllers / part for part in (path, *path.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _words(folder / name)]
            if len(words) == 2 and all(word.isdecimal() and int(word) > 0 for word in words):
                yield int(words[0]) / int(words[1])
