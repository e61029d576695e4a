// Convolution and its two gradients as implicit products. Weights are [K, R, S, C] and results are
// channels-last. The settings are those of product.cuh, and:
//
// PASS  Forward (a = x, b = weight), DataGrad (a = dy, b = weight) or WeightGrad (a = dy, b = x)
#include ENGINE

struct Args {
  const Value* a;
  const Value* b;
  const Bias* bias;
  const Residual* residual;
  Number* partials;
  Result* out;
  Complaint* complaint;
  int what;
  Number p0, p1, p2;
  int m, n, k, split_depth;
  Index out_size;
  Divisor column_tiles, row_tiles, splits;
  Index strides[4];                  // of the images that windows move over: x, or dy in DataGrad
  Divisor channels, taps_across;     // of those images, per group; the window's width
  Divisor rows, columns;             // the positions of the window
  int groups, image[2], positions[2];
  int size[2], stride[2], before[2], dilation[2];
  int tap_step[2], position_step[2];  // see Phase
};

// How windows move along one axis: window i reads i * stride + start + tap * dilation.
struct Sweep {
  int length, stride, start, dilation;
};

// Images unfolded into one line per window, with depths that run over (tap down, tap across,
// channel). TRANSPOSED exchanges lines and depths.
template <bool TRANSPOSED> struct Windows {
  const Value* data;
  const Args& args;
  Sweep down, across;
  Divisor rows, columns, taps_across;

  INLINE Spot window(Index i) const {
    const int x = int(columns.peel(i)) * across.stride + across.start;
    const int y = int(rows.peel(i)) * down.stride + down.start;
    return {i * args.strides[0] + y * args.strides[2] + x * args.strides[3], y, x};
  }

  INLINE Spot tap(Index k) const {
    const Index channel = args.channels.peel(k);
    const int x = int(taps_across.peel(k)) * across.dilation, y = int(k) * down.dilation;
    return {channel * args.strides[1] + y * args.strides[2] + x * args.strides[3], y, x};
  }

  INLINE Spot line(int i) const { return TRANSPOSED ? tap(i) : window(i); }
  INLINE Spot depth(int k) const { return TRANSPOSED ? window(k) : tap(k); }
  INLINE bool holds(Spot line, Spot depth) const {
    return within(line.y + depth.y, down.length) & within(line.x + depth.x, across.length);
  }
};

template <bool TRANSPOSED>
INLINE Windows<TRANSPOSED> input_windows(const Args& args, const Value* x, Index group) {
  return {x + group * args.channels.value * args.strides[1],
          args,
          {args.image[0], args.stride[0], -args.before[0], args.dilation[0]},
          {args.image[1], args.stride[1], -args.before[1], args.dilation[1]},
          args.rows,
          args.columns,
          args.taps_across};
}

struct Forward {
  Windows<false> a;
  Matrix b;
  int m, k;
  Index first_bias, pixel_size;

  INLINE Forward(const Args& args, Index group)
      : a(input_windows<false>(args, args.a, group)),
        b{args.b + group * args.n * args.k, args.k, 1},
        m(args.m), k(args.k), first_bias(group * args.n), pixel_size(Index(args.groups) * args.n) {}

  INLINE Index row(int i) const { return i * pixel_size + first_bias; }
};

// `dy` is dense and channels-last.
struct WeightGrad {
  Matrix a;
  Windows<true> b;
  int m, n, k;
  Index first_row, first_bias = 0;

  INLINE WeightGrad(const Args& args, Index group)
      : a{args.a + group * args.m, 1, Index(args.groups) * args.m},
        b(input_windows<true>(args, args.b, group)),
        m(args.m), n(args.n), k(args.k), first_row(group * args.m) {}

  INLINE Index row(int i) const { return (first_row + i) * n; }
};

// Along one axis, the pixels with the same remainder by the stride are reached by the same taps:
// every `tap_step`-th from `first_tap`. Each such phase is a convolution of `dy` with stride 1, so
// the data gradient multiplies none of the zeros that a transposed convolution would insert.
struct Phase {
  int first_pixel, pixels, first_tap, taps;
  Sweep sweep;

  template <int AXIS> INLINE static Phase of(const Args& args, int phase) {
    const int stride = args.stride[AXIS], size = args.size[AXIS], step = args.tap_step[AXIS];
    if (!STRIDED) {
      const Sweep sweep{args.positions[AXIS], 1, args.before[AXIS], -args.dilation[AXIS]};
      return {0, args.image[AXIS], 0, size, sweep};
    }
    int tap = 0, reach = phase + args.before[AXIS];
    for (; tap < size && reach % stride != 0; ++tap) reach -= args.dilation[AXIS];
    return {phase,
            (args.image[AXIS] - phase + stride - 1) / stride,
            tap,
            (size - tap + step - 1) / step,
            {args.positions[AXIS], 1, reach / stride, -args.position_step[AXIS]}};
  }
};

// The taps of a phase: lines are input channels, depths (tap down, tap across, output channel).
struct PhaseWeights {
  const Value* data;
  const Args& args;
  Divisor taps_across;

  INLINE Spot line(int i) const { return {i, 0, 0}; }
  INLINE Spot depth(Index k) const {
    const Index filter = args.channels.peel(k), x = taps_across.peel(k) * args.tap_step[1];
    const Index y = k * args.tap_step[0];
    return {((filter * args.size[0] + y) * args.size[1] + x) * args.n, 0, 0};
  }
  INLINE bool holds(Spot, Spot) const { return true; }
};

// STRIDED says whether there are several phases. The batch number is (group, phase down, phase
// across), and the host's `m`, `rows` and `columns` are those of the first phase, the largest.
struct DataGrad {
  const Args& args;
  Index group;
  Phase down, across;
  Windows<false> a;
  PhaseWeights b;
  int m, k;
  Index first_bias = 0;

  INLINE static Divisor divisor(int value, const Divisor& usual) {
    return !STRIDED || value == usual.value || value == 0 ? usual : Divisor::of(value);
  }

  INLINE DataGrad(const Args& args, int batch)
      : args(args),
        group(STRIDED ? batch / args.stride[1] / args.stride[0] : batch),
        down(Phase::of<0>(args, batch / args.stride[1] % args.stride[0])),
        across(Phase::of<1>(args, batch % args.stride[1])),
        a{args.a + group * args.channels.value * args.strides[1],
          args,
          down.sweep,
          across.sweep,
          divisor(down.pixels, args.rows),
          divisor(across.pixels, args.columns),
          divisor(across.taps, args.taps_across)},
        b{args.b + ((group * args.channels.value * args.size[0] + down.first_tap) * args.size[1] +
                    across.first_tap) * args.n,
          args, a.taps_across},
        m(STRIDED ? args.m / int(args.rows.value * args.columns.value) * down.pixels * across.pixels
                  : args.m),
        k(down.taps * across.taps * int(args.channels.value)) {}

  INLINE Index row(Index i) const {
    if (STRIDED) {
      const Index x = a.columns.peel(i) * args.stride[1] + across.first_pixel;
      const Index y = a.rows.peel(i) * args.stride[0] + down.first_pixel;
      i = (i * args.image[0] + y) * args.image[1] + x;
    }
    return (i * args.groups + group) * args.n;
  }
};

KERNEL __launch_bounds__(THREADS, RESIDENT) NAME(const Args args) {
  await_earlier_kernels();
  multiply<PASS>(args);
}
