// Gather along the middle of three axes, and its transpose, scatter-add.
//
// Scatter-add walks the index in sorted `order`. The thread at the first of several equal indices
// adds all their updates, so it needs no atomics and rounds the same way on every run.
//
// Value, Position  the types of the data and of the index
// SCATTER          whether to scatter `x` into a zeroed `out`
// WIDTH            elements per thread, along the last axis
#include "complaint.cuh"
#include "functions.cuh"
#include "index.cuh"

struct Args {
  const Value* x;
  const Position* index;
  const i64* order;
  Value* out;
  Complaint* complaint;
  i64 what;
  Index count, length, inner;
  Divisor packs, picks;
  Index x_strides[3], index_strides[2];
};

// One row of the index, in sorted order if there is one.
struct Picks {
  const Position* index;
  const i64* order;
  Index stride;

  INLINE Index source(Index k) const { return order ? Index(order[k]) : k; }
  INLINE i64 operator[](Index k) const { return index[source(k) * stride]; }

  INLINE Index end_of_equals(Index k, Index count) const {
    const i64 value = (*this)[k];
    Index low = k + 1, high = count;
    if (low == high || (*this)[low] != value) return low;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if ((*this)[middle] == value) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

KERNEL __launch_bounds__(THREADS) NAME(const Args a) {
  await_earlier_kernels();
  Index outer = thread_number();
  if (outer >= a.count) return;
  const Index b = a.packs.peel(outer) * WIDTH, k = a.picks.peel(outer), count = a.picks.value;
  const Picks picks{a.index + outer * a.index_strides[0],
                    a.order ? a.order + outer * count : nullptr, a.index_strides[1]};
  const i64 index = picks[k];
  const bool valid = index >= 0 && index < a.length;
  if (!valid && b == 0) complain_of_index(a, index);
  if (a.inner == 0) return;
  const Value* x = a.x + (outer * a.x_strides[0] + b * a.x_strides[2]);

  if constexpr (SCATTER) {
    if (!valid || (k > 0 && picks[k - 1] == index)) return;
    auto total = splat<WIDTH>(Wide<Value>(0));
    const Index end = picks.end_of_equals(k, count);
#pragma unroll 4
    for (Index j = k; j < end; ++j) {
      const auto update = load_wide<WIDTH>(x + picks.source(j) * a.x_strides[1]);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) total[i] = fn::add(total[i], update[i]);
    }
    store(a.out + ((outer * a.length + Index(index)) * a.inner + b), convert_all<Value>(total));
  } else {
    store(a.out + ((outer * count + k) * a.inner + b),
          valid ? load<WIDTH>(x + Index(index) * a.x_strides[1]) : splat<WIDTH>(Value{}));
  }
}
