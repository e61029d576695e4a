// For each window of an image and each channel, the pixel with the first maximum, or the first NaN.
//
// Value  the element type
#include "index.cuh"

struct Args {
  const Value* pixels;  // [pixel, channel], dense
  const i64* windows;   // for each: its first pixel, its rows and its columns
  i64* out;             // -1 for a window without pixels
  Index count, width;
  Divisor channels;
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number();
  if (thread >= a.count) return;
  Index number = thread;
  const Index channel = a.channels.peel(number);
  const i64* window = a.windows + 3 * number;
  const Index first = window[0], rows = window[1], columns = window[2];
  Index winner = -1;
  Wide<Value> best = 0;
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      const Index pixel = first + row * a.width + column;
      const auto value = widen(a.pixels[pixel * a.channels.value + channel]);
      if (winner < 0 || above(value, best)) winner = pixel, best = value;
    }
  }
  a.out[thread] = winner;
}
