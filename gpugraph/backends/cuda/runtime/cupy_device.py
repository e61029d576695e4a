"""A real GPU. Only this module touches CuPy, for memory, streams, graphs and launches."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_char_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.backends.cuda.runtime import nvrtc
from gpugraph.backends.cuda.runtime.contexts import made_current
from gpugraph.backends.cuda.runtime.device import (
    Command,
    Device,
    Event,
    ForkGuard,
    KernelCommand,
    MemoryUse,
    OutOfMemoryError,
    Stream,
    byte_range,
    read_interface,
)
from gpugraph.backends.cuda.runtime.library import Vendor
from gpugraph.backends.layout import DType, Layout, Shape, byte_size
from gpugraph.backends.peers import Peers
from gpugraph.errors import ArgumentTypeError, DeviceError, Error

_NO_MEMORY, _INSUFFICIENT_DRIVER, _NO_DEVICE = 2, 35, 100
_MOST_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_DLPACK_GPU = (2, 13)  # device and managed memory
_ON_GPU = (2, 3)  # the same two, as cudaMemoryType

fork_guard = ForkGuard()


@cache
def _cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except Exception as error:  # a broken installation fails in many ways
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"fails to import ({str(error).strip()})"
        raise DeviceError(f"CUDAPlace needs CuPy, which {problem}. {nvrtc.INSTALL}") from error


class _Runtime:
    def current(self) -> int:
        return int(_cupy().cuda.runtime.getDevice())

    def choose(self, device_id: int) -> None:
        _cupy().cuda.runtime.setDevice(device_id)

    def is_open(self, device_id: int) -> bool:
        driver = importlib.import_module("cuda.bindings.driver")  # CuPy cannot tell
        failure, _, active = driver.cuDevicePrimaryCtxGetState(device_id)
        return not failure and bool(active)


_RUNTIME = _Runtime()


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def cupy_version() -> str:
    return str(_cupy().__version__)


def driver_version() -> str:
    if not (version := _cupy().cuda.runtime.driverGetVersion()):
        raise DeviceError(
            "No NVIDIA driver was found. Install one (in Docker, pass `--gpus all`), or use "
            "CPUPlace."
        )
    return f"CUDA {_dotted(version)}"


def count_devices() -> int:
    """At least 1, or a DeviceError that says why not."""
    fork_guard.check()
    runtime = _cupy().cuda.runtime
    try:
        count = int(runtime.getDeviceCount())
    except RuntimeError as error:
        status = getattr(error, "status", None)
        if status == _INSUFFICIENT_DRIVER:
            raise DeviceError(
                f"The NVIDIA driver, for {driver_version()}, is too old for this build of CuPy. "
                "Update the driver, or install CuPy for its CUDA version (cupy-cuda12x for 12)."
            ) from error
        if status != _NO_DEVICE:
            raise DeviceError(f"CUDA does not start: {error}") from error
        count = 0
    if not count:
        raise DeviceError("The NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES.")
    fork_guard.start()
    return count


def device_names() -> Iterator[str]:
    for device_id in range(count_devices()):
        facts = _cupy().cuda.runtime.getDeviceProperties(device_id)
        yield (
            f"{device_id}: {facts['name'].decode()}, sm_{facts['major']}{facts['minor']}, "
            f"{facts['totalGlobalMem'] / 2**30:.0f} GiB"
        )


def _import(foreign: Any, only_from: int | None = None) -> Array | None:
    """A CuPy array over a GPU array's memory, safe to use on its device's current stream."""
    cupy = _cupy()
    if isinstance(foreign, cupy.ndarray):
        return foreign.view() if only_from in (None, foreign.data.device_id) else None
    # DLPack comes first: it orders the streams without making the host wait.
    if hasattr(foreign, "__dlpack_device__"):
        kind, device_id = foreign.__dlpack_device__()
        if kind not in _DLPACK_GPU or only_from not in (None, device_id):
            return None
        with made_current(_RUNTIME, device_id):
            return cupy.from_dlpack(foreign)
    interface = getattr(foreign, "__cuda_array_interface__", None)
    if interface is None or interface.get("mask") is not None:
        return None
    where = read_interface(interface)
    if 0 in where.shape:
        return (np if only_from is None else cupy).ndarray(where.shape, where.dtype)
    found = cupy.cuda.runtime.pointerGetAttributes(where.offset)
    read_only = interface["data"][1]
    if found.type not in _ON_GPU or only_from not in (None, None if read_only else found.device):
        return None
    span = byte_range(where)
    with made_current(_RUNTIME, found.device):
        if (stream := interface.get("stream")) is not None:
            cupy.cuda.runtime.streamSynchronize(stream)
        memory = cupy.cuda.UnownedMemory(span.start, len(span), foreign, found.device)
        pointer = cupy.cuda.MemoryPointer(memory, where.offset - span.start)
        return cupy.ndarray(where.shape, where.dtype, pointer, where.strides)


def foreign_to_host(foreign: Any) -> NDArray[Any]:
    count_devices()
    if (x := _import(foreign)) is None:
        raise ArgumentTypeError(f"expected an array on a GPU, got {type(foreign).__name__}")
    # Copy the bytes that the array spans, which takes no kernel and so serves every dtype.
    span = byte_range(Layout(x.shape, x.strides, x.dtype))
    if not span:
        return np.empty(x.shape, x.dtype)
    raw = np.empty(len(span), np.uint8)
    with made_current(_RUNTIME, x.data.device_id):
        _copy(raw.ctypes.data, x.data.ptr + span.start, len(span)).synchronize()
    return np.asarray(np.ndarray(x.shape, x.dtype, raw, -span.start, x.strides), order="C")


def _copy(target: int, source: int, size: int) -> Any:
    """Queue a copy on the current stream, and return that stream."""
    cuda = _cupy().cuda
    stream = cuda.get_current_stream()
    if size:
        cuda.runtime.memcpyAsync(target, source, size, cuda.runtime.memcpyDefault, stream.ptr)
    return stream


def _is_full(error: Any) -> bool:
    """Whether CUDA itself, rather than the pool, has found no memory."""
    cuda = _cupy().cuda
    kinds = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError
    return isinstance(error, kinds) and error.status == _NO_MEMORY


class CupyDevice(Device):
    keeps_time = True
    runtime = _RUNTIME

    def __init__(self, device_id: int) -> None:
        count = count_devices()
        if not 0 <= device_id < count:
            raise DeviceError(
                f"There is no GPU {device_id}: this machine shows {count}, numbered from 0."
            )
        super().__init__()
        cupy = _cupy()
        self.id, self.array_type = device_id, cupy.ndarray
        self._cuda, self._ndarray = cupy.cuda, cupy.ndarray
        self._current_id = cupy.cuda.runtime.getDevice
        self._current_stream = cupy.cuda.get_current_stream
        self._launch_kernel = cupy.cuda.driver.launchKernel
        driver = cupy.cuda.runtime.driverGetVersion()
        nvrtc.check_driver(driver // 1000)
        facts = cupy.cuda.runtime.getDeviceProperties(device_id)
        self.processors = facts["multiProcessorCount"]
        self.capability = nvrtc.target_for(facts["major"] * 10 + facts["minor"])
        self._overlaps = self.capability >= 90 and driver >= 12030
        self.identity = f"{facts['name'].decode()}, {driver_version()}, NVRTC {nvrtc.version()}"
        self._functions: dict[Kernel, Any] = {}
        # CUDA refuses to wait for a whole device while any thread captures a graph on it.
        self._capturing = threading.Lock()

    @contextmanager
    def active(self) -> Iterator[None]:
        fork_guard.check()
        try:
            with self.made_current():
                yield
        except Error:
            raise
        except RuntimeError as error:
            # A self-check remembers other errors for good, as faults of the kernel on trial.
            kind = OutOfMemoryError if _is_full(error) else DeviceError
            raise kind(f"GPU {self.id} failed: {error}") from error

    def current_stream(self) -> Stream:
        stream: Stream = self._current_stream(self.id)
        return stream

    def new_stream(self) -> Stream:
        stream: Stream = self._cuda.Stream(non_blocking=True)
        return stream

    def record(self) -> Event:
        event: Event = self._current_stream(self.id).record(self._cuda.Event(disable_timing=True))
        return event

    def allocate(self, where: Layout, size: int) -> Array:
        try:
            if not fork_guard.forked and self._current_id() == self.id:
                return self._ndarray(
                    where.shape, where.dtype, self._cuda.alloc(size), where.strides
                )
        except (MemoryError, RuntimeError):
            pass  # the careful way tries again, and explains
        with self.active():
            return self._ndarray(where.shape, where.dtype, self._reserve(size), where.strides)

    def _take(self, size: int) -> Any:
        return self._cuda.alloc(size)

    def _empty_pool(self) -> None:
        _cupy().get_default_memory_pool().free_all_blocks()

    def _memory_use(self) -> MemoryUse:
        free, total = self._cuda.runtime.memGetInfo()
        return MemoryUse(_cupy().get_default_memory_pool().used_bytes(), free, total)

    def pinned(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        size = max(byte_size(shape, dtype), 1)
        return np.ndarray(shape, dtype, self._cuda.alloc_pinned_memory(size))

    def view(self, base: Array, where: Layout) -> Array:
        pointer = base.data + where.offset if where.offset and base.data.ptr else base.data
        return self._ndarray(where.shape, where.dtype, pointer, where.strides)

    def copy_bytes(self, target: int, source: int, size: int) -> None:
        _copy(target, source, size)

    def mailbox(self, words: int) -> tuple[NDArray[np.int64], Array]:
        with self.active():
            host = self.pinned((words,), np.dtype(np.int64))
            host[...] = 0
            # Under unified addressing, locked memory has the same address on every device.
            memory = self._cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, self.id)
            return host, self._ndarray(host.shape, host.dtype, self._cuda.MemoryPointer(memory, 0))

    def share(self, foreign: Any) -> Array | None:
        fork_guard.check()
        with self.made_current():
            return _import(foreign, only_from=self.id)

    def nccl(self, peers: Peers) -> Any:
        library = importlib.import_module("cupy.cuda.nccl")
        if not library.available:
            raise DeviceError(
                "Several GPUs need NCCL: pip install nvidia-nccl-cu12, or -cu13 for CUDA 13."
            )
        return library

    def bus_id(self) -> str:
        return str(self._cuda.runtime.deviceGetPCIBusId(self.id))

    def _load(self, kernel: Kernel) -> Any:
        module = self._cuda.Module()
        module.load(nvrtc.cubin(kernel, self.capability))
        function = module.get_function(kernel.name)
        if size := kernel.shared_bytes:
            self._cuda.driver.funcSetAttribute(function.ptr, _MOST_DYNAMIC_SHARED, size)
        return function

    def _function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            try:
                function = self._load(kernel)
            except RuntimeError as error:
                if not _is_full(error):
                    raise
                self._empty_pool()  # code needs memory too, and the pool may hold all that is left
                function = self._load(kernel)
            self._functions.setdefault(kernel, function)
        return self._functions[kernel]

    def _enqueue(self, function: int, blocks: int, kernel: Kernel, arguments: bytes) -> None:
        # The driver takes a list of pointers to parameters, and there is one parameter.
        parameters = c_char_p(arguments)
        stream = self._current_stream(self.id).ptr
        threads, shared = kernel.threads, kernel.shared_bytes
        self._launch_kernel(
            function, blocks, 1, 1, threads, 1, 1, shared, stream, addressof(parameters), 0
        )

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        try:
            if not fork_guard.forked and self._current_id() == self.id:
                return self._enqueue(self._functions[kernel].ptr, blocks, kernel, arguments)
        except (KeyError, RuntimeError):
            pass  # the first use, or a thread without a context; nothing has been queued
        with self.active():
            self._enqueue(self._function(kernel).ptr, blocks, kernel, arguments)

    def synchronize(self) -> None:
        with self.active(), self._capturing:
            self._cuda.runtime.deviceSynchronize()

    def time(self, work: Callable[[], object]) -> float:
        with self.active():
            stream = self._current_stream(self.id)
            start = stream.record(self._cuda.Event())
            work()
            end = stream.record(self._cuda.Event())
            end.synchronize()
            return float(self._cuda.get_elapsed_time(start, end)) / 1000

    def is_capturing(self) -> bool:
        with self.active():
            return bool(self._current_stream(self.id).is_capturing())

    def has_library(self, vendor: Vendor) -> bool:
        return not vendor.absence()

    def _enqueue_overlapping(
        self, function: int, blocks: int, kernel: Kernel, arguments: bytes
    ) -> None:
        """A launch that may begin early: see `await_earlier_kernels` in intrinsics.cuh."""
        driver = importlib.import_module("cuda.bindings.driver")  # CuPy has no launch attributes
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        config.hStream = driver.CUstream(self._current_stream(self.id).ptr)
        config.attrs, config.numAttrs = [early], 1
        parameters = c_char_p(arguments)
        (status,) = driver.cuLaunchKernelEx(config, function, addressof(parameters), 0)
        if status:
            raise DeviceError(f"GPU {self.id} failed: {status.name}")

    def capture(self, commands: Sequence[Command]) -> Callable[[], None]:
        if not commands:
            return self.one_by_one(commands)
        early = self._overlaps
        with self.active(), self._capturing, self._cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for command in commands:
                    if early and isinstance(command, KernelCommand):
                        kernel, blocks, arguments = command
                        function = self._function(kernel).ptr
                        self._enqueue_overlapping(function, blocks, kernel, arguments)
                    else:
                        command.enqueue(self)
                    # Only a kernel can let the next start early, and a library may end otherwise.
                    early = self._overlaps and isinstance(command, KernelCommand)
            finally:
                graph = stream.end_capture()

        def replay() -> None:
            with self.active():
                graph.launch()

        return replay
