// A strip of so few columns that its vectors lie along the inputs. Each result is a dot product.
#pragma once

#include "tile.h"

namespace gpugraph {
namespace {

// Lane i has the sum of the lanes of `sums[i % Count]`.
template <int Count>
INLINE Vec totals_of(const Vec (&sums)[Count]) {
  auto paired = [](Vec a, Vec b) { return interleaved<0>(a, b) + interleaved<kLanes / 2>(a, b); };
  Vec total = sums[0];
  if constexpr (Count == 2) total = paired(sums[0], sums[1]);
  if constexpr (Count > 2) {
    total = paired(paired(sums[0], sums[2]), paired(sums[1], sums[Count - 1]));
  }
  UNROLL for (int apart = kLanes / 2; apart >= (Count > 2 ? 4 : Count); apart /= 2) {
    total += permuted(total, lane_numbers() ^ apart);
  }
  return total;
}

// The weights of a column are `depth` adjacent floats. Missing rows repeat the first.
template <int Columns = kTileVectors>
NOINLINE void dot_columns(const Strip& strip, Int rows, Int column) {
  if constexpr (Columns > 1) {
    if (strip.columns - column < Columns) return dot_columns<Columns - 1>(strip, rows, column);
  }
  Vec sums[kTileRows][Columns] = {};
  const float* weights = strip.weights + column * strip.depth + strip.start;
  for (Int segment = 0; segment < strip.segments; ++segment, weights += strip.length) {
    const float* x[kTileRows];
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      x[r] = strip.rows[segment * kTileRows + (r < rows ? r : 0)];
    }
    auto add = [&](Int k, Int count) __attribute__((always_inline)) {
      Vec w[Columns];
      UNROLL for (int c = 0; c < Columns; ++c) w[c] = load(weights + c * strip.depth + k, count);
      UNROLL for (int r = 0; r < kTileRows; ++r) {
        const Vec value = in_register(load(x[r] + k, count));
        UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = fma(value, w[c], sums[r][c]);
      }
    };
    Int k = 0;
    for (; k + kLanes <= strip.length; k += kLanes) add(k, kLanes);
    if (k < strip.length) add(k, strip.length - k);
  }
  const Vec bias = strip.bias ? load(strip.bias + column, Columns) : Vec{};
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    if (r >= rows) break;
    const Int at = strip.offsets[r] + column;
    Vec total = totals_of(sums[r]) + bias;
    if (strip.accumulate) total += load(strip.y + at, Columns);
    if (strip.residual) total += load(strip.residual + at, Columns);
    store(strip.y + at, at_most(at_least(total, splat(strip.low)), splat(strip.high)), Columns);
  }
}

void multiply_by_dots(const Strip& strip, Int rows) {
  for (Int column = 0; column < strip.columns; column += kTileVectors) {
    dot_columns(strip, rows, column);
  }
}

}  // namespace
}  // namespace gpugraph
