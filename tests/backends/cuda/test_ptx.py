"""Each PTX wrapper in a tiny kernel: on a GPU this checks the wrapper, and elsewhere its emulation.

The expected layouts are those that CUTLASS 4.2 states in its CuTe traits for these instructions.
"""

import numpy as np
import pytest

from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.launch.kernel import Kernel, Launch
from tests.backends.cuda.formats import FLOAT, FORMATS, HALF, decode, encode, rounded

PROBE = """
struct Args { const int* x; int* out; };
struct alignas(16) Words { u32 items[256]; };
KERNEL NAME(const Args a) {
  await_earlier_kernels();
  DYNAMIC_SHARED(Words, shared);
  const int lane = threadIdx.x;
  const u32* x = aligned_cast<const u32>(a.x);
  u32* out = aligned_cast<u32>(a.out);
  __syncwarp();  // by which the emulator sees that lanes will wait for each other
  %s
}
"""


@pytest.fixture
def run(gpu):
    """Runs one warp over the bytes of an array, and returns `words` words."""
    if gpu.device.capability < 80:
        pytest.skip("needs tensor cores of sm_80")

    def launch(body, x, words, **settings):
        kernel = Kernel("probe", PROBE % body, 32, {"SHARED_BYTES": 1024, **settings})
        out = gpu.from_host(np.zeros(words, np.int32))
        gpu.run(Launch(kernel, 1, {}), [gpu.from_host(x.ravel().view(np.int32)), out])
        return gpu.to_host(out)

    return launch


def positions(shape, stride):
    """A CuTe layout, whose first axes are the fastest, as a table of [lane, value]."""
    return np.tensordot(stride, np.indices(shape), 1).ravel("F").reshape(-1, 32).T


#: Positions in column-major A [16, k], B [8, k] and sums [16, 8], by the size of an element.
A = {2: positions((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), 4: positions((4, 8, 2, 2), (16, 1, 8, 64))}
B = {2: positions((4, 8, 2, 2), (16, 1, 8, 64)), 4: positions((4, 8, 2), (8, 1, 32))}
SUMS = positions((4, 8, 2, 2), (32, 1, 16, 8))


@pytest.mark.parametrize("name", FORMATS)
def test_multiply_fragments(run, rng, name):
    dtype = FORMATS[name]
    size = dtype.itemsize
    a, b = (rng.integers(-60, 60, (lines, 32 // size)) / 4 for lines in (16, 8))
    start = rng.integers(-60, 60, (16, 8)).astype(np.float32)
    registers = [
        encode(a.ravel("F")[A[size]], dtype),
        encode(b.ravel("F")[B[size]], dtype),
        start.ravel("F")[SUMS],
    ]
    body = """x += 10 * lane;
    const u32 left[4] = {x[0], x[1], x[2], x[3]};
    float sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = aligned_cast<const float>(x)[6 + i];
    multiply_fragments<Value>(sums, left, x[4], x[5]);
    for (int i = 0; i < 4; ++i) aligned_cast<float>(out)[4 * lane + i] = sums[i];"""
    given = np.hstack([np.ascontiguousarray(part).view(np.int32) for part in registers])
    sums = run(body, given, 128, Value=dtype).view(np.float32).reshape(32, 4)
    np.testing.assert_array_equal(sums, (start + a @ b.T).ravel("F")[SUMS])


@pytest.mark.parametrize("transposed", [False, True])
def test_load_matrices(run, transposed):
    body = """for (int i = lane; i < 128; i += 32) shared.items[i] = x[i];
    __syncthreads();
    u32 words[4];
    load_matrices<TRANSPOSED>(words, shared.items + lane * 5 % 32 * 4);
    for (int i = 0; i < 4; ++i) out[4 * lane + i] = words[i];"""
    memory = np.arange(256, dtype=np.int16).reshape(32, 8)
    rows = memory[np.arange(32) * 5 % 32]
    wanted = positions((4, 8, 2, 4), (16, 1, 8, 64) if transposed else (2, 8, 1, 64))
    loaded = run(body, memory, 128, TRANSPOSED=transposed).view(np.int16).reshape(32, 8)
    np.testing.assert_array_equal(loaded, rows.ravel()[wanted])


@pytest.mark.parametrize("size", [4, 8, 16])
def test_copies_land_in_groups_and_absent_ones_are_zero(gpu, run, size):
    body = """constexpr int N = BYTES / 4, ALL = 32 * N;
    u32* own = shared.items + lane * N;
    copy_async<BYTES>(own, x + lane * N, lane % 3 != 0);
    commit_copies();
    copy_async<BYTES>(own + ALL, x + ALL + lane * N, true);
    commit_copies();
    await_copies<1>();
    for (int i = 0; i < N; ++i) out[lane * N + i] = own[i];
    if (PEEK) out[2 * ALL] = shared.items[ALL];
    await_copies<0>();
    for (int i = 0; i < N; ++i) out[ALL + lane * N + i] = own[ALL + i];"""
    x = np.arange(1, 16 * size + 1, dtype=np.int32).reshape(2, 32, -1)
    peek = "lane == 0" if type(gpu.device) is EmulatedDevice else "false"
    *copied, early = run(body, x, x.size + 1, BYTES=size, PEEK=peek)
    x[0, ::3] = 0
    np.testing.assert_array_equal(copied, x.ravel())
    assert early != x[1, 0, 0]


def test_rounding(run, rng):
    body = """for (int i = lane; i < 256; i += 32) {
      const float value = aligned_cast<const float>(x)[i];
      out[i] = to_tf32(settled(x[i])) & ~0x1fffu;
      out[256 + i] = to_bfloat_bits(value);
      out[512 + i] = to_half_bits(value);
    }"""
    x = (rng.standard_normal(256) * 10.0 ** rng.integers(-4, 5, 256)).astype(FLOAT)
    x[:8] = 0, np.inf, -np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 3 * 2**-11, 2 - 2**-20
    x[8:10].view(np.uint32)[:] = 0x7FFFFFFF, 0xFFFFFFFF  # NaN that a careless carry would lose
    tf32, bfloat, half = run(body, x, 768).reshape(3, 256)
    np.testing.assert_array_equal(tf32.view(FLOAT), rounded(x, 11))
    np.testing.assert_array_equal(decode(bfloat.astype(np.uint16)), rounded(x, 8))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(half.astype(np.uint16).view(HALF), x.astype(HALF))
