// Convolution with one filter per channel, and its two gradients. Weights are [R, S, C], and all
// images are dense and channels-last. The settings are those of epilogue.cuh, and:
//
// PASS                    forward, data_grad or weight_grad
// WIDTH                   channels per thread
// RUN                     neighbouring pixels per thread in `forward`, which share their loads
// TAPS_Y, STRIDE_Y, GAP_Y the window's size, stride and dilation; likewise for X
#include "index.cuh"
#include "epilogue.cuh"

struct Args {
  const Value* source;  // x, or dy in data_grad
  const Value* factor;  // the weight, or dy in weight_grad
  const Value* bias;
  const Value* residual;
  Number* partials;
  Value* out;
  Number p0, p1, p2;
  Index count, pixels;
  Divisor packs, columns, rows;
  int height, width;  // of `source`
  int out_width, top, left, chunk;
};

using Numbers = Pack<Number, WIDTH>;

INLINE Index channels(const Args& a) { return a.packs.value * WIDTH; }

INLINE Numbers read(const Args& a, Index image, int y, int x, Index channel) {
  if (!(within(y, a.height) & within(x, a.width))) return splat<WIDTH>(Number(0));
  const Index pixel = (image * a.height + y) * a.width + x;
  return load_wide<WIDTH>(a.source + (pixel * channels(a) + channel));
}

INLINE Numbers tap(const Args& a, int r, int s, Index channel) {
  return load_wide<WIDTH>(a.factor + ((r * TAPS_X + s) * channels(a) + channel));
}

INLINE void add_product(Numbers& sums, const Numbers& x, const Numbers& y) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sums[i] = mad(x[i], y[i], sums[i]);
}

// `columns` counts runs of pixels here.
INLINE void forward(const Args& a, Index image, Index channel) {
  const int first = a.columns.peel(image) * RUN, row = a.rows.peel(image);
  constexpr int SPAN = (RUN - 1) * STRIDE_X + (TAPS_X - 1) * GAP_X + 1;
  Numbers sums[RUN] = {};
#pragma unroll(TAPS_Y <= 3 ? TAPS_Y : 1)
  for (int r = 0; r < TAPS_Y; ++r) {
    const int y = row * STRIDE_Y - a.top + r * GAP_Y;
    Numbers line[SPAN];  // the compiler drops the loads that no tap uses
#pragma unroll
    for (int i = 0; i < SPAN; ++i) line[i] = read(a, image, y, first * STRIDE_X - a.left + i, channel);
#pragma unroll
    for (int s = 0; s < TAPS_X; ++s) {
      const Numbers weight = tap(a, r, s, channel);
#pragma unroll
      for (int i = 0; i < RUN; ++i) add_product(sums[i], line[i * STRIDE_X + s * GAP_X], weight);
    }
  }
  const Index start = ((image * a.rows.value + row) * a.out_width + first) * channels(a) + channel;
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (first + i < a.out_width) add_bias_and_residual(a, sums[i], channel, start + i * channels(a));
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (first + i < a.out_width) activate_and_store(a, sums[i], start + i * channels(a));
}

INLINE void data_grad(const Args& a, Index pixel, Index channel) {
  Index image = pixel;
  const int column = a.columns.peel(image), row = a.rows.peel(image);
  Numbers sums = {};
#pragma unroll
  for (int r = 0; r < TAPS_Y; ++r) {
    const int y = row + a.top - r * GAP_Y;
    if (y % STRIDE_Y != 0) continue;
#pragma unroll
    for (int s = 0; s < TAPS_X; ++s) {
      const int x = column + a.left - s * GAP_X;
      if (x % STRIDE_X != 0) continue;
      add_product(sums, read(a, image, y / STRIDE_Y, x / STRIDE_X, channel), tap(a, r, s, channel));
    }
  }
  store(a.out + (pixel * channels(a) + channel), convert_all<Value>(sums));
}

// A thread sums `chunk` pixels for a band of the window's rows; a reduction then adds the chunks.
INLINE void weight_grad(const Args& a, Index part, Index channel) {
  constexpr int BAND = TAPS_Y * TAPS_X <= 9 ? TAPS_Y : 1, BANDS = TAPS_Y / BAND;
  const int first_r = part % BANDS * BAND;
  const Index begin = part / BANDS * a.chunk, end = lesser(begin + a.chunk, a.pixels);
  Numbers sums[BAND * TAPS_X] = {};
  for (Index pixel = begin; pixel < end; ++pixel) {
    Index image = pixel;
    const int x = int(a.columns.peel(image)) * STRIDE_X - a.left;
    const int y = int(a.rows.peel(image)) * STRIDE_Y - a.top + first_r * GAP_Y;
    const Numbers dy = load_wide<WIDTH>(a.factor + (pixel * channels(a) + channel));
#pragma unroll
    for (int i = 0; i < BAND * TAPS_X; ++i)
      add_product(sums[i], read(a, image, y + i / TAPS_X * GAP_Y, x + i % TAPS_X * GAP_X, channel),
                  dy);
  }
#pragma unroll
  for (int i = 0; i < BAND * TAPS_X; ++i)
    store(a.partials + ((part * BAND * TAPS_X + i) * channels(a) + channel), sums[i]);
}

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  Index rest = thread_number();
  if (rest >= a.count) return;
  const Index channel = a.packs.peel(rest) * WIDTH;
  PASS(a, rest, channel);
}
