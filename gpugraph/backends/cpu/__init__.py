"""The CPU backend: compiled SIMD kernels over the NumPy ones."""

from __future__ import annotations

import warnings
from functools import cache

from gpugraph.backends.base import Backend
from gpugraph.backends.cpu import extension
from gpugraph.backends.cpu.reference import NumpyBackend
from gpugraph.backends.cpu.threads import get_num_threads, set_num_threads
from gpugraph.errors import PerformanceWarning

__all__ = ["describe", "get_num_threads", "open_backend", "set_num_threads"]


@cache
def open_backend() -> Backend:
    """The fastest backend that this processor runs and GPUGRAPH_SIMD allows."""
    level = extension.chosen_level()
    if level != "none":
        from gpugraph.backends.cpu.accelerated import NativeBackend

        set_num_threads(get_num_threads())
        return NativeBackend(level)
    if extension.level_cap() != "none":
        warnings.warn(
            "gpugraph is using its slower NumPy kernels on the CPU instead of its compiled "
            f"extension: {extension.problem()}. GPUGRAPH_SIMD=none silences this.",
            PerformanceWarning,
            stacklevel=2,
        )
    return NumpyBackend()


def describe() -> dict[str, str]:
    """What `gpugraph doctor` reports about the CPU."""
    level, widest = extension.chosen_level(), extension.available_levels()[0]
    simd = "none (NumPy kernels)" if level == "none" else level
    problem = extension.problem()
    return {
        "extension": "loaded" if problem is None else f"missing: {problem}",
        "SIMD level": simd if level == widest else f"{simd}, capped from {widest} by GPUGRAPH_SIMD",
        "threads": str(get_num_threads()),
    }
