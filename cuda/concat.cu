// Copies many arrays of one shape and layout to their places in another, in one launch.
//
// Value  the element type
// RANK   the number of axes
#include "index.cuh"

// All 64-bit words; ops/joining.py writes them in this order.
struct Part {
  const Value* data;
  i64 start;  // in `out`
};

struct Args {
  const Part* parts;
  Value* out;
  Index count;
  Divisor size;  // of a part
  Divisor sizes[RANK];
  Index strides[2 * RANK];  // of `out`, then of a part
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  Index number = thread_number(), offsets[2];
  if (number >= a.count) return;
  locate(a.size.peel(number), a.sizes, a.strides, offsets);
  const Part& part = a.parts[number];
  a.out[part.start + offsets[0]] = part.data[offsets[1]];
}
