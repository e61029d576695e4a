// Sums runs of memory, each cut into chunks with a block and a sum for each chunk.
//
// Two launches give the sums of squares of many arrays: the second adds up the chunks' sums. The
// order of the additions is fixed, so the results repeat bit for bit.
//
// Value   the elements' type
// Total   the sums' type
// SQUARE  whether the elements are squared first
#include "table.cuh"

// All 64-bit words; ops/updates.py writes them in this order.
struct Run {
  i64 first_block, count;
  const Value* data;
};

struct Args {
  const Run* runs;
  Total* sums;
  int count;
  i64 chunk;  // a multiple of 16
};

struct Totals {
  Total of_thread[THREADS];
};

INLINE Total added(Total total, Value value) {
  const Total x = widen(value);
  return SQUARE ? mad(x, x, total) : x + total;
}

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Totals, totals);
  constexpr int WIDTH = 16 / sizeof(Value);
  const Run& run = entry_of_block(a.runs, a.count);
  const i64 start = (blockIdx.x - run.first_block) * a.chunk;
  const Value* data = run.data + start;
  const int length = lesser(a.chunk, run.count - start);
  const int whole = u64(data) % 16 == 0 ? length / WIDTH * WIDTH : 0;

  Total total = 0;
#pragma unroll 4
  for (int i = threadIdx.x * WIDTH; i < whole; i += THREADS * WIDTH) {
    const auto values = load<WIDTH>(data + i);
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) total = added(total, values[lane]);
  }
  for (int i = whole + threadIdx.x; i < length; i += THREADS) total = added(total, data[i]);

  totals.of_thread[threadIdx.x] = total;
  for (int others = THREADS / 2; others > 0; others /= 2) {
    __syncthreads();
    if (threadIdx.x < others)
      totals.of_thread[threadIdx.x] += totals.of_thread[threadIdx.x + others];
  }
  if (threadIdx.x == 0) a.sums[blockIdx.x] = totals.of_thread[0];
}
