"""The emulator's checked mode. A launch has finished when it returns, or has raised its fault."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.emulator import compiler
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.emulator.memory import Directory, Memory
from gpugraph.backends.cuda.emulator.streams import Stream
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.errors import DeviceError

_mailboxes: weakref.WeakSet[Memory] = weakref.WeakSet()


class Buffer(ctypes.Structure):
    """checker.cpp's Buffer."""

    _fields_ = (
        ("start", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("on_host", ctypes.c_bool),
    )


@cache
def _load(kernel: Kernel) -> ctypes.CDLL:
    return compiler.build_kernel(kernel, checked=True)


@cache
def _checker(*options: str) -> Any:
    launch = compiler.build_scheduler("checker", *options).launch_checked
    launch.restype = ctypes.c_char_p
    launch.argtypes = (
        *(ctypes.c_void_p, ctypes.c_void_p),  # the kernel, and its `attach`
        *(ctypes.c_char_p, ctypes.c_size_t),  # the arguments
        *(ctypes.c_uint, ctypes.c_uint, ctypes.c_uint64),  # blocks, threads and the seed
        *(ctypes.POINTER(Buffer), ctypes.c_size_t),
    )
    return launch


def _reachable(kernel: Kernel, arguments: bytes, device_id: int) -> dict[Memory, str]:
    """What the kernel may touch: where its arguments point, directly or through a table."""
    directory = Directory(device_id)
    names: dict[Memory, str] = {}
    for field in kernel.signature.fields:
        own = arguments[field.offset :][: struct.calcsize("<" + field.codes.lstrip("x"))]
        for memory in directory.pointed_to(own):
            names.setdefault(memory, field.name)
            if field.dtype is None or field.dtype in (np.int64, np.uint64):
                for listed in directory.pointed_to(np.asarray(memory)):
                    names.setdefault(listed, f"an array listed in {field.name}")
    return names


class CheckedDevice(EmulatedDevice):
    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        host, box = super().mailbox(words)
        _mailboxes.add(box.data.memory)
        return host, box

    def _queue(self, stream: Stream, work: Callable[[], None]) -> None:
        stream.put(work)
        with self.uncounted():
            stream.synchronize()

    def _prepare(self, kernel: Kernel, blocks: int, arguments: bytes) -> Callable[[], None]:
        library, check = _load(kernel), _checker(*self._options)

        def run() -> None:
            names = _reachable(kernel, arguments, self.id)
            buffers = [
                Buffer(memory.address, memory.size, name.encode(), memory in _mailboxes)
                for memory, name in names.items()
            ]
            self.seed += 1
            fault = check(
                *(library.run_thread, library.attach, arguments, len(arguments)),
                *(blocks, kernel.threads, self.seed),
                *((Buffer * len(buffers))(*buffers), len(buffers)),
            )
            if fault:
                raise DeviceError(f"In {kernel}, {fault.decode()}.")

        return run
