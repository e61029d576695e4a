// Direct convolution. Each tap of each pixel is a pointer into the image, or to zeros.
#pragma once

#include "dots.h"
#include "sweep.h"

namespace gpugraph {
namespace {

alignas(64) constexpr float kZeros[kMaxDepth] = {};
constexpr Int kMaxSegments = 64;

struct Position {
  Int n, y, x;

  Position(Int index, Int height, Int width)
      : n(index / width / height), y(index / width % height), x(index % width) {}

  // No further than the start of the next row.
  void advance(Int height, Int width, Int pixels = 1) {
    if ((x += pixels) < width) return;
    x = 0;
    if (++y == height) y = 0, ++n;
  }
};

// The part of the sum that one pass computes: some whole taps, or some channels of one tap.
struct Pass {
  Int tap, taps, channel, channels;
};

// The most strips in a sweep. Their inputs are read again for a last, narrow panel, and their
// results for an activation.
constexpr Int kSweepStrips = 20;

// One pass over a slab of pixels. `strip` holds what is the same for all of them.
void convolve_pass(const Conv& conv, const Image x, const Pass pass, Strip& strip, Int first,
                   Int pixels, Int prefetch_distance, bool last) {
  const Window window = conv.window;
  const Image y = conv.y;
  Int down[kMaxSegments], across[kMaxSegments], shift[kMaxSegments];
  for (Int t = 0; t < pass.taps; ++t) {
    down[t] = (pass.tap + t) / window.width * window.dilation_y;
    across[t] = (pass.tap + t) % window.width * window.dilation_x;
    shift[t] = down[t] * x.row_stride + across[t] * x.pixel_stride + pass.channel;
  }
  const Int reach_y = (window.height - 1) * window.dilation_y;
  const Int room = x.width + window.left - (window.width - 1) * window.dilation_x;
  const Int clear_end = smaller(y.width, ceil_div(larger(room, 0), window.stride_x));
  const Int step = window.stride_x * x.pixel_stride;

  const float* table[kMaxSegments * kTileRows];
  strip.rows = table;
  strip.segments = pass.taps;
  strip.length = pass.channels;

  const bool activates = last && conv.epilogue.activation != Function::to_float32;
  const bool sweeps = conv.few_weights && !conv.dots && last && !strip.accumulate;
  Position at(first, y.height, y.width);
  Int top, left, corner, offset;
  auto locate = [&]() __attribute__((always_inline)) {
    top = at.y * window.stride_y - window.top, left = at.x * window.stride_x - window.left;
    corner = at.n * x.batch_stride + top * x.row_stride + left * x.pixel_stride;
    offset = pixel(y, at.n, at.y, at.x) - y.data;
  };
  for (; conv.twins && sweeps && pixels >= 2 * y.width; pixels -= 2 * y.width) {
    locate();
    const Sweep sweep{x.data + corner, shift, offset, step, y.pixel_stride, y.width};
    at.advance(y.height, y.width, y.width);
    locate();
    at.advance(y.height, y.width, y.width);
    const Int x_twin = x.data + corner - sweep.x, y_twin = offset - sweep.offset;
    if (strip.columns <= kLanes) {
      multiply_twins<1>(strip, sweep, x_twin, y_twin);
    } else {
      multiply_twins<kTileVectors / 2>(strip, sweep, x_twin, y_twin);
    }
    for (Int i = 0; activates && i < 2; ++i) {
      activate(conv.epilogue, strip.y + offset - i * y_twin, strip.columns, y.width,
               y.pixel_stride);
    }
  }
  if (!pixels) return;
  const EvenStrips strips(pixels);
  Prefetch prefetch(prefetch_distance, pass.taps * pass.channels, strips.count);
  for (Int index = 0; index < strips.count;) {
    locate();
    // Most strips lie within one row and clear of the padding.
    const Int clear = top >= 0 && left >= 0 && top + reach_y < x.height ? clear_end - at.x : 0;
    const Int count = smaller(smaller(clear / kTileRows, strips.full() - index), kSweepStrips);
    if (sweeps && count > 0) {
      const Int rows = count * kTileRows;
      multiply(strip, Sweep{x.data + corner, shift, offset, step, y.pixel_stride, rows});
      if (activates) activate(conv.epilogue, strip.y + offset, strip.columns, rows, y.pixel_stride);
      at.advance(y.height, y.width, rows);
      index += count;
      continue;
    }

    const Int rows = strips.rows(index);
    if (clear >= kTileRows) {
      for (Int t = 0; t < pass.taps; ++t) {
        const float* from = x.data + (corner + shift[t]);
        UNROLL for (Int r = 0; r < kTileRows; ++r) table[t * kTileRows + r] = from + r * step;
      }
      UNROLL for (Int r = 0; r < kTileRows; ++r) strip.offsets[r] = offset + r * y.pixel_stride;
      at.advance(y.height, y.width, rows);
    } else {
      for (Int r = 0; r < rows; ++r, at.advance(y.height, y.width)) {
        locate();
        for (Int t = 0; t < pass.taps; ++t) {
          const bool real = inside(top + down[t], x.height) && inside(left + across[t], x.width);
          table[t * kTileRows + r] = real ? x.data + (corner + shift[t]) : kZeros;
        }
        strip.offsets[r] = offset;
      }
    }
    prefetch.assign(strip, index++);
    conv.dots ? multiply_by_dots(strip, rows) : multiply(strip, rows);
    for (Int r = 0; activates && r < rows; ++r) {
      activate(conv.epilogue, strip.y + strip.offsets[r], strip.columns);
    }
  }
}

void convolve(const Conv& conv, Int task, Worker&) {
  const Int block = task % conv.blocks, slab = task / conv.blocks % conv.slabs;
  const Int group = task / conv.blocks / conv.slabs;
  const Int first = slab * conv.slab, column = block * conv.block * kPanel;
  const Int pixels = smaller(conv.slab, conv.y.batch * conv.y.height * conv.y.width - first);
  const Int taps = conv.window.height * conv.window.width, inputs = conv.x.channels;
  const Epilogue& epilogue = conv.epilogue;
  const Int origin = group * conv.y_group + column;

  Image x = conv.x;
  x.data += group * conv.x_group;
  Strip strip{};
  strip.depth = taps * inputs;
  strip.weights = conv.weights + group * conv.weights_group + column * strip.depth;
  strip.columns = smaller(conv.block * kPanel, conv.y.channels - column);
  strip.y = conv.y.data + origin;

  const Int most_taps = smaller(larger(kMaxDepth / inputs, 1), kMaxSegments);
  const Int tap_step = ceil_div(taps, ceil_div(taps, most_taps));
  const Int channel_step = ceil_div(inputs, ceil_div(inputs, kMaxDepth));
  const Int following = conv.backwards ? larger(block - 1, 0) : (block + 1) % conv.blocks;
  const Int next_block = (following - block) * conv.block * kPanel * strip.depth;
  for (Int tap = 0; tap < taps; tap += tap_step) {
    for (Int channel = 0; channel < inputs; channel += channel_step) {
      const Pass pass{tap, smaller(tap_step, taps - tap), channel,
                      smaller(channel_step, inputs - channel)};
      strip.start = tap * inputs + channel;
      const Int depth = pass.taps * pass.channels;
      const bool last = strip.start + depth == strip.depth;
      strip.accumulate = strip.start > 0;
      strip.bias =
          last && epilogue.bias ? epilogue.bias + group * conv.bias_group + column : nullptr;
      strip.residual = last && epilogue.residual ? epilogue.residual + origin : nullptr;
      strip.low = last ? epilogue.low : -kInfinity;
      strip.high = last ? epilogue.high : kInfinity;
      const Int distance = last ? next_block - strip.start * kPanel : depth * kPanel;
      convolve_pass(conv, x, pass, strip, first, pixels, distance, last);
    }
  }
}

}  // namespace
}  // namespace gpugraph
