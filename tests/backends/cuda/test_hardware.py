"""What only a real GPU can show: CuPy's arrays and streams, and very large arrays."""

import numpy as np
import pytest

from gpugraph.backends import cuda
from gpugraph.backends.base import Call

FLOAT = np.dtype(np.float32)


@pytest.fixture
def cupy(real_gpu):
    return pytest.importorskip("cupy")


def keep_busy(gpu):
    """Work that is still running when the next lines queue theirs."""
    a = gpu.full((4096, 4096), 1, FLOAT)
    return gpu.matmul(a, gpu.matmul(a, a))


def test_arrays_are_cupy_arrays(real_gpu, cupy):
    x = cupy.arange(12, dtype=FLOAT).reshape(3, 4)[::-1].T
    shared = real_gpu.share(x)
    doubled = real_gpu.elementwise("add", 2)(shared, shared)
    assert isinstance(doubled, cupy.ndarray)
    assert shared.data.ptr == x.data.ptr
    np.testing.assert_array_equal((doubled - x).get(), x.get())
    np.testing.assert_array_equal(cuda.foreign_to_host(x.astype("complex64")), x.get())


def test_work_follows_the_current_stream(real_gpu, cupy):
    source, target = real_gpu.full((4096, 4096), 0, FLOAT), real_gpu.empty((4096, 4096), FLOAT)
    replay = real_gpu.plan([Call("copy", (source,), target)])
    with cupy.cuda.Stream(non_blocking=True):
        real_gpu.copy(keep_busy(real_gpu), out=source)
        replay()
        assert (target.get() == 4096**2).all()


def test_uploads_behind_busy_kernels_arrive_in_order(real_gpu):
    """Each batch is dropped while kernels still need it, so the pool offers its memory again."""
    gpu, batch = real_gpu, np.empty(3 << 20, FLOAT)
    total = gpu.full(batch.shape, 0, FLOAT)
    for i in range(1, 9):
        keep_busy(gpu)
        batch[...] = i
        total = gpu.elementwise("add", 2)(total, gpu.from_host(batch))
    assert (gpu.to_host(total) == 36).all()


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_sharing_waits_for_the_producer(real_gpu, cupy, protocol):
    producer = cupy.cuda.Stream(non_blocking=True)
    keep_busy(real_gpu)  # so that nothing is compiled below
    real_gpu.synchronize()
    with producer:
        x = keep_busy(real_gpu)
        interface = x.__cuda_array_interface__

    class ByInterface:
        __cuda_array_interface__ = interface

    class ByDlpack:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, **options):
            with producer:
                return x.__dlpack__(**options)

    with cupy.cuda.Stream(non_blocking=True):
        shared = real_gpu.share(ByDlpack() if protocol == "dlpack" else ByInterface())
        assert shared.data.ptr == x.data.ptr
        assert (real_gpu.to_host(shared) == 4096**2).all()


def test_more_than_two_billion_elements(real_gpu, cupy):
    if cupy.cuda.runtime.memGetInfo()[0] < 2**34:
        pytest.skip("needs 16 GiB of GPU memory")
    gpu, rows, columns = real_gpu, 2**25 + 3, 72
    x = gpu.full((rows, columns), 1, np.dtype(np.float16))
    gpu.fill(5, out=gpu.slice(x, (range(rows - 1, rows), range(columns - 1, columns))))
    x = gpu.elementwise("add", 2)(x, 1)
    assert gpu.to_host(gpu.argmax(gpu.reshape(x, (rows * columns,)), False)) == rows * columns - 1
    turned = gpu.copy(gpu.transpose(x, (1, 0)))
    assert gpu.to_host(gpu.reduce(turned, "max", (1,))).ravel().tolist() == [2] * 71 + [6]
    sums = gpu.matmul(x, gpu.full((columns, 4), 1, x.dtype))
    assert sums[-2:].get().tolist() == [[144] * 4, [148] * 4]
