// Strip after strip of evenly spaced rows, by weights that stay in the cache. With a shallow sum,
// setting each strip up alone would cost as much as its products.
#pragma once

#include "tile.h"

namespace gpugraph {
namespace {

// Takes the place of a Strip's `rows` and `offsets`, for a sum that is done in one pass.
struct Sweep {
  const float* x;     // the first row
  const Int* shifts;  // of each segment in a row
  Int offset;         // of the first row in `y` and `residual`
  Int x_step, y_step;
  Int rows;  // in whole strips
};

// Rows [row, end_row) by columns [first, end).
template <int Rows, int Vectors>
NOINLINE void multiply_rows(const Strip& strip, const Sweep& sweep, Int row, Int end_row, Int first,
                            Int end) {
  using Block = Sums<Rows, Vectors>;
  const Int x_step = sweep.x_step, y_step = sweep.y_step;
  auto offset = [&](int r) { return r * y_step; };

  // With no weights to fetch, each strip fetches the next one's inputs and residual: the larger
  // between its products, and the other at once.
  const bool of_residual = strip.residual && strip.columns > strip.depth;
  const std::uintptr_t upcoming = of_residual ? address(strip.residual, sweep.offset)
                                              : address(sweep.x, sweep.shifts[strip.segments - 1]);
  const Int row_bytes = 4 * (of_residual ? y_step : x_step);
  const Int requests = ceil_div(end - first, Block::kWidth) * strip.depth * kRequests / kUnroll;
  const Int pace = smaller(ceil_div(Rows * row_bytes, larger(requests, 1)), kFastestPace);

  for (; row < end_row; row += Rows) {
    Stream stream{upcoming + (row + Rows) * row_bytes, pace};
    if (of_residual && strip.segments == 1) {
      Stream inputs{address(sweep.x, (row + Rows) * x_step), 4 * kLine};
      inputs.request(ceil_div(Rows * strip.depth, kLine));
    }
    for (Int column = first; column < end; column += Block::kWidth) {
      const float* weights = strip.weights + column * strip.depth;
      const Int corner = sweep.offset + row * y_step + column;
      Block::fetch(strip.y + corner, offset);

      Block tile(strip.bias, column, end - column - (Vectors - 1) * kLanes);
      Int segment = 0;
      do {
        // There are registers for the pointers of one strip, so a second shares them.
        const float* rows[kTileRows] = {sweep.x + (row * x_step + sweep.shifts[segment])};
        UNROLL for (int r = 1; r < kTileRows; ++r) rows[r] = opaque(rows[r - 1] + x_step);
        auto x = [&](int r, Int k) {
          return rows[r % kTileRows][k + (r - r % kTileRows) * x_step];
        };
        tile.add_products(x, strip.length, weights, stream);
      } while (++segment < strip.segments);

      if (strip.residual) tile.add(strip.residual + corner, offset);
      tile.clamp_into(strip.y + corner, offset, *opaque(&strip.low), *opaque(&strip.high));
    }
  }
}

// The last panel, which starts at column `first` and is not whole.
template <int Vectors = kTileVectors>
INLINE void multiply_rest(const Strip& strip, const Sweep& sweep, Int first) {
  Int done = 0;
  if constexpr (Vectors > 1) {
    if (strip.columns - first <= (Vectors - 1) * kLanes) {
      return multiply_rest<Vectors - 1>(strip, sweep, first);
    }
  } else {
    // The sums of one strip are too few to hide the latency of the multipliers.
    done = sweep.rows - sweep.rows % (2 * kTileRows);
    if (done) multiply_rows<2 * kTileRows, 1>(strip, sweep, 0, done, first, strip.columns);
  }
  if (done < sweep.rows) {
    multiply_rows<kTileRows, Vectors>(strip, sweep, done, sweep.rows, first, strip.columns);
  }
}

// Rows [row, end_row) of a sweep, and as many that lie `x_twin` and `y_twin` further on.
template <int Rows, int Vectors>
NOINLINE void multiply_twin_rows(const Strip& strip, const Sweep& sweep, Int x_twin, Int y_twin,
                                 Int row, Int end_row) {
  const Int x_step = sweep.x_step, y_step = sweep.y_step;
  auto offset = [&](int r) { return r % Rows * y_step + r / Rows * y_twin; };
  for (; row < end_row; row += Rows) {
    const float* weights = strip.weights;
    Sums<2 * Rows, Vectors> tile(strip.bias, 0, strip.columns - (Vectors - 1) * kLanes);
    Int segment = 0;
    do {
      const float* rows[Rows] = {sweep.x + (row * x_step + sweep.shifts[segment])};
      UNROLL for (int r = 1; r < Rows; ++r) rows[r] = opaque(rows[r - 1] + x_step);
      Int near = 0, far = x_twin;
      auto x = [&](int r, Int) { return rows[r % Rows][r < Rows ? near : far]; };
      ROLLED for (; near < strip.length; ++near, ++far, weights += Vectors * kLanes) {
        tile.add_step(x, near, weights);
      }
    } while (++segment < strip.segments);
    const Int corner = sweep.offset + row * y_step;
    if (strip.residual) tile.add(strip.residual + corner, offset);
    tile.clamp_into(strip.y + corner, offset, *opaque(&strip.low), *opaque(&strip.high));
  }
}

// Two whole rows of an image, of any length, by at most half a panel. Side by side they have enough
// sums to keep the multipliers busy.
template <int Vectors, int Rows = kTileRows>
INLINE void multiply_twins(const Strip& strip, const Sweep& sweep, Int x_twin, Int y_twin,
                           Int row = 0) {
  // As many strips of this height as leave a whole number of the next lower.
  const Int left = sweep.rows - row, strips = ceil_div(left, Rows);
  const Int end = row + larger(left - strips * (Rows - 1), 0) * Rows;
  if (end > row) multiply_twin_rows<Rows, Vectors>(strip, sweep, x_twin, y_twin, row, end);
  if constexpr (Rows > 1) {
    if (end < sweep.rows) multiply_twins<Vectors, Rows - 1>(strip, sweep, x_twin, y_twin, end);
  }
}

void multiply(const Strip& strip, const Sweep& sweep) {
  const Int whole = strip.columns / kPanel * kPanel;
  if (whole) multiply_rows<kTileRows, kTileVectors>(strip, sweep, 0, sweep.rows, 0, whole);
  if (whole < strip.columns) multiply_rest(strip, sweep, whole);
}

}  // namespace
}  // namespace gpugraph
