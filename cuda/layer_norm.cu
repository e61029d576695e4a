// Layer norm along rows, and its gradient for `x`. See rows.cuh for the other settings.
//
// Weight    the type of the scale and the bias, either of which may be null
// GRADIENT  whether `out` gets the gradient for `dy`. Each row's mean and inverse standard
//           deviation then go to `spreads`, if given, for affine_grad.cu
#include "normalise.cuh"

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

  const Spread spread = spread_of(row, widen(a.x[team.start]), a.length, a.epsilon);

  if constexpr (GRADIENT) {
    const float share = 1 / float(a.length);
    const auto unit = [&](const Both& at, int i) { return spread.unit(at.x[i]); };
    const float level = share * row.sum([](const Both& at, int i) { return at.y[i]; });
    const float slope =
        share * row.sum([&](const Both& at, int i) { return at.y[i] * unit(at, i); });
    row.write(a.out, [&](const Both& at, Index, int i) {
      return (at.y[i] - mad(unit(at, i), slope, level)) * spread.inverse;
    });
    if (a.spreads && team.leads())
      store(a.spreads + 2 * team.row, Pack<float, 2>{spread.mean, spread.inverse});
  } else {
    row.each([&](const Both& at, Index c) {
      const Floats y = normalised(at.x, spread, weights(a.scale, c, 1), weights(a.bias, c, 0));
      store(a.out + (team.start + c), convert_all<Value>(y));
    });
  }
}
