// Layer norm along rows, and its gradient for `x`. See rows.cuh for the other settings.
//
// Weight    the type of the scale and the bias, either of which may be null
// GRADIENT  whether `out` gets the gradient for `dy`. Each row's mean and inverse standard
//           deviation then go to `spreads`, if given, for affine_grad.cu
#include "rows.cuh"

struct Args {
  const Value* x;
  const Value* dy;
  const Weight* scale;
  const Weight* bias;
  Value* out;
  float* spreads;
  float epsilon;
  Index rows, length;
  int team_bits;
};

INLINE Floats weights(const Weight* values, Index column, float absent) {
  return values ? load_wide<WIDTH>(values + column) : splat<WIDTH>(absent);
}

KERNEL __launch_bounds__(THREADS, RESIDENT) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  const Team team(a, board);
  // For the gradient, y is dy times the scale.
  auto row = share_of(team, [&](Index c) {
    Both at{load_wide<WIDTH>(a.x + (team.start + c)), {}};
    if constexpr (GRADIENT) {
      const Floats dy = load_wide<WIDTH>(a.dy + (team.start + c)), scale = weights(a.scale, c, 1);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) at.y[i] = dy[i] * scale[i];
    }
    return at;
  });

  // Measuring from the first element keeps the mean accurate for values far from zero.
  const float pivot = widen(a.x[team.start]), share = 1 / float(a.length);
  const float excess = row.sum([&](const Both& at, int i) { return at.x[i] - pivot; });
  const float mean = pivot + share * excess;
  const float squares =
      row.sum([&](const Both& at, int i) { return (at.x[i] - mean) * (at.x[i] - mean); });
  const float inverse = fn::rsqrt(squares * share + a.epsilon);
  const auto unit = [&](const Both& at, int i) { return (at.x[i] - mean) * inverse; };

  if constexpr (GRADIENT) {
    const float level = share * row.sum([](const Both& at, int i) { return at.y[i]; });
    const float slope =
        share * row.sum([&](const Both& at, int i) { return at.y[i] * unit(at, i); });
    row.write(a.out, [&](const Both& at, Index, int i) {
      return (at.y[i] - mad(unit(at, i), slope, level)) * inverse;
    });
    if (a.spreads && team.leads()) store(a.spreads + 2 * team.row, Pack<float, 2>{mean, inverse});
  } else {
    row.each([&](const Both& at, Index c) {
      const Floats scale = weights(a.scale, c, 1);
      Floats y = weights(a.bias, c, 0);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) y[i] = mad(unit(at, i), scale[i], y[i]);
      store(a.out + (team.start + c), convert_all<Value>(y));
    });
  }
}
