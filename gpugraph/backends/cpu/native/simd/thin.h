// A matmul of so few rows that packing the right operand would cost more than the product.
#pragma once

#include "epilogue.h"

namespace gpugraph {
namespace {

// sums += a[0, Count) times `Count` rows of b.
template <int Count>
INLINE void add_scaled_rows(const float* a, const float* b, Int b_row, Int columns, float* sums) {
  Vec factors[Count];
  UNROLL for (int k = 0; k < Count; ++k) factors[k] = splat(a[k]);
  for (Int j = 0; j < columns; j += kLanes) {
    Vec sum = load(sums + j);
    UNROLL for (int k = 0; k < Count; ++k) {
      sum = fma(factors[k], load(b + k * b_row + j, columns - j), sum);
    }
    store(sums + j, sum);
  }
}

float dot(const float* a, const float* b, Int count) {
  Vec sums[4] = {};
  Int k = 0;
  for (; k + 4 * kLanes <= count; k += 4 * kLanes) {
    UNROLL for (int v = 0; v < 4; ++v) {
      sums[v] = fma(load(a + k + v * kLanes), load(b + k + v * kLanes), sums[v]);
    }
  }
  for (; k < count; k += kLanes) {
    sums[0] = fma(load(a + k, count - k), load(b + k, count - k), sums[0]);
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void thin_matmul(const ThinMatmul& job, Int task) {
  const Int blocks = ceil_div(job.columns, kThinColumns);
  const Int batch = task / blocks, first = task % blocks * kThinColumns;
  const Int columns = smaller(kThinColumns, job.columns - first), padded = round_up(columns, kLanes);
  const float* a = job.a + batch * job.a_batch;
  const float* b = job.b + batch * job.b_batch + first * job.b_column;

  // Long sums go in passes, so that rounding errors do not pile up.
  double totals[kThinRows][kThinColumns];
  float sums[kThinRows][kThinColumns];
  for (Int r = 0; r < job.rows; ++r) __builtin_memset(totals[r], 0, padded * sizeof(double));
  for (Int start = 0; start < job.depth; start += kMaxDepth) {
    const Int end = smaller(start + kMaxDepth, job.depth);
    for (Int r = 0; r < job.rows; ++r) __builtin_memset(sums[r], 0, padded * sizeof(float));
    if (job.b_row == 1) {
      for (Int j = 0; j < columns; ++j) {
        for (Int r = 0; r < job.rows; ++r) {
          sums[r][j] = dot(a + r * job.a_row + start, b + j * job.b_column + start, end - start);
        }
      }
    } else {
      for (Int k = start; k < end; k += end - k >= 8 ? 8 : 1) {
        for (Int r = 0; r < job.rows; ++r) {
          const float *factors = a + r * job.a_row + k, *rows = b + k * job.b_row;
          end - k >= 8 ? add_scaled_rows<8>(factors, rows, job.b_row, columns, sums[r])
                       : add_scaled_rows<1>(factors, rows, job.b_row, columns, sums[r]);
        }
      }
    }
    for (Int r = 0; r < job.rows; ++r) {
      for (Int j = 0; j < padded; ++j) totals[r][j] += sums[r][j];
    }
  }

  for (Int r = 0; r < job.rows; ++r) {
    for (Int j = 0; j < padded; ++j) sums[r][j] = float(totals[r][j]);
    const Int offset = batch * job.y_batch + r * job.y_row + first;
    for (Int j = 0; j < columns; j += kLanes) {
      Vec result = finish(job.epilogue, load(sums[r] + j), first + j, offset + j, columns - j);
      store(job.y + offset + j, result, columns - j);
    }
    activate(job.epilogue, job.y + offset, columns);
  }
}

}  // namespace
}  // namespace gpugraph
