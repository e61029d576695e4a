// Layer norm of `parts + bias + residual`, in float32, which finishes the product before it and
// rounds the factors of the next. Rows are not LONG; see rows.cuh for the other settings.
//
// SPLIT    whether there are several parts, as a split product leaves them
// Rounded  the type of `copy`
//
// Any pointer but `parts` may be null.
#include "complaint.cuh"
#include "normalise.cuh"

struct Args {
  const float* parts;
  const float* bias;
  const float* residual;
  const float* scale;
  const float* shift;
  float* out;
  Rounded* copy;
  Complaint* complaint;
  int what;
  float epsilon;
  int splits;
  Index rows, length;
  int team_bits;
};

struct Sum {
  Floats x;
};

// Adds the parts after the first in a fixed order.
template <class Row> INLINE void add_other_parts(const Args& a, const Team& team, Row& row) {
  constexpr int IN_FLIGHT = 4;
  for (int first = 1; first < a.splits; first += IN_FLIGHT) {
    Floats terms[IN_FLIGHT][BATCH];
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {  // without a branch, so that the loads overlap
      const Index start = lesser(first + j, a.splits - 1) * a.rows * a.length + team.start;
#pragma unroll
      for (int k = 0; k < BATCH; ++k)
        terms[j][k] = load<WIDTH>(a.parts + (start + lesser(row.column(0, k), team.last)));
    }
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          row.items[k].x[i] += first + j < a.splits ? terms[j][k][i] : 0;
      }
    }
  }
}

KERNEL __launch_bounds__(THREADS, SPLIT ? 1 : RESIDENT) NAME(const Args a) {
  await_earlier_kernels();
  static_assert(!LONG, "the sums must stay in registers");
  SHARED(Board, board);
  const Team team(a, board);
  auto row = share_of(team, [&](Index c) {
    Sum at{load<WIDTH>(a.parts + (team.start + c))};
    const Floats bias = weights(a.bias, c, 0), residual = weights(a.residual, team.start + c, 0);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) at.x[i] = at.x[i] + bias[i] + residual[i];
    return at;
  });
  if constexpr (SPLIT) add_other_parts(a, team, row);

  const float pivot =  // the row's first sum, which only one member has
      team.all(team.member ? 0 : row.items[0].x[0], [](float x, float y) { return x + y; });
  const Spread spread = spread_of(row, pivot, a.length, a.epsilon);
  row.each([&](const Sum& at, Index c) {
    const Floats y = normalised(at.x, spread, weights(a.scale, c, 1), weights(a.shift, c, 0));
    if (a.out) store(a.out + (team.start + c), y);
    if (a.copy) store(a.copy + (team.start + c), narrowed<Rounded>(a, y));
  });
}
