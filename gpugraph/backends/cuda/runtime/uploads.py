"""Copies from the host that never make it wait, and that overlap the kernels before them.

The pool may give a new array memory that queued kernels still read, so only the current stream
may write to it. A large upload therefore lands in a buffer of the copy stream's own, and the
current stream moves it from there: a copy within the GPU costs little beside one across the bus.
"""

from __future__ import annotations

import threading
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, dense

if TYPE_CHECKING:
    from gpugraph.backends.cuda.runtime.device import Device, Event, Stream

#: Up to this size, a copy is over sooner than two streams could agree on it.
SMALL = 1 << 20
#: Large uploads go in pieces, so that the host fills one while the last is on its way.
PIECE = 8 << 20
#: With more than this on its way, the host waits rather than lock more memory.
MOST_HELD = 256 << 20


class Held(NamedTuple):
    """Buffers that the device may use until the event."""

    event: Event
    pinned: NDArray[Any]
    landing: Array | None


class Uploads:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: deque[Held] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    @cached_property
    def _stream(self) -> Stream:
        with self._device.new_stream() as stream:
            # CuPy gives a stream's free memory back to the driver unless some of it is in use.
            self._anchor = self._device.allocate(dense((1,), np.dtype(np.uint8)), 1)
        return stream

    def send(self, source: NDArray[Any], target: Array, is_pinned: bool) -> None:
        device = self._device
        if source.nbytes <= SMALL:
            pinned = self._pinned(source, target.dtype, is_pinned)
            device.copy_bytes(target.data.ptr, pinned.ctypes.data, pinned.nbytes)
            self._hold(pinned, None)
            return
        flat = np.ascontiguousarray(source, target.dtype).reshape(-1).view(np.uint8)
        for start in range(0, flat.size, PIECE):
            pinned = self._pinned(flat[start : start + PIECE], flat.dtype, is_pinned)
            with self._stream:
                landing = device.allocate(dense(pinned.shape, pinned.dtype), pinned.size)
                device.copy_bytes(landing.data.ptr, pinned.ctypes.data, pinned.size)
                landed = device.record()
            device.current_stream().wait_event(landed)
            device.copy_bytes(target.data.ptr + start, landing.data.ptr, pinned.size)
            self._hold(pinned, landing)

    def _pinned(self, source: NDArray[Any], dtype: DType, already: bool) -> NDArray[Any]:
        self.release(keep=MOST_HELD)
        if already:
            return source
        pinned = self._device.pinned(source.shape, dtype)
        pinned[...] = source
        return pinned

    def _hold(self, pinned: NDArray[Any], landing: Array | None) -> None:
        held = Held(self._device.record(), pinned, landing)
        with self._lock:
            self._held.append(held)
            self._bytes += pinned.nbytes

    def release(self, keep: int) -> None:
        """Drop the buffers whose copies are over, waiting until at most `keep` bytes are left."""
        with self._lock:
            while self._held:
                if not (event := self._held[0].event).done:
                    if self._bytes <= keep:
                        return
                    event.synchronize()
                self._bytes -= self._held.popleft().pinned.nbytes
