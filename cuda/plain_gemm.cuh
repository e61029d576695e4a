// The plainest engine for product.cuh: a thread for each sum. The others are checked against it.
#pragma once
#include "product.cuh"

template <class Problem, class Arguments> INLINE void multiply(const Arguments& args) {
  static_assert(TILE_M * TILE_N == THREADS, "a thread has one sum");
  Index batch = blockIdx.x;
  const int j = args.column_tiles.peel(batch) * TILE_N + threadIdx.x % TILE_N;
  const int i = args.row_tiles.peel(batch) * TILE_M + threadIdx.x / TILE_N;
  const int split = args.splits.peel(batch);
  const Problem problem(args, batch);
  if (i >= problem.m || j >= args.n) return;

  const auto element = [](const auto& operand, Spot line, int k) {
    const Spot depth = operand.depth(k);
    if (!operand.holds(line, depth)) return Number(0);
    return widen(operand.data[line.offset + depth.offset]);
  };
  const Spot row = problem.a.line(i), column = problem.b.line(j);
  const int begin = split * args.split_depth, end = lesser(begin + args.split_depth, problem.k);
  Pack<Number, 1> sum = {};
  for (int k = begin; k < end; ++k)
    sum[0] = mad(element(problem.a, row, k), element(problem.b, column, k), sum[0]);

  const Index offset = problem.row(i) + j;
  if (args.partials) return store(args.partials + (split * args.out_size + offset), sum);
  add_bias_and_residual(args, sum, problem.first_bias + j, offset);
  activate_and_store(args, sum, offset);
}
