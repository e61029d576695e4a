// Depthwise 3x3 convolution. A vector of channels keeps its nine weights in registers and slides
// along a few rows, so that it loads each of their pixels once.
#pragma once

#include "epilogue.h"

namespace gpugraph {
namespace {

// Given at least a vector of channels.
INLINE bool slides(const Depthwise& job) {
  const Window& w = job.window;
  return w.height == 3 && w.width == 3 && w.dilation_y == 1 && w.dilation_x == 1 &&
         w.stride_y == w.stride_x && w.stride_x <= 2 && !job.epilogue.residual && job.group == 1;
}

// Rows [top, top + Rows) of image `n`. `zeros` holds a pixel of them.
template <int Stride, int Rows>
NOINLINE void slide(const Depthwise& job, Int n, Int top, const float* zeros) {
  constexpr int kLines = (Rows - 1) * Stride + 3;
  const Image x = job.x, y = job.y;
  const Vec low = splat(job.epilogue.low), high = splat(job.epilogue.high);
  const float* lines[kLines];
  Int steps[kLines];
  for (int i = 0; i < kLines; ++i) {
    const Int row = top * Stride - job.window.top + i;
    lines[i] = inside(row, x.height) ? pixel(x, n, row, larger(-job.window.left, 0)) : zeros;
    steps[i] = inside(row, x.height) ? x.pixel_stride : 0;
  }

  for (Int next = 0; next < y.channels; next += kLanes) {
    const Int c = smaller(next, y.channels - kLanes);  // the last vector overlaps the one before it
    const Vec bias = job.epilogue.bias ? load(job.epilogue.bias + c) : Vec{};
    Vec w[9], column[kLines];
    UNROLL for (int tap = 0; tap < 9; ++tap) w[tap] = load(job.weights + tap * y.channels + c);
    const float* from[kLines];
    UNROLL for (int i = 0; i < kLines; ++i) from[i] = lines[i] + c;

    Int at = -job.window.left;
    auto advance = [&]() __attribute__((always_inline)) {
      if (__builtin_expect(inside(at++, x.width), 1)) {
        UNROLL for (int i = 0; i < kLines; ++i) column[i] = load(from[i]), from[i] += steps[i];
      } else {
        UNROLL for (int i = 0; i < kLines; ++i) column[i] = Vec{};
      }
    };
    // Adds the present column, as column `j` of the window of row `r`.
    auto add = [&](Vec sum, int r, int j) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < 3; ++i) sum = fma(column[r * Stride + i], w[3 * i + j], sum);
      return sum;
    };
    // The sums of windows that have had one of their columns, and two.
    Vec one[Rows], two[Rows];
    auto begin = [&]() __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) one[r] = add(bias, r, 0);
    };
    auto go_on = [&]() __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) two[r] = add(one[r], r, 1);
    };

    advance(), begin();
    if (Stride == 1) advance(), go_on(), begin();
    float* to = pixel(y, n, top, 0) + c;
    for (Int remaining = y.width;; to += y.pixel_stride) {
      if (Stride == 2) advance(), go_on();
      advance();
      UNROLL for (int r = 0; r < Rows; ++r) {
        store(to + r * y.row_stride, at_most(at_least(add(two[r], r, 2), low), high));
      }
      if (--remaining == 0) break;
      if (Stride == 1) go_on();
      begin();
    }
  }
}

template <int Stride, int Most>
INLINE void slide_sized(Int rows, const Depthwise& job, Int n, Int top, const float* zeros) {
  if constexpr (Most > 1) {
    if (rows < Most) return slide_sized<Stride, Most - 1>(rows, job, n, top, zeros);
  }
  slide<Stride, Most>(job, n, top, zeros);
}

template <int Stride>
void slide_band(const Depthwise& job, Int n, Int top, Int rows, const float* zeros) {
  constexpr int kMost = kTileVectors / Stride;  // as many as there are registers for
  for (Int parts = ceil_div(rows, kMost); parts > 0; --parts) {
    const Int taken = ceil_div(rows, parts);
    slide_sized<Stride, kMost>(taken, job, n, top, zeros);
    top += taken, rows -= taken;
  }
}

}  // namespace
}  // namespace gpugraph
