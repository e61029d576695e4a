// The cross-entropy of the softmax of rows, and its gradient. See rows.cuh for the other settings.
//
// Label     an integer type, for one class per row; or Value, for a weight on every class
// GRADIENT  whether `out` gets the gradient for `dy`, which is shaped like the loss
#include "complaint.cuh"
#include "rows.cuh"

struct Args {
  const Value* x;
  const Label* labels;
  const Value* dy;
  float* statistics;  // per row: its maximum, and the inverse of the sum of exp(x - maximum)
  Value* out;
  Complaint* complaint;
  i64 what, ignore_index;
  Index rows, length;
  int team_bits;
};

constexpr bool SOFT = is_same<Label, Value>;

KERNEL __launch_bounds__(THREADS, RESIDENT) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  const Team team(a, board);
  auto row = share_of(team, [&](Index c) {
    Both at{load_wide<WIDTH>(a.x + (team.start + c)), {}};
    if constexpr (SOFT) at.y = convert_all<float>(load<WIDTH>(a.labels + (team.start + c)));
    return at;
  });
  const i64 label = SOFT || team.length == 0 ? 0 : convert<i64>(a.labels[team.row]);
  const bool ignored = !SOFT && label == a.ignore_index;
  const bool counts = !ignored && label >= 0 && label < a.length;

  if constexpr (GRADIENT) {
    if (team.length == 0) return;
    const auto found = load<2>(a.statistics + 2 * team.row);
    const float g = widen(a.dy[team.row]), top = found[0], factor = g * found[1];
    row.write(a.out, [&](const Both& at, Index c, int i) {
      const float wanted = SOFT ? at.y[i] * g : c + i == Index(label) ? g : 0.f;
      return counts ? fn::exp(at.x[i] - top) * factor - wanted : 0.f;
    });
  } else {
    const float top = row.largest([](const Both& at, int i) { return at.x[i]; });
    const float total = row.sum([&](const Both& at, int i) { return fn::exp(at.x[i] - top); });
    const float level = fn::log(total);
    float loss = 0;
    if constexpr (SOFT) {
      // A class of weight 0 adds nothing, even where its logit is minus infinity.
      loss = row.sum([&](const Both& at, int i) {
        return at.y[i] == 0 ? 0.f : at.y[i] * (level - (at.x[i] - top));
      });
    }
    if (!team.leads()) return;
    if (!SOFT && counts) loss = level - (widen(a.x[team.start + Index(label)]) - top);
    if (!counts && !ignored) complain_of_index(a, label);
    a.out[team.row] = convert<Value>(loss);
    store(a.statistics + 2 * team.row, Pack<float, 2>{top, 1 / total});
  }
}
