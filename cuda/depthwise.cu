// Convolution with one filter per channel, and its two gradients. Weights are [R, S, C], and all
// images are dense and channels-last. The settings are those of epilogue.cuh, and:
//
// PASS                    forward, data_grad or weight_grad
// WIDTH                   channels per thread
// RUN                     pixels of a row that a thread takes together, to share their loads
// TAPS_Y, STRIDE_Y, GAP_Y the window's size, stride and dilation; likewise for X
#include "index.cuh"
#include "epilogue.cuh"

struct Args {
  const Value* source;  // x, or dy in data_grad
  const Value* factor;  // the weight, or dy in weight_grad
  const Bias* bias;
  const Residual* residual;
  Number* partials;
  Result* out;
  Complaint* complaint;
  int what;
  Number p0, p1, p2;
  Index count, runs;
  Divisor packs, columns, rows;  // `columns` counts runs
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

// The part of an image row that the windows of a run cover. Loads that no tap uses compile away.
struct Line {
  static constexpr int SPAN = (RUN - 1) * STRIDE_X + (TAPS_X - 1) * GAP_X + 1;
  Numbers items[SPAN];

  INLINE Line(const Args& a, Index image, int row, int r, int first, Index channel) {
    const int y = row * STRIDE_Y - a.top + r * GAP_Y, x = first * STRIDE_X - a.left;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) items[i] = read(a, image, y, x + i, channel);
  }

  INLINE const Numbers& under(int i, int s) const { return items[i * STRIDE_X + s * GAP_X]; }
};

INLINE Index run_start(const Args& a, Index image, int row, int first, Index channel) {
  return ((image * a.rows.value + row) * a.out_width + first) * channels(a) + channel;
}

INLINE void forward(const Args& a, Index image, Index channel) {
  const int first = a.columns.peel(image) * RUN, row = a.rows.peel(image);
  Numbers sums[RUN] = {};
#pragma unroll(TAPS_Y <= 3 ? TAPS_Y : 1)
  for (int r = 0; r < TAPS_Y; ++r) {
    const Line line(a, image, row, r, first, channel);
#pragma unroll
    for (int s = 0; s < TAPS_X; ++s) {
      const Numbers weight = tap(a, r, s, channel);
#pragma unroll
      for (int i = 0; i < RUN; ++i) add_product(sums[i], line.under(i, s), weight);
    }
  }
  const Index start = run_start(a, image, row, first, channel), step = channels(a);
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (first + i < a.out_width) add_bias_and_residual(a, sums[i], channel, start + i * step);
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (first + i < a.out_width) activate_and_store(a, sums[i], start + i * step);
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
  store(a.out + (pixel * channels(a) + channel), narrowed<Result>(a, sums));
}

// A thread sums `chunk` runs for one row of the window; a reduction then adds the chunks.
INLINE void weight_grad(const Args& a, Index part, Index channel) {
  const int r = part % TAPS_Y;
  const Index begin = part / TAPS_Y * a.chunk, end = lesser(begin + a.chunk, a.runs);
  Numbers sums[TAPS_X] = {};
  for (Index run = begin; run < end; ++run) {
    Index image = run;
    const int first = a.columns.peel(image) * RUN, row = a.rows.peel(image);
    const Value* dy = a.factor + run_start(a, image, row, first, channel);
    const int last = lesser(RUN, a.out_width - first) - 1;
    Numbers factors[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) factors[i] = load_wide<WIDTH>(dy + lesser(i, last) * channels(a));
    const Line line(a, image, row, r, first, channel);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
#pragma unroll
      for (int s = 0; s < TAPS_X; ++s)
        if (i <= last) add_product(sums[s], line.under(i, s), factors[i]);
    }
  }
#pragma unroll
  for (int s = 0; s < TAPS_X; ++s)
    store(a.partials + ((part * TAPS_X + s) * channels(a) + channel), sums[s]);
}

// Left to choose, the compiler would spill a little of the widest variants to fit one more block.
// Before sm_75 it would spill others too.
KERNEL __launch_bounds__(THREADS, __CUDA_ARCH__ < 750 ? 2 : WIDTH == 8 ? 3 : 0) NAME(const Args a) {
  await_earlier_kernels();
  Index rest = thread_number();
  if (rest >= a.count) return;
  const Index channel = a.packs.peel(rest) * WIDTH;
  PASS(a, rest, channel);
}
