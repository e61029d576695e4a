// What a product notes of some results in one column, so that a batch norm need not read them.
#pragma once

// The sums are measured from one of the results, so that a mean far from zero does not cancel.
struct alignas(16) Tally {
  float pivot, first, second, count;

  INLINE void add(float x) {
    const float d = x - pivot;
    first += d;
    second = mad(d, d, second);
    count += 1;
  }

  // Joins that of the lane whose number differs in `bit`, which must have the same pivot.
  INLINE void join(int bit) {
    first += __shfl_xor_sync(~0u, first, bit);
    second += __shfl_xor_sync(~0u, second, bit);
    count += __shfl_xor_sync(~0u, count, bit);
  }
};
