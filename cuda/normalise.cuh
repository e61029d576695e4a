// What the layer norms share. `row` is a Share of rows.cuh, whose items have their elements in `x`.
#pragma once
#include "rows.cuh"

struct Spread {
  float mean, inverse;  // of the standard deviation

  INLINE float unit(float x) const { return (x - mean) * inverse; }
};

// Measuring from `pivot`, an element of the row, keeps the mean accurate for values far from zero.
template <class Row> INLINE Spread spread_of(Row& row, float pivot, Index length, float epsilon) {
  using Item = typename Row::Item;
  const float share = 1 / float(length);
  const float excess = row.sum([&](const Item& at, int i) { return at.x[i] - pivot; });
  const float mean = pivot + share * excess;
  const float squares =
      row.sum([&](const Item& at, int i) { return (at.x[i] - mean) * (at.x[i] - mean); });
  return {mean, fn::rsqrt(squares * share + epsilon)};
}

template <class T> INLINE Floats weights(const T* values, Index column, float absent) {
  return values ? load_wide<WIDTH>(values + column) : splat<WIDTH>(absent);
}

INLINE Floats normalised(const Floats& x, Spread spread, const Floats& scale, Floats shift) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) shift[i] = mad(spread.unit(x[i]), scale[i], shift[i]);
  return shift;
}
