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
// ENGINE                    "gemm.cuh", "tensor_gemm.cuh" or "plain_gemm.cuh"
// TILE_M, TILE_N, TILE_K    the tile of a block
// RESIDENT                  blocks per multiprocessor that the registers must leave room for
//
// With several `splits`, each block sums a part of the depth into `partials`; a second launch
// adds the parts in a fixed order and applies the epilogue.
#pragma once
#include "index.cuh"
#include "epilogue.cuh"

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
