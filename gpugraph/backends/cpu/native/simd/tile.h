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
// In bytes. Zen 5 fetches skipped lines by itself, but Zen 4 stalls on them.
constexpr Int kFastestPace = 4 * kLine;

// Memory that is fetched a line at a time between products. It may lie past the end of an array.
struct Stream {
  std::uintptr_t next;
  Int pace;  // in bytes

  INLINE void request() { prefetch_to_l2(next), next += pace; }
  INLINE void request(Int count) {
    ROLLED for (Int i = 0; i < count; ++i) request();
  }
};

// Shares among `strips` the fetching of `depth` panel rows that lie `distance` floats ahead.
struct Prefetch {
  Int distance, share, pace;

  Prefetch(Int distance, Int depth, Int strips)
      : distance(distance),
        share(depth * kPanel / strips),
        pace(smaller(ceil_div(4 * kUnroll * kPanel / kRequests, strips), kFastestPace)) {}

  void assign(Strip& strip, Int index) const {
    strip.ahead = 4 * (distance + index * share);
    strip.pace = pace;
  }
};

// In an unrolled loop GCC moves sums among the registers, and spills some, if it may choose the
// instruction's form. In a rolled one it does better when left alone.
template <bool Unrolled>
INLINE Vec add_product(Vec x, Vec w, Vec sum) {
#ifdef GPUGRAPH_PAIRS
  return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w));
#else
#if defined(X86) && GPUGRAPH_LANES > 4
  if constexpr (Unrolled) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
#endif
  return fma(x, w, sum);
#endif
}

// The sums of `Rows` rows by `Vectors` vectors, in registers. The last vector has `tail` lanes.
template <int Rows, int Vectors>
struct Sums {
  static constexpr Int kWidth = Vectors * kLanes;
  Vec sums[Rows][Vectors];
  const Int tail;

  INLINE Sums(const float* bias, Int column, Int tail) : tail(tail) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec start = bias ? load(bias + column + v * kLanes, lanes(v)) : Vec{};
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = start;
    }
  }

  INLINE Int lanes(int v) const { return v == Vectors - 1 ? tail : kLanes; }

  // `x(r, k)` is an element of a row.
  template <bool Unrolled = false, class Element>
  INLINE void add_step(Element x, Int k, const float* weights) {
    Vec w[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load(weights + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x(r, k));
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = add_product<Unrolled>(factor, w[v], sums[r][v]);
      }
    }
  }

  // Moves `weights` past those used, and `stream` along.
  template <class Element>
  INLINE void add_products(Element x, Int length, const float*& weights, Stream& stream) {
    Int k = 0;
    for (; k + kUnroll <= length; k += kUnroll, weights += kUnroll * kWidth) {
      UNROLL for (int u = 0; u < kUnroll; ++u) {
        if (u % (kUnroll / kRequests) == 0) stream.request();
        add_step<true>(x, k + u, weights + u * kWidth);
      }
    }
    ROLLED for (; k < length; ++k, weights += kWidth) add_step(x, k, weights);
  }

  // In these, row `r` lies at `offset(r)`.

  // A result that is not in the cache would stall every store at the end.
  template <class Offset>
  static INLINE void fetch(const float* y, Offset offset) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const float* row = opaque(y + offset(r));
      UNROLL for (Int at = 0; at < kWidth; at += kLine) __builtin_prefetch(row + at);
    }
  }

  template <class Offset>
  INLINE void add(const float* x, Offset offset) {
    each(x, offset, [](Vec& sum, const float* at, Int count) { sum += load(at, count); });
  }

  template <class Offset>
  INLINE void clamp_into(float* y, Offset offset, float low, float high) {
    if (low != -kInfinity) map([limit = splat(low)](Vec x) { return at_least(x, limit); });
    if (high != kInfinity) map([limit = splat(high)](Vec x) { return at_most(x, limit); });
    each(y, offset, [](Vec& sum, float* at, Int count) { store(at, sum, count); });
  }

 private:
  template <class Map>
  INLINE void map(Map function) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = function(sums[r][v]);
    }
  }

  template <class Float, class Offset, class Visit>
  INLINE void each(Float* start, Offset offset, Visit visit) {
    auto all = [&](Int last) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        Float* row = opaque(start + offset(r));
        UNROLL for (int v = 0; v < Vectors; ++v) {
          visit(sums[r][v], row + v * kLanes, v == Vectors - 1 ? last : kLanes);
        }
      }
    };
    tail >= kLanes ? all(kLanes) : all(tail);
  }
};

// Columns [first, end) of a strip, in panels that are `Vectors` wide.
template <int Rows, int Vectors>
NOINLINE void multiply_panels(const Strip& strip, Int first, Int end) {
  using Block = Sums<Rows, Vectors>;
  auto offset = [&](int r) { return strip.offsets[r]; };
  for (Int column = first; column < end; column += Block::kWidth) {
    const float* weights = strip.weights + column * strip.depth + strip.start * Block::kWidth;
    Stream stream{address(weights) + strip.ahead, strip.pace};
    if (strip.residual) Block::fetch(strip.residual + column, offset);
    Block::fetch(strip.y + column, offset);

    Block tile(strip.bias, column, end - column - (Vectors - 1) * kLanes);
    const float* const* table = strip.rows;
    const float* const* table_end = table + strip.segments * kTileRows;
    do {
      const float* rows[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) rows[r] = table[r];
      tile.add_products([&](int r, Int k) { return rows[r][k]; }, strip.length, weights, stream);
    } while ((table += kTileRows) != table_end);

    if (strip.accumulate) tile.add(strip.y + column, offset);
    if (strip.residual) tile.add(strip.residual + column, offset);
    tile.clamp_into(strip.y + column, offset, strip.low, strip.high);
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

void multiply(const Strip& strip, Int rows) {
  const Int rest = strip.columns % kPanel, whole = strip.columns - rest;
  if (whole) multiply_sized(strip, rows, kTileVectors, 0, whole);
  if (rest) multiply_sized(strip, rows, ceil_div(rest, kLanes), whole, strip.columns);
}

// Rows are shared evenly among strips, since one or two rows cannot keep the multipliers busy.
struct EvenStrips {
  Int count, height, taller;
  explicit EvenStrips(Int rows)
      : count(ceil_div(rows, kTileRows)), height(rows / count), taller(rows % count) {}
  // How many, at the start, have kTileRows rows.
  Int full() const { return height == kTileRows ? count : height == kTileRows - 1 ? taller : 0; }
  Int rows(Int index) const { return height + (index < taller); }
};

}  // namespace
}  // namespace gpugraph
