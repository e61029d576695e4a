"""Choosing a device, the messages when something is missing, and the kernel cache."""

import sys
from types import SimpleNamespace

import pytest

from gpugraph.backends import cuda
from gpugraph.backends.cuda.runtime import cache, cupy_device, nvrtc
from gpugraph.backends.cuda.runtime.device import ForkGuard
from gpugraph.errors import DeviceError


@pytest.fixture(autouse=True)
def nothing_opened(monkeypatch):
    monkeypatch.delenv("GPUGRAPH_CUDA", raising=False)
    monkeypatch.setattr(cuda, "_backends", {})
    monkeypatch.setattr(cupy_device, "fork_guard", ForkGuard())
    # Without their caches, these see the modules that a test plants.
    monkeypatch.setattr(cupy_device, "_cupy", cupy_device._cupy.__wrapped__)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)


def plant_cupy(monkeypatch, *, status=0, driver=12040, devices=1):
    def count():
        if status:
            error = RuntimeError(f"cudaError {status}")
            error.status = status
            raise error
        return devices

    card = {"name": b"Card", "major": 8, "minor": 6, "totalGlobalMem": 2**33}
    runtime = SimpleNamespace(
        getDeviceCount=count,
        driverGetVersion=lambda: driver,
        getDevice=lambda: 0,
        getDeviceProperties=lambda _: {**card, "multiProcessorCount": 8},
    )
    driver_calls = SimpleNamespace(launchKernel=None)
    module = SimpleNamespace(runtime=runtime, driver=driver_calls, get_current_stream=None)
    cupy = SimpleNamespace(__version__="14.2.0", ndarray=object, cuda=module)
    monkeypatch.setitem(sys.modules, "cupy", cupy)


def assert_unusable(message):
    with pytest.raises(DeviceError, match=message):
        cuda.open_backend(0)
    assert cuda.device_count() == 0
    assert all(isinstance(fact, str) and fact for fact in cuda.describe().values())


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_unusable(r'CuPy, which is not installed.*pip install "\.\[cuda12\]"')
    with pytest.raises(DeviceError, match="CuPy"):
        cuda.pinned_empty((2,), "float32")


def test_broken_cupy(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('libcudart is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert_unusable(r"fails to import \(libcudart is missing\)")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"status": 35, "driver": 0}, "No NVIDIA driver was found"),
        ({"status": 35, "driver": 11080}, r"driver, for CUDA 11\.8, is too old"),
        ({"status": 100}, "finds no GPU"),
        ({"devices": 0}, "finds no GPU"),
        ({"status": 999}, "CUDA does not start: cudaError 999"),
    ],
)
def test_driver_problems(monkeypatch, state, message):
    plant_cupy(monkeypatch, **state)
    assert_unusable(message)


def test_no_nvrtc(monkeypatch):
    plant_cupy(monkeypatch)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert_unusable("NVRTC, the CUDA compiler, is missing.*pip install")
    facts = cuda.describe()
    assert (facts["Driver"], facts["GPUs"]) == ("CUDA 12.4", "0: Card, sm_86, 8 GiB")


@pytest.mark.parametrize("device_id", [-1, 2])
@pytest.mark.parametrize("mode", ["", "emulate"])
def test_no_such_device(monkeypatch, mode, device_id):
    plant_cupy(monkeypatch, devices=2)
    monkeypatch.setenv("GPUGRAPH_CUDA", mode)
    with pytest.raises(DeviceError, match=f"no GPU {device_id}: .* 2, numbered from 0"):
        cuda.open_backend(device_id)


@pytest.mark.parametrize("used_before", [False, True])
def test_a_fork_matters_only_after_cuda_has_started(monkeypatch, used_before):
    plant_cupy(monkeypatch)
    if used_before:
        cupy_device.count_devices()
    cupy_device.fork_guard.after_fork()
    if used_before:
        assert_unusable('forked.*get_context\\("spawn"\\)')
    else:
        assert cupy_device.count_devices() == 1


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulated")
    assert_unusable("GPUGRAPH_CUDA is 'emulated'")
    assert not cuda.emulating()


def test_the_emulator_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(DeviceError, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        cuda.open_backend(0)


def test_the_emulator_is_announced_once_and_never_inherited(monkeypatch, capsys):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    assert cuda.open_backend(0) is cuda.open_backend(0) is not cuda.open_backend(1)
    assert cuda.device_count() == 2
    assert capsys.readouterr().err.count("on the CPU") == 1
    monkeypatch.delenv("GPUGRAPH_CUDA")
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_unusable("CuPy")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_cache_entry_is_rebuilt(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))
    assert cache.fetch("k", ["source"], lambda: b"first") == b"first"
    assert cache.fetch("k", ["source"], lambda: b"unused") == b"first"
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("k", ["source"], lambda: b"second") == b"second"
    assert cache.fetch("k", ["source"], lambda: b"unused") == b"second"
    assert cache.fetch("k", ["edited"], lambda: b"third") == b"third"


def test_a_cache_that_cannot_be_written_is_bypassed(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path / "file"))
    assert [cache.fetch("k", [], lambda n=n: bytes(n)) for n in (1, 2)] == [bytes(1), bytes(2)]


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("GPUGRAPH_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder().parent == tmp_path / "gpugraph"
