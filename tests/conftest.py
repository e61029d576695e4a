import os
import runpy
import signal
import sys
from types import SimpleNamespace

import pytest

import gpugraph as gg
from gpugraph.backends import cuda as cuda_backend
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import IdleDevice
from tests.examples.harness import EXAMPLES


def pytest_configure():
    # A shell starts its background jobs deaf to Ctrl-C, which some tests send.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # It takes minutes, in which the other worker would be idle if it came last.
    items.sort(key=lambda item: item.path.name != "test_docstrings.py")


@pytest.fixture(scope="session")
def has_gpu():
    return os.environ.get("GPUGRAPH_CUDA") is None and gg.fluid.is_compiled_with_cuda()


@pytest.fixture
def cuda(has_gpu, monkeypatch):
    """The first GPU, or the emulator where there is none."""
    if not has_gpu and not cuda_backend.emulating():
        monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    return gg.CUDAPlace(0)


@pytest.fixture
def emulated_device(monkeypatch):
    """Runs the test in a guard on the emulator. Use `with emulated_device.counting() as counts`."""
    if not cuda_backend.emulating():
        monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    with gg.guard(gg.CUDAPlace(0)):
        gg.seed(0)
        yield cuda_backend.open_backend(0).device


@pytest.fixture
def idle_device(monkeypatch):
    """The same on a device that counts launches and runs none, so models can be of full size."""
    backend = CudaBackend(IdleDevice())
    monkeypatch.setattr(cuda_backend, "open_backend", lambda device_id: backend)
    with gg.guard(gg.CUDAPlace(0)):
        yield backend.device


@pytest.fixture
def on_cpu():
    with gg.guard(gg.CPUPlace()):
        gg.seed(0)
        yield


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """Runs the test in a guard on each place."""
    chosen = gg.CPUPlace() if request.param == "cpu" else request.getfixturevalue("cuda")
    with gg.guard(chosen):
        gg.seed(0)
        yield chosen


@pytest.fixture
def example(monkeypatch):
    """`example(name)` gives what a program in examples/ defines, without running it."""
    monkeypatch.setitem(sys.modules, "paddle", SimpleNamespace(fluid=gg.fluid))
    monkeypatch.setitem(sys.modules, "paddle.fluid", gg.fluid)
    monkeypatch.setitem(sys.modules, "paddle.fluid.dygraph", gg.fluid.dygraph)
    return lambda name: SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))
