// The product behind matmul and all three passes of convolution:
//
//   out[row(i) + j] = epilogue(sum over k of A(i, k) * B(j, k))
//
// An operand is never gathered in memory. It maps a line (i or j) and a depth (k) to one `Spot`
// each; the element lies at the sum of the two, or is zero if that falls in the padding.
//
// A Problem is built from the arguments and a batch number. It has the operands `a` and `b`, the
// sizes `m` and `k`, `row(i)`, and `first_bias`. An engine defines `multiply<Problem>(args)`.
//
// ENGINE                    "gemm.cuh", "tensor_gemm.cuh", "thin_gemm.cuh" or "plain_gemm.cuh"
// TILE_M, TILE_N, TILE_K    the tile of a block
// RESIDENT                  blocks per multiprocessor that the registers must leave room for
// TALLIED                   whether the first two engines also tally the results that they store
//
// With several `splits`, each block sums a part of the depth into `partials`; a second launch
// adds the parts in a fixed order and applies the epilogue.
//
// A TALLIED product has no splits, residual or activation. Its `partials` take the tallies, which
// lie as the result does, with one row for each set of rows that the engine tallies together.
#pragma once
#include "index.cuh"
#include "epilogue.cuh"
#include "tally.cuh"

struct Spot {
  Index offset;
  int y, x;
};

struct Matrix {
  const Value* data;
  Index line_stride, depth_stride;

  INLINE Spot line(int i) const { return {i * line_stride, 0, 0}; }
  INLINE Spot depth(int k) const { return {k * depth_stride, 0, 0}; }
  INLINE bool holds(Spot, Spot) const { return true; }
};

// A sum as a reader of the result will find it.
INLINE float as_stored(float sum) { return widen(convert<Result>(sum)); }

template <class Problem, class Arguments>
INLINE void store_tally(const Arguments& args, const Problem& problem, int set, int column,
                        const Tally& tally) {
  if (column < args.n) aligned_cast<Tally>(args.partials)[problem.row(set) + column] = tally;
}

// For sums in registers. `each(visit)` calls `visit(pack, column, offset in out)` for each pack of
// them inside the result.
template <class Problem, class Arguments, class Each>
INLINE void store_sums(const Arguments& args, const Problem& problem, int split, Each each) {
  using Row = Pack<Number, OUT_WIDTH>;
  if (!TALLIED && args.partials) {
    Number* partials = args.partials + split * args.out_size;
    each([&](Row& pack, int, Index offset) { store(partials + offset, pack); });
    return;
  }
  if (args.bias || args.residual) {
    each([&](Row& pack, int column, Index offset) {
      add_bias_and_residual(args, pack, problem.first_bias + column, offset);
    });
  }
  each([&](Row& pack, int, Index offset) { activate_and_store(args, pack, offset); });
}
