"""The emulator's memory: poisoned before its first write, and again once it is freed."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 256
#: All bits set is NaN in every float type, so reading what nobody wrote shows in the result.
_POISON = 0xFF
_LARGEST_KEPT = 1 << 20

#: Recently freed buffers, so that a late use finds poison rather than another's data.
_quarantine: deque[NDArray[np.uint8]] = deque(maxlen=128)


class Span:
    """A range of addresses on a device."""

    __slots__ = ("address", "device_id", "size")

    def __init__(self, address: int, size: int, device_id: int) -> None:
        self.address, self.size, self.device_id = address, size, device_id

    def holds(self, addresses: range) -> bool:
        return self.address <= addresses.start and addresses.stop <= self.address + self.size


class Memory(Span):
    """One allocation, with poisoned margins.

    `settle` runs the work that may still write it. `free` is given its size and its buffer.
    """

    __slots__ = ("__weakref__", "_free", "_raw", "settle")

    def __init__(
        self,
        size: int,
        device_id: int,
        settle: Callable[[], None],
        free: Callable[[int, NDArray[np.uint8]], None],
    ) -> None:
        try:
            self._raw = np.full(size + 3 * _ALIGNMENT, _POISON, np.uint8)
        except ValueError:
            raise MemoryError from None
        address = self._raw.ctypes.data
        super().__init__(address + _ALIGNMENT + -address % _ALIGNMENT, size, device_id)
        self.settle, self._free = settle, free
        allocations[self.address] = self

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting() and hasattr(self, "_free"):  # at exit, modules have lost their names
            self._free(self.size, self._raw)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Arrays made through this keep the allocation alive."""
        data = self.address, False
        return {"version": 3, "shape": (self.size + 1,), "typestr": "|u1", "data": data}


allocations: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def live() -> list[Memory]:
    return [memory for reference in allocations.valuerefs() if (memory := reference()) is not None]


def poison(buffer: NDArray[np.uint8]) -> None:
    if buffer.size <= _LARGEST_KEPT:
        buffer.fill(_POISON)
        _quarantine.append(buffer)


class Directory:
    """The allocations that are alive now, by address."""

    def __init__(self, device_id: int) -> None:
        own = (memory for memory in live() if memory.device_id == device_id)
        self._memories = sorted(own, key=lambda memory: memory.address)
        self._starts = np.array([memory.address for memory in self._memories], np.uint64)
        self._ends = self._starts + np.array([memory.size for memory in self._memories], np.uint64)

    def pointed_to(self, words: bytes | NDArray[np.uint8]) -> list[Memory]:
        """Those into which any aligned 64-bit word points."""
        addresses = np.frombuffer(words, np.uint64, len(words) // 8)
        found = np.searchsorted(self._starts, addresses, "right") - 1
        addresses, found = addresses[found >= 0], found[found >= 0]
        return [self._memories[i] for i in np.unique(found[addresses <= self._ends[found]])]
