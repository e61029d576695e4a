"""The emulator must catch the faults that it is there to catch."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.launch.kernel import Kernel, Launch
from gpugraph.errors import DeviceError

FLOAT = np.dtype(np.float32)
VALUES = np.arange(64, dtype=FLOAT)

TREE_SUM = """
  row.items[t] = a.x[t];
  for (int half = 32; half > 0; half /= 2) {
    BARRIER;
    if (t < half) row.items[t] += row.items[t + half];
  }
  if (t == 0) a.out[0] = row.items[0];
"""


def probe(body, **settings):
    text = f"""
struct Args {{ const float* x; float* out; }};
struct Row {{ float items[64]; }};
KERNEL NAME(const Args a) {{
  SHARED(Row, row);
  const int t = threadIdx.x;
  {body}
}}"""
    return Kernel("probe", text, 64, settings)


def run(gpu, kernel, blocks=1):
    out = gpu.empty((64,), FLOAT)
    gpu.run(Launch(kernel, blocks, {}), [gpu.from_host(VALUES), out])
    return gpu.to_host(out)


def test_a_missing_barrier_changes_the_result(emulated):
    right, wrong = probe(TREE_SUM, BARRIER="__syncthreads()"), probe(TREE_SUM, BARRIER="")
    for seed in range(20):
        emulated.device.seed = seed
        assert run(emulated, right)[0] == VALUES.sum()
        assert run(emulated, wrong)[0] != VALUES.sum()


def test_a_seed_fixes_the_order_of_threads(emulated):
    kernel = probe("if (!(a.out[0] >= 0)) a.out[0] = t + 64 * blockIdx.x;")

    def first_thread(seed):
        emulated.device.seed = seed
        return run(emulated, kernel, blocks=9)[0]

    firsts = [first_thread(seed) for seed in range(10)]
    assert firsts == [first_thread(seed) for seed in range(10)]
    assert len({n % 64 for n in firsts}) > 3
    assert len({n // 64 for n in firsts}) > 3


def test_shuffles_exchange_within_each_warp(emulated):
    body = """
      float sum = a.x[t];
      for (int bit = 16; bit > 0; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);
      __syncwarp();
      a.out[t] = sum + __shfl_down_sync(~0u, a.x[t], 3);
      if (t % 32 < 2) a.out[t] = __shfl_sync(3, a.x[t], 1);
    """
    warps = VALUES.reshape(2, 32)
    expected = warps.sum(1, keepdims=True) + np.hstack([warps[:, 3:], warps[:, -3:]])
    expected[:, :2] = warps[:, 1:2]
    np.testing.assert_array_equal(run(emulated, probe(body)), expected.ravel())


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("if (t % 2) a.out[t] = __shfl_down_sync(~0u, a.x[t], 1);", "every lane of its mask"),
        ("if (t < 40) __syncthreads();", "every thread of the block"),
        ("if (t < 32) __syncthreads();\nelse __syncthreads();", "every thread of the block"),
        ("if (t == 5) store(a.out, load<4>(a.x + 1));", "misaligned"),
    ],
)
def test_faults_are_reported_and_survived(emulated, body, fault):
    with pytest.raises(DeviceError, match=fault):
        run(emulated, probe(body))
    assert emulated.to_host(emulated.reduce(emulated.from_host(VALUES), "max", (0,))) == 63


def test_unwritten_memory_reads_as_nan(emulated):
    body = """
      if (t == blockIdx.x) row.items[t] = 1;
      __syncthreads();
      if (t < 2) a.out[2 * blockIdx.x + t] = row.items[t];
    """
    result = run(emulated, probe(body), blocks=2)
    np.testing.assert_array_equal(result[:5], [1, np.nan, np.nan, 1, np.nan])


def test_the_portable_fibers_work_too():
    gpu = CudaBackend(EmulatedDevice(0, "-DPORTABLE_FIBERS"))
    assert run(gpu, probe(TREE_SUM, BARRIER="__syncthreads()"))[0] == VALUES.sum()


def test_a_compiler_error_names_the_line(emulated):
    with pytest.raises(DeviceError, match=r"probe\.cu:7.*nonsense"):
        run(emulated, probe("nonsense;"))


def test_the_host_cannot_compute_on_its_arrays(emulated):
    x = emulated.from_host(VALUES)
    for misuse in (np.asarray, np.exp, lambda x: VALUES + x, lambda x: x[0]):
        with pytest.raises(TypeError):
            misuse(x)


def test_export_says_that_it_is_host_memory(emulated):
    x = emulated.from_host(VALUES)
    assert x.__dlpack_device__() == (1, 0)
    np.testing.assert_array_equal(np.from_dlpack(x), VALUES)


def test_each_device_shares_only_its_own_memory(emulated):
    x = cuda.open_backend(1).from_host(VALUES)
    assert emulated.share(x) is None
    np.testing.assert_array_equal(cuda.foreign_to_host(x), VALUES)


def test_processes_build_into_one_cache_at_once(tmp_path):
    script = """
import sys
import numpy as np
from gpugraph.backends import cuda
gpu, _ = cuda.open_backend(0), cuda.open_backend(1)
print(gpu.to_host(gpu.reduce(gpu.from_host(np.ones(9)), "sum", (0,)))[0])
assert not {"cupy", "cuda.bindings.nvrtc"} & set(sys.modules)
"""
    environment = {
        **os.environ,
        "GPUGRAPH_CUDA": "emulate",
        "GPUGRAPH_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", script]
    for process in [subprocess.Popen(command, env=environment, **pipes) for _ in range(3)]:
        output, errors = process.communicate()
        assert (process.returncode, output) == (0, "9.0\n"), errors
        assert errors.count("GPUGRAPH_CUDA=emulate") == 1
    assert len(list(tmp_path.glob("*/*"))) == 2  # the scheduler and the kernel
