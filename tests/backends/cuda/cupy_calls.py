"""Drives all of cupy_device.py against a real CuPy, with no GPU. Run by test_cupy_calls.py.

Whatever would reach the driver is bound to CuPy's own signature and then given a prepared answer.
Everything else, such as arrays and pointers, is CuPy's own code.
"""

import ast
import ctypes
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from cuda.bindings import driver as bindings

from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.runtime import EmulatedRuntime
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.backends.cuda.runtime import cupy_device, nccl, nvrtc
from gpugraph.backends.cuda.runtime.device import KernelCommand, LibraryCommand, OutOfMemoryError
from gpugraph.backends.cuda.runtime.library import CUDNN
from gpugraph.backends.layout import dense
from gpugraph.errors import DeviceError
from tests.backends.cuda.signatures import instance, replace
from tests.backends.cuda.stand_ins import load_library

cuda = cupy.cuda
FLOAT = np.dtype(np.float32)
ADDRESS, FULL = 1 << 40, 1 << 50


def pointer(size):
    if size >= FULL:
        raise cuda.memory.OutOfMemoryError(size, 0)
    return cuda.MemoryPointer(cuda.UnownedMemory(ADDRESS, size, None, 1), 0)


def array(*shape):
    return cupy.ndarray(shape, FLOAT, pointer(4 * int(np.prod(shape))))


runtime = EmulatedRuntime()
launches, copies, state = [], [], SimpleNamespace(status=0, early=0, refusals=[])


def count():
    if state.status:
        raise cuda.runtime.CUDARuntimeError(state.status)
    return 2


def load(self, cubin):
    if state.refusals:
        raise cuda.runtime.CUDARuntimeError(state.refusals.pop())


def note_launch(f, grid_dim_x, block_dim_x, shared_mem_bytes, kernel_params, **others):
    arguments = ctypes.string_at(ctypes.c_void_p.from_address(kernel_params).value, 8)
    launches.append((f, grid_dim_x, block_dim_x, shared_mem_bytes, arguments))


def note_early_launch(config, f, kernelParams, extra):
    state.early += 1
    note_launch(f, config.gridDimX, config.blockDimX, config.sharedMemBytes, kernelParams)
    return (bindings.CUresult(state.status),)


def plant_answers():
    context = {"__enter__": lambda self: self, "__exit__": lambda **_: None}
    event = instance(cuda.Event, done=True, synchronize=None)
    stream = instance(
        cuda.Stream.null,
        **context,
        ptr=7,
        record=event,
        wait_event=None,
        synchronize=None,
        is_capturing=False,
        begin_capture=None,
        end_capture=instance(cuda.Graph, launch=None),
    )
    card = {"name": b"Card", "major": 9, "minor": 0}
    replace(
        cuda.runtime,
        driverGetVersion=13000,
        getDeviceCount=count,
        getDevice=runtime.current,
        setDevice=lambda device: runtime.choose(device),
        deviceGetPCIBusId="0000:01:00.0",
        getDeviceProperties={**card, "totalGlobalMem": 2**33, "multiProcessorCount": 8},
        deviceSynchronize=None,
        streamSynchronize=None,
        memGetInfo=(2**20, 2**33),
        memcpyAsync=lambda dst, src, size, kind, stream: copies.append((dst, src, size)),
        pointerGetAttributes=cuda.runtime.PointerAttributes(1, ADDRESS, 0, 2),
    )
    replace(cuda.driver, launchKernel=note_launch, funcSetAttribute=None)
    replace(
        bindings,
        cuLaunchKernelEx=note_early_launch,
        cuDevicePrimaryCtxGetState=lambda dev: (bindings.CUresult(0), 0, int(runtime.is_open(dev))),
    )
    replace(
        cuda,
        Event=event,
        Stream=stream,
        Module=instance(cuda.Module, load=load, get_function=instance(cuda.Function, ptr=11)),
        alloc=pointer,
        alloc_pinned_memory=lambda size: bytearray(size),
        get_current_stream=stream,
        get_elapsed_time=2.0,
    )
    pool = instance(cuda.MemoryPool, free_all_blocks=None, used_bytes=2**21)
    replace(cupy, get_default_memory_pool=pool, from_dlpack=lambda array: array.own)
    nvrtc.target_for, nvrtc.version, nvrtc.cubin = lambda n: n, lambda: (13, 0), lambda *_: b""


def use_memory(device):
    x = device.allocate(dense((1 << 20,), FLOAT), 4 << 20)
    assert device.view(x, dense((2,), FLOAT)._replace(offset=8)).data.ptr == ADDRESS + 8
    with pytest.raises(OutOfMemoryError, match="arrays hold 2 MiB, and 1 of 8,192 MiB"):
        device.allocate(dense((1,), FLOAT), FULL)
    host = device.pinned(x.shape, FLOAT)
    device.upload(host[:3], x)
    device.upload(host, x)
    device.download(x, host)
    assert [(size, target == ADDRESS) for target, _, size in copies] == [
        (12, True),
        *[(4 << 20, True)] * 2,
        (4 << 20, False),
    ]
    words, box = device.mailbox(3)
    assert box.data.ptr == words.ctypes.data


def use_foreign_arrays(device):
    x = array(2, 3)
    interface = {"shape": (2, 3), "typestr": "<f4", "data": (ADDRESS, False), "stream": 1}
    described = SimpleNamespace(__cuda_array_interface__=interface)
    for foreign in (x, described, SimpleNamespace(__dlpack_device__=lambda: (2, 1), own=x)):
        assert device.share(foreign).data.ptr == ADDRESS
    assert cupy_device.foreign_to_host(x.T).shape == (3, 2)
    # CuPy's own allocator asks the driver for the current device, even for no bytes.
    interface["shape"] = (0, 3)
    with pytest.raises(cuda.runtime.CUDARuntimeError):
        device.share(described)
    assert cupy_device.foreign_to_host(array(0, 3)).shape == (0, 3)


def use_kernels(device):
    kernel = Kernel("probe", "struct Args { float* x; };", 64, {"SHARED_BYTES": 65536})
    command = KernelCommand(kernel, 5, b"8 bytes.")
    for _ in range(2):
        device.launch(*command)
    for device._overlaps in (False, True):
        device.capture([command])()
    device.capture([])()
    assert launches == [(11, 5, 64, 65536, b"8 bytes.")] * 4
    assert device.time(device.synchronize) == 0.002


def use_libraries(device):
    """Our kernel starts early only after another of ours."""
    ours = KernelCommand(Kernel("probe", "struct Args { float* x; };", 64, {}), 1, b"8 bytes.")
    seen, state.early = [], 0
    theirs = LibraryCommand("theirs", lambda stream: seen.append((stream.ptr, state.early)))
    device.capture([ours, theirs, ours, theirs, ours, ours])()
    assert (seen, state.early) == ([(7, 1), (7, 1)], 2)
    assert not device.is_capturing()
    assert not device.has_library(CUDNN._replace(package="no_such_package"))


def load_on_a_full_device(device):
    def launch(*refusals):
        state.refusals[:] = refusals
        device.launch(Kernel("probe", "struct Args { float* x; };", 64, {}), 1, b"8 bytes.")

    launch(2)
    with pytest.raises(OutOfMemoryError):
        launch(2, 2)
    with pytest.raises(DeviceError) as caught:
        launch(700)
    assert caught.type is DeviceError


def wrapper(module, library):
    """CuPy's own, linked to an empty library, since none of that is called."""
    load_library(library)
    sys.setdlopenflags(os.RTLD_LAZY)
    return importlib.import_module(module)


def use_nccl(device):
    library, calls = wrapper("cupy.cuda.nccl", "libnccl.so.2"), []
    assert {name: getattr(library, f"NCCL_{name.upper()}") for name in nccl.TYPES} == nccl.TYPES
    assert {n: getattr(library, f"NCCL_{n.upper()}") for n in nccl.REDUCTIONS} == nccl.REDUCTIONS

    def note(self, **arguments):
        calls.append(arguments)

    methods = dict.fromkeys(["allReduce", "broadcast", "allGather"], note)
    communicator = instance(library.NcclCommunicator, **methods, check_async_error=None)

    def connect(**arguments):
        assert arguments == {"ndev": 2, "commId": b"name", "rank": 0}
        return communicator

    replace(library, get_unique_id=b"name", NcclCommunicator=connect)
    peers = SimpleNamespace(rank=0, size=2, gather_objects=lambda own: [own, ("other", "", None)])
    exchange, x = nccl.NcclExchange(CudaBackend(device), peers), array(2, 3)
    exchange.all_reduce(x, "max")
    exchange.broadcast(x, 1)
    assert exchange.all_gather(x).shape == (2, 2, 3)
    numbers = [{k: n for k, n in call.items() if "buf" not in k} for call in calls]
    assert numbers == [
        {"count": 6, "datatype": library.NCCL_FLOAT32, "op": library.NCCL_MAX, "stream": 7},
        {"count": 24, "datatype": library.NCCL_UINT8, "root": 1, "stream": 7},
        {"count": 24, "datatype": library.NCCL_UINT8, "stream": 7},
    ]
    assert exchange.start_sum(x) is x
    exchange.join()
    assert calls[-1]["sendbuf"] == calls[-1]["recvbuf"] == x.data.ptr


def use_everything():
    assert cupy_device.cupy_version() == cupy.__version__
    assert list(cupy_device.device_names()) == [f"{n}: Card, sm_90, 8 GiB" for n in (0, 1)]
    device = cupy_device.CupyDevice(1)
    use_memory(device)
    use_foreign_arrays(device)
    use_kernels(device)
    load_on_a_full_device(device)
    use_nccl(device)
    use_libraries(device)
    assert runtime.opened == {1}
    state.status = 35
    with pytest.raises(DeviceError, match="too old"):
        cupy_device.count_devices()


def lines_with_calls():
    """Those inside functions, but for the ones that only word an error."""
    tree = ast.parse(Path(cupy_device.__file__).read_text())

    def lines(*kinds):
        within = (
            node for top in ast.walk(tree) if isinstance(top, kinds) for node in ast.walk(top)
        )
        return {node.lineno for node in within if isinstance(node, ast.Call)}

    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    bodies = {n for f in functions for n in range(f.body[0].lineno, f.end_lineno + 1)}
    return (lines(ast.FunctionDef) & bodies) - lines(ast.Raise, ast.ExceptHandler)


def main():
    missed = lines_with_calls()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != cupy_device.__file__:
            return None
        missed.discard(frame.f_lineno)
        return trace

    plant_answers()
    sys.settrace(trace)
    use_everything()
    sys.settrace(None)
    assert not missed, f"nothing here runs lines {sorted(missed)} of cupy_device.py"
    print(Path(cupy.__file__).parent.parent)


if __name__ == "__main__":
    main()
