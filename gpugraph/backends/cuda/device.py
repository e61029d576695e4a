"""What the backend needs from a GPU or from the emulator: memory, launches and graphs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.kernel import Kernel
from gpugraph.backends.layout import Layout, Shape, dense
from gpugraph.errors import DeviceError


class OutOfMemoryError(DeviceError):
    """The device is full, and still usable."""


class Command(NamedTuple):
    """A launch with all its arguments: `arguments` holds the bytes of the kernel's `Args`."""

    kernel: Kernel
    blocks: int
    arguments: bytes


class Device(ABC):
    """One device. Work is ordered on the calling thread's current stream.

    Its arrays have `shape`, `strides`, `dtype`, `data.ptr` and `data.device_id`, as CuPy's do.
    """

    id: int
    array_type: Any
    #: The number of multiprocessors, by which kernels are tiled and split.
    processors: int
    #: The card, driver and compiler, for which findings are cached; None if it computes nothing.
    identity: str | None

    @abstractmethod
    def allocate(self, where: Layout, size: int) -> Array:
        """An array over `size` new bytes, aligned to at least 16."""

    @abstractmethod
    def view(self, base: Array, where: Layout) -> Array: ...

    @abstractmethod
    def upload(self, source: NDArray[Any], target: Array) -> None:
        """Copy to a C-ordered array. The caller may change `source` at once."""

    @abstractmethod
    def download(self, source: Array, target: NDArray[Any]) -> None:
        """Wait for earlier work, and copy between C-ordered arrays."""

    @abstractmethod
    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        """Zeroed host memory that kernels can write, as the host and as the device see it."""

    @abstractmethod
    def share(self, foreign: Any) -> Array | None:
        """An array over the memory of another library's array, if that is on this device."""

    @abstractmethod
    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        """Queue a kernel, compiling it at first use."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def uncounted(self) -> AbstractContextManager[object]:
        """Marks work that checks or tunes kernels, which a device that counts leaves out."""
        return nullcontext()

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        """A callable that repeats these launches. Raises DeviceError if a graph cannot be made."""
        return self.one_by_one(commands)

    def one_by_one(self, commands: Sequence[Command]) -> Callable[[], None]:
        def replay() -> None:
            for command in commands:
                self.launch(*command)

        return replay


def read_interface(interface: dict[str, Any]) -> Layout:
    """The layout in a `__cuda_array_interface__`, with its address as the offset."""
    shape: Shape = tuple(interface["shape"])
    dtype = np.dtype(interface["typestr"])
    strides = interface.get("strides") or dense(shape, dtype).strides
    return Layout(shape, tuple(strides), dtype, interface["data"][0])


def byte_range(where: Layout) -> range:
    """The bytes from the lowest element of a layout to the end of its highest."""
    if 0 in where.shape:
        return range(where.offset, where.offset)
    reaches = [(n - 1) * stride for n, stride in zip(where.shape, where.strides, strict=True)]
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return range(where.offset + below, where.offset + above + where.dtype.itemsize)


def kernels_can_read(x: Array) -> bool:
    """Kernels count strides in whole elements, of native byte order."""
    return bool(
        x.dtype.isnative and not any(n % x.dtype.itemsize for n in (x.data.ptr, *x.strides))
    )
