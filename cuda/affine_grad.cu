// The gradients of a layer norm's scale and bias: sums down the columns, which are the channels of
// channels.cuh. `spreads` comes from layer_norm.cu.
//
// Weight  the gradients' type
// FINISH  whether to add up the chunks' sums, with one block per tile
#include "channels.cuh"

struct Args {
  const Value* x;
  const Value* dy;
  const float* spreads;
  Sums* partials;
  Weight* dscale;
  Weight* dbias;
  Index channels, positions, span;
  int chunks, lane_bits;
  Divisor tiles, packs;
};

struct Item {
  Pack<Value, WIDTH> x, dy;
  Pack<float, 2> spread;
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  SHARED(Board, board);
  const Seat<Args> seat(a);
  if constexpr (FINISH) {
    const Sums sums = seat.totals(board);
    if (!seat.keeps_account()) return;
    a.dbias[seat.account()] = convert<Weight>(sums.first);
    a.dscale[seat.account()] = convert<Weight>(sums.second);
  } else {
    Floats firsts{}, seconds{};
    const auto fetch = [&](Index at, Index row) {
      return Item{load<WIDTH>(a.x + at), load<WIDTH>(a.dy + at), load<2>(a.spreads + 2 * row)};
    };
    seat.walk<true>(fetch, [&](const Item& item, Index) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const float g = widen(item.dy[i]);
        firsts[i] += g;
        seconds[i] = mad(g, (widen(item.x[i]) - item.spread[0]) * item.spread[1], seconds[i]);
      }
    });
    Sums sums[OWNED];
#pragma unroll
    for (int i = 0; i < OWNED; ++i) sums[i] = {firsts[i], seconds[i]};
    seat.publish(sums, board);
  }
}
