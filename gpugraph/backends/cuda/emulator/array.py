"""The emulator's arrays. Like a GPU's, they refuse to be read or computed on by the host."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.cuda.emulator.memory import Memory, Span, live
from gpugraph.backends.cuda.runtime.device import byte_range, read_interface
from gpugraph.backends.layout import Layout, is_dense


class Pointer(NamedTuple):
    ptr: int
    device_id: int
    memory: Span


class EmulatedArray:
    __slots__ = ("__weakref__", "data", "dtype", "shape", "strides")
    __array_ufunc__ = None

    def __init__(self, memory: Span, address: int, where: Layout) -> None:
        self.data = Pointer(address, memory.device_id, memory)
        self.shape, self.strides, self.dtype = tuple(where.shape), where.strides, where.dtype

    @staticmethod
    def behind(foreign: Any) -> EmulatedArray | None:
        """The emulated array that an object's `__cuda_array_interface__` describes, if any."""
        if (interface := getattr(foreign, "__cuda_array_interface__", None)) is None:
            return None
        where = read_interface(interface)
        for memory in live():
            if memory.holds(byte_range(where)):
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
        """For export, once all queued work has run."""
        memory = self.data.memory
        if not self.size or not isinstance(memory, Memory):
            return np.zeros(self.shape, self.dtype)
        memory.settle()
        offset = self.data.ptr - memory.address
        return np.ndarray(self.shape, self.dtype, np.asarray(memory), offset, self.strides)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on emulated GPU {self.data.device_id}>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An array on a GPU does not convert to NumPy implicitly.")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self.host_view()  # no stream is named, so the data must be ready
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
