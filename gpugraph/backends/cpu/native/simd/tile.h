// The innermost matrix product: a few rows, read through pointers, by panels of packed weights.
#pragma once

#include "epilogue.h"

namespace gpugraph {
namespace {

// A strip is up to kTileRows rows by any number of columns, which are walked a panel at a time.
struct Strip {
  const float* const* rows;  // [segment][kTileRows]; each points at `length` floats
  Int segments, length;

  const float* weights;  // the first panel
  Int depth, start;      // the rows of a panel, and the first to use
  Int columns;

  float* y;
  Int offsets[kTileRows];  // of each row in `y` and `residual`
  const float *bias, *residual;
  bool accumulate;  // add what `y` holds
  float low, high;

  // Weights are often too large for any cache. Each strip fetches its share of those that come
  // next: from `ahead` bytes past the ones it reads, moving by `pace` bytes for each request.
  Int ahead, pace;
};

constexpr int kUnroll = 4;
constexpr int kRequests = kPanel > kLine ? 4 : 2;  // prefetches in kUnroll steps

// Shares among `strips` the fetching of `depth` panel rows that lie `distance` floats ahead.
struct Prefetch {
  Int distance, share, pace;

  Prefetch(Int distance, Int depth, Int strips)
      : distance(distance),
        share(depth * kPanel / strips),
        pace(smaller(ceil_div(4 * kUnroll * kPanel / kRequests, strips), 4 * kLine)) {}

  void assign(Strip& strip, Int index) const {
    strip.ahead = 4 * (distance + index * share);
    strip.pace = pace;
  }
};

INLINE Vec add_product(Vec x, Vec w, Vec sum) {
#ifdef GPUGRAPH_PAIRS
  return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w));
#else
  return fma(x, w, sum);
#endif
}

template <int Rows, int Vectors>
INLINE void multiply_step(Vec (&sums)[Rows][Vectors], const float* const (&rows)[Rows], Int k,
                          const float* weights) {
  Vec w[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load(weights + v * kLanes);
  UNROLL for (int r = 0; r < Rows; ++r) {
    Vec x = splat(rows[r][k]);
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = add_product(x, w[v], sums[r][v]);
  }
}

template <int Rows, int Vectors, class Map>
INLINE void for_each_sum(Vec (&sums)[Rows][Vectors], Map map) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) map(sums[r][v], r, v * kLanes);
  }
}

// Columns [first, end) of a strip, in panels that are `Vectors` wide.
template <int Rows, int Vectors>
NOINLINE void multiply_panels(const Strip& strip, Int first, Int end) {
  constexpr Int kWidth = Vectors * kLanes;
  for (Int column = first; column < end; column += kWidth) {
    const float* weights = strip.weights + column * strip.depth + strip.start * kWidth;
    std::uintptr_t upcoming = reinterpret_cast<std::uintptr_t>(weights) + strip.ahead;
    const Int pace = strip.pace, length = strip.length;

    if (strip.residual) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (Int at = 0; at < kWidth; at += kLine) {
          __builtin_prefetch(strip.residual + column + strip.offsets[r] + at);
        }
      }
    }

    // A result that is not in the cache would stall every store at the end.
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (Int at = 0; at < kWidth; at += kLine) {
        __builtin_prefetch(strip.y + column + strip.offsets[r] + at, 1);
      }
    }

    Vec sums[Rows][Vectors];
    if (const float* bias = strip.bias) {
      for_each_sum(sums, [&](Vec& sum, int, Int at) { sum = load(bias + column + at); });
    } else {
      for_each_sum(sums, [](Vec& sum, int, Int) { sum = Vec{}; });
    }

    const float* const* table = strip.rows;
    const float* const* table_end = table + strip.segments * kTileRows;
    do {
      const float* rows[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) rows[r] = table[r];
      Int k = 0;
      for (; k + kUnroll <= length; k += kUnroll, weights += kUnroll * kWidth) {
        UNROLL for (int u = 0; u < kUnroll; ++u) {
          if (u % (kUnroll / kRequests) == 0) prefetch_to_l2(upcoming), upcoming += pace;
          multiply_step(sums, rows, k + u, weights + u * kWidth);
        }
      }
      ROLLED for (; k < length; ++k, weights += kWidth) {
        multiply_step(sums, rows, k, weights);
      }
    } while ((table += kTileRows) != table_end);

    float* y = strip.y + column;
    const Int* offsets = strip.offsets;
    if (strip.accumulate) {
      for_each_sum(sums, [&](Vec& sum, int r, Int at) { sum += load(y + offsets[r] + at); });
    }
    if (strip.residual) {
      const float* residual = strip.residual + column;
      for_each_sum(sums, [&](Vec& sum, int r, Int at) { sum += load(residual + offsets[r] + at); });
    }
    if (strip.low != -kInfinity) {
      Vec low = splat(strip.low);
      for_each_sum(sums, [&](Vec& sum, int, Int) { sum = at_least(sum, low); });
    }
    if (strip.high != kInfinity) {
      Vec high = splat(strip.high);
      for_each_sum(sums, [&](Vec& sum, int, Int) { sum = at_most(sum, high); });
    }
    for_each_sum(sums, [&](Vec& sum, int r, Int at) { store(y + offsets[r] + at, sum); });
  }
}

template <int Rows = kTileRows, int Vectors = kTileVectors>
INLINE void multiply_sized(const Strip& strip, Int rows, Int vectors, Int first, Int end) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_sized<Rows - 1, Vectors>(strip, rows, vectors, first, end);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return multiply_sized<Rows, Vectors - 1>(strip, rows, vectors, first, end);
    }
  }
  multiply_panels<Rows, Vectors>(strip, first, end);
}

// A last panel that ends within a vector goes through a buffer.
NOINLINE void multiply_ragged(const Strip& strip, Int rows, Int first) {
  const Int count = strip.columns - first, vectors = ceil_div(count, kLanes);
  float buffer[kTileRows * kPanel];
  Strip plain = strip;
  plain.weights += first * strip.depth;
  plain.y = buffer;
  for (Int r = 0; r < kTileRows; ++r) plain.offsets[r] = r * kPanel;
  plain.bias = plain.residual = nullptr;
  plain.accumulate = false;
  plain.low = -kInfinity, plain.high = kInfinity;
  multiply_sized(plain, rows, vectors, 0, vectors * kLanes);

  const Epilogue epilogue{strip.bias, strip.residual, strip.low, strip.high, {}, {}};
  for (Int r = 0; r < rows; ++r) {
    for (Int i = 0; i < count; i += kLanes) {
      const Int offset = strip.offsets[r] + first + i;
      Vec sum = load(buffer + r * kPanel + i);
      if (strip.accumulate) sum += load(strip.y + offset, count - i);
      store(strip.y + offset, finish(epilogue, sum, first + i, offset, count - i), count - i);
    }
  }
}

void multiply(const Strip& strip, Int rows) {
  const Int rest = strip.columns % kPanel, whole = strip.columns - rest;
  if (whole) multiply_sized(strip, rows, kTileVectors, 0, whole);
  if (rest % kLanes) {
    multiply_ragged(strip, rows, whole);
  } else if (rest) {
    multiply_sized(strip, rows, rest / kLanes, whole, strip.columns);
  }
}

// Rows are shared evenly among strips, since one or two rows cannot keep the multipliers busy.
struct EvenStrips {
  Int count, height, taller;
  explicit EvenStrips(Int rows)
      : count(ceil_div(rows, kTileRows)), height(rows / count), taller(rows % count) {}
  Int rows(Int index) const { return height + (index < taller); }
};

}  // namespace
}  // namespace gpugraph
