// Depthwise convolution: vectors run along the channels, and a tile is a few pixels of one row.
// Small groups take a turn for each of their channels, between which the sums move one lane on.
#pragma once

#include "sliding.h"

namespace gpugraph {
namespace {

// Channels that go down a band together. The pixels that its rows share stay in the first cache.
constexpr Int kBandChannels = 128;

// The rows of one image that a task computes.
struct Band {
  Int n, top, rows;
  const float* zeros;
  const float** table;
};

// A tile reads `lines` runs of pixels through `table`. With Width > 1 a line is a row of the
// window, and each pixel loaded serves up to Width outputs; otherwise a line is a single tap.
// `Narrow` is for fewer channels than a vector holds.
template <int Width, int Stride, int Pixels, bool Narrow>
NOINLINE void depthwise_tile(const Depthwise& job, const float* const* table, Int lines, Int offset,
                             Int first_channel) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  const Int channels = job.y.channels, count = Narrow ? channels : kLanes;
  const Int pixel_stride = job.y.pixel_stride;
  const Epilogue epilogue = job.epilogue;
  const Vec low = splat(epilogue.low), high = splat(epilogue.high);
  const Int end = smaller(first_channel + kBandChannels, channels);
  const std::int32_t last = std::int32_t(job.group - 1);
  const Integers turned = (lane_numbers() & ~last) | ((lane_numbers() + 1) & last);
  for (Int next = first_channel; next < end; next += kLanes) {
    const Int c = smaller(next, channels - count);  // the last vector overlaps the one before it
    Vec sums[Pixels];
    const Vec bias = epilogue.bias ? load(epilogue.bias + c, count) : Vec{};
    UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = bias;

    const float* weights = job.weights + c;
    auto add_line = [&](const float* const* line) __attribute__((always_inline)) {
      Vec w[Width];
      UNROLL for (int j = 0; j < Width; ++j, weights += channels) w[j] = load(weights, count);
      UNROLL for (int i = 0; i < kSpan; ++i) {
        const Vec x = in_register(load(line[i] + c, count));
        UNROLL for (int j = 0; j < Width; ++j) {
          const int p = (i - j) / Stride;
          if (i >= j && (i - j) % Stride == 0 && p < Pixels) sums[p] = fma(x, w[j], sums[p]);
        }
      }
    };
    ROLLED for (Int turn = 0; turn <= last; ++turn) {
      if (last) {
        UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = permuted(sums[p], turned);
      }
      const float* const* first = opaque(table);  // or every turn's pixels would be set aside
      if (Width == 3 && lines == 3) {
        UNROLL for (int l = 0; l < 3; ++l) add_line(first + l * kSpan);
      } else {
        for (Int l = 0; l < lines; ++l) add_line(first + l * kSpan);
      }
    }

    if (epilogue.residual) {
      const float* residual = epilogue.residual + offset + c;
      UNROLL for (int p = 0; p < Pixels; ++p) sums[p] += load(residual + p * pixel_stride, count);
    }
    float* y = job.y.data + offset + c;
    UNROLL for (int p = 0; p < Pixels; ++p) {
      store(y + p * pixel_stride, at_most(at_least(sums[p], low), high), count);
    }
  }
}

template <int Width, int Stride, int Pixels, bool Narrow = false>
void depthwise_tiles(const Depthwise& job, const Band band) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  const Image x = job.x, &y = job.y;
  const Window window = job.window;
  const Int lines_per_row = window.width / Width;
  const Int step = Width > 1 ? 1 : window.stride_x;
  for (Int next = 0; next < y.width; next += Pixels) {
    const Int first = smaller(next, y.width - Pixels);  // the last tile may overlap too
    const float** line = band.table;
    for (Int i = 0; i < (band.rows - 1) * window.stride_y + window.height; ++i) {
      const Int top = band.top * window.stride_y - window.top + i * window.dilation_y;
      for (Int j = 0; j < lines_per_row; ++j, line += kSpan) {
        const Int left = first * window.stride_x - window.left + j * window.dilation_x;
        if (!inside(top, x.height)) {
          UNROLL for (int k = 0; k < kSpan; ++k) line[k] = band.zeros;
        } else if (left >= 0 && left + (kSpan - 1) * step < x.width) {
          const float* start = pixel(x, band.n, top, left);
          UNROLL for (int k = 0; k < kSpan; ++k) line[k] = start + k * step * x.pixel_stride;
        } else {
          for (int k = 0; k < kSpan; ++k) {
            const Int column = left + k * step;
            line[k] = inside(column, x.width) ? pixel(x, band.n, top, column) : band.zeros;
          }
        }
      }
    }
    for (Int channel = 0; channel < y.channels; channel += kBandChannels) {
      for (Int r = 0; r < band.rows; ++r) {
        depthwise_tile<Width, Stride, Pixels, Narrow>(
            job, band.table + r * window.stride_y * lines_per_row * kSpan,
            window.height * lines_per_row, pixel(y, band.n, band.top + r, first) - y.data, channel);
      }
    }
  }
}

template <int Width, int Stride>
void depthwise_band(const Depthwise& job, const Band& band) {
  const Int width = job.y.width;
  if (width >= 8 && round_up(width, 8) <= round_up(width, 7)) {
    depthwise_tiles<Width, Stride, 8>(job, band);
  } else if (width >= 7) {
    depthwise_tiles<Width, Stride, 7>(job, band);
  } else if (width >= 3) {
    depthwise_tiles<1, 1, 3>(job, band);
  } else {
    depthwise_tiles<1, 1, 1>(job, band);
  }
}

// The scratch memory holds a pixel of zeros, then 8 pointers for each tap of each row read.
void depthwise(const Depthwise& job, Int task, Worker& worker) {
  const Image& y = job.y;
  const Window& window = job.window;
  const Int bands = ceil_div(y.height, job.band), top = task % bands * job.band;
  float* zeros = worker.scratch;
  auto table = reinterpret_cast<const float**>(zeros + round_up(y.channels, kLine));
  const Band band{task / bands, top, smaller(job.band, y.height - top), zeros, table};
  if (worker.memo < 0) __builtin_memset(zeros, 0, y.channels * sizeof(float));
  worker.memo = 0;

  auto is = [&](Int width, Int stride) {
    return window.width == width && window.stride_x == stride && window.dilation_x == 1;
  };
  if (y.channels < kLanes && y.width >= 4) {
    depthwise_tiles<1, 1, 4, true>(job, band);
  } else if (y.channels < kLanes) {
    depthwise_tiles<1, 1, 1, true>(job, band);
  } else if (slides(job)) {
    (window.stride_y == 1 ? slide_band<1> : slide_band<2>)(job, band.n, top, band.rows, zeros);
  } else if (is(3, 1)) {
    depthwise_band<3, 1>(job, band);
  } else if (is(3, 2)) {
    depthwise_band<3, 2>(job, band);
  } else if (is(5, 1)) {
    depthwise_band<5, 1>(job, band);
  } else if (is(5, 2)) {
    depthwise_band<5, 2>(job, band);
  } else {
    depthwise_band<1, 1>(job, band);
  }
  if (job.epilogue.activation == Function::to_float32) return;
  for (Int row = top; row < top + band.rows; ++row) {
    activate(job.epilogue, pixel(y, band.n, row, 0), y.channels, y.width, y.pixel_stride);
  }
}

// One row of `dy` for a 3x3 window, with all nine sums in registers. Each pixel of `x` is loaded
// once and then slides through the window.
template <int Stride>
NOINLINE void depthwise_grad_row(const DepthwiseGrad& job, Int n, Int row, float* sums) {
  constexpr Int kPixels = 28;  // few enough that every channel of them stays in the first cache
  const Image x = job.x, dy = job.dy;
  const Int top = row * job.window.stride_y - job.window.top, channels = dy.channels;
  const float* lines[3];
  for (int i = 0; i < 3; ++i) {
    lines[i] = inside(top + i, x.height) ? pixel(x, n, top + i, 0) : nullptr;
  }
  // The rows that the next call is the first to read, in the order in which they lie.
  const Int image = n * x.batch_stride;
  std::uintptr_t next_x = address(x.data, image + (top + 3) * x.row_stride);
  std::uintptr_t next_dy = address(pixel(dy, n, row, 0), dy.row_stride);
  for (Int first = 0; first < dy.width; first += kPixels) {
    for (Int c = 0; c < channels; c += kLanes) {
      const Int count = channels - c;
      auto read = [&](int i, Int column) __attribute__((always_inline)) {
        const bool real = lines[i] && inside(column, x.width);
        return real ? load(lines[i] + column * x.pixel_stride + c, count) : Vec{};
      };
      Int left = first * Stride - job.window.left;
      Vec totals[3][3] = {}, held[3][3];
      UNROLL for (int i = 0; i < 3; ++i) {
        UNROLL for (int j = Stride; j < 3; ++j) held[i][j] = read(i, left + j - Stride);
      }
      for (Int p = first; p < smaller(first + kPixels, dy.width); ++p, left += Stride) {
        const Vec grad = load(pixel(dy, n, row, p) + c, count);
        prefetch_to_l2(next_dy), next_dy += sizeof(Vec);
        UNROLL for (int i = 0; i < Stride * Stride; ++i) {
          prefetch_to_l2(next_x), next_x += sizeof(Vec);
        }
        UNROLL for (int i = 0; i < 3; ++i) {
          UNROLL for (int j = 0; j < 3; ++j) {
            held[i][j] = j + Stride < 3 ? held[i][(j + Stride) % 3] : read(i, left + j);
            totals[i][j] = fma(held[i][j], grad, totals[i][j]);
          }
        }
      }
      UNROLL for (int tap = 0; tap < 9; ++tap) {
        float* total = sums + tap * channels + c;
        store(total, load(total, count) + totals[tap / 3][tap % 3], count);
      }
    }
  }
}

void depthwise_grad(const DepthwiseGrad& job, Int task) {
  const Image &x = job.x, &dy = job.dy;
  const Window& window = job.window;
  const Int channels = dy.channels, taps = window.height * window.width;
  const Int x_step = window.stride_x * x.pixel_stride, dy_step = dy.pixel_stride;
  float* sums = job.sums + task * taps * channels;
  __builtin_memset(sums, 0, taps * channels * sizeof(float));

  const Int end_row = smaller((task + 1) * job.rows, dy.batch * dy.height);
  for (Int index = task * job.rows; index < end_row; ++index) {
    const Int n = index / dy.height, row = index % dy.height;
    if (window.height == 3 && window.width == 3 && window.dilation_y * window.dilation_x == 1 &&
        window.stride_x <= 2) {
      (window.stride_x == 1 ? depthwise_grad_row<1> : depthwise_grad_row<2>)(job, n, row, sums);
      continue;
    }
    for (Int tap = 0; tap < taps; ++tap) {
      const Int top = row * window.stride_y - window.top + tap / window.width * window.dilation_y;
      const Int left = tap % window.width * window.dilation_x - window.left;
      const Int first = left < 0 ? ceil_div(-left, window.stride_x) : 0;
      const Int end = smaller(dy.width, ceil_div(larger(x.width - left, 0), window.stride_x));
      if (!inside(top, x.height) || first >= end) continue;
      const float* inputs = pixel(x, n, top, left + first * window.stride_x);
      const float* grads = pixel(dy, n, row, first);
      for (Int c = 0; c < channels; c += kLanes) {
        const Int count = channels - c;
        auto add = [&](Int p, Vec sum) {
          return fma(load(inputs + p * x_step + c, count), load(grads + p * dy_step + c, count), sum);
        };
        Vec even{}, odd{};
        Int p = 0;
        for (; p + 2 <= end - first; p += 2) even = add(p, even), odd = add(p + 1, odd);
        if (p < end - first) even = add(p, even);
        float* total = sums + tap * channels + c;
        store(total, load(total, count) + (even + odd), count);
      }
    }
  }
}

}  // namespace
}  // namespace gpugraph
