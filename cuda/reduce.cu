// Reductions over any axes, in an order that depends only on the shapes.
//
// A team of threads serves each output. A long reduction is also cut into chunks, one per block;
// their totals go to `partials`, and a second launch with SECOND_PASS joins them.
//
// Value, Result     the types of `x` and `out`
// HOW               Sum, Product, Largest, Smallest, FirstLargest or FirstSmallest
// ROWS              whether the reduced axes are the fastest in memory
// WIDTH             elements per load, along the fastest axis
// KEPT, REDUCED     the numbers of axes
// SECOND_PASS       whether to read `partials` in place of `x`
#include "functions.cuh"
#include "index.cuh"

using Number = Wide<Value>;

struct Sum {
  using Total = Either<is_float<Number>, double, i64>;
  INLINE static Total start() { return 0; }
  INLINE static Total lift(Number x, Index) { return x; }
  INLINE static Total join(Total a, Total b) { return fn::add(a, b); }
  INLINE static Total finish(Total sum, i64 count) {
    return count == 1 ? sum : fn::divide(sum, Total(count));
  }
};

struct Product {
  using Total = Number;
  INLINE static Total start() { return 1; }
  INLINE static Total lift(Number x, Index) { return x; }
  INLINE static Total join(Total a, Total b) { return fn::multiply(a, b); }
  INLINE static Total finish(Total product, i64) { return product; }
};

template <bool LARGEST> struct Extreme {
  using Total = Number;
  INLINE static Total start() { return LARGEST ? lowest<Number>() : highest<Number>(); }
  INLINE static Total lift(Number x, Index) { return x; }
  INLINE static Total join(Total a, Total b) {
    return LARGEST ? fn::maximum(a, b) : fn::minimum(a, b);
  }
  INLINE static Total finish(Total extreme, i64) { return extreme; }
};

template <bool LARGEST> struct FirstExtreme {
  struct Total {
    Number value;
    Index position;
  };
  INLINE static bool beats(Number a, Number b) {
    return (LARGEST ? a > b : a < b) || (a != a && b == b);
  }
  INLINE static Total start() { return {Extreme<LARGEST>::start(), highest<Index>()}; }
  INLINE static Total lift(Number x, Index position) { return {x, position}; }
  INLINE static Total join(Total a, Total b) {
    const bool second =
        beats(b.value, a.value) || (!beats(a.value, b.value) && b.position < a.position);
    return {second ? b.value : a.value, second ? b.position : a.position};
  }
  INLINE static i64 finish(Total best, i64) { return best.position; }
};

using Largest = Extreme<true>;
using Smallest = Extreme<false>;
using FirstLargest = FirstExtreme<true>;
using FirstSmallest = FirstExtreme<false>;
using Total = HOW::Total;

struct Args {
  const Value* x;
  Total* partials;
  Result* out;
  i64 divisor;
  Index outputs, length, chunk;
  int team_bits;
  Divisor tiles;
  Divisor kept_sizes[KEPT];
  Index kept_strides[2 * KEPT];
  Divisor reduced_sizes[REDUCED];
  Index reduced_strides[REDUCED];
};

constexpr int OWNED = ROWS ? 1 : WIDTH;  // outputs per thread
constexpr int STEP = ROWS ? WIDTH : 1;   // reduced elements per load

struct Board {
  Total totals[OWNED][THREADS];
};

INLINE void accumulate(const Args& a, Index base, Index position, Total (&totals)[OWNED]) {
  Index offset[1];
  locate(position, a.reduced_sizes, a.reduced_strides, offset);
  if constexpr (SECOND_PASS) {
    totals[0] = HOW::join(totals[0], a.partials[base + offset[0]]);
  } else {
    const auto values = load_wide<WIDTH>(a.x + (base + offset[0]));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      Total& total = totals[ROWS ? 0 : i];
      total = HOW::join(total, HOW::lift(values[i], ROWS ? position + i : position));
    }
  }
}

KERNEL __launch_bounds__(THREADS, sizeof(Value) == 8 ? 4 : 0) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  const int thread = threadIdx.x, team = 1 << a.team_bits, teams = THREADS >> a.team_bits;
  const int member = ROWS ? thread & (team - 1) : thread / teams;
  const int seat = ROWS ? thread >> a.team_bits : thread & (teams - 1);
  Index part = blockIdx.x;
  const Index output = (a.tiles.peel(part) * teams + seat) * OWNED;
  const bool active = output < a.outputs;

  Total totals[OWNED];
#pragma unroll
  for (int i = 0; i < OWNED; ++i) totals[i] = HOW::start();
  Index offsets[2];
  locate(active ? output : 0, a.kept_sizes, a.kept_strides, offsets);
  if (active) {
    const Index end = lesser(a.length, (part + 1) * a.chunk), jump = team * STEP;
    Index position = part * a.chunk + member * STEP;
    // Four loads in flight hide the latency of memory.
    for (; position + 3 * jump < end; position += 4 * jump) {
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulate(a, offsets[0], position + i * jump, totals);
    }
    for (; position < end; position += jump) accumulate(a, offsets[0], position, totals);
  }

  // Each round, the upper half of the remaining members hands its totals to the lower half.
  for (int remaining = team / 2; remaining > 0; remaining /= 2) {
    if (member >= remaining && member < 2 * remaining) {
#pragma unroll
      for (int i = 0; i < OWNED; ++i) board.totals[i][thread] = totals[i];
    }
    __syncthreads();
    if (member < remaining) {
      const int partner = thread + (ROWS ? remaining : remaining * teams);
#pragma unroll
      for (int i = 0; i < OWNED; ++i) totals[i] = HOW::join(totals[i], board.totals[i][partner]);
    }
  }

  if (!active || member != 0) return;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const Index target = offsets[1] + i * a.kept_strides[KEPT];
    if (a.chunk < a.length) a.partials[part * a.outputs + target] = totals[i];
    else a.out[target] = convert<Result>(HOW::finish(totals[i], a.divisor));
  }
}
