// Copies images of any layout to channels-last, with channels of zeros added to fill whole packs.
//
// Value  the element type
// WIDTH  channels per thread
#include "index.cuh"

struct Args {
  const Value* x;
  Value* out;
  Index count;
  int channels;
  Divisor packs, columns, rows;
  Index strides[4];
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number();
  if (thread >= a.count) return;
  Index image = thread;
  const Index first = a.packs.peel(image) * WIDTH;
  const Index column = a.columns.peel(image), row = a.rows.peel(image);
  const Value* pixel = a.x + (image * a.strides[0] + row * a.strides[2] + column * a.strides[3]);
  Pack<Value, WIDTH> values;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    values[i] = first + i < a.channels ? pixel[(first + i) * a.strides[1]] : Value{};
  store(a.out + thread * WIDTH, values);
}
