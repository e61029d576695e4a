"""Checked mode must report each planted fault, in whatever order the threads run."""

import numpy as np
import pytest

from gpugraph.backends.cuda.launch.kernel import Kernel, Launch
from gpugraph.errors import DeviceError

FLOAT = np.dtype(np.float32)
VALUES = np.arange(64, dtype=FLOAT)

#: Each plant's code, in which `wrong` switches the fault on; and what must then be reported.
PLANTS = {
    "no barrier in a reduction": (
        """row.items[t] = a.x[t];
        __syncthreads();
        for (int half = 32; half > 0; half /= 2) {
          if (t < half) row.items[t] += row.items[t + half];
          if (!wrong) __syncthreads();
        }""",
        r"in a race: it \w+ offset \d+ of shared `row`, which thread \d+ \w+ with no barrier",
    ),
    "no barrier before a tile is overwritten": (
        """for (int step = 0; step < 2; ++step) {
          row.items[t] = a.x[t] + step;
          __syncthreads();
          own[t] = row.items[63 - t];
          if (!wrong) __syncthreads();
        }""",
        "in a race: .* shared `row`",
    ),
    "a write after reads by several threads": (
        """if (t == 0) row.items[0] = 1;
        __syncthreads();
        if (t < 2) own[t] = row.items[0];
        if (!wrong) __syncthreads();
        if (t == 0) row.items[0] = 2;""",
        "in a race: .* shared `row`",
    ),
    "a warp that assumes lockstep": (
        """row.items[t] = 0;
        __syncthreads();
        row.items[t] = a.x[t];
        if (!wrong) __syncwarp();
        own[t] = row.items[t ^ 1];""",
        "in a race: .* shared `row`",
    ),
    "a warp barrier between warps": (
        """row.items[t] = 0;
        __syncthreads();
        row.items[t] = a.x[t];
        __syncwarp();
        own[t] = row.items[t ^ (wrong ? 32 : 1)];""",
        "in a race: .* shared `row`",
    ),
    "a race in global memory": ("own[wrong ? t / 2 : t] = 1;", "in a race: it writes .* `out`"),
    "a race on single bytes": (
        "own[t] = 0; __syncthreads(); reinterpret_cast<u8*>(own)[wrong ? t / 2 : t] = 1;",
        "in a race: it writes .* `out`",
    ),
    "a sum across blocks without an atomic": (
        "if (t == 0) (wrong ? a.out : own)[0] += a.x[blockIdx.x];",
        r"race between blocks: it \w+ offset 0 of `out`, which another block wrote",
    ),
    "a block that overwrites what another reads": (
        "if (t == 0) { if (blockIdx.x) own[0] = a.out[1]; else own[wrong] = 1; }",
        "race between blocks",
    ),
    "a write one past the end": (
        "if (blockIdx.x == 1 && t == 0) own[63 + wrong] = 1;",
        "writes out of bounds: 4 bytes at offset 512 of `out`, which has 512",
    ),
    "a missing row guard": (
        "if (wrong || blockIdx.x == 0) own[t] = a.x[64 * blockIdx.x + t];",
        r"reads out of bounds: 4 bytes at offset \d+ of `x`, which has 256",
    ),
    "a read before the start": ("own[t] = a.x[t - wrong];", "offset -4 of `x`"),
    "a wild write": ("own[t + (i64(wrong) << 40)] = 1;", "writes out of bounds: .* in no buffer"),
    "a write past shared memory": (
        "float* items = row.items; items[t + wrong] = 1; __syncthreads(); own[t] = items[1];",
        "writes out of bounds: 4 bytes at offset 256 of shared `row`",
    ),
    "a long copy past the end": (
        "if (t == 0) *reinterpret_cast<Row*>(own) = *reinterpret_cast<const Row*>(a.x + wrong);",
        "reads out of bounds: 256 bytes at offset 4 of `x`",
    ),
    "an index past a thread's own array": (
        "auto pack = load<4>(a.x); own[t] = pack.items[t % (4 + wrong)];",
        r"probe\.cu:\d+, where an index is outside its array",
    ),
    "shared memory that nobody wrote": (
        "if (t >= wrong) row.items[t] = 1; __syncthreads(); own[t] = row.items[t];",
        "reads offset 0 of shared `row`, which no thread has written",
    ),
    "a wait for copies that is too shallow": (
        """for (int step = 0; step < 2; ++step) {
          if (t / 32 == step) copy_async<4>(row.items + t, a.x + t, true);
          commit_copies();
        }
        if (wrong) await_copies<1>();
        else await_copies<0>();
        __syncthreads();
        own[t] = row.items[63 - t];""",
        r"reads offset \d+ of shared `row` before the wait for its asynchronous copy",
    ),
    "no barrier after the wait for copies": (
        """copy_async<4>(row.items + t, a.x + t, true);
        commit_copies();
        __syncthreads();
        await_copies<0>();
        if (!wrong) __syncthreads();
        own[t] = row.items[63 - t];""",
        "shared `row`(, which thread .* with no barrier| before the wait)",
    ),
    "a copy over a stage that is still read": (
        """row.items[t] = 1;
        __syncthreads();
        own[t] = row.items[63 - t];
        if (!wrong) __syncthreads();
        copy_async<4>(row.items + t, a.x + t, true);
        commit_copies();
        await_copies<0>();""",
        "in a race: .* shared `row`",
    ),
    "a copy from past the end": (
        "copy_async<4>(row.items + t, a.x + t + 1, t < 63 || wrong);",
        "reads out of bounds: 4 bytes at offset 256 of `x`",
    ),
    "a shuffle in divergent code": (
        "if (!wrong || t % 2) own[t] = __shfl_down_sync(~0u, a.x[t], 1);",
        "every lane of its mask",
    ),
    "a barrier in divergent code": ("if (!wrong || t < 40) __syncthreads();", "every thread"),
    "a misaligned pack": ("if (t == 5) store(own, load<4>(a.x + wrong));", "misaligned"),
    "a misaligned cast": (
        "own[t] = reinterpret_cast<const Pack<float, 4>*>(a.x + wrong)->items[0];",
        r"probe\.cu:\d+, where an access is misaligned",
    ),
    "an offset that overflows 32 bits": (
        "own[t] = (t + 1) * (wrong << 26);",
        r"probe\.cu:\d+, where a signed product overflows",
    ),
    "a division by zero": ("own[t] = t / (1 - wrong);", "division overflows or is by zero"),
}

_CASES = "\n".join(f"case {i}: {{ {code} }} break;" for i, (code, _) in enumerate(PLANTS.values()))
PROBE = Kernel(
    "probe",
    f"""
struct Args {{ const float* x; float* out; int plant, wrong; }};
struct Row {{ float items[64]; }};
KERNEL NAME(const Args a) {{
  SHARED(Row, row);
  const int t = threadIdx.x, wrong = a.wrong;
  float* own = a.out + 64 * blockIdx.x;
  switch (a.plant) {{ {_CASES} }}
}}""",
    64,
    {},
)


def run(gpu, plant, wrong):
    arrays = [gpu.from_host(VALUES), gpu.empty((2, 64), FLOAT)]
    gpu.run(Launch(PROBE, 2, {}), arrays, [list(PLANTS).index(plant), wrong])


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_fault_is_named_at_its_launch(checked, plant):
    for seed in range(20):
        checked.device.seed = seed
        with pytest.raises(DeviceError, match=f"gpugraph_probe.*{PLANTS[plant][1]}"):
            run(checked, plant, wrong=1)
        run(checked, plant, wrong=0)


STRAY = Kernel(
    "probe",
    """
struct Args { float* out; int high, low; };
KERNEL NAME(const Args a) { if (threadIdx.x == 0) a.out[i64(a.high) << 20 | a.low] = 1; }""",
    32,
    {},
)


def test_a_write_into_another_array_is_stopped_before_it_is_made(checked):
    out, other = checked.from_host(VALUES), checked.from_host(VALUES)
    distance = (other.data.ptr - out.data.ptr) // 4
    with pytest.raises(DeviceError, match="writes out of bounds"):
        checked.run(Launch(STRAY, 1, {}), [out], divmod(distance, 1 << 20))
    np.testing.assert_array_equal(checked.to_host(other), VALUES)


def test_freed_memory_is_out_of_bounds(checked):
    launch = Launch(STRAY, 1, {})
    arguments = launch.arguments([checked.empty((4,), FLOAT).data.ptr], [0, 0])
    with pytest.raises(DeviceError, match="or in a freed one"):
        checked.submit(launch, arguments, None)
