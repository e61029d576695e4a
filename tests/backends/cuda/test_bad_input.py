"""A full device, mixed places, the extremes of size, a fork, and a damaged cache."""

import multiprocessing
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends.base import Window
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import EmulatedDevice, IdleDevice
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.errors import DeviceError, PlaceError
from tests.backends.test_products import SAME
from tests.support import Net, normal

FLOAT = np.dtype(np.float32)
MIB = 2**18  # in floats


@pytest.fixture
def small():
    device = EmulatedDevice(0)
    device.capacity = 10 * 2**20
    return CudaBackend(device)


def test_out_of_memory_says_what_was_asked_and_what_is_held(small):
    held = small.from_host(np.ones(MIB, FLOAT)), small.empty((5 * MIB,), FLOAT)
    message = "5 MiB were asked for, arrays hold 6 MiB, and 4 of 10 MiB are free"
    with pytest.raises(DeviceError, match=message):
        small.empty((5 * MIB,), FLOAT)
    assert (small.to_host(small.copy(held[0])) == 1).all()


def test_out_of_memory_first_frees_the_pool_the_garbage_and_the_uploads(small):
    small.empty((2 * MIB,), FLOAT)
    cycle = [small.empty((2 * MIB,), FLOAT)]
    cycle.append(cycle)
    del cycle
    x = small.from_host(np.ones(2 * MIB, FLOAT))
    assert small.empty((7 * MIB,), FLOAT).shape == (7 * MIB,)
    assert (small.to_host(x) == 1).all()


def test_a_compiled_model_survives_a_batch_that_is_too_large(emulated_device, monkeypatch):
    fast = gg.compile(Net(lambda net, x: fluid.layers.expand(x, [1, 4096]) + 1))
    monkeypatch.setattr(emulated_device, "capacity", emulated_device._used + 2**22)
    with pytest.raises(DeviceError, match="out of memory"):
        fast(np.ones((512, 1), FLOAT))
    assert (fast(np.ones((2, 1), FLOAT)).numpy() == 2).all()


def test_a_compiled_model_captures_a_graph_once_for_a_shape_that_recurs(emulated_device):
    fast = gg.compile(Net(lambda net, x: x + x))

    def is_captured(batch):
        with emulated_device.counting() as counts:
            assert (fast(np.ones((batch, 4), FLOAT)).numpy() == 2).all()
        return counts.launches > 2

    assert [is_captured(batch) for batch in (1, 2, 3, 4)] == [True, True, False, False]
    assert [is_captured(batch) for batch in (4, 4, 1, 2)] == [True, False, False, False]


@pytest.mark.parametrize("other", [gg.CPUPlace, lambda: gg.CUDAPlace(1)], ids=["cpu", "gpu 1"])
@pytest.mark.parametrize(
    "combine", [lambda a, b: a + b, fluid.layers.matmul, lambda *both: fluid.layers.concat(both)]
)
def test_tensors_on_two_places_are_an_error_that_names_both(emulated_device, other, combine):
    here = gg.to_variable(normal(2, 2))
    with gg.guard(place := other()):
        there = gg.to_variable(normal(2, 2))
    for pair in ((here, there), (there, here)):
        with pytest.raises(PlaceError) as raised:
            combine(*pair)
        assert "CUDAPlace(0)" in str(raised.value)
        assert str(place) in str(raised.value)


def test_empty_tensors_launch_nothing(emulated_device):
    layers = fluid.layers
    convolution, dense = fluid.dygraph.Conv2D(4, 4, 1, act="relu"), fluid.dygraph.Linear(2, 3)
    convolution(gg.to_variable(normal(1, 4, 4, 4)))  # packs the weight
    with emulated_device.counting() as counts, gg.no_grad():
        x = layers.pool2d(convolution(gg.to_variable(normal(0, 4, 4, 4))), 2, pool_stride=2)
        x = layers.softmax(dense(layers.transpose(layers.concat([x, x * 2], 1), [0, 2, 1, 3])))
        assert layers.argsort(layers.reduce_sum(x, 1))[1].numpy().shape == (0, 8, 3)
    assert (counts.launches, counts.uploads) == (0, 0)


class Noting(IdleDevice):
    def __init__(self):
        super().__init__()
        self.launched = []

    def launch(self, kernel, blocks, arguments):
        self.launched.append((kernel, blocks, arguments))


LARGE = {
    "elementwise": lambda gpu, x: gpu.elementwise("add", 2)(x, x),
    "transpose": lambda gpu, x: gpu.copy(x),
    "reduction": lambda gpu, x: gpu.reduce(x, "sum", (0, 2, 3)),
    "argmax": lambda gpu, x: gpu.argmax(x, False),
    "sort": lambda gpu, x: gpu.argsort(gpu.transpose(x, (0, 2, 3, 1)), False),
    "random": lambda gpu, x: gpu.uniform(x.shape, 0, 0),
    "pooling": lambda gpu, x: gpu.max_pool(x, Window((2, 2), (2, 2))),
    "depthwise": lambda gpu, x: gpu.conv2d(x, gpu.freeze(taps(gpu, 1)), SAME, 64),
    "convolution": lambda gpu, x: gpu.conv2d(x, taps(gpu, 64), SAME, 1),
    "gather": lambda gpu, x: gpu.gather(
        gpu.empty((1, 2**26, 64), FLOAT), gpu.empty((1, 3), np.dtype(np.int64)), "index"
    ),
}


def taps(gpu, channels):
    return gpu.empty((64, channels, 3, 3), FLOAT, CHANNELS_LAST)


@pytest.mark.parametrize("work", LARGE)
def test_more_than_two_billion_elements_are_indexed_in_64_bits(work):
    gpu = CudaBackend(device := Noting())
    LARGE[work](gpu, gpu.empty((2100, 64, 128, 128), FLOAT, CHANNELS_LAST))
    kernel, _, _ = device.launched[-1]
    assert kernel.settings["Index"] == np.int64


def test_a_launch_covers_every_one_of_five_billion_elements():
    gpu, count = CudaBackend(device := Noting()), 5 * 10**9 + 1
    gpu.fill(1, out=gpu.empty((count,), FLOAT))
    ((kernel, blocks, arguments),) = device.launched
    (field,) = (field for field in kernel.signature.fields if field.name == "count")
    assert struct.unpack_from("<q", arguments, field.offset) == (count,)
    assert blocks * kernel.threads * kernel.settings["WIDTH"] >= count


def test_strides_of_more_than_two_billion_elements_are_followed(emulated):
    """Over host memory, of which only two pages are ever touched."""
    near, room = emulated.from_host(np.array([3], np.uint8)), np.zeros(2**32 + 8, np.uint8)
    room[[1, 2**32 + 1]] = 5, 7
    far = emulated.broadcast_to(near, (2,))
    far.data, far.strides = far.data._replace(ptr=room.ctypes.data + 1), (2**32,)
    assert emulated.to_host(emulated.elementwise("add", 2)(far, near)).tolist() == [8, 10]
    assert emulated.to_host(emulated.reduce(far, "sum", (0,))).tolist() == [12]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_fork_is_explained_and_the_cpu_still_works(cuda):
    with gg.guard(cuda):
        x = gg.to_variable(normal(3))

    def child():
        with gg.guard(cuda):
            for misuse in (x.numpy, lambda: x + x, lambda: gg.to_variable(normal(3))):
                with pytest.raises(DeviceError, match=r'forked.*get_context\("spawn"\)'):
                    misuse()
        with gg.guard():
            assert (gg.to_variable(np.ones(2)) * 2).numpy().tolist() == [2, 2]

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    np.testing.assert_array_equal(x.numpy(), normal(3))


def test_a_process_works_with_a_damaged_cache_that_it_cannot_mend(tmp_path):
    script = """
import numpy as np
from gpugraph.backends import cuda
gpu = cuda.open_backend(0)
print(gpu.to_host(gpu.full((3,), 2, np.dtype("float32"))))
"""
    variables = {"GPUGRAPH_CUDA": "emulate", "GPUGRAPH_CACHE_DIR": str(tmp_path)}
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)}

    def run():
        command = [sys.executable, "-W", "error", "-c", script]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    assert run() == "[2. 2. 2.]\n"
    entries = sorted(tmp_path.glob("*/*"))
    assert {"elementwise", "scheduler", "verdict"} == {e.name.partition("-")[0] for e in entries}
    for entry in entries[::2]:
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    for entry in entries[1::2]:  # nobody can replace these, whatever their rights
        entry.unlink()
        entry.mkdir()
    assert run() == "[2. 2. 2.]\n"
