// Adds the parts of a split product in a fixed order, and applies the epilogue of epilogue.cuh.
//
// WIDTH  elements per thread
#include "index.cuh"
#include "epilogue.cuh"

struct Args {
  const Bias* bias;
  const Residual* residual;
  const Number* partials;
  Result* out;
  Complaint* complaint;
  int what;
  Number p0, p1, p2;
  int splits;
  Index out_size;
  Divisor columns;
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index offset = thread_number() * WIDTH;
  if (offset >= a.out_size) return;
  constexpr int IN_FLIGHT = 8;
  auto sums = splat<WIDTH>(Number(0));
  for (int first = 0; first < a.splits; first += IN_FLIGHT) {
    Pack<Number, WIDTH> parts[IN_FLIGHT];
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j)  // without a branch, so that the loads overlap
      parts[j] = load<WIDTH>(a.partials + (lesser(first + j, a.splits - 1) * a.out_size + offset));
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[i] += first + j < a.splits ? parts[j][i] : 0;
    }
  }
  Index row = offset;
  add_bias_and_residual(a, sums, a.columns.peel(row), offset);
  activate_and_store(a, sums, offset);
}
