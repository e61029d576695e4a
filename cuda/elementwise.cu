// Any chain of elementwise functions over strided operands; also copies and fills.
//
// Result    the output's type
// OPERANDS  the fields of the array operands x0, x1, ..., of any complaint, and of the scalars
// ARRAYS    the number of arrays, the output included
// LOADS     LOAD(0) LOAD(1) ..., one for each array operand
// FORMULA   statements that compute `result` from x0[lane], x1[lane], ... and the scalars
// WIDTH     elements per thread; above 1, strides on the fastest axis are 1 or 0
// RANK      the number of axes
#include "complaint.cuh"
#include "functions.cuh"
#include "index.cuh"

struct Args {
  Result* out;
  OPERANDS
  Index count;
  Divisor sizes[RANK];
  Index strides[ARRAYS * RANK];
};

template <int N, class T> INLINE Pack<T, N> fetch(const T* source, Index stride) {
  return N > 1 && stride == 0 ? splat<N>(*source) : load<N>(source);
}

#define LOAD(k) const auto x##k = fetch<N>(a.x##k + offsets[k + 1], a.strides[(k + 1) * RANK]);

template <int N> INLINE void evaluate(const Args& a, Index first) {
  Index offsets[ARRAYS];
  locate(first, a.sizes, a.strides, offsets);
  LOADS
  Pack<Result, N> results;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    FORMULA
    results[lane] = result;
  }
  store(a.out + offsets[0], results);
}

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number(), packs = a.count / WIDTH;
  if (thread < packs) {
    evaluate<WIDTH>(a, thread * WIDTH);
  } else if constexpr (WIDTH > 1 && RANK == 1) {
    // A ragged end takes one more thread for each element.
    const Index i = packs * WIDTH + (thread - packs);
    if (i < a.count) evaluate<1>(a, i);
  }
}
