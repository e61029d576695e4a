"""The Device interface over the emulator. Every launch has finished when it returns."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.device import Command, Device, byte_range
from gpugraph.backends.cuda.emulator import compiler
from gpugraph.backends.cuda.emulator.array import EmulatedArray, Memory
from gpugraph.backends.cuda.kernel import Kernel
from gpugraph.backends.layout import Layout, dense
from gpugraph.errors import DeviceError

DEVICE_COUNT = 2

# The scheduler's fibers and each kernel's shared memory exist once per process.
_running = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release
    )


class Loaded(NamedTuple):
    entry: Any
    waits: bool  # whether its threads need fibers


@cache
def _load(kernel: Kernel) -> Loaded:
    waits = re.search(r"\b__(sync|shfl)", kernel.source) is not None
    return Loaded(compiler.build_kernel(kernel).run_thread, waits)


@cache
def _scheduler(*options: str) -> Any:
    launch = compiler.build_scheduler(*options).launch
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
    array_type = EmulatedArray
    processors = 4

    def __init__(self, device_id: int, *scheduler_options: str) -> None:
        if not 0 <= device_id < DEVICE_COUNT:
            raise DeviceError(
                f"There is no GPU {device_id}: the emulator has {DEVICE_COUNT}, numbered from 0."
            )
        self.identity = f"emulator, {compiler.find().version}"
        self.counts = Counts()
        self.id = device_id
        #: Decides the order of blocks and threads; it advances with each launch.
        self.seed = 0
        self._launch = _scheduler(*scheduler_options)

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Counts for just this block."""
        outer, self.counts = self.counts, Counts()
        try:
            yield self.counts
        finally:
            self.counts = outer

    uncounted = counting

    def allocate(self, where: Layout, size: int) -> Array:
        self.counts.allocations += 1
        memory = Memory(size, self.id)
        return EmulatedArray(memory, memory.address, where)

    def view(self, base: Array, where: Layout) -> Array:
        address, _, memory = base.data
        span = byte_range(where._replace(offset=address + where.offset))
        if span and not memory.holds(span):
            raise DeviceError(f"The view {where} reaches outside the memory of {base}.")
        return EmulatedArray(memory, address + where.offset, where)

    def upload(self, source: NDArray[Any], target: Array) -> None:
        self.counts.uploads += 1
        target.host_view()[...] = source

    def download(self, source: Array, target: NDArray[Any]) -> None:
        self.counts.downloads += 1
        self.synchronize()
        target[...] = source.host_view()

    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        box = self.allocate(dense((words,), np.dtype(np.int64)), 8 * words)
        host = box.host_view()
        host[...] = 0
        return host, box

    def share(self, foreign: Any) -> Array | None:
        if isinstance(foreign, EmulatedArray):
            shared = self.view(foreign, Layout(foreign.shape, foreign.strides, foreign.dtype))
        else:
            shared = EmulatedArray.behind(foreign)
        return shared if shared is not None and shared.data.device_id == self.id else None

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        self.counts.launches += 1
        self.counts.kernels[kernel.family] += 1
        self._execute(kernel, blocks, arguments)

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        frozen = tuple(commands)

        def replay() -> None:
            self.counts.graph_launches += 1
            self.counts.kernels.update(command.kernel.family for command in frozen)
            for command in frozen:
                self._execute(*command)

        return replay

    def _execute(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        entry, waits = _load(kernel)
        with _running:
            self.seed += 1
            fault = self._launch(entry, arguments, blocks, kernel.threads, waits, self.seed)
        if fault:
            raise DeviceError(f"In {kernel}, {fault.decode()}.")

    def synchronize(self) -> None:
        self.counts.synchronizations += 1


class IdleDevice(EmulatedDevice):
    """Counts launches and runs none, so that work of any size can be planned and counted."""

    def __init__(self, device_id: int = 0) -> None:
        self.id, self.identity, self.counts = device_id, None, Counts()

    def _execute(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        pass
