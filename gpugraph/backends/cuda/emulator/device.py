"""The Device interface over the emulator, as strict as a GPU and more so."""

from __future__ import annotations

import ctypes
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.emulator import compiler
from gpugraph.backends.cuda.emulator.array import EmulatedArray
from gpugraph.backends.cuda.emulator.memory import Directory, Memory, Span, poison
from gpugraph.backends.cuda.emulator.nccl import EmulatedNccl
from gpugraph.backends.cuda.emulator.runtime import EmulatedRuntime
from gpugraph.backends.cuda.emulator.streams import Event, Stream, Timeline, running
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.backends.cuda.runtime.device import (
    Command,
    Device,
    ForkGuard,
    KernelCommand,
    MemoryUse,
    byte_range,
)
from gpugraph.backends.layout import DType, Layout, Shape, byte_size, dense
from gpugraph.backends.peers import Peers
from gpugraph.errors import DeviceError

DEVICE_COUNT = 2

fork_guard = ForkGuard()


@cache
def _load(kernel: Kernel) -> tuple[Any, bool]:
    """The entry point, and whether its threads need fibers."""
    waits = re.search(r"\b__(sync|shfl)", kernel.source) is not None
    return compiler.build_kernel(kernel).run_thread, waits


@cache
def _scheduler(*options: str) -> Any:
    launch = compiler.build_scheduler("scheduler", *options).launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = (
        *(ctypes.c_void_p, ctypes.c_char_p),  # the kernel and its arguments
        *(ctypes.c_uint, ctypes.c_uint),  # blocks and threads
        *(ctypes.c_bool, ctypes.c_uint64),  # whether it waits, and the seed
    )
    return launch


@dataclass
class Counts:
    """What the host has asked of a device."""

    launches: int = 0  # single ones, outside graphs
    graph_launches: int = 0
    allocations: int = 0
    synchronizations: int = 0  # each wait of the host, downloads included
    uploads: int = 0
    downloads: int = 0
    kernels: Counter[str] = field(default_factory=Counter)  # by family, in graphs too


class EmulatedDevice(Device):
    runtime = EmulatedRuntime()
    array_type = EmulatedArray
    processors = 4
    #: The bytes of memory that the device has, which a test may lower.
    capacity = 1 << 40
    capability = 90  # set another on an instance, before its first use, to pose as that GPU

    def __init__(self, device_id: int, *scheduler_options: str) -> None:
        if not 0 <= device_id < DEVICE_COUNT:
            raise DeviceError(
                f"There is no GPU {device_id}: the emulator has {DEVICE_COUNT}, numbered from 0."
            )
        super().__init__()
        self.id, self.counts = device_id, Counts()
        #: Decides the order of blocks and threads; it advances with each launch.
        self.seed = 0
        self._options = scheduler_options
        self._timeline = Timeline(self._count_wait)
        self._used = self._pooled = 0
        self._open()

    def _open(self) -> None:
        fork_guard.start()
        with self.active():
            self.identity = f"{type(self).__name__}, {compiler.find().version}"

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Counts for just this block."""
        outer, self.counts = self.counts, Counts()
        try:
            yield self.counts
        finally:
            self.counts = outer

    def uncounted(self) -> AbstractContextManager[object]:
        return self.counting()

    def _count_wait(self) -> None:
        self.counts.synchronizations += 1

    # Streams

    def active(self) -> AbstractContextManager[None]:
        fork_guard.check()
        return self.made_current()

    def current_stream(self) -> Stream:
        fork_guard.check()
        return self._timeline.current()

    def new_stream(self) -> Stream:
        return Stream(self._timeline)

    def record(self) -> Event:
        return self.current_stream().record()

    def synchronize(self) -> None:
        self._count_wait()
        self._settle()

    def _settle(self) -> None:
        fork_guard.check()
        self._timeline.finish()

    # Memory

    def allocate(self, where: Layout, size: int) -> Array:
        self.counts.allocations += 1
        memory = self._reserve(size)
        return EmulatedArray(memory, memory.address, where)

    def _take(self, size: int) -> Memory:
        stream = self.current_stream()
        stream.forbid_in_capture("Allocating")
        stream.make_room()
        if self._used + self._pooled + size > self.capacity:
            raise MemoryError
        memory = Memory(size, self.id, self._settle, partial(self._free, stream))
        self._used += size
        return memory

    def _free(self, stream: Stream, size: int, buffer: NDArray[np.uint8]) -> None:
        """As in CuPy's pool, later work on the allocating stream may reuse the memory at once."""
        self._used -= size
        self._pooled += size
        stream.queue.append(partial(poison, buffer))

    def _empty_pool(self) -> None:
        self._pooled = 0

    def _memory_use(self) -> MemoryUse:
        return MemoryUse(self._used, self.capacity - self._used - self._pooled, self.capacity)

    def pinned(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        size = byte_size(shape, dtype)
        memory = Memory(size, -1, self._settle, lambda _, buffer: poison(buffer))
        return np.ndarray(shape, dtype, np.asarray(memory))

    def view(self, base: Array, where: Layout) -> Array:
        address, _, memory = base.data
        span = byte_range(where._replace(offset=address + where.offset))
        if span and not memory.holds(span):
            raise DeviceError(f"The view {where} reaches outside the memory of {base}.")
        return EmulatedArray(memory, address + where.offset, where)

    def copy_bytes(self, target: int, source: int, size: int) -> None:
        def move() -> None:
            ctypes.memmove(target, source, size)

        stream = self.current_stream()
        stream.forbid_in_capture("Copying")
        stream.put(move)

    def upload(self, source: NDArray[Any], target: Array, pinned: bool = False) -> None:
        self.counts.uploads += 1
        super().upload(source, target, pinned)

    def download(self, source: Array, target: NDArray[Any]) -> None:
        self.counts.downloads += 1
        super().download(source, target)

    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        box = self.allocate(dense((words,), np.dtype(np.int64)), 8 * words)
        host = np.ndarray(box.shape, box.dtype, np.asarray(box.data.memory))
        host[...] = 0
        return host, box

    def share(self, foreign: Any) -> Array | None:
        fork_guard.check()
        if isinstance(foreign, EmulatedArray):
            shared = self.view(foreign, Layout(foreign.shape, foreign.strides, foreign.dtype))
        else:
            shared = EmulatedArray.behind(foreign)
        return shared if shared is not None and shared.data.device_id == self.id else None

    # Launches

    def nccl(self, peers: Peers) -> EmulatedNccl:
        return EmulatedNccl(peers, self._timeline)

    def bus_id(self) -> str:
        return f"{os.getpid()}:{self.id}"  # each process has devices of its own

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        stream, work = self.current_stream(), self._prepare(kernel, blocks, arguments)
        if stream.captured is not None:
            stream.captured.append(work)
            return
        self.counts.launches += 1
        self.counts.kernels[kernel.family] += 1
        self._queue(stream, work)

    def _queue(self, stream: Stream, work: Callable[[], None]) -> None:
        stream.put(work)

    def _prepare(self, kernel: Kernel, blocks: int, arguments: bytes) -> Callable[[], None]:
        (entry, waits), schedule = _load(kernel), _scheduler(*self._options)

        def run() -> None:
            self.seed += 1
            if fault := schedule(entry, arguments, blocks, kernel.threads, waits, self.seed):
                raise DeviceError(f"In {kernel}, {fault.decode()}.")

        return run

    def is_capturing(self) -> bool:
        return self.current_stream().captured is not None

    @contextmanager
    def capturing(self) -> Iterator[list[Callable[[], None]]]:
        """Collects launches on a private stream, and refuses what a capture cannot hold."""
        with running, self.new_stream() as stream:
            stream.captured = []
            try:
                yield stream.captured
            finally:
                self._timeline.streams.remove(stream)

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        with self.capturing() as steps:
            for command in commands:
                command.enqueue(self)
        families = Counter(command.family for command in commands)
        # Like a real graph, this keeps no array alive.
        words = b"".join(x.arguments for x in commands if isinstance(x, KernelCommand))
        needed = [weakref.ref(memory) for memory in Directory(self.id).pointed_to(words)]

        def replay() -> None:
            if any(memory() is None for memory in needed):
                raise DeviceError("A CUDA Graph was launched after memory that it uses was freed.")
            stream = self.current_stream()
            stream.forbid_in_capture("Launching a graph")
            self.counts.graph_launches += 1
            self.counts.kernels += families
            for step in steps:
                self._queue(stream, step)

        return replay


class IdleDevice(EmulatedDevice):
    """Has no memory and runs nothing, so that work of any size can be planned and counted."""

    def __init__(self, device_id: int = 0) -> None:
        super().__init__(device_id)

    def _open(self) -> None:
        self.identity = None

    def allocate(self, where: Layout, size: int) -> Array:
        self.counts.allocations += 1
        return EmulatedArray(Span(256, size, self.id), 256, where)

    def upload(self, source: NDArray[Any], target: Array, pinned: bool = False) -> None:
        self.counts.uploads += 1

    def download(self, source: Array, target: NDArray[Any]) -> None:
        self.counts.downloads += 1
        self._count_wait()
        target[...] = 0

    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        host = np.zeros(words, np.int64)
        return host, self.allocate(dense(host.shape, host.dtype), host.nbytes)

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        self.counts.launches += 1
        self.counts.kernels[kernel.family] += 1

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        families = Counter(command.family for command in commands)

        def replay() -> None:
            self.counts.graph_launches += 1
            self.counts.kernels += families

        return replay
