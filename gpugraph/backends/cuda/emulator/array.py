"""The emulator's arrays. Like a GPU's, they refuse to be read or computed on by the host."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.cuda.device import byte_range, read_interface
from gpugraph.backends.layout import Layout, is_dense
from gpugraph.errors import DeviceError

_ALIGNMENT = 256
#: All bits set is NaN in every float type, so reading what nobody wrote shows in the result.
_POISON = 0xFF


class Memory:
    """One allocation, with poisoned margins."""

    __slots__ = ("__weakref__", "address", "buffer", "device_id", "size")

    def __init__(self, size: int, device_id: int) -> None:
        try:
            raw = np.full(size + 3 * _ALIGNMENT, _POISON, np.uint8)
        except (MemoryError, ValueError):
            raise DeviceError(
                f"GPU {device_id} is out of memory: {size / 2**20:,.0f} MiB were asked for."
            ) from None
        start = _ALIGNMENT + -raw.ctypes.data % _ALIGNMENT
        self.buffer, self.address = raw[start:], raw.ctypes.data + start
        self.size, self.device_id = size, device_id
        _allocations[self.address] = self

    def holds(self, addresses: range) -> bool:
        return self.address <= addresses.start and addresses.stop <= self.address + self.size


_allocations: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


class Pointer(NamedTuple):
    ptr: int
    device_id: int
    memory: Memory


class EmulatedArray:
    __slots__ = ("__weakref__", "data", "dtype", "shape", "strides")
    __array_ufunc__ = None

    def __init__(self, memory: Memory, address: int, where: Layout) -> None:
        self.data = Pointer(address, memory.device_id, memory)
        self.shape, self.strides, self.dtype = tuple(where.shape), where.strides, where.dtype

    @staticmethod
    def behind(foreign: Any) -> EmulatedArray | None:
        """The emulated array that an object's `__cuda_array_interface__` describes, if any."""
        if (interface := getattr(foreign, "__cuda_array_interface__", None)) is None:
            return None
        where = read_interface(interface)
        for reference in _allocations.valuerefs():
            if (memory := reference()) is not None and memory.holds(byte_range(where)):
                return EmulatedArray(memory, where.offset, where)
        return None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def host_view(self) -> NDArray[Any]:
        """For the emulator's own copies, and for export."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        memory = self.data.memory
        offset = self.data.ptr - memory.address
        return np.ndarray(self.shape, self.dtype, memory.buffer, offset, self.strides)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on emulated GPU {self.data.device_id}>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An array on a GPU does not convert to NumPy implicitly.")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if is_dense(self) else self.strides,
            "typestr": self.dtype.str,
            "data": (self.data.ptr, False),
            "stream": None,
        }

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        return self.host_view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # host memory, which is what a consumer would really get
