// One elementwise formula with several results, over many sets of arrays: an optimizer's step.
//
// A table describes the jobs, and each block makes CHUNK elements of one job's results.
//
// INPUTS   the number of array operands
// FIELDS   a job's pointers x0, x1, ... and y0, y1, ..., then its scalars, each in 8 bytes
// LOADS    LOAD(0) LOAD(1) ..., one for each array operand
// FORMULA  statements that compute r0[lane], r1[lane], ... from x0[lane], ... and the scalars
// PACKS    PACK(0) PACK(1) ..., one for each result
// STORES   STORE(0) STORE(1) ..., likewise
// WIDTH    the elements in 16 bytes of the widest array
// CHUNK    a multiple of WIDTH * THREADS
#include "functions.cuh"
#include "table.cuh"

// All 64-bit words; ops/updates.py writes them in this order. The results are dense, and the axes
// run from their fastest.
struct Job {
  i64 first_block, count;
  i64 packed;  // every operand is a single number, or lies as the results do and is aligned
  i64 sizes[4], strides[INPUTS][4];
  FIELDS
};

struct Args {
  const Job* jobs;
  int count;
};

template <int N, class T> INLINE Pack<T, N> like(T*) { return {}; }

template <int N, class T>
INLINE Pack<T, N> fetch(const T* x, const i64 (&strides)[4], i64 i, const i64 (&at)[4]) {
  if constexpr (N > 1) {
    return strides[0] == 0 ? splat<N>(*x) : load<N>(x + i);
  } else {
    return load<1>(x + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] +
                   at[3] * strides[3]);
  }
}

#define LOAD(k) const auto x##k = fetch<N>(a.x##k, a.strides[k], i, at);
#define PACK(k) auto r##k = like<N>(a.y##k);
// Indexed by packs: NVRTC splits a `store` at an offset from a pointer that it read from memory.
#define STORE(k) aligned_cast<decltype(r##k)>(a.y##k)[u64(i) / N] = r##k;

template <int N> INLINE void evaluate(const Job& a, i64 i) {
  i64 at[4] = {i};
  if constexpr (N == 1) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (at[axis] < a.sizes[axis]) break;
      at[axis + 1] = at[axis] / a.sizes[axis];
      at[axis] -= at[axis + 1] * a.sizes[axis];
    }
  }
  LOADS
  PACKS
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    FORMULA
  }
  STORES
}

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Job& job = entry_of_block(a.jobs, a.count);
  const i64 start = (blockIdx.x - job.first_block) * CHUNK;
  const int length = lesser(i64(CHUNK), job.count - start);
  const int whole = job.packed ? length / WIDTH * WIDTH : 0;
#pragma unroll 1
  for (int i = threadIdx.x * WIDTH; i < whole; i += THREADS * WIDTH)
    evaluate<WIDTH>(job, start + i);
#pragma unroll 1
  for (int i = whole + threadIdx.x; i < length; i += THREADS) evaluate<1>(job, start + i);
}
