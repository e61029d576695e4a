// Packs weights, and cuts convolutions and matmuls into tasks that fit the second-level cache.

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "tasks.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr Int kTasksPerThread = 4;
constexpr Int kPointerFloats = 2;

// Sets the slab and block sizes, shrinking them until every thread has several tasks.
void cut(Conv& conv, Int rows, Int panels, Int groups, Int cycles, Int least_slab,
         auto prefer_blocks) {
  const int threads = threads_for(cycles);
  while (true) {
    conv.slab = even_piece(rows, conv.slab, conv.twins ? 2 * conv.y.width : kTileRows);
    conv.block = even_piece(panels, conv.block);
    conv.slabs = ceil_div(rows, conv.slab);
    conv.blocks = ceil_div(panels, conv.block);
    if (threads == 1 || groups * conv.slabs * conv.blocks >= kTasksPerThread * threads) return;
    const bool slab_can_shrink = conv.slab >= 2 * least_slab;
    if (conv.block > 1 && (prefer_blocks() || !slab_can_shrink)) {
      conv.block = ceil_div(conv.block, 2);
    } else if (slab_can_shrink) {
      conv.slab /= 2;
    } else {
      return;
    }
  }
}

// Turns the images of a 1x1 convolution into single rows, if their pixels are evenly spaced.
void flatten(Conv& conv) {
  const Window& w = conv.window;
  Image &x = conv.x, &y = conv.y;
  auto even = [](const Image& image) {
    return image.height > 1 && image.row_stride == image.width * image.pixel_stride;
  };
  if (w.height * w.width * w.stride_y * w.stride_x != 1 || w.top || w.left ||
      x.height != y.height || x.width != y.width || !even(x) || !even(y)) {
    return;
  }
  x.width = y.width = x.height * x.width;
  x.height = y.height = 1;
}

bool is_padded(const Conv& conv) {
  const Window& w = conv.window;
  return w.top > 0 || w.left > 0 ||
         (conv.y.height - 1) * w.stride_y - w.top + (w.height - 1) * w.dilation_y >=
             conv.x.height ||
         (conv.y.width - 1) * w.stride_x - w.left + (w.width - 1) * w.dilation_x >= conv.x.width;
}

}  // namespace

Int cache_floats() {
  static const Int floats = [] {
    Int bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<Int>(bytes > 0 ? bytes : 512 << 10, 256 << 10, 2 << 20) / 4;
  }();
  return floats;
}

Int even_piece(Int total, Int most, Int unit) {
  return round_up(ceil_div(total, ceil_div(total, larger(most, 1))), unit);
}

Int packed_size(const Kernels& kernels, const Strided& weights) {
  const Int* shape = weights.shape;
  return round_up(shape[1], kernels.lanes) * shape[2] * shape[3] * shape[4];
}

Task pack_task(const Kernels& kernels, const Strided& weights, float* packed) {
  const Int *shape = weights.shape, *strides = weights.strides;
  const Int groups = shape[0], outputs = shape[1], depth = shape[2] * shape[3] * shape[4];
  const Int group_size = packed_size(kernels, weights);

  // Copies `panels` panels of `columns` columns each, from output `first` on.
  auto copy_panels = [&](Int first, Int panels, Int columns) -> Task {
    if (panels * columns == 0) return [] {};
    const Int row = 4 * round_up(columns, kernels.lanes);
    const Strided from{
        weights.data + first * strides[1],
        4,
        6,
        {groups, panels, shape[2], shape[3], shape[4], columns},
        {strides[0], columns * strides[1], strides[2], strides[3], strides[4], strides[1]}};
    const Strided to{
        reinterpret_cast<char*>(packed + first * depth),
        4,
        6,
        {groups, panels, shape[2], shape[3], shape[4], columns},
        {4 * group_size, depth * row, shape[3] * shape[4] * row, shape[4] * row, row, 4}};
    return copy_task(kernels, from, to);
  };
  const Int rest = outputs % kernels.panel, whole = outputs - rest;
  const Int zeroed = rest % kernels.lanes ? group_size - whole * depth : 0;
  return [=, wide = copy_panels(0, whole / kernels.panel, kernels.panel),
          narrow = copy_panels(whole, 1, rest)] {
    for (Int g = 0; zeroed && g < groups; ++g) {
      std::fill_n(packed + g * group_size + whole * depth, zeroed, 0.0f);
    }
    wide();
    narrow();
  };
}

// A block of weights stays in the cache while a slab of pixels streams past it, and leaves room
// for the next block to be prefetched. The cut waits for the run, which may be on one thread alone.
Task conv_task(const Kernels& kernels, Conv whole, Int groups) {
  flatten(whole);
  const Int pixels = whole.y.batch * whole.y.height * whole.y.width;
  const Int depth = whole.window.height * whole.window.width * whole.x.channels;
  const Int panels = ceil_div(whole.y.channels, kernels.panel);
  const Int cycles = groups * pixels * (depth + 8) * ceil_div(whole.y.channels, kernels.lanes) / 2;

  whole.block = cache_floats() / 4 / (smaller(depth, kMaxDepth) * kernels.panel);
  whole.slab = std::clamp<Int>(cache_floats() / 4 / whole.x.channels, 60, 240);
  whole.few_weights = panels <= whole.block;
  whole.twins = 2 * whole.y.channels <= kernels.panel && whole.y.height > 1 && !is_padded(whole);
  return [=, &kernels] {
    Conv conv = whole;
    cut(conv, pixels, panels, groups, cycles, conv.twins ? 2 * conv.y.width : 2 * kTileRows,
        [&] { return conv.block * kernels.panel > conv.slab; });
    // The steps of a recurrence take the same weights, which may not all fit the cache. So each
    // starts with those that the one before it ended with.
    thread_local const float* ended_forwards = nullptr;
    conv.backwards = groups * conv.slabs == 1 && conv.weights == ended_forwards;
    ended_forwards = conv.backwards ? nullptr : conv.weights;
    parallel_for({groups * conv.slabs * conv.blocks, cycles, 0, conv.backwards},
                 [&](Int task, Worker& worker) { kernels.conv(conv, task, worker); });
  };
}

#ifdef GPUGRAPH_BFLOAT16
// A slab's rounded windows stay in the cache while every block of weights passes.
Task pairs_task(const Kernels& kernels, Conv conv) {
  const Int pixels = conv.y.batch * conv.y.height * conv.y.width;
  const Int depth = conv.window.height * conv.window.width * ceil_div(conv.x.channels, 2);
  const Int cycles = pixels * (depth + 8) * ceil_div(conv.y.channels, kernels.lanes) / 2;

  conv.block = cache_floats() / 4 / (smaller(depth, kMaxDepth) * kernels.panel);
  conv.slab = std::clamp<Int>(cache_floats() / 4 / depth, 60, 240);
  const Int panels = ceil_div(conv.y.channels, kernels.panel);
  conv.few_weights = panels <= conv.block;
  cut(conv, pixels, panels, 1, cycles, 2 * kTileRows,
      [&] { return conv.block * kernels.panel > 2 * conv.slab; });
  return [conv, loop = Loop{conv.slabs * conv.blocks, cycles, conv.slab * plane_size(1, depth)}] {
    parallel_for(loop, [&](Int task, Worker& worker) { convolve_pairs(conv, task, worker); });
  };
}
#endif

Task winograd_pack_task(const Kernels& kernels, const Strided& weights, Int tile, float* packed) {
  const Int* shape = weights.shape;
  WinogradWeights job{weights.floats(), packed, {tile, shape[2], shape[3]}, shape[1], shape[4], {}};
  for (int axis = 0; axis < 4; ++axis) job.strides[axis] = weights.float_stride(axis + 1);
  return [&kernels, job, loop = Loop{ceil_div(job.outputs, kernels.panel), weights.size() * 2, 0}] {
    parallel_for(loop, [&](Int task, Worker&) { kernels.winograd_weights(job, task); });
  };
}

// A thread transforms a slab of tiles once and keeps it for all the blocks that it takes.
Task winograd_task(const Kernels& kernels, Conv conv, Int tile, const Strided& weights) {
  const Conv direct = conv;
  const Window& w = conv.window;
  const Tiling tiling{tile, w.height, w.width};
  const Int elements = tile_elements(tiling), inputs = conv.x.channels;
  const Int tiles = conv.y.batch * tile_count(conv.y.height, w.height > 1 ? tile : 1, w.dilation_y) *
                    tile_count(conv.y.width, w.width > 1 ? tile : 1, w.dilation_x);
  const Int cycles = tiles * elements * inputs * conv.y.channels / kernels.lanes / 2;

  conv.block = 64 / kernels.panel;
  conv.slab = std::clamp<Int>(cache_floats() / 2 / (elements * inputs), 18, 48);
  cut(conv, tiles, ceil_div(conv.y.channels, kernels.panel), 1, cycles, 3 * kTileRows,
      [] { return false; });
  const Int scratch = elements * (plane_size(conv.slab, inputs) +
                                  plane_size(conv.slab, conv.block * kernels.panel));

  return [=, &kernels] {
    int nonfinite = 0;
    const Winograd job{conv, tiling, &nonfinite};
    parallel_for({conv.slabs * conv.blocks, cycles, scratch},
                 [&](Int task, Worker& worker) { kernels.winograd(job, task, worker); });
    if (!nonfinite) return;
    // The transforms smear a NaN over its tile and turn infinity into NaN. Only the direct sum
    // puts them where they belong.
    Buffer buffer;
    float* packed = buffer.reserve(packed_size(kernels, weights));
    pack_task(kernels, weights, packed)();
    Conv again = direct;
    again.weights = packed;
    conv_task(kernels, again, 1)();
  };
}

Task depthwise_task(const Kernels& kernels, Depthwise whole) {
  return [&kernels, whole] {
    Depthwise job = whole;
    const Image& y = job.y;
    const Window& window = job.window;
    const Int rows = y.batch * y.height, taps = window.height * window.width;
    const Int cycles = rows * y.width * ceil_div(y.channels, kernels.lanes) * taps * job.group;
    const int threads = threads_for(cycles);
    const bool rows_overlap = window.dilation_y == 1 && window.stride_y < window.height;
    const Int tallest = threads == 1 ? 8 : smaller(8, rows / (kTasksPerThread / 2 * threads));
    job.band = rows_overlap ? even_piece(y.height, tallest) : 1;

    const Int pointers = ((job.band - 1) * window.stride_y + window.height) * window.width * 8;
    const Loop loop{y.batch * ceil_div(y.height, job.band), cycles,
                    round_up(y.channels, kLine) + pointers * kPointerFloats};
    parallel_for(loop, [&](Int task, Worker& worker) { kernels.depthwise(job, task, worker); });
  };
}

Task depthwise_grad_task(const Kernels& kernels, DepthwiseGrad shape, float* out) {
  const Int rows = shape.dy.batch * shape.dy.height, channels = shape.dy.channels;
  const Int taps = shape.window.height * shape.window.width;
  shape.rows = larger(ceil_div(rows, 64), ceil_div(64, shape.dy.width));
  const Loop loop{ceil_div(rows, shape.rows),
                  rows * shape.dy.width * ceil_div(channels, kernels.lanes) * taps, 0};
  return [=, &kernels] {
    Buffer buffer;
    DepthwiseGrad job = shape;
    job.sums = buffer.reserve(loop.tasks * taps * channels);
    parallel_for(loop, [&](Int task, Worker&) { kernels.depthwise_grad(job, task); });
    std::vector<double> totals(taps * channels);
    kernels.add_rows(job.sums, loop.tasks, taps * channels, taps * channels, totals.data());
    for (Int c = 0; c < channels; ++c) {
      for (Int tap = 0; tap < taps; ++tap) out[c * taps + tap] = float(totals[tap * channels + c]);
    }
  };
}

Task thin_matmul_task(const Kernels& kernels, const ThinMatmul& job, Int batch) {
  const Loop loop{batch * ceil_div(job.columns, kThinColumns),
                  batch * job.rows * job.depth * job.columns / 4, 0};
  return [&kernels, job, loop] {
    parallel_for(loop, [&](Int task, Worker&) { kernels.thin_matmul(job, task); });
  };
}

}  // namespace gpugraph
