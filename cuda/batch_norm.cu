// The passes of batch norm with its activation. See channels.cuh for the other settings.
//
// PASS        SUMS, then FORWARD; or GRADIENT_SUMS, then BACKWARD. Without `partials`, FORWARD uses
//             the given statistics, and BACKWARD finds only the gradient of `x`. TALLIES does the
//             work of SUMS from what a product has noted, and its positions are rows of `tallies`
// ACTIVATION  Identity, Relu, Clip or LeakyRelu. Gradients recompute its input from `x`
// SHORTCUT    whether FORWARD adds `other` before the activation; and whether GRADIENT_SUMS stores
//             and then sums the gradient before such a relu: `dy + other`, where `gate` is positive
#include "channels.cuh"
#include "tally.cuh"

enum { SUMS, TALLIES, FORWARD, GRADIENT_SUMS, BACKWARD };

struct Identity {
  INLINE static float of(float z, float) { return z; }
  INLINE static float passed(float g, float, float) { return g; }
};

struct Relu {
  INLINE static float of(float z, float) { return fn::relu(z); }
  INLINE static float passed(float g, float z, float) { return z > 0 ? g : 0; }
};

struct Clip {
  INLINE static float of(float z, float high) { return fn::clip(z, 0.f, high); }
  INLINE static float passed(float g, float z, float high) { return z > 0 && z < high ? g : 0; }
};

struct LeakyRelu {
  INLINE static float of(float z, float slope) { return fn::leaky_relu(z, slope); }
  INLINE static float passed(float g, float z, float slope) { return z > 0 ? g : g * slope; }
};

struct Args {
  const Value* x;
  const Value* dy;
  const Value* other;
  const Value* gate;
  const Tally* tallies;
  Value* out;
  Sums* partials;
  const float* scale;
  const float* bias;
  const float* mean;
  const float* variance;
  float* firsts;   // the batch's mean, or the gradient of the bias
  float* seconds;  // its variance, or the gradient of the scale
  float* new_mean;
  float* new_variance;
  float epsilon, parameter, kept, taken;
  int of_batch;  // whether the statistics of a gradient depend on `x`
  Index channels, positions, span;
  int chunks, lane_bits;
  Divisor tiles, packs;
};

// With d = x - mean, the result is activation(d * factor + bias). With g the gradient before the
// activation, that of x is g * factor - (d * slope + level).
struct Line {
  float mean, factor, bias, slope, level;
};

struct Lines {
  Line of[WIDEST_TILE];
};

struct Item {
  Pack<Value, WIDTH> x, dy, other, gate;
};

// What a separate launch would have stored.
INLINE float rounded(float x) { return widen(convert<Value>(x)); }

// The forward sums are measured from this, so that a mean far from zero does not cancel.
INLINE double origin(const Seat<Args>& seat, Index channel) {
  return widen(seat.a.x[seat.offset(0, channel)]);
}

// The sums of `count` numbers, once each has grown by `shift`.
INLINE Sums shifted(double first, double second, double count, double shift) {
  return {first + count * shift, second + shift * (2 * first + count * shift)};
}

INLINE void measure(const Args& a, const Seat<Args>& seat, Board& board) {
  Sums sums[OWNED] = {};
  if (seat.active()) {
    // A thread adds in float32, from an element of its own, and then moves to the origin.
    const Floats pivots = load_wide<WIDTH>(a.x + seat.offset(seat.nearby(), seat.channel()));
    Floats firsts{}, seconds{};
    int count = 0;
    seat.walk<false>([&](Index at, Index) { return load<WIDTH>(a.x + at); },
                     [&](const Pack<Value, WIDTH>& x, Index) {
                       ++count;
#pragma unroll
                       for (int i = 0; i < WIDTH; ++i) {
                         const float d = widen(x[i]) - pivots[i];
                         firsts[i] += d;
                         seconds[i] = mad(d, d, seconds[i]);
                       }
                     });
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const double shift = pivots[i] - origin(seat, seat.channel() + owner(i));
      sums[owner(i)] += shifted(firsts[i], seconds[i], count, shift);
    }
  }
  seat.publish(sums, board);
}

// A thread has one channel.
INLINE void gather(const Args& a, const Seat<Args>& seat, Board& board) {
  Sums sums[OWNED] = {};
  const double from = seat.active() ? origin(seat, seat.channel()) : 0;
  seat.walk<false>([&](Index at, Index) { return a.tallies[at]; },
                   [&](const Tally& t, Index) {
                     if (t.count == 0) return;
                     sums[0] += shifted(t.first, t.second, t.count, t.pivot - from);
                   });
  seat.publish(sums, board);
}

// The line of the channel whose account this thread keeps. The first chunk stores what is found.
INLINE Line settle(const Args& a, const Seat<Args>& seat, bool summed, Sums sums) {
  const Index c = seat.account();
  const double share = 1 / (double(a.positions) * (PLANES ? WIDTH : 1));
  float mean = a.mean[c], variance = a.variance[c];
  if (PASS == FORWARD && summed) {
    const double offset = sums.first * share, spread = sums.second * share - offset * offset;
    const float old_mean = mean, old_variance = variance;
    mean = float(origin(seat, c) + offset);
    variance = fn::relu(float(spread));
    if (seat.chunk == 0) {
      a.firsts[c] = mean;
      a.seconds[c] = variance;
      a.new_mean[c] = old_mean * a.kept + mean * a.taken;
      a.new_variance[c] = old_variance * a.kept + variance * a.taken;
    }
  }
  const float inverse = fn::rsqrt(variance + a.epsilon);
  Line line{mean, a.scale[c] * inverse, a.bias[c], 0, 0};
  if (PASS == BACKWARD && summed) {
    const double of_scale = sums.second * inverse;
    line.slope = float(of_scale * inverse * line.factor * share);
    line.level = float(sums.first * line.factor * share);
    if (seat.chunk == 0) {
      a.firsts[c] = float(sums.first);
      a.seconds[c] = float(of_scale);
    }
  }
  return line;
}

INLINE void apply(const Args& a, const Seat<Args>& seat, Board& board, Lines& shared) {
  const bool summed = PASS != GRADIENT_SUMS && a.partials;
  const Sums totals = summed ? seat.totals(board) : Sums{};
  if (seat.keeps_account()) shared.of[threadIdx.x] = settle(a, seat, summed, totals);
  __syncthreads();
  Line lines[OWNED] = {};
  if (seat.active()) {
#pragma unroll
    for (int i = 0; i < OWNED; ++i) lines[i] = shared.of[seat.slot + i];
  }

  Floats firsts{}, seconds{};
  const auto fetch = [&](Index at, Index) {
    Item item{load<WIDTH>(a.x + at), {}, {}, {}};
    if constexpr (PASS != FORWARD) item.dy = load<WIDTH>(a.dy + at);
    if (SHORTCUT && (PASS == FORWARD || a.other)) item.other = load<WIDTH>(a.other + at);
    if constexpr (SHORTCUT && PASS != FORWARD) item.gate = load<WIDTH>(a.gate + at);
    return item;
  };
  seat.walk<PASS != GRADIENT_SUMS>(fetch, [&](const Item& item, Index at) {
    Floats results{};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const Line& line = lines[owner(i)];
      const float d = widen(item.x[i]) - line.mean;
      // The activation sees what it would if the norm's result had been stored.
      float z = rounded(mad(d, line.factor, line.bias)), dy = widen(item.dy[i]);
      if constexpr (SHORTCUT && PASS == FORWARD) {
        z = rounded(z + widen(item.other[i]));
      } else if constexpr (SHORTCUT) {
        results[i] = dy = Relu::passed(rounded(dy + widen(item.other[i])), widen(item.gate[i]), 0);
      }
      const float g = ACTIVATION::passed(dy, z, a.parameter);
      if constexpr (PASS == FORWARD) {
        results[i] = ACTIVATION::of(z, a.parameter);
      } else if constexpr (PASS == BACKWARD) {
        results[i] = g * line.factor - (a.of_batch ? mad(d, line.slope, line.level) : 0.f);
      } else {
        firsts[i] += g;
        seconds[i] = mad(g, d, seconds[i]);
      }
    }
    if (PASS != GRADIENT_SUMS || SHORTCUT) store(a.out + at, convert_all<Value>(results));
  });

  if constexpr (PASS == GRADIENT_SUMS) {
    Sums sums[OWNED] = {};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[owner(i)] += {firsts[i], seconds[i]};
    seat.publish(sums, board);
  }
}

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  SHARED(Lines, lines);
  const Seat<Args> seat(a);
  if constexpr (PASS == SUMS) measure(a, seat, board);
  else if constexpr (PASS == TALLIES) gather(a, seat, board);
  else apply(a, seat, board, lines);
}
