// Sums of windows of images, weighted by row and by column, and their three gradients.
//
// All four sum the product of three of `pooled`, `pixels`, `downward` and `sideways` into the shape
// of the fourth. One thread makes each sum, so none needs atomics and every run rounds alike.
//
// Value   the element type
// WANTED  which of the four is the result, counted from 0
// LANES   channels per thread for the gradient of the pixels, which share the search for regions
#include "index.cuh"

struct Args {
  Value* pooled;    // [region, bin down, bin across, depth]
  Value* pixels;    // [image, row, column, channel]
  Value* downward;  // [region, bin down, row]
  Value* sideways;  // [region, bin across, column]
  const i64* spans;
  Index count, regions, channels;
  Divisor down, across, depth, height, width, groups;
};

using Sum = Wide<Value>;

struct Span {
  Index first, end;

  INLINE bool holds(Index at) const { return first <= at && at < end; }
};

struct Region {
  const Args& a;
  Index number;

  INLINE Span span(Index k) const {
    const i64* pair = a.spans + 2 * (number * (3 + a.down.value + a.across.value) + k);
    return {Index(pair[0]), Index(pair[1])};
  }
  INLINE Index image() const { return span(0).first; }
  INLINE bool holds(Index y, Index x) const { return span(1).holds(y) && span(2).holds(x); }
  INLINE Span rows(Index i) const { return span(3 + i); }
  INLINE Span columns(Index j) const { return span(3 + a.down.value + j); }

  INLINE Sum downward(Index i, Index y) const {
    return widen(a.downward[(number * a.down.value + i) * a.height.value + y]);
  }
  INLINE Sum sideways(Index j, Index x) const {
    return widen(a.sideways[(number * a.across.value + j) * a.width.value + x]);
  }
  INLINE Sum pooled(Index i, Index j, Index k) const {
    return widen(a.pooled[((number * a.down.value + i) * a.across.value + j) * a.depth.value + k]);
  }
  // Whether each bin has channels of its own.
  INLINE bool by_position() const { return a.depth.value != a.channels; }
  INLINE Sum pixel(Index i, Index j, Index k, Index y, Index x) const {
    const Index channel = by_position() ? (k * a.down.value + i) * a.across.value + j : k;
    const Index at = (image() * a.height.value + y) * a.width.value + x;
    return widen(a.pixels[at * a.channels + channel]);
  }
  INLINE Sum over_depth(Index i, Index j, Index y, Index x) const {
    Sum total = 0;
#pragma unroll 1
    for (Index k = 0; k < a.depth.value; ++k) total += pooled(i, j, k) * pixel(i, j, k, y, x);
    return total;
  }
};

INLINE Sum of_bin(const Args& a, Index n) {
  const Index k = a.depth.peel(n), j = a.across.peel(n), i = a.down.peel(n);
  const Region region{a, n};
  const Span rows = region.rows(i), columns = region.columns(j);
  Sum total = 0;
#pragma unroll 1
  for (Index y = rows.first; y < rows.end; ++y) {
    Sum row = 0;
#pragma unroll 2
    for (Index x = columns.first; x < columns.end; ++x)
      row += region.sideways(j, x) * region.pixel(i, j, k, y, x);
    total += region.downward(i, y) * row;
  }
  return total;
}

INLINE Sum of_row(const Args& a, Index n) {
  const Index y = a.height.peel(n), i = a.down.peel(n);
  const Region region{a, n};
  Sum total = 0;
  if (!region.rows(i).holds(y)) return total;
#pragma unroll 1
  for (Index j = 0; j < a.across.value; ++j) {
    const Span columns = region.columns(j);
#pragma unroll 1
    for (Index x = columns.first; x < columns.end; ++x)
      total += region.sideways(j, x) * region.over_depth(i, j, y, x);
  }
  return total;
}

INLINE Sum of_column(const Args& a, Index n) {
  const Index x = a.width.peel(n), j = a.across.peel(n);
  const Region region{a, n};
  Sum total = 0;
  if (!region.columns(j).holds(x)) return total;
#pragma unroll 1
  for (Index i = 0; i < a.down.value; ++i) {
    const Span rows = region.rows(i);
#pragma unroll 1
    for (Index y = rows.first; y < rows.end; ++y)
      total += region.downward(i, y) * region.over_depth(i, j, y, x);
  }
  return total;
}

INLINE Index first_region(const Args& a, Index image) {
  Index low = 0, high = a.regions;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (Region{a, middle}.image() < image) low = middle + 1;
    else high = middle;
  }
  return low;
}

INLINE void spread(const Args& a, Index n) {
  const Index group = a.groups.peel(n), pixel = n, x = a.width.peel(n), y = a.height.peel(n);
  const Index end = first_region(a, n + 1);
  Sum totals[LANES] = {};
#pragma unroll 1
  for (Region region{a, first_region(a, n)}; region.number < end; ++region.number) {
    if (!region.holds(y, x)) continue;
#pragma unroll 1
    for (Index i = 0; i < a.down.value; ++i) {
      if (!region.rows(i).holds(y)) continue;
#pragma unroll 1
      for (Index j = 0; j < a.across.value; ++j) {
        if (!region.columns(j).holds(x)) continue;
        const Sum weight = region.downward(i, y) * region.sideways(j, x);
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
          Index k = group + lane * a.groups.value;
          if (k >= a.channels) continue;
          if (region.by_position() && (a.across.peel(k) != j || a.down.peel(k) != i)) continue;
          totals[lane] += weight * region.pooled(i, j, k);
        }
      }
    }
  }
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    const Index channel = group + lane * a.groups.value;
    if (channel < a.channels) a.pixels[pixel * a.channels + channel] = convert<Value>(totals[lane]);
  }
}

// Without the second bound, the assembler spills a few registers to fit more blocks.
KERNEL __launch_bounds__(THREADS, 2) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number();
  if (thread >= a.count) return;
  if constexpr (WANTED == 0) a.pooled[thread] = convert<Value>(of_bin(a, thread));
  else if constexpr (WANTED == 1) spread(a, thread);
  else if constexpr (WANTED == 2) a.downward[thread] = convert<Value>(of_row(a, thread));
  else a.sideways[thread] = convert<Value>(of_column(a, thread));
}
