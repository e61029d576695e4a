// Searches for extremes, and weighted sums over the bins of regions.
#pragma once

#include "functions.h"

namespace gpugraph {
namespace {

// `count` lanes of each of `Vectors` vectors. Minima are the maxima of the negated values. Each
// lane of `found` gets the `label(pixel, vector)` of its extreme.
template <int Vectors, class Label>
INLINE void find_extremes(const Search& job, const float* x, Int count, Vec* found, Label label) {
  const std::uint32_t sign = job.smallest ? math::kSignBit : 0;
  Vec best[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) best[v] = splat(-kInfinity), found[v] = label(0, v);
  for (Int i = 0; i < job.rows; ++i) {
    for (Int at = i * job.width, end = at + job.columns; at < end; ++at) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec value = Vec(Bits(load(x + at * job.stride + v * kLanes, count)) ^ sign);
        // A NaN beats every number, and nothing beats a NaN.
        const Vec rival = best[v] == best[v] ? value : splat(-kInfinity);
        const Vec bar = best[v] == best[v] ? best[v] : splat(kInfinity);
        const Vec own = label(at, v);
        found[v] = rival <= bar ? found[v] : own;
        best[v] = rival <= bar ? best[v] : value;
      }
    }
  }
}

template <int Vectors>
INLINE void search_channels(const Search& job, const float* x, std::int64_t* out, Int count) {
  Vec found[Vectors];
  find_extremes<Vectors>(job, x, count, found,
                         [](Int at, int) { return Vec(Integers{} + std::int32_t(at)); });
  const Int first = job.first;
  UNROLL for (int v = 0; v < Vectors; ++v) {
    std::int32_t lanes[kLanes];
    __builtin_memcpy(lanes, &found[v], sizeof lanes);
    for (Int k = 0; k < smaller(count, kLanes); ++k) out[v * kLanes + k] = first + lanes[k];
  }
}

void pool_pick(const PoolPick& job, Int task) {
  const Image x = job.x, values = job.values, y = job.y;
  const Window w = job.window;
  const Int n = task / y.height, row = task % y.height, start = row * w.stride_y - w.top;
  const Int top = larger(start, 0), rows = smaller(start + w.height, x.height) - top;
  for (Int column = 0; column < y.width; ++column) {
    const Int at = column * w.stride_x - w.left, left = larger(at, 0);
    const Int columns = smaller(at + w.width, x.width) - left;
    const Search window{x.pixel_stride, rows, columns, x.width, 0, false};
    for (Int c = 0; c < x.channels; c += kLanes) {
      const Int count = x.channels - c;
      Vec found{};
      if (rows > 0 && columns > 0) {
        const float* corner = pixel(values, n, top, left);
        find_extremes<1>(window, pixel(x, n, top, left) + c, count, &found, [&](Int k, int) {
          const float* own = corner + k * values.pixel_stride;
          return job.shared ? splat(*own) : load(own + c, count);
        });
      }
      store(pixel(y, n, row, column) + c, found, count);
    }
  }
}

void search(const Search& job, const float* x, Int channels, std::int64_t* out) {
  Int c = 0;
  for (; c + 4 * kLanes <= channels; c += 4 * kLanes) {
    search_channels<4>(job, x + c, out + c, kLanes);
  }
  for (; c < channels; c += kLanes) search_channels<1>(job, x + c, out + c, channels - c);
}

Int first_above(const float* x, Int count, float limit) {
  Int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    Vec most = math::maximum(math::maximum(load(x + i), load(x + i + kLanes)),
                             math::maximum(load(x + i + 2 * kLanes), load(x + i + 3 * kLanes)));
    const Integers above = most <= limit ? Integers{} : Integers{} + 1;
    std::int32_t any = 0;
    for (Int k = 0; k < kLanes; ++k) any |= above[k];
    if (any) break;
  }
  while (i < count && x[i] <= limit) ++i;
  return i;
}

// `Vectors` vectors of `count` adjacent channels or, if that is 0, one channel.
template <int Vectors>
struct Channels {
  Int count;
  INLINE Vec get(const float* from, int v) const { return load(from + v * kLanes, count); }
  INLINE void put(float* to, int v, Vec x) const { store(to + v * kLanes, x, count); }
  static INLINE float total(Vec x) { return sum_lanes(x); }
  static INLINE Vec add(Vec sum, Vec x, float weight) { return fma(x, weight, sum); }
  static constexpr int kCount = Vectors;
};
template <>
struct Channels<0> {
  INLINE float get(const float* from, int) const { return *from; }
  INLINE void put(float* to, int, float x) const { *to = x; }
  static INLINE float total(float x) { return x; }
  static INLINE float add(float sum, float x, float weight) { return sum + x * weight; }
  static constexpr int kCount = 1;
};

// One bin: its channels, those of its image's first pixel, and its weights and ranges.
struct Bin {
  float *value, *image, *down, *across;
  Int top, bottom, left, right, row_stride, pixel_stride;
};

template <int Wanted, class Some>
INLINE void bin_product(const Bin& bin, Some some) {
  using Value = decltype(some.get(nullptr, 0));
  Value own[Some::kCount] = {};
  UNROLL for (int v = 0; v < (Wanted ? Some::kCount : 0); ++v) own[v] = some.get(bin.value, v);
  for (Int y = bin.top; y < bin.bottom; ++y) {
    for (Int x = bin.left; x < bin.right; ++x) {
      float* at = bin.image + y * bin.row_stride + x * bin.pixel_stride;
      if constexpr (Wanted < 2) {
        const float weight = bin.down[y] * bin.across[x];
        UNROLL for (int v = 0; v < Some::kCount; ++v) {
          if constexpr (Wanted == 0) {
            own[v] = Some::add(own[v], some.get(at, v), weight);
          } else {
            some.put(at, v, Some::add(some.get(at, v), own[v], weight));
          }
        }
      } else {
        Value dot{};
        UNROLL for (int v = 0; v < Some::kCount; ++v) dot += own[v] * some.get(at, v);
        (Wanted == 2 ? bin.down[y] : bin.across[x]) +=
            Some::total(dot) * (Wanted == 2 ? bin.across[x] : bin.down[y]);
      }
    }
  }
  UNROLL for (int v = 0; v < (Wanted ? 0 : Some::kCount); ++v) some.put(bin.value, v, own[v]);
}

template <int Wanted>
void region_sums(const RegionProduct& job, Int region, Int first, Int end) {
  const Int bins = job.down * job.across;
  const std::int64_t* spans = job.spans + region * 2 * (3 + job.down + job.across);
  const Int step = job.channel_stride * (job.by_position ? bins : 1);
  for (Int i = 0; i < job.down; ++i) {
    for (Int j = 0; j < job.across; ++j) {
      const std::int64_t *ys = spans + 2 * (3 + i), *xs = spans + 2 * (3 + job.down + j);
      const Int number = i * job.across + j;
      Bin bin{job.bins + (region * bins + number) * job.depth + first,
              job.pixels.data + spans[0] * job.pixels.batch_stride + first * step +
                  (job.by_position ? number * job.channel_stride : 0),
              job.downward + (region * job.down + i) * job.pixels.height,
              job.sideways + (region * job.across + j) * job.pixels.width,
              ys[0], ys[1], xs[0], xs[1], job.pixels.row_stride, job.pixels.pixel_stride};
      for (Int c = first, done; c < end; c += done, bin.value += done, bin.image += done * step) {
        if (step != 1) {
          bin_product<Wanted>(bin, Channels<0>{}), done = 1;
        } else if (c + 4 * kLanes <= end) {
          bin_product<Wanted>(bin, Channels<4>{kLanes}), done = 4 * kLanes;
        } else {
          bin_product<Wanted>(bin, Channels<1>{end - c}), done = smaller(end - c, kLanes);
        }
      }
    }
  }
}

void region_product(const RegionProduct& job, Int region, Int first, Int end) {
  constexpr decltype(&region_product) kSums[] = {region_sums<0>, region_sums<1>, region_sums<2>,
                                                 region_sums<3>};
  kSums[job.wanted](job, region, first, end);
}

}  // namespace
}  // namespace gpugraph
