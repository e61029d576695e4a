// activation(product + bias + residual), for kernels whose Args have `bias`, `residual`, `out`, a
// complaint, and the activation's parameters `p0` to `p2`. The residual lies as the output does.
//
// Value                   the type of the factors
// Number                  the type of sums: Wide<Value>
// Bias, Residual, Result  each is Value or Number
// ACTIVATION              an expression in `x` and those parameters
#pragma once
#include "complaint.cuh"
#include "functions.cuh"

// Apart from `activate_and_store`, so that a thread can issue all its loads before its first store.
template <int N, class Arguments>
INLINE void add_bias_and_residual(const Arguments& a, Pack<Number, N>& sums, Index column,
                                  Index offset) {
  if (a.bias) {
    const auto bias = load_wide<N>(a.bias + column);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += bias[i];
  }
  if (a.residual) {
    const auto residual = load_wide<N>(a.residual + offset);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += residual[i];
  }
}

template <int N, class Arguments>
INLINE void activate_and_store(const Arguments& a, const Pack<Number, N>& sums, Index offset) {
  Pack<Number, N> results;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Number x = sums[i];
    results[i] = ACTIVATION;
  }
  store(a.out + offset, narrowed<Result>(a, results));
}
