// Pooling and its gradients. A thread makes WIDTH channels of one pixel of a channels-last result.
// Gradients gather from the windows that cover their pixel, so they need no atomics.
//
// Value   the element type
// MODE    one of the enumerators below
// WIDTH   channels per thread; above 1, the channels of the inputs are contiguous
#include "complaint.cuh"
#include "functions.cuh"
#include "index.cuh"

enum Mode {
  MAX,          // out = the maximum of x
  PICK,         // out = `other` where x has its first maximum
  WINNERS,      // winners = the pixel number of that maximum, or -1
  MAX_GRAD,     // out = x, a gradient, sent to the winners
  AVERAGE,      // out = the mean of x
  AVERAGE_GRAD  // out = x, a gradient, shared among each window
};

struct Args {
  const Value* x;
  const Value* other;
  int* winners;
  Value* out;
  Complaint* complaint;
  int what;
  Index count;
  Divisor packs, columns, rows;
  Index x_strides[4], other_strides[4];
  Divisor stride[2];
  int image[2], positions[2], size[2], before[2];
  bool exclusive;
};

using Number = Wide<Value>;
using Numbers = Pack<Number, WIDTH>;

struct Range {
  int begin, end;
  INLINE int length() const { return end > begin ? end - begin : 0; }
};

struct Pixel {
  Index image, channel;
  int row, column;

  INLINE Index offset(const Index (&strides)[4], int y, int x) const {
    return image * strides[0] + channel * strides[1] + y * strides[2] + x * strides[3];
  }
};

// The part of the image that a window covers along one axis.
template <int AXIS> INLINE Range covered(const Args& a, int position) {
  const int start = position * int(a.stride[AXIS].value) - a.before[AXIS];
  return {fn::relu(start), lesser(start + a.size[AXIS], a.image[AXIS])};
}

// The windows that cover a pixel along one axis.
template <int AXIS> INLINE Range covering(const Args& a, int pixel) {
  Index last = pixel + a.before[AXIS];
  Index first = fn::relu(last - a.size[AXIS] + a.stride[AXIS].value);
  a.stride[AXIS].peel(first);
  a.stride[AXIS].peel(last);
  return {int(first), lesser(int(last) + 1, a.positions[AXIS])};
}

INLINE Number divisor(const Args& a, int row, int column) {
  if (!a.exclusive) return Number(a.size[0]) * Number(a.size[1]);
  return Number(covered<0>(a, row).length()) * Number(covered<1>(a, column).length());
}

INLINE void pool(const Args& a, const Pixel& at, Index target) {
  const Range rows = covered<0>(a, at.row), columns = covered<1>(a, at.column);
  Numbers result = splat<WIDTH>(MODE == AVERAGE ? Number(0) : lowest<Number>());
  auto winners = splat<WIDTH>(-1);
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) {
      const Numbers values = load_wide<WIDTH>(a.x + at.offset(a.x_strides, y, x));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (MODE == AVERAGE) {
          result[i] += values[i];
        } else if (MODE == MAX) {
          result[i] = fn::maximum(result[i], values[i]);
        } else if (winners[i] < 0 || above(values[i], result[i])) {
          result[i] = values[i];
          winners[i] = y * a.image[1] + x;
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    if (MODE == AVERAGE) result[i] /= divisor(a, at.row, at.column);
    if (MODE == PICK) {
      const Index source =
          at.offset(a.other_strides, winners[i] / a.image[1], winners[i] % a.image[1]);
      result[i] = winners[i] < 0 ? Number(0) : widen(a.other[source + i * a.other_strides[1]]);
    }
  }
  if (MODE == WINNERS) store(a.winners + target, winners);
  else if (MODE == AVERAGE) store(a.out + target, narrowed<Value>(a, result));  // a sum rounds
  else store(a.out + target, convert_all<Value>(result));
}

INLINE void spread(const Args& a, const Pixel& at, Index target) {
  const Range rows = covering<0>(a, at.row), columns = covering<1>(a, at.column);
  Numbers total = splat<WIDTH>(Number(0));
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) {
      const Numbers values = load_wide<WIDTH>(a.x + at.offset(a.x_strides, y, x));
      if (MODE == MAX_GRAD) {
        const Index window = (at.image * a.positions[0] + y) * a.positions[1] + x;
        const auto winners = load<WIDTH>(a.winners + (window * a.packs.value * WIDTH + at.channel));
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          if (winners[i] == at.row * a.image[1] + at.column) total[i] += values[i];
      } else {
        const Number shares = divisor(a, y, x);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) total[i] += values[i] / shares;
      }
    }
  }
  store(a.out + target, convert_all<Value>(total));
}

KERNEL __launch_bounds__(THREADS, sizeof(Number) == 8 ? 2 : 4) NAME(const Args a) {
  await_earlier_kernels();
  const Index thread = thread_number();
  if (thread >= a.count) return;
  Pixel at;
  at.image = thread;
  at.channel = a.packs.peel(at.image) * WIDTH;
  at.column = a.columns.peel(at.image);
  at.row = a.rows.peel(at.image);
  if constexpr (MODE == MAX_GRAD || MODE == AVERAGE_GRAD) spread(a, at, thread * WIDTH);
  else pool(a, at, thread * WIDTH);
}
