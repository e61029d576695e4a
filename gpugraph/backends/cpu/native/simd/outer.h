// Weight gradients: sums of outer products over pixels. A task copies a run of pixels of both
// operands into cache-sized panels, so no unfolded image ever exists.
#pragma once

#include "winograd.h"

namespace gpugraph {
namespace {

// The rows of a block are copied in bands, which are whole vectors and whole tiles.
constexpr Int kBand = 3 * kLanes;
// Pixels that are copied together, few enough to stay in the first cache at any stride.
constexpr Int kCopiedPixels = 8;
// Operands of so many floats are likely to be in the second cache already.
constexpr Int kCachedOperands = 1 << 17;

// Cache lines that a tile fetches between its products.
struct Lines {
  std::uintptr_t addresses[kOuterDepth];
  Int count = 0;

  INLINE void add(std::uintptr_t start, Int floats) {
    const Int first = count, more = smaller(ceil_div(floats, kLine), kOuterDepth - first);
    ROLLED for (Int i = 0; i < more; ++i) addresses[first + i] = start + 4 * kLine * i;
    count = first + more;
  }
};

// `left` is [pixel][kBand] and `right` is [pixel][kPanel]. The last vector has `lanes` lanes.
template <int Vectors>
NOINLINE void outer_tile(const float* left, const float* right, Int pixels, float* y, Int stride,
                         Int rows, Int lanes, bool accumulate, const Lines* lines) {
  Sums<kTileRows, Vectors> tile(nullptr, 0, lanes);
  tile.fetch(y, [&](int r) { return smaller(r, rows - 1) * stride; });
  const float* end = left + pixels * kBand;
  const Int pace = larger(lines->count - 1, 0) * 65536 / larger(pixels - 1, 1);
  Int fetched = 0;  // in 65536ths
  do {
    prefetch_to_l2(lines->addresses[fetched >> 16]), fetched += pace;
    tile.add_step([&](int r, Int) { return left[r]; }, 0, right);
    right += kPanel;
  } while ((left += kBand) != end);

  UNROLL for (int r = 0; r < kTileRows; ++r, y += stride) {
    if (r >= rows) return;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* to = y + v * kLanes;
      const Vec sum = tile.sums[r][v];
      store(to, accumulate ? sum + load(to, tile.lanes(v)) : sum, tile.lanes(v));
    }
  }
}

template <int Vectors = kTileVectors, class... Args>
INLINE void outer_sized(Int vectors, Args... args) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return outer_sized<Vectors - 1>(vectors, args...);
  }
  outer_tile<Vectors>(args...);
}

// Channels of one tap that land side by side in a panel.
struct Run {
  Int down, across, from, to, count;
};

Int list_runs(const WeightGrad& job, Int first, Int columns, Run* runs) {
  const Window& window = job.window;
  Int count = 0;
  for (Int j = 0; j < columns; j += runs[count++].count) {
    const Int tap = (first + j) / job.x.channels, channel = (first + j) % job.x.channels;
    const Int down = tap / window.width * window.dilation_y - window.top;
    const Int across = tap % window.width * window.dilation_x - window.left;
    runs[count] = {down, across, down * job.x.row_stride + across * job.x.pixel_stride + channel,
                   j / kPanel * kOuterDepth * kPanel + j % kPanel,
                   smaller(smaller(job.x.channels - channel, columns - j), kPanel - j % kPanel)};
  }
  return count;
}

// Joins the runs that are neighbours in the image, and returns how many are left.
Int join_runs(const Run* runs, Int count, Run* joined) {
  Int made = 0;
  for (const Run* run = runs; run != runs + count; ++run) {
    if (made && joined[made - 1].from + joined[made - 1].count == run->from) {
      joined[made - 1].count += run->count;
    } else {
      joined[made++] = *run;
    }
  }
  return made;
}

// Copies `count` floats of each of some pixels into rows that are `Width` long.
template <Int Width, class From>
INLINE void copy_pixels(From from, Int pixels, Int count, float* to) {
  auto copy = [&](Int floats) __attribute__((always_inline)) {
    for (Int p = 0; p < pixels; ++p, to += Width) {
      const float* source = from(p);
      UNROLL for (Int j = 0; j < Width; j += kLanes) {
        if (j < floats) store(to + j, load(source + j, floats - j), floats - j);
      }
    }
  };
  count == Width ? copy(Width) : copy(count);
}

// The scratch memory holds kOuterDepth pixels of a block's columns, then of its rows.
void weight_grad(const WeightGrad& job, Int task, Worker& worker) {
  const Window window = job.window;
  const Int width = window.height * window.width * job.x.channels;
  const Int across = ceil_div(width, job.columns), down = ceil_div(job.dy.channels, job.rows);
  const Int column = task % across * job.columns, row = task / across % down * job.rows;
  const Int group = task / across / down % job.groups, part = task / across / down / job.groups;
  const Int columns = smaller(job.columns, width - column);
  const Int rows = smaller(job.rows, job.dy.channels - row);
  float* sums = job.sums + ((part * job.groups + group) * job.dy.channels + row) * width + column;

  Image x = job.x, dy = job.dy;
  x.data += group * job.x_group;
  dy.data += group * job.dy_group + row;
  float *right = worker.scratch, *left = right + job.columns * kOuterDepth;
  Run runs[kOuterColumns], spans[kOuterColumns];
  const Int run_count = list_runs(job, column, columns, runs);
  // Pixels that share cache lines are few bytes, which the processor fetches by itself.
  const Int span_count = x.pixel_stride < kLine ? 0 : join_runs(runs, run_count, spans);
  const Int x_step = window.stride_x * x.pixel_stride;
  auto corner = [&](Position at) __attribute__((always_inline)) {
    return at.n * x.batch_stride + at.y * window.stride_y * x.row_stride + at.x * x_step;
  };

  const Int first = part * job.part_pixels;
  const Int end = smaller(first + job.part_pixels, dy.batch * dy.height * dy.width);
  const Int step = ceil_div(end - first, ceil_div(end - first, kOuterDepth));
  // Lanes and rows past the last are multiplied too, and must hold nothing that makes that slow.
  for (Int k = 0; columns % kLanes && k < step; ++k) {
    store(
        right + (columns / kPanel * kOuterDepth + k) * kPanel + columns % kPanel / kLanes * kLanes,
        Vec{});
  }
  for (Int k = 0; rows % kTileRows && k < step; ++k) {
    float* band = left + (rows / kBand * kOuterDepth + k) * kBand;
    UNROLL for (Int j = 0; j < kBand; j += kLanes) store(band + j, Vec{});
  }
  Position at(first, dy.height, dy.width);
  const Int tiles = ceil_div(rows, kTileRows) * ceil_div(columns, kPanel);
  const Int floats = job.groups * dy.batch * dy.height * dy.width * (x.channels + dy.channels);
  const bool is_cached = floats <= kCachedOperands;
  Lines lines;
  lines.addresses[0] = address(right);
  for (Int start = first; start < end; start += step) {
    const Int pixels = smaller(step, end - start);
    for (Int k = 0, count; k < pixels; k += count, at.advance(dy.height, dy.width, count)) {
      count = smaller(smaller(pixels - k, dy.width - at.x), kCopiedPixels);
      const Int top = at.y * window.stride_y, edge = at.x * window.stride_x, origin = corner(at);
      for (const Run* run = runs; run != runs + run_count; ++run) {
        const Int room = inside(top + run->down, x.height) ? x.width : 0;
        const Int leftmost = edge + run->across, offset = origin + run->from;
        auto from = [&](Int p) __attribute__((always_inline)) {
          return inside(leftmost + p * window.stride_x, room) ? x.data + (offset + p * x_step)
                                                              : kZeros;
        };
        copy_pixels<kPanel>(from, count, run->count, right + run->to + k * kPanel);
      }
      for (Int r = 0; r < rows; r += kBand) {
        const float* grads = pixel(dy, at.n, at.y, at.x) + r;
        copy_pixels<kBand>([&](Int p) { return grads + p * dy.pixel_stride; }, count,
                           smaller(kBand, rows - r), left + r * kOuterDepth + k * kBand);
      }
    }
    // The copying would wait for memory, so each tile fetches its share of the next pixels.
    const Int coming = is_cached ? 0 : smaller(step, end - start - pixels);
    Position ahead = at;
    for (Int r = 0, owed = 0; r < rows; r += kTileRows) {
      const float* strip = left + r / kBand * kBand * kOuterDepth + r % kBand;
      for (Int j = 0; j < columns; j += kPanel) {
        lines.count = 0;
        for (owed += coming; owed > 0; owed -= tiles, ahead.advance(dy.height, dy.width)) {
          for (const Run* span = spans; span != spans + span_count; ++span) {
            lines.add(address(x.data, corner(ahead) + span->from), span->count);
          }
          lines.add(address(pixel(dy, ahead.n, ahead.y, ahead.x)), rows);
        }
        const Int count = smaller(kPanel, columns - j), vectors = ceil_div(count, kLanes);
        outer_sized(vectors, strip, right + j * kOuterDepth, pixels, sums + r * width + j, width,
                    rows - r, count - (vectors - 1) * kLanes, start > first, &lines);
      }
    }
  }
}

// Transforms one row of tiles of both images.
template <int Tile>
void transform_operands(const WinogradGrad& job, Int task) {
  using Axis = Transform<Tile, 3>;
  constexpr int kSide = Axis::kSide;
  using Spread = Line<Tile, kSide, Axis::output_grad>;
  const Image dy = job.conv.y;
  const Int down = ceil_div(dy.height, Tile), across = ceil_div(dy.width, Tile);
  Position at(task * across, down, across);
  for (Int t = task * across; t < (task + 1) * across; ++t, ++at.x) {
    transform_input<Axis, Axis>(job.conv, at, job.inputs + t * job.conv.x.channels, job.input_plane);
    const float* from[Tile][Tile];
    for (int i = 0; i < Tile; ++i) {
      for (int j = 0; j < Tile; ++j) {
        const Int row = at.y * Tile + i, column = at.x * Tile + j;
        from[i][j] = row < dy.height && column < dy.width ? pixel(dy, at.n, row, column) : kZeros;
      }
    }
    float* to = job.grads + t * dy.channels;
    const Int plane = job.grad_plane;
    for (Int c = 0; c < dy.channels; c += kLanes) {
      transform_block<Spread, Spread>(
          [&](int i, int j) { return load(from[i][j] + c); },
          [&](int i, int j, Vec m) { store(to + (i * kSide + j) * plane + c, m); });
    }
  }
}

// Turns the sums of one output channel into its taps.
template <int Tile>
void transform_sums(const WinogradGrad& job, Int output) {
  constexpr int kSide = Tile + 2;
  using Taps = Line<kSide, 3, Transform<Tile, 3>::weight_grad>;
  const Int inputs = job.conv.x.channels, plane = job.conv.y.channels * inputs;
  const float* from = job.sums + output * inputs;
  float* to = job.out + output * 9 * inputs;
  // The planes are often a power of two apart, so each is read in one run and then left alone.
  constexpr Int kRun = 128;
  float runs[kSide * kSide][kRun];
  Bits flaws{};
  for (Int first = 0; first < inputs; first += kRun) {
    const Int count = smaller(kRun, inputs - first);
    for (int e = 0; e < kSide * kSide; ++e) {
      for (Int c = 0; c < count; c += kLanes)
        store(runs[e] + c, load(from + e * plane + first + c));
    }
    for (Int c = 0; c < count; c += kLanes) {
      transform_block<Taps, Taps>(
          [&](int i, int j) { return load(runs[i * kSide + j] + c); },
          [&](int i, int j, Vec g) {
            flaws |= Bits(g - g);
            store(to + (i * 3 + j) * inputs + first + c, g);
          });
    }
  }
  if (sum_lanes(Vec(flaws)) != 0) __atomic_store_n(job.nonfinite, 1, __ATOMIC_RELAXED);
}

void winograd_operands(const WinogradGrad& job, Int task) {
  job.tile == 2 ? transform_operands<2>(job, task) : transform_operands<4>(job, task);
}

void winograd_sums(const WinogradGrad& job, Int task) {
  job.tile == 2 ? transform_sums<2>(job, task) : transform_sums<4>(job, task);
}

}  // namespace
}  // namespace gpugraph
