"""Stands in for `cupy.cuda.nccl`: the same calls on addresses, made over the host's peers.

A call reads once the current stream has got to it, and its result is written when that stream goes
on. So a missing event between streams shows, on either side.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.cuda.emulator.streams import Timeline
from gpugraph.backends.cuda.runtime.nccl import REDUCTIONS, TYPES
from gpugraph.backends.peers import Peers

_DTYPES = {number: np.dtype(name) for name, number in TYPES.items()}
_REDUCTIONS: dict[int, Any] = {number: name for name, number in REDUCTIONS.items()}


class EmulatedNccl:
    """Serves as both the module and its communicator."""

    def __init__(self, peers: Peers, timeline: Timeline) -> None:
        self._peers, self._timeline = peers, timeline

    def get_unique_id(self) -> bytes:
        return b""

    def NcclCommunicator(self, size: int, identifier: bytes, rank: int) -> EmulatedNccl:
        return self

    def check_async_error(self) -> None:
        """Errors here are raised at once."""

    def _read(self, address: int, count: int, type: int) -> NDArray[Any]:
        reached = self._timeline.current().record()
        self._timeline.advance(reached.stream, lambda: reached.done)
        dtype = _DTYPES[type]
        return np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)

    def _write(self, address: int, values: NDArray[Any]) -> None:
        def write() -> None:
            ctypes.memmove(address, values.ctypes.data, values.nbytes)

        self._timeline.current().put(write)

    def allReduce(self, x: int, out: int, count: int, type: int, how: int, stream: int) -> None:
        self._write(out, self._peers.all_reduce(self._read(x, count, type), _REDUCTIONS[how]))

    def broadcast(self, x: int, out: int, count: int, type: int, root: int, stream: int) -> None:
        self._write(out, self._peers.broadcast(self._read(x, count, type), root))

    def allGather(self, x: int, out: int, count: int, type: int, stream: int) -> None:
        self._write(out, self._peers.all_gather(self._read(x, count, type)))
