// Products of bfloat16 factors with float32 sums, for AVX-512 BF16. A pair of neighbouring factors
// takes the place of one float, so the float32 tile serves with one instruction changed.

#define GPUGRAPH_PAIRS
#include "conv.h"

namespace gpugraph {
namespace {

// An odd count ends in a zero.
INLINE void round_to_pairs(const float* from, Int count, float* to) {
  Int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    store(to + i / 2, Vec(_mm512_cvtne2ps_pbh(load(from + i + kLanes), load(from + i))));
  }
  if (const Int rest = count - i) {
    const Vec high = rest > kLanes ? load_part(from + i + kLanes, rest - kLanes) : Vec{};
    store_part(to + i / 2, Vec(_mm512_cvtne2ps_pbh(high, load(from + i, rest))), (rest + 1) / 2);
  }
}

}  // namespace

// A thread rounds what a slab's windows hold once, and keeps it for all the blocks that it takes.
void convolve_pairs(const Conv& conv, Int task, Worker& worker) {
  const Image x = conv.x, y = conv.y;
  const Window window = conv.window;
  const Int slab = task / conv.blocks, first = slab * conv.slab;
  const Int pixels = smaller(conv.slab, y.batch * y.height * y.width - first);
  const Int pairs = ceil_div(x.channels, 2), depth = window.height * window.width * pairs;
  const Int stride = plane_size(1, depth);

  Position at(first, y.height, y.width);
  const Int origin = pixel(y, at.n, at.y, at.x) - y.data;
  for (Int p = 0; worker.memo != slab && p < pixels; ++p, at.advance(y.height, y.width)) {
    float* to = worker.scratch + p * stride;
    for (Int i = 0; i < window.height; ++i) {
      const Int row = at.y * window.stride_y - window.top + i * window.dilation_y;
      for (Int j = 0; j < window.width; ++j, to += pairs) {
        const Int column = at.x * window.stride_x - window.left + j * window.dilation_x;
        if (inside(row, x.height) && inside(column, x.width)) {
          round_to_pairs(pixel(x, at.n, row, column), x.channels, to);
        } else {
          __builtin_memset(to, 0, pairs * sizeof(float));
        }
      }
    }
  }
  worker.memo = slab;

  Conv product = conv;
  product.x = {worker.scratch, 1, 1, pixels, depth, 0, 0, stride};
  product.y = {y.data + origin, 1, 1, pixels, y.channels, 0, 0, y.channels};
  product.window = {1, 1, 1, 1, 0, 0, 1, 1};
  product.slabs = 1;
  if (product.epilogue.residual) product.epilogue.residual += origin;
  convolve(product, task % conv.blocks, worker);
}

}  // namespace gpugraph
