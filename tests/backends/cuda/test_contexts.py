"""A process opens only its own GPU, and `doctor` blames no kernel for a card that is taken."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends import cuda
from gpugraph.backends.cuda.checks import check_all, memory_bound_cases
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.emulator.runtime import EXCLUSIVE_VARIABLE, EmulatedRuntime
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.backends.cuda.runtime import cache, cupy_device, nvrtc
from gpugraph.backends.cuda.runtime.device import ForkGuard, KernelCommand
from gpugraph.errors import DeviceError

FLOAT = np.dtype(np.float32)


class Array:
    def __init__(self, shape, dtype, data=None, strides=None):
        self.shape, self.dtype, self.data, self.strides = shape, dtype, data, strides


@pytest.fixture
def runtime(monkeypatch):
    """The emulator's rules for contexts, behind a CuPy that does nothing else."""
    runtime, cupy, driver = EmulatedRuntime(), MagicMock(ndarray=Array), MagicMock()

    def opening(answer):
        """Work goes to the current device, and opens it."""

        def call(*args, **options):
            runtime.choose(runtime.current())
            runtime.worked.add(runtime.current())
            return answer(*args)

        return call

    def memory(size):
        return SimpleNamespace(ptr=256, device_id=runtime.current())

    runtime.worked = set()
    card = {"name": b"Card", "major": 8, "minor": 6, "multiProcessorCount": 8}
    del cupy.cuda.Device  # on exit, it would set the earlier device again
    cupy.cuda.runtime.configure_mock(
        getDevice=runtime.current,
        setDevice=runtime.choose,
        getDeviceCount=lambda: 2,
        driverGetVersion=lambda: 12040,
        getDeviceProperties=lambda _: card,
        deviceSynchronize=opening(lambda: None),
        memcpyAsync=opening(lambda *_: None),
        pointerGetAttributes=opening(lambda _: SimpleNamespace(type=2, device=1)),
    )
    cupy.cuda.configure_mock(
        alloc=opening(memory), alloc_pinned_memory=opening(bytearray), Stream=opening(MagicMock)
    )
    cupy.cuda.driver.launchKernel = opening(lambda *_: None)
    cupy.from_dlpack = opening(lambda x: x)
    driver.cuDevicePrimaryCtxGetState = lambda n: (0, 0, runtime.is_open(n))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    monkeypatch.setattr(cupy_device, "_cupy", lambda: cupy)
    monkeypatch.setattr(cupy_device, "fork_guard", ForkGuard())
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 9))
    monkeypatch.setattr(nvrtc, "target_for", lambda n: n)
    monkeypatch.setattr(nvrtc, "cubin", lambda *_: b"")
    monkeypatch.setattr(cuda, "_backends", {})
    monkeypatch.delenv("GPUGRAPH_CUDA", raising=False)
    return runtime


def use_gpu_1():
    gpu = cuda.open_backend(1)
    command = KernelCommand(Kernel("probe", "struct Args { float* x; };", 64, {}), 1, b"8 bytes.")
    interface = {"shape": (3,), "typestr": "<f4", "data": (256, False)}
    work = [
        lambda: gpu.to_host(gpu.from_host(np.ones(3, FLOAT))),
        lambda: gpu.device.launch(*command),
        lambda: gpu.device.capture([command])(),
        lambda: gpu.device.share(SimpleNamespace(__cuda_array_interface__=interface)),
        lambda: gpu.device.share(SimpleNamespace(__dlpack_device__=lambda: (2, 1))),
        lambda: cuda.pinned_empty((3,), FLOAT),
        gpu.synchronize,
    ]
    for each in work:
        each()
        with ThreadPoolExecutor(1) as pool:  # a new thread starts on device 0
            pool.submit(each).result()
    return gpu


def test_a_rank_opens_only_its_own_gpu(runtime):
    gg.CUDAPinnedPlace()
    assert runtime.opened == set()
    use_gpu_1()
    assert runtime.opened == {1}
    assert runtime.current() == 1, "which the fast paths of launches and allocations need"


def test_pinned_memory_opens_the_gpu_of_the_rank(runtime, monkeypatch):
    monkeypatch.setenv("FLAGS_selected_gpus", "1")
    cuda.pinned_empty((3,), FLOAT)
    assert runtime.opened == {1}


def test_a_device_that_the_user_works_on_stays_current(runtime):
    runtime.choose(0)
    gpu = use_gpu_1()
    with gpu.exporting():
        assert runtime.current() == 1
    assert (runtime.current(), runtime.worked) == (0, {1})


def test_an_nvrtc_that_is_newer_than_the_driver_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    with pytest.raises(DeviceError, match=r"NVRTC 13 .* CUDA 12 .*uninstall nvidia-cuda-nvrtc"):
        cuda.open_backend(0)


def test_the_emulator_has_a_context_for_each_device(monkeypatch):
    monkeypatch.setattr(EmulatedDevice, "runtime", runtime := EmulatedRuntime())
    EmulatedDevice(1)
    assert (runtime.opened, runtime.current()) == ({1}, 1)
    EmulatedDevice(0)
    assert (runtime.opened, runtime.current()) == ({0, 1}, 1)


@pytest.fixture
def exclusive(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    monkeypatch.setenv(EXCLUSIVE_VARIABLE, str(tmp_path))
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(EmulatedDevice, "runtime", EmulatedRuntime())
    monkeypatch.setattr(cuda, "_backends", {})


def test_a_card_in_exclusive_mode_takes_one_process(exclusive):
    cuda.open_backend(0)
    code = "import gpugraph as gg; gg.CUDAPlace(1); print('its own'); gg.CUDAPlace(0)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "its own\n"
    assert "GPU 0 is in exclusive mode" in done.stderr
    with pytest.raises(DeviceError, match=r"cannot be examined.*exclusive mode"):
        check_all.examine(0, [memory_bound_cases.transpose.name])
    assert not cache.folder().exists()


@pytest.mark.slow
def test_the_checkup_takes_turns_on_such_a_card(exclusive, monkeypatch):
    monkeypatch.setattr(check_all, "_CASES_PER_PROCESS", 1)
    findings = check_all.examine(0, [memory_bound_cases.transpose.name], most=2, processes=2)
    assert [finding.fault for finding in findings] == ["", ""]
