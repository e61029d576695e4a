"""The CPU backend: compiled SIMD kernels over the NumPy ones."""

from __future__ import annotations

from functools import cache

from gpugraph.backends.base import Backend
from gpugraph.backends.cpu.reference import NumpyBackend


@cache
def open_backend() -> Backend:
    return NumpyBackend()
