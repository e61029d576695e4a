// Pooling, and sums with double-precision totals.
#pragma once

#include "functions.h"

namespace gpugraph {
namespace {

// `count` lanes of each of `Vectors` vectors, which lie `x_step` and `y_step` apart, over a window
// that has been cut to the image.
template <bool Max, int Vectors>
INLINE void pool_channels(const Image& x, const float* corner, Int height, Int width, float divisor,
                          float* y, Int count, Int x_step = kLanes, Int y_step = kLanes) {
  Vec totals[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) totals[v] = splat(Max ? -kInfinity : 0);
  for (Int i = 0; i < height; ++i) {
    // Summing each row apart keeps the rounding small in a window as large as the image.
    Vec sums[Vectors] = {};
    for (Int j = 0; j < width; ++j) {
      const float* from = corner + i * x.row_stride + j * x.pixel_stride;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec value = load(from + v * x_step, count);
        Max ? totals[v] = math::maximum(totals[v], value) : sums[v] += value;
      }
    }
    UNROLL for (int v = 0; v < (Max ? 0 : Vectors); ++v) totals[v] += sums[v];
  }
  UNROLL for (int v = 0; v < Vectors; ++v) {
    store(y + v * y_step, Max ? totals[v] : totals[v] / divisor, count);
  }
}

template <bool Max>
void pool_row(const Pool& job, Int n, Int row) {
  const Image x = job.x;
  const Window& window = job.window;
  const Int top = row * window.stride_y - window.top, first_row = larger(top, 0);
  const Int height = larger(smaller(top + window.height, x.height) - first_row, 0);
  for (Int column = 0; column < job.y.width; ++column) {
    const Int left = column * window.stride_x - window.left, first_column = larger(left, 0);
    const Int width = larger(smaller(left + window.width, x.width) - first_column, 0);
    const float divisor =
        float(job.how == Pooling::average ? window.height * window.width : height * width);
    const float* corner = height && width ? pixel(x, n, first_row, first_column) : x.data;
    float* y = pixel(job.y, n, row, column);
    Int c = 0;
    // With few channels, neighbouring pixels share the loops over the window.
    const Int step = window.stride_x;
    if (x.channels < 4 * kLanes && height && left >= 0 && column + 4 <= job.y.width &&
        left + 3 * step + window.width <= x.width) {
      for (; c < x.channels; c += kLanes) {
        pool_channels<Max, 4>(x, corner + c, height, width, divisor, y + c, x.channels - c,
                              step * x.pixel_stride, job.y.pixel_stride);
      }
      column += 3;
    }
    for (; c + 4 * kLanes <= x.channels; c += 4 * kLanes) {
      pool_channels<Max, 4>(x, corner + c, height, width, divisor, y + c, kLanes);
    }
    for (; c < x.channels; c += kLanes) {
      pool_channels<Max, 1>(x, corner + c, height, width, divisor, y + c, x.channels - c);
    }
  }
}

void pool(const Pool& job, Int task) {
  const Int n = task / job.y.height, row = task % job.y.height;
  job.how == Pooling::max ? pool_row<true>(job, n, row) : pool_row<false>(job, n, row);
}

INLINE Vec better(Vec a, Vec b, bool largest) {
  return largest ? math::maximum(a, b) : math::minimum(a, b);
}

template <bool Largest>
INLINE float extreme_of(const float* x, Int count) {
  // The last vectors may overlap the ones before them, and spare lanes repeat the first element.
  Vec even = lane_numbers() < std::int32_t(smaller(count, kLanes))
                 ? load(x + larger(count - kLanes, 0), count)
                 : splat(x[0]);
  Vec odd = count > kLanes ? load(x + larger(count - 2 * kLanes, 0)) : even;
  for (Int i = 0; i + 2 * kLanes < count; i += 2 * kLanes) {
    even = better(even, load(x + i), Largest);
    odd = better(odd, load(x + i + kLanes), Largest);
  }
  even = better(even, odd, Largest);
  UNROLL for (int apart = kLanes / 2; apart; apart /= 2) {
    even = better(even, permuted(even, lane_numbers() ^ apart), Largest);
  }
  return even[0];
}

float extreme(const float* x, Int count, bool largest) {
  return largest ? extreme_of<true>(x, count) : extreme_of<false>(x, count);
}

// Improves on what `out` holds.
void extreme_rows(const float* x, Int rows, Int stride, Int columns, bool largest, float* out) {
  const Int together = columns < kLine ? 256 : 4;
  for (Int first = 0; first < rows; first += together) {
    for (Int j = 0; j < columns; j += kLanes) {
      const Int count = columns - j;
      Vec best = load(out + j, count);
      for (Int r = first; r < smaller(first + together, rows); ++r) {
        best = better(best, load(x + r * stride + j, count), largest);
      }
      store(out + j, best, count);
    }
  }
}

void add_to(const float* x, Int count, float* totals) {
  for (Int j = 0; j < count; j += kLanes) {
    store(totals + j, load(totals + j, count - j) + load(x + j, count - j), count - j);
  }
}

// Up to a vector of dense lines. Squares are transposed, so that each line has a lane.
void running_sums(const float* x, Int lines, Int length, float* out) {
  typedef double Totals __attribute__((vector_size(8 * kLanes)));
  Totals totals = -Totals{};
  for (Int j = 0; j < length; j += kLanes) {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) {
      square[i] = load(x + smaller(i, lines - 1) * length + j, length - j);
    }
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      totals += __builtin_convertvector(square[i], Totals);
      square[i] = __builtin_convertvector(totals, Vec);
    }
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      store(out + smaller(i, lines - 1) * length + j, square[i], length - j);
    }
  }
}

// The compiler vectorises the plain loops of the two sums below.

double sum(const float* x, Int count) {
  constexpr Int kWays = 2 * kLanes;
  double total = 0;
  Int i = 0;
  if (count >= kWays) {
    double totals[kWays] = {};
    for (; i + kWays <= count; i += kWays) {
      ROLLED for (Int j = 0; j < kWays; ++j) totals[j] += x[i + j];
    }
    for (double part : totals) total += part;
  }
  for (; i < count; ++i) total += x[i];
  return total;
}

void add_rows(const float* x, Int rows, Int stride, Int columns, double* __restrict totals) {
  Int r = 0;
  for (; r + 4 <= rows; r += 4) {
    const float *a = x + r * stride, *b = a + stride, *c = b + stride, *d = c + stride;
    for (Int j = 0; j < columns; ++j) totals[j] += (double(a[j]) + b[j]) + (double(c[j]) + d[j]);
  }
  for (; r < rows; ++r) {
    for (Int j = 0; j < columns; ++j) totals[j] += x[r * stride + j];
  }
}

}  // namespace
}  // namespace gpugraph
