"""What the backend needs from a GPU or from the emulator: memory, streams, launches, graphs."""

from __future__ import annotations

import gc
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.backends.cuda.runtime import contexts
from gpugraph.backends.cuda.runtime.library import Library, LibraryError, Vendor
from gpugraph.backends.cuda.runtime.uploads import Uploads
from gpugraph.backends.layout import DType, Layout, Shape, dense
from gpugraph.backends.peers import Peers
from gpugraph.errors import DeviceError


class OutOfMemoryError(DeviceError):
    """The device is full, and still usable."""


class ForkGuard:
    """A forked child inherits the addresses of a device that was in use, but not the device."""

    def __init__(self) -> None:
        self.started = self.forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.after_fork)

    def after_fork(self) -> None:
        self.forked = self.started

    def check(self) -> None:
        if self.forked:
            raise DeviceError(
                "CUDA cannot be used in a process forked after its parent used it. Start processes "
                'with multiprocessing.get_context("spawn").'
            )

    def start(self) -> None:
        self.check()
        self.started = True


class Event(Protocol):
    """A point in a stream."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Stream(Protocol):
    """A queue of work. As a context, it is the thread's current stream."""

    def __enter__(self) -> Stream: ...

    def __exit__(self, *exception: object) -> None: ...

    def wait_event(self, event: Any) -> None: ...

    def synchronize(self) -> None: ...


class MemoryUse(NamedTuple):
    arrays: int
    free: int
    total: int


class Command(Protocol):
    """Anything that can be queued on a stream, and so captured in a graph."""

    @property
    def family(self) -> str: ...

    def enqueue(self, device: Device) -> None:
        """On the current stream. It neither allocates nor waits."""


class KernelCommand(NamedTuple):
    """A launch with all its arguments: `arguments` holds the bytes of the kernel's `Args`."""

    kernel: Kernel
    blocks: int
    arguments: bytes

    @property
    def family(self) -> str:
        return self.kernel.family

    def enqueue(self, device: Device) -> None:
        device.launch(*self)


class LibraryCommand(NamedTuple):
    """A call of the library that `family` names. `work` is given the stream."""

    family: str
    work: Callable[[Stream], None]

    def enqueue(self, device: Device) -> None:
        with device.in_library() as stream:
            self.work(stream)


class Device(ABC):
    """One device. Work is ordered on the calling thread's current stream.

    Its arrays have `shape`, `strides`, `dtype`, `data.ptr` and `data.device_id`, as CuPy's do.
    """

    id: int
    runtime: contexts.Runtime
    array_type: Any
    #: The number of multiprocessors, by which kernels are tiled and split.
    processors: int
    #: The compute capability that kernels are compiled for, such as 86.
    capability: int
    #: Whether `time` means anything, so that kernels may be tuned by it.
    keeps_time = False
    #: The card, driver and compiler, for which findings are cached; None if it computes nothing.
    identity: str | None

    def __init__(self) -> None:
        self._uploads = Uploads(self)
        self._libraries: dict[Vendor, Library] = {}

    def made_current(self) -> AbstractContextManager[None]:
        """Make this the thread's device for a while."""
        return contexts.made_current(self.runtime, self.id)

    # Streams. These calls, and `copy_bytes`, belong inside `active()`.

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """`made_current`, with the device's errors reported as DeviceError."""

    @abstractmethod
    def current_stream(self) -> Stream: ...

    @abstractmethod
    def new_stream(self) -> Stream:
        """A stream that is ordered with others only by events."""

    @abstractmethod
    def record(self) -> Event:
        """An event after all that is now queued on the current stream."""

    # Memory

    @abstractmethod
    def allocate(self, where: Layout, size: int) -> Array:
        """An array over `size` new bytes, aligned to at least 16.

        Work queued earlier on the current stream may still use them, and once the array is
        dropped, later work on that stream may. Another stream needs an event at both ends.
        """

    @abstractmethod
    def _take(self, size: int) -> Any:
        """Memory from the pool, or a MemoryError."""

    @abstractmethod
    def _empty_pool(self) -> None: ...

    @abstractmethod
    def _memory_use(self) -> MemoryUse: ...

    def _reserve(self, size: int) -> Any:
        """`_take`, tried again once all that can be freed has been."""
        try:
            return self._take(size)
        except MemoryError:
            self._uploads.release(keep=0)
            gc.collect()
            self._empty_pool()
        try:
            return self._take(size)
        except MemoryError:
            arrays, free, total = (f"{n / 2**20:,.0f}" for n in self._memory_use())
            raise OutOfMemoryError(
                f"GPU {self.id} is out of memory: {size / 2**20:,.0f} MiB were asked for, arrays "
                f"hold {arrays} MiB, and {free} of {total} MiB are free. Use a smaller batch, or "
                "drop some tensors."
            ) from None

    @abstractmethod
    def pinned(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        """Page-locked host memory, for which CUDA opens the current device: call it in `active()`.

        Keep it, unchanged, until the copies from it are over.
        """

    @abstractmethod
    def view(self, base: Array, where: Layout) -> Array: ...

    @abstractmethod
    def copy_bytes(self, target: int, source: int, size: int) -> None:
        """Queue a copy between two addresses, each on the host or the device."""

    def upload(self, source: NDArray[Any], target: Array, pinned: bool = False) -> None:
        """Copy to a C-ordered array. The caller may change `source` at once, unless it says that
        `source` is pinned and laid out as `target` is: then the device reads it where it lies."""
        with self.active():
            self._uploads.send(source, target, pinned)

    def download(self, source: Array, target: NDArray[Any]) -> None:
        """Wait for earlier work, and copy between C-ordered arrays."""
        with self.active():
            self.copy_bytes(target.ctypes.data, source.data.ptr, target.nbytes)
            self.current_stream().synchronize()

    @abstractmethod
    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        """Zeroed host memory that kernels can write, as the host and as the device see it."""

    @abstractmethod
    def share(self, foreign: Any) -> Array | None:
        """An array over the memory of another library's array, if that is on this device."""

    # Other processes

    @abstractmethod
    def nccl(self, peers: Peers) -> Any:
        """`cupy.cuda.nccl`, or what stands in for it."""

    @abstractmethod
    def bus_id(self) -> str:
        """Tells this device from the others of its machine, however a process numbers them."""

    # Launches

    @abstractmethod
    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        """Queue a kernel, compiling it at first use."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` queues."""
        raise DeviceError(f"GPU {self.id} is emulated, so it keeps no time.")

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured, as a user's own may be."""
        return False

    def uncounted(self) -> AbstractContextManager[object]:
        """Marks work that checks or tunes kernels, which a device that counts leaves out."""
        return nullcontext()

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        """A callable that repeats these launches. Raises DeviceError if a graph cannot be made."""
        return self.one_by_one(commands)

    def one_by_one(self, commands: Sequence[Command]) -> Callable[[], None]:
        def replay() -> None:
            for command in commands:
                command.enqueue(self)

        return replay

    # Vendors' libraries

    def has_library(self, vendor: Vendor) -> bool:
        """Whether it is installed and allowed. Asking loads nothing."""
        return False

    def library(self, vendor: Vendor) -> Library:
        if vendor not in self._libraries:
            with self.in_library():
                self._libraries.setdefault(vendor, vendor.open())
        return self._libraries[vendor]

    @contextmanager
    def in_library(self) -> Iterator[Stream]:
        """`active`, with the current stream. Whatever the block raises becomes a LibraryError."""
        with self.active():
            try:
                yield self.current_stream()
            except LibraryError:
                raise
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                raise LibraryError(f"{type(error).__name__}: {first_line}") from error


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
