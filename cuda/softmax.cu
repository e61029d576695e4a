// Softmax or its logarithm along rows, and their gradients. See rows.cuh for the other settings.
//
// LOGARITHM  whether the result is the logarithm
// GRADIENT   whether `x` holds results, and `out` gets the gradient for `dy`
#include "rows.cuh"

struct Args {
  const Value* x;
  const Value* dy;
  Value* out;
  float floor;  // for an element less its row's largest
  Index rows, length;
  int team_bits;
};

INLINE void forward(const Args& a, const Team& team) {
  auto row = share_of(team, [&](Index c) { return load_wide<WIDTH>(a.x + (team.start + c)); });
  const float top = row.largest([](const Floats& x, int i) { return x[i]; });
  const auto shifted = [&](float x) { return fn::maximum(x - top, a.floor); };
  const float total = row.sum([&](const Floats& x, int i) { return fn::exp(shifted(x[i])); });
  const float level = LOGARITHM ? fn::log(total) : 1 / total;
  row.write(a.out, [&](const Floats& x, Index, int i) {
    return LOGARITHM ? shifted(x[i]) - level : fn::exp(shifted(x[i])) * level;
  });
}

INLINE void backward(const Args& a, const Team& team) {
  auto row = share_of(team, [&](Index c) {
    const Index at = team.start + c;
    return Both{load_wide<WIDTH>(a.dy + at), load_wide<WIDTH>(a.x + at)};
  });
  const float total =
      row.sum([](const Both& at, int i) { return LOGARITHM ? at.x[i] : at.x[i] * at.y[i]; });
  row.write(a.out, [&](const Both& at, Index, int i) {
    const float g = at.x[i], y = at.y[i];
    return LOGARITHM ? g - fn::exp(y) * total : y * (g - total);
  });
}

KERNEL __launch_bounds__(THREADS, RESIDENT) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  const Team team(a, board);
  if constexpr (GRADIENT) backward(a, team);
  else forward(a, team);
}
